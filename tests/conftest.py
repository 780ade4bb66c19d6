import gc
import os
import sys
import warnings

import pytest
from hypothesis import HealthCheck, settings

import shardsat
from shardsat.base.deadline import Deadline
from shardsat.cli import main
from shardsat.solver.search import search
from shardsat.solver.settings import Settings

os.environ["SHARDSAT_CACHE"] = "off"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

# The same examples on every run. EXAMPLES=20 draws twenty times as many, from a fresh seed.
SCALE = int(os.environ.get("EXAMPLES", "1"))
settings.register_profile(
    "project",
    max_examples=20 * SCALE,
    derandomize=SCALE == 1,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all the objects of torch, JAX and Paddle.


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process. Returns its exit status, its output and its errors."""

    def invoke(*args):
        monkeypatch.setattr(sys, "argv", ["shardsat", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return invoke


@pytest.fixture(scope="session", autouse=True)
def compiled_solver():
    """A first search compiles and says so, which tests of what is printed do not expect."""
    from tests.support.networks import repeated_blocks  # It reads the profile above.

    graph = shardsat.load_model("llama3-8b", train=True, layers=2, seq=4096)
    with warnings.catch_warnings(action="ignore"):
        shardsat.plan(graph, "8x8", train=True, memory="5GiB", gap=0.01)
        search(repeated_blocks(0, copies=40)[0], Settings(rounds=0), Deadline())  # It is folded, and solved coarsely.
