"""The command line, as a user meets it."""

import functools
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

MLP = Path(__file__).parents[1] / "data" / "mlp.json"


@pytest.fixture
def run(cli):
    return functools.partial(cli, "plan")


def test_the_main_job_fits_one_screen(run):
    job = "llama3-8b --train --mesh dp=8,tp=8 --batch 32 --seq 4096 --memory 40GiB"
    status, out, err = run(*job.split())
    lines = out.splitlines()
    assert (status, err) == (0, "")
    assert re.fullmatch(
        r"llama3-8b on 64 x h100: \S+ ms a step, \d+k tokens/s, \d+% MFU, .*the best possible", lines[0]
    )
    assert re.match(r"optimal: |feasible: .*\(gap 0\.0\d+%\)", lines[4])
    assert len(lines) <= 48 and max(map(len, lines)) <= 120
    for part in ("model.layers.0-31.self_attn.q_proj.weight", "optimizer", "communication", "reduce_scatter  dp"):
        assert part in out


def test_at_peak_costs_the_main_job_costs_what_its_first_release_said(run):
    job = "llama3-8b --train --mesh dp=8,tp=8 --batch 32 --seq 4096 --memory 40GiB --costs peak"
    assert "\noptimal: 273.79 ms a step" in run(*job.split())[1]


def test_json_is_the_plan_file(run, tmp_path):
    (tmp_path / "pins.json").write_text(json.dumps({"w1": "[tp, -]", "w2": {"dims": [["tp"], []]}}))
    flags = ["--train", "--json", "--pins", tmp_path / "pins.json", "--pin", "w1=[-, tp]", "-o", tmp_path / "plan.json"]
    status, out, _ = run(MLP, "--mesh", "dp=2,tp=4", *flags)
    plan = json.loads(out)
    assert status == 0
    assert plan == json.loads((tmp_path / "plan.json").read_text())
    assert plan["format"] == "shardsat.plan/3"
    assert [plan["tensors"][name]["dims"] for name in ("w1", "w2")] == [[[], ["tp"]], [["tp"], []]]
    assert (
        plan["cost"] == plan["step_seconds"] == pytest.approx(plan["compute_seconds"] + plan["communication_seconds"])
    )
    assert plan["communication_seconds"] == pytest.approx(sum(each["seconds"] for each in plan["collectives"]))
    assert plan["bytes_sent"] == sum(each["bytes_sent"] for each in plan["collectives"])
    assert {each["pass"] for each in plan["collectives"]} <= {"forward", "backward", "update"}
    assert plan["peak_memory_bytes"] == sum(plan["memory"].values())
    assert list(plan["memory"]) == ["weights", "gradients", "optimizer", "activations", "temporaries"]


@pytest.mark.parametrize(("seconds", "code", "word"), [(60, 3, "infeasible"), (0, 4, "unknown")])
def test_no_plan_leaves_the_output_file_alone(seconds, code, word, run, tmp_path):
    (tmp_path / "plan.json").write_text("old")
    flags = ["--memory", "1MiB", "--time-limit", seconds]
    status, out, err = run(MLP, "--mesh", "4", *flags, "--json", "-o", tmp_path / "plan.json")
    assert (status, json.loads(out)["status"]) == (code, word)
    assert f"{word}: " in err
    assert (tmp_path / "plan.json").read_text() == "old"


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ('"gelu",', '"gelu"', ["line 9", "column 19", "Correct"]),
        ("gelu", "gleu", ["op 1", "'a'", "unknown op 'gleu'", "Did you mean"]),
        ("[16384, 4096]", "[16000, 4096]", ["op 2", "'w2'", "16384", "16000", "Make them equal"]),
        ("[4096, 16384]", "[4095, 16384]", ["op 0", "'w1'", "4095", "4096", "Make them equal"]),
        ('["h"], "outputs"', '["g"], "outputs"', ["op 1", "'g' is not defined"]),
        ('["h"], "outputs"', '["y"], "outputs"', ["cycle", "'y'"]),
        ('"equation"', '"equaton"', ["op 0", "Did you mean 'equation'"]),
        ('"parameters"', '"paramters"', ["Did you mean 'parameters'"]),
        ('"w2": {', '"w1": {', ["'w1' appears twice"]),
        ("2048", "-5", ["input 'x'", "dim 1", "-5"]),
        ('"bf16"}}', '"bf17"}}', ["input 'x'", "Did you mean 'bf16'"]),
        ('"inputs": {', '"format": "shardsat.graph/2", "inputs": {', ["shardsat.graph/2", "upgrade"]),
    ],
)
def test_a_bad_graph_file(old, new, parts, run, tmp_path):
    (tmp_path / "bad.json").write_text(MLP.read_text().replace(old, new))
    status, out, err = run(tmp_path / "bad.json", "--mesh", "4", "--json")
    assert (status, out) == (2, "")
    assert [part for part in ["bad.json", *parts] if part not in err] == []


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--pin", "w11=[-, -]"], ["'w11=[-, -]' matches no tensor", "Did you mean 'w1'"]),
        (["--pin", "w1:grad=[-, -]"], ["matches no tensor", "--train"]),
        (["--pin", "x=[tp, -, -]"], ["'x' bf16[8, 2048, 4096]", "dim 0", "size, 8,", "16 devices", "dim 1 or 2"]),
        (["--pin", "w*=[-]"], ["'w1'", "rank 1", "rank 2"]),
        (["--pin", "x=[dp, -, -]"], ["no axis 'dp'", "tp"]),
        (["--pin", "x"], ["no '='"]),
        (["--pins", "missing.json"], ["missing.json", "cannot read"]),
        (["--memory", "lots"], ["memory limit", "'lots'", "40GiB"]),
        (["--hardware", "h101"], ["Did you mean 'h100'"]),
        (["--objective", "speed"], ["time, bytes, memory"]),
        (["--gap", "5"], ["gap is 5", "0.001"]),
        (["--time-limit", "nan"], ["time limit"]),
        (["--batch", "0"], ["batch", "at least 1"]),
        (["-o", "nowhere/plan.json"], ["no folder nowhere"]),
    ],
)
def test_a_bad_flag(flags, parts, run):
    status, out, err = run(MLP, "--mesh", "tp=16", *flags)
    assert (status, out) == (2, "")
    assert [part for part in parts if part not in err] == []


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], text=True, check=False, **{"capture_output": True} | options)


def without(modules, args):
    block = f"import sys; sys.modules.update(dict.fromkeys({modules})); sys.argv[1:] = {args}"
    return python(f"{block}; from shardsat.cli import main; main()")


@pytest.mark.parametrize("args", [["--help"], ["plan", "--help"], ["compare", "--help"], ["infer", "--help"]])
def test_help_imports_nothing_heavy(args):
    done = without(["numpy", "numba", "ortools", "torch"], args)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Usage" in done.stdout


def test_the_core_runs_without_torch_and_says_when_it_is_needed():
    assert without(["torch", "transformers"], ["plan", "mlp", "--mesh", "2"]).returncode == 0
    done = without(["torch", "transformers"], ["plan", str(MLP.parent / "gpt2"), "--mesh", "2"])
    assert done.returncode == 2
    assert "pip install '.[torch]'" in done.stderr


def test_names_stay_text_whatever_the_terminal_can_print(tmp_path):
    data = json.loads(MLP.read_text().replace("w1", "gewicht_\u00fc")) | {"name": "\x1b[2Jmodel"}
    (tmp_path / "graph.json").write_text(json.dumps(data))
    command = [sys.executable, "-m", "shardsat", "plan", tmp_path / "graph.json", "--mesh", "2"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert b"gewicht_\\xfc" in done.stdout
    assert b"\x1b" not in done.stdout


def test_a_terminal_gets_a_progress_line():
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "shardsat", "plan", "mlp", "--mesh", "2", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, env=environment, check=True)
    shown = os.read(reader, 2**16).decode()
    os.close(reader), os.close(writer)
    assert json.loads(done.stdout)["status"] == "optimal"
    assert all(word in shown for word in ("cost", "bound", "gap 0%"))
