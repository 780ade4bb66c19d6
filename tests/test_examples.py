"""The README, the docstrings and the benchmark run as written."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardsat
from shardsat.graph import graph
from shardsat.graph.ops import OPS
from shardsat.planning import single_op

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    assert "optimal" in capsys.readouterr().out


@pytest.mark.parametrize("module", [graph, single_op])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


def test_every_public_name_and_op_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    formats = (ROOT / "docs" / "formats.md").read_text()
    assert [name for name in shardsat.__all__ if f"`{name}" not in manual or not getattr(shardsat, name)] == []
    assert [name for name in OPS if f"`{name}`" not in formats] == []


def test_the_benchmark_runs_and_highs_finds_the_same_optimum():
    command = [sys.executable, ROOT / "experiments" / "search_speed.py", "--quick"]
    race = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split("|")
    assert float(race[7]) == pytest.approx(float(race[11]), rel=0.002)
