"""Signals, closed pipes, full disks and damaged caches, in real processes."""

import gzip
import os
import signal
import subprocess
import sys
import time

import pytest

import shardsat
from shardsat import Notice
from shardsat.base import files

SHARDSAT = [sys.executable, "-m", "shardsat"]
QUICK = [*SHARDSAT, "estimate", "mlp", "--recipe", "dp=2"]


def test_sigterm_keeps_the_best_plan():
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, seq=4096)

    def terminate(*_):
        if not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))

    sent, before = [], signal.getsignal(signal.SIGTERM)
    plan = shardsat.plan(graph, "8x8", train=True, memory="5GiB", gap=0, progress=terminate)
    assert (plan.interrupted, plan.fits, signal.getsignal(signal.SIGTERM)) == (True, True, before)


@pytest.mark.parametrize("delay", [0.15, 0.4])
def test_an_early_ctrl_c_is_quiet(delay):
    program = "from shardsat.cli import main; print(flush=True); main()"
    job = [sys.executable, "-c", program, "plan", "llama3-70b", "--train", "--mesh", "8x8"]
    with subprocess.Popen(job, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode in (0, 130), b"Traceback" in err) == (True, False)


def test_a_closed_pipe_is_no_failed_check():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(QUICK, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no full device")
def test_a_full_disk_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run(QUICK, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_a_closed_output_loses_no_plan(tmp_path):
    done = subprocess.run(
        ["sh", "-c", '"$@" >&-', "sh", *QUICK, "--json", "-o", tmp_path / "plan.json"], capture_output=True
    )
    assert (done.returncode, done.stderr, shardsat.Plan.load(tmp_path / "plan.json").recipe) == (0, b"", "dp=2")


def test_the_cache_survives_damage_and_sees_a_change_to_a_helper(tmp_path):
    (tmp_path / "helper.py").write_text("STEP = 1\nfrom shardsat.helper import STEP\n")  # Imports may form a cycle.
    (tmp_path / "own.py").write_text(
        "from shardsat.base.jit import kernel\nfrom shardsat.helper import STEP\n"
        "@kernel\ndef more(x):\n    return x + STEP\n"
    )
    program = (
        f"import shardsat; shardsat.__path__.append({str(tmp_path)!r}); from shardsat.own import more; "
        "print(more(1), len(more.stats.cache_hits))"
    )

    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", "-c", program], env=environment, text=True).split()

    assert run() == ["2", "0"]
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert (run(), run()) == (["2", "0"], ["2", "1"])
    (tmp_path / "helper.py").write_text("STEP = 2\n")
    assert run() == ["3", "0"]
    for path in (tmp_path / "cache").rglob("*.nbc"):  # Now it cannot be written either.
        path.unlink()
        path.mkdir()
    assert run() == ["3", "0"]


def test_infer_refuses_a_file_that_unpacks_past_the_limit(cli, tmp_path):
    (tmp_path / "cases.gz").write_bytes(gzip.compress(bytes(files.MAX_FILE_BYTES + 1), 1))
    status, _, err = cli("infer", tmp_path / "cases.gz")
    assert (status, "128 MiB" in err) == (2, True)


def test_a_pin_that_widens_the_space_gets_a_note():
    graph = shardsat.Graph()
    graph.output(graph.op("matmul", graph.input("x", [4095, 65536]), graph.parameter("w", [65536, 4095]), name="y"))
    free = shardsat.plan(graph, "tp=8")
    with pytest.warns(Notice, match="widens the space"):
        assert shardsat.plan(graph, "tp=8", pins=["y=[-,-] sum(tp)"]).cost < free.cost
    assert "only a pin" in shardsat.describe_explanation(shardsat.explain(free, "y"))
