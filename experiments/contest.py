"""`shardsat solve` on instances of the IOPDDL contest, within their time limits, beside the best published costs.

The folder holds NAME.json or NAME.json.gz. If it also holds a score.py that takes a problem and a solution and
prints the cost, each solution is checked by it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_heading

# Seconds allowed, and the least cost published by the contest (asplos-contest/2025) or afterwards by its winners
# (ti2-group/iopddl_experiments).
INSTANCES = {
    "G": (120, 217039),
    "B": (60, 532843),
    "V": (300, 1617084),
    "A": (60, 6548641531),
    "K": (180, 2242635784),
    "M": (180, 49928157537),
    "N": (180, 199470115118),
    "P": (240, 651833115436),
    "R": (240, 351826900528),
    "S": (240, 1511377982),
}
OTHER_LIMIT = 300
QUICK_LIMIT = 10


def measure(problem: Path, limit: float, published: int | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "solution.json")
        command = [
            sys.executable,
            "-m",
            "shardsat",
            "solve",
            str(problem),
            f"--time-limit={limit}",
            f"--output={answer}",
        ]
        start, process = time.monotonic(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if process.returncode:
            sys.exit(f"shardsat found no solution to {problem}")
        result, scorer = json.loads(answer.read_text()), problem.with_name("score.py")
        if scorer.exists():
            score = subprocess.run([sys.executable, scorer, problem, answer], capture_output=True, text=True).stdout
            if score.strip() != str(result["cost"]):
                sys.exit(f"{problem}: shardsat claims {result['cost']}, but the scorer says {score}")
    gap = "optimal" if result["status"] == "optimal" else f"{result['gap']:.3%}"
    against = f"{published} | {result['cost'] / published - 1:+.3%}" if published else "- | -"
    load = f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.0f} | {usage.ru_maxrss // 1024}"
    scored = "yes" if scorer.exists() else "no"
    return f"{len(result['solution'])} | {limit} | {result['cost']} | {gap} | {against} | {load} | {scored}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: the ten whose records are listed here")
    parser.add_argument("--quick", action="store_true", help=f"at most {QUICK_LIMIT} s each")
    args = parser.parse_args()
    columns = (
        "Instance; Nodes; Limit, s; Cost; Proved gap; Best published; Difference; Wall, s; CPU, s; Process, MiB; Scored"
    )
    print_heading(columns.split("; "))
    for name in args.names or INSTANCES:
        limit, published = INSTANCES.get(name, (OTHER_LIMIT, None))
        problem = next(args.folder.glob(f"{name}.json*"), None) or sys.exit(f"{args.folder} has no {name}.json")
        print(f"| {name} | {measure(problem, QUICK_LIMIT if args.quick else limit, published)} |", flush=True)


if __name__ == "__main__":
    main()
