"""Plans on real torch processes, over gloo on the loopback interface."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from torch import distributed
from torch.distributed import TCPStore

import shardsat
from shardsat.torch import launch
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model, tour
from tests.torch import ranks


@functools.cache
def outcomes():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", ranks.__name__, folder]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.xdist_group("torch job")
@pytest.mark.parametrize("name", ranks.all_scenarios())
def test_on_four_ranks(name):
    for outcome in outcomes():
        assert outcome[name] == "passed", outcome[name]


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(("mesh", "shape", "costs"), [("2x2x2", (8, 8), "measured"), ("3x2", (6, 6), "peak")])
def test_every_kind_of_collective_delivers_its_blocks(mesh, shape, costs, backend):
    plan = tour(mesh, shape, stops=60, costs_name=costs)
    assert len({each.kind for each in plan.collectives}) == 5
    arrays = arrays_for(plan.graph)
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, backend).outputs)


@pytest.mark.parametrize(
    ("backend", "name", "mesh", "options"),
    [
        ("torch", "mlp", "pp=2,a=2", {"pipeline": "pp", "microbatches": 4, "interleave": 2, "gap": 0.3}),
        ("jax", "mixtral", "ep=2", {"recompute": "auto", "objective": "memory", "gap": 0.3}),
    ],
)
def test_the_back_ends_run_pipelines_experts_and_chosen_recomputation(backend, name, mesh, options):
    graph = small_model(name, "f64", layers=4 if name == "mlp" else 2)
    plan, arrays = plan_of(graph, mesh, train=True, **options), arrays_for(graph)
    assert plan.pipeline or any(op.op == "either" and op.operands[0] == "absent" for op in plan.ops)
    # The router's shares pass through 32 bits, as in the model that this one copies.
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, backend).outputs, 1e-9 if name == "mlp" else 1e-7)


def test_a_job_with_a_bare_process_group_takes_the_devices_of_its_back_end():
    graph = small_model("mlp", "f64", layers=1)
    plan, arrays = plan_of(graph, "a=1", train=True), arrays_for(graph)
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, "torch").outputs)
        with (
            mock.patch.object(distributed, "get_backend_config", return_value="cuda:nccl"),
            mock.patch.object(launch, "init_device_mesh", side_effect=lambda kind, *_, **__: sys.exit(kind)),
            pytest.raises(SystemExit, match="cuda"),
        ):
            shardsat.run(plan, arrays, "torch")
    finally:
        distributed.destroy_process_group()


def test_the_command_runs_as_the_ranks_of_a_torchrun_job(tmp_path):
    graph = small_model("gpt2", "f64", layers=1)
    plan, arrays = plan_of(graph, "tp=2", train=True), arrays_for(graph)
    plan.save(tmp_path / "plan.json")
    np.savez(tmp_path / "in.npz", **arrays)
    # torchrun's own store listens on every interface. So this test plays its part, with a store on the loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    command = [sys.executable, "-m", "shardsat", "run", "plan.json", "--backend", "torch"]
    ranks = [
        subprocess.Popen([*command, "--inputs", "in.npz", "--outputs", "out.npz"], cwd=tmp_path, env=environment)
        for environment in (shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01")
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert_unsharded_results(plan, arrays, dict(np.load(tmp_path / "out.npz")))
