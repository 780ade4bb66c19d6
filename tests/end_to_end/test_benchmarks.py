"""The benchmarks run as written, in their quick modes, and the peers agree with us."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardsat
from shardsat.solver.settings import STEPS

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def rows(script, *args):
    done = subprocess.run([sys.executable, EXPERIMENTS / script, *args, "--quick"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if line[:2] == "| "]


def test_every_peer_finds_our_optimum_under_a_limit_that_binds():
    _, *table = rows("race.py")
    assert [row[4] for row in table] == ["search", "plan", "HiGHS", "CP-SAT", "toulbar2"]
    ours, *theirs = (float(row[6]) for row in table)
    assert theirs == pytest.approx([ours] * 4, rel=0.003)
    graph = shardsat.load_model("mlp", train=True, seq=512)
    assert shardsat.plan(graph, "2x2", train=True, co_shard=True).cost * 1e3 < ours / 1.01


def test_the_speed_benchmark_reaches_the_gap():
    gaps = [float(row[6].rstrip("%")) for row in rows("search_speed.py") if row[0] != "Model"]
    assert len(gaps) == 3 and max(gaps) <= 0.1


def test_the_contest_benchmark_believes_the_scorer(tmp_path):
    problem = {"nodes": {"costs": [[3, 1], [2, 7]]}, "edges": {"nodes": [[0, 1]], "costs": [[0, 0, 9, 0]]}}
    (tmp_path / "two.json").write_text(json.dumps({"problem": problem}))
    (tmp_path / "score.py").write_text("print(5)")
    assert rows("contest.py", tmp_path, "two")[1][3:5] == ["5", "optimal"]
    (tmp_path / "score.py").write_text("print(6)")
    with pytest.raises(AssertionError, match="the scorer says 6"):
        rows("contest.py", tmp_path, "two")


def test_the_ablation_switches_off_every_step():
    listed = re.search(r"STEPS = (\(.*?\))", (EXPERIMENTS / "ablation.py").read_text(), re.DOTALL)[1]
    assert set(ast.literal_eval(listed)) == set(STEPS)


def test_the_speed_benchmark_compares_two_checkouts():
    heading, *table = rows("search_speed.py", "--against", EXPERIMENTS.parent)
    assert (
        [row[heading.index("Step, ms")] for row in table] == [row[heading.index("Its step, ms")] for row in table] != []
    )
