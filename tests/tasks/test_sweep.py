"""Sweeps: the ranking, the kept points, and the workers."""

import csv
import json
import socket
import subprocess
import sys
import time

import pytest

import shardsat
from shardsat import InputError
from shardsat.planning.job.candidates import mesh_shapes
from shardsat.tasks.sweep import workers
from tests.support.plans import plan_of, small_model
from tests.support.problems import TOY

JOB = {"train": True, "hardware": TOY, "gap": 0, "workers": 1, "recompute": "none"}
EACH_ALONE = {"cut": False, "pipeline": "none", "microbatches": 1}
COMMAND = [
    sys.executable,
    "-m",
    "shardsat",
    "sweep",
    "mlp",
    "--layers",
    "4",
    "--train",
    "--devices",
    "16",
    "--gap",
    "0.05",
    *["--no-cut", "--pipeline", "none", "--microbatches", "1", "--recompute", "none"],
]


def test_every_shape_of_up_to_three_axes():
    assert mesh_shapes(12, 3) == [(12,), (6, 2), (4, 3), (3, 4), (2, 6), (3, 2, 2), (2, 3, 2), (2, 2, 3)]
    assert (mesh_shapes(1, 3), mesh_shapes(7, 3), len(mesh_shapes(64, 3))) == ([(1,)], [(7,)], 16)


def test_the_sweep_finds_the_plan_of_plan_and_every_row_is_true(tmp_path):
    graph, limits = small_model("mlp", layers=2), [None, 5000, 100]
    found = shardsat.sweep(graph, 4, memory=limits, folder=tmp_path, **JOB)
    alone = {
        (each.mesh, each.memory): each for each in shardsat.sweep(graph, 4, memory=limits, cut=False, **JOB).points
    }
    assert {"cut", "optimal", "infeasible"} == {point.status for point in found.points} - {"feasible"}
    assert {"m0=4", "m0=2,m1=2", "pp=2,m0=2"} <= {mesh for mesh, _ in alone} <= {point.mesh for point in found.points}
    for limit in limits:
        first, *_ = points = [point for point in found.points if point.memory == limit]
        asked = {"devices": 4, "train": True, "hardware": TOY, "gap": 0, "recompute": "none", "diagnose": False}
        assert first.cost == plan_of(graph, memory=limit, **asked).cost
        for point, own in ((each, alone[each.mesh, limit]) for each in points if "recipe" not in each.note):
            assert own.cost is None if point.status == "infeasible" else point.lower_bound <= (own.cost or 9)
    assert "pp=2 2 " in shardsat.describe_sweep(found)
    loaded = shardsat.Sweep.load(tmp_path)
    assert (loaded.points, loaded.best.cost, shardsat.verify(loaded.best).passed) == (
        found.points,
        found.points[0].cost,
        True,
    )


def test_pareto_trades_time_for_memory_and_draws_it(tmp_path):
    found = shardsat.sweep(small_model("mlp"), 4, pareto=True, **JOB)
    times, peaks = zip(*((each.step_seconds, each.peak_memory_bytes) for each in found.frontier), strict=True)
    assert len(times) > 1 and list(times) == sorted(set(times)) and list(peaks) == sorted(set(peaks), reverse=True)
    assert [path.read_bytes()[:4] for path in shardsat.plot_sweep(found, tmp_path)] == [b"\x89PNG"] * 2


@pytest.mark.parametrize(
    "change",
    [{"graph": small_model("mlp", "bf16", layers=1)}, {"hardware": "a100"}, {"pins": {"x": "[m0, -, -]"}}, {"seed": 1}],
)
def test_a_result_from_other_inputs_is_never_reused(change, tmp_path):
    job = JOB | {"graph": small_model("mlp", layers=1), "devices": 4, "folder": tmp_path}
    shardsat.sweep(**job)
    assert (shardsat.sweep(**job).reused, shardsat.sweep(**job | change).reused) == (1, 0)


def test_a_damaged_or_misnamed_point_is_planned_again(tmp_path):
    job = JOB | EACH_ALONE | {"graph": small_model("mlp", layers=1), "devices": 6, "folder": tmp_path}
    first = shardsat.sweep(**job)
    cut_short, misnamed, whole = (tmp_path / "points").iterdir()
    cut_short.write_bytes(cut_short.read_bytes()[:100])
    misnamed.write_bytes(whole.read_bytes())
    again = shardsat.sweep(**job)
    assert (again.reused, again.points) == (1, first.points)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", 'a,"b"\n=1'])
def test_text_in_the_csv_is_no_formula(name, tmp_path):
    graph = small_model("mlp", layers=1)
    graph.name = name
    shardsat.sweep(graph, 2, folder=tmp_path, **JOB)
    with open(tmp_path / "sweep.csv", newline="") as file:
        row, *_ = csv.DictReader(file)
    assert row["model"] == (name if name[0] == "a" else f"'{name}")


def test_bad_input_and_no_plan(cli, tmp_path):
    job = ["sweep", "mlp", "--devices", 4, "--workers", 1, "-o", tmp_path]
    assert cli(*job, "--memory", "1MiB,2MiB")[0] == 3
    status, _, err = cli(*job, "--pin", "x=[dp, -, -]")
    assert (status, "no axis 'dp'" in err, (tmp_path / "best.json").exists()) == (2, True, False)
    with pytest.raises(InputError, match="Did you mean 'co_shard'"):
        shardsat.sweep(small_model("mlp"), 4, coshard=True)


def kept(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "points").glob("*.json")}


def wait_for_points(folder, count, process):
    while len(kept(folder)) < count:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.fixture(scope="module")
def local_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    graph = shardsat.load_model("mlp", train=True, layers=4)
    shardsat.sweep(graph, 16, train=True, gap=0.05, workers=1, folder=folder, recompute="none", **EACH_ALONE)
    return (folder / "sweep.csv").read_text()


@pytest.mark.xdist_group("sweep")
def test_a_killed_sweep_resumes_without_redoing_or_losing_a_point(local_table, tmp_path):
    first = subprocess.Popen([*COMMAND, "--workers", "2", "-o", tmp_path], stdout=subprocess.PIPE)
    wait_for_points(tmp_path, 2, first)
    first.kill()
    first.communicate()  # Returns only once the workers, which share its output, are gone too.
    before = kept(tmp_path)
    second = subprocess.run(
        [*COMMAND, "--workers", "2", "-o", tmp_path, "--json"], capture_output=True, text=True, check=True
    )
    assert len(before) < len(kept(tmp_path)) == len(json.loads(second.stdout)["points"])
    assert before.items() <= kept(tmp_path).items() and f"{len(before)} searches from earlier runs" in second.stderr
    assert (tmp_path / "sweep.csv").read_text() == local_table


@pytest.mark.xdist_group("sweep")
def test_dask_gives_the_local_table_even_when_a_worker_is_killed(local_table, tmp_path):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=0, **local) as cluster, Client(cluster) as client:
        start = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--host", "127.0.0.1"]
        flags = ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [*COMMAND, "--scheduler", cluster.scheduler_address, "-o", tmp_path]
        sweep = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert "has no workers" in sweep.stderr.readline()
        pair = [subprocess.Popen([*start, *flags], stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            wait_for_points(tmp_path, 1, sweep)
            while not all(client.processing().values()):
                assert sweep.poll() is None
            pair[0].kill()
            assert (sweep.wait(), len(client.nthreads())) == (0, 1)
        finally:
            for worker in pair:
                worker.kill()
                worker.wait()
    assert (tmp_path / "sweep.csv").read_text() == local_table


def test_an_address_that_is_no_scheduler_exits_2(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        status, _, err = cli("sweep", "mlp", "--devices", 2, "--scheduler", address, "-o", tmp_path)
    assert (status, "cannot reach a Dask scheduler" in err) == (2, True)
