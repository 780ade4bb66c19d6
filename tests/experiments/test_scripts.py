"""The benchmarks and the studies run as written, in their quick modes. `make experiments` runs this."""

import ast
import csv
import json
import re

import pytest

import shardsat
from shardsat.solver.settings import STEPS
from tests.support.scripts import EXPERIMENTS, rows, run_script


def test_the_speed_benchmark_reaches_the_gap():
    gaps = [float(row[6].rstrip("%")) for row in rows("search_speed.py") if row[0] != "Model"]
    assert len(gaps) == 3 and max(gaps) <= 0.1


def test_the_benchmark_of_hard_jobs_proves_its_small_one():
    heading, job = rows("hard_jobs.py")
    assert job[heading.index("Gap")] in ("optimal", "0.00%")


def test_the_audit_of_bounds_runs():
    assert dict(rows("bounds_audit.py"))["below the bound"] == "0"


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


def write_rows(path, *found):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(found[0]))
        writer.writeheader()
        writer.writerows(found)


def test_the_reader_of_runs_predicts_what_a_user_would_estimate(tmp_path):
    blank = "network_gbps_per_gpu gpus_per_node tied experts cp ep zero_group fused_kernels compiled overlap_dp dtype"
    run = dict.fromkeys([*blank.split(), "virtual_stages", "grad_dtype", "sequence_parallel", "recompute"], "")
    run |= {"id": "a", "source": "lab", "hardware": "a100-80", "family": "llama", "gated_mlp": 1, "flash_attention": 2}
    run |= {"layers": 2, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256, "seq": 2048}
    run |= {"global_batch": 16, "micro_batch": 2, "dp": 4, "tp": 2, "pp": 1, "zero": 1}
    run |= {"step_seconds": 0.3, "peak_memory_gib": 20, "memory_kind": "allocated"}
    runs, predictions, plot = (tmp_path / name for name in ("runs.csv", "predictions.csv", "plot.png"))
    write_rows(runs, run, run | {"id": "b", "tp": 3})
    assert "1 runs were not priced" in run_script("fidelity.py", runs, "-o", predictions).stderr
    priced, refused = csv.DictReader(predictions.read_text().splitlines())
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=16, seq=2048)
    plan = shardsat.estimate(graph, "dp=4,tp=2,zero=1,micro_batch=2", train=True, hardware="a100")
    assert (float(priced["step_seconds"]), priced["fits"]) == (plan.step_seconds, "1")
    assert (refused["id"], refused["step_seconds"]) == ("b", "")
    run_script("fidelity_plot.py", runs, predictions, "-o", plot)
    assert plot.read_bytes().startswith(b"\x89PNG")
    write_rows(runs, run | {"outcome": "ok", "devices": 8, "model": "small", "recompute": "full"})
    heading, _, row = rows("published_gains.py", "--runs", runs, "--out", tmp_path)
    assert int(row[heading.index("plan saves, %")]) > 0 and row[heading.index("claimed")] in ("yes", "no")


def test_the_benchmark_of_whole_jobs_reaches_its_gap():
    heading, job, _, *recomputing = rows("whole_job.py")
    assert float(job[heading.index("Gap")].rstrip("%")) <= 1 <= float(job[heading.index("Best recipe")].rstrip("x"))
    assert recomputing[-1][0] == "`auto`" and recomputing[-1][-1].startswith("-")


def test_the_benchmark_of_large_models_beats_the_published_layout(tmp_path):
    row = dict(zip(*rows("large_models.py", tmp_path), strict=True))
    assert row["Verifies"] == "yes" and float(row["Gap"].rstrip("%")) <= 2 and float(row["Published"][:-1]) >= 1


def test_the_micro_benchmarks_give_each_cost_models_error(tmp_path):
    """Each timing is twice what peak rates give."""
    gather = {"hardware": "h100", "collective": "all_gather", "gpus": 8, "nodes": 1, "message_bytes": 2**30}
    write_rows(tmp_path / "collectives.csv", gather | {"seconds": 2 * (7e-6 + 7 / 8 * 2**30 / 450e9)})
    write_rows(
        tmp_path / "matmul.csv", {"hardware": "h100", "m": 8192, "n": 8192, "k": 8192, "seconds": 4 * 8192**3 / 989e12}
    )
    sizes = {"batch": 1, "seq": 8192, "heads": 32, "kv_heads": 32, "head_dim": 128, "causal": 0, "pass": "forward"}
    write_rows(tmp_path / "attention.csv", {"hardware": "h100", **sizes, "seconds": 8 * 8192**2 * 4096 / 989e12})
    heading, _, *table = rows("micro_benchmarks.py", "--kernels", tmp_path, "--out", tmp_path)
    peak, measured = (
        [float(row[heading.index(f"{costs}: median error, %")]) for row in table] for costs in ("peak", "measured")
    )
    assert peak == pytest.approx([50] * 3, abs=1) and max(measured) < 40


def test_the_benchmark_of_the_torch_back_end_trains_as_its_peers_do():
    assert [row[2] for row in rows("backend_speed.py")] == ["Peer", "DDP", "FSDP2"]


@pytest.mark.parametrize(
    "study",
    [
        "models",
        "sweep_speed",
        "price_of_greed",
        "against_shardy",
        "co_sharding",
        "rediscovery",
        "compare_encodings",
        "ablation",
    ],
)
def test_a_study_writes_its_tables_and_plots_by_the_public_api(study, tmp_path):
    script = EXPERIMENTS / f"{study}.py"
    assert "from shardsat" not in script.read_text() and "import shardsat." not in script.read_text()
    cases = ["--cases", EXPERIMENTS.parent / "tests" / "data" / "paddle" / "cases.jsonl.gz"] * (
        study == "price_of_greed"
    )
    run_script(script.name, "--quick", "--out", tmp_path, *cases)
    tables = list(tmp_path.glob("*.csv"))
    assert tables and all(
        len(each.read_text().splitlines()) > 1 and each.with_suffix(".png").exists() for each in tables
    )
