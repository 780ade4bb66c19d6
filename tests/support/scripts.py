"""Running the scripts in experiments/."""

import subprocess
import sys
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def run_script(name, *args):
    done = subprocess.run([sys.executable, EXPERIMENTS / name, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def rows(name, *args):
    lines = run_script(name, *args, "--quick").stdout.splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:2] == "| "]
