"""Exports, loaded by the real libraries. DTensor's needs four ranks, and is in tests/torch/job.py."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import shardsat
from shardsat import Graph, Mesh
from tests.oracles import blocks, costs
from tests.support.plans import plan_of

MESH, SHAPE = Mesh(a=2, b=2, c=2), (8, 8)
WHOLE = np.arange(64.0).reshape(SHAPE)

# Paddle can crash, so it gets a process of its own. It reads its rank afresh each time, and needs no peers to cut.
ON_PADDLE = """
import json, os, runpy, sys
os.environ["PADDLE_TRAINERS_NUM"] = "8"
import paddle
exported, found = runpy.run_path("layouts.py"), {}
for name, entries in json.load(open("layouts.json"))["parameters"].items():
    for placements in (exported["PARAMETERS"][name], [exported[each.pop("type")](**each) for each in entries]):
        for rank in range(8):
            os.environ["PADDLE_TRAINER_ID"] = str(rank)
            whole = paddle.arange(64.0).reshape([8, 8])
            local = paddle.distributed.shard_tensor(whole, exported["make_mesh"](), placements)._local_value()
            found.setdefault(name, []).append(local.tolist())
json.dump(found, open("found.json", "w"))
"""


def plan_with(layouts):
    graph = Graph()
    pins = {graph.parameter(f"w{index} \"'\\ é", SHAPE, "f32"): layout for index, layout in enumerate(layouts)}
    graph.output(*pins)
    return plan_of(graph, MESH, pins=pins), pins


def test_jax_gives_each_device_its_block():
    (plan, pins), exported = plan_with(costs.layouts(SHAPE, MESH, True, ())), {}
    exec(shardsat.export(plan, "jax", "python"), exported)
    mesh = exported["make_mesh"]()
    parameters = json.loads(shardsat.export(plan, "jax"))["parameters"]
    assert list(parameters) == plan.graph.parameters
    for name, entries in parameters.items():
        spec = exported["PARAMETERS"][name]
        assert spec == jax.P(*(tuple(each) if isinstance(each, list) else each for each in entries))
        shards = {
            each.device: each.data for each in jax.device_put(WHOLE, jax.NamedSharding(mesh, spec)).addressable_shards
        }
        assert blocks.holds([np.asarray(shards[device]) for device in mesh.devices.flat], WHOLE, pins[name], MESH)


def test_paddle_gives_each_rank_its_block(cli, tmp_path):
    plan, pins = plan_with(costs.layouts(SHAPE, MESH, True, ("sum",)))
    plan.save(tmp_path / "plan.json")
    for file in ("layouts.py", "layouts.json"):
        assert cli("export", tmp_path / "plan.json", "--to", "paddle", "-o", tmp_path / file)[0] == 0
    subprocess.run([sys.executable, "-c", ON_PADDLE], cwd=tmp_path, check=True, capture_output=True)
    found = json.loads((tmp_path / "found.json").read_text())
    for name, layout in pins.items():
        for ranks in (found[name][:8], found[name][8:]):
            assert blocks.holds(list(map(np.array, ranks)), WHOLE, layout, MESH), str(layout)


@pytest.mark.parametrize(("target", "layout"), [("jax", "[a, -] sum(b)"), ("paddle", "[-, -] max(c)")])
def test_a_layout_that_the_target_lacks_is_refused_by_name(target, layout, cli, tmp_path):
    plan_with(["[a, b]", layout])[0].save(tmp_path / "plan.json")
    status, _, err = cli("export", tmp_path / "plan.json", "--to", target, "-o", tmp_path / "out.json")
    assert (status, "'w1 " in err, layout in err, (tmp_path / "out.json").exists()) == (2, True, True, False)
