"""A model's batch and layers."""

import pytest

import shardsat
from shardsat.step.structure import ModelStructure
from tests.support.patterns import patterned


@pytest.mark.parametrize("name", ["blocks.{}.w{}", "params/layer_{}/w{}", "h[{}].w{}"])
@pytest.mark.parametrize("pattern", ["A", "ABBBBBBBBBBBB", "AABAABAABAABAAB", "ACBBACABCCB"])
def test_layers_of_several_kinds_are_found_in_any_pattern(pattern, name):
    model = ModelStructure(patterned(pattern, name))
    assert (model.blocks.layers, model.blocks.opens, model.blocks.closes) == (len(pattern), True, True)
    assert [model.forward.steps[start - 1].node.outputs[0] for start in model.blocks.starts[2:]] == [
        f"out{at}" for at in range(len(pattern))
    ]
    assert model.kinds == ["".join(dict.fromkeys(pattern)).index(kind) for kind in pattern]


@pytest.mark.parametrize("pattern", ["ABBBBB", "ABABABABAB", "ACBBA"])
def test_the_bound_holds_for_every_split_of_such_layers(pattern):
    graph, job = patterned(pattern), {"train": True, "hardware": "a100"}
    found = shardsat.plan(graph, devices=2, pipeline=2, microbatches=4, interleave=1, **job)
    recipes = (f"pp=2,micro_batch=1,stages={first}/{len(pattern) - first}" for first in range(len(pattern) + 1))
    least = min(shardsat.estimate(graph, each, **job).cost for each in recipes)
    assert found.lower_bound <= found.cost <= least / 0.99 and found.searched.best_recipe.step_seconds <= least / 0.995


@pytest.mark.parametrize("order", [1, -1])
def test_the_batch_is_that_of_the_input_which_meets_a_weight(order):
    graph = shardsat.Graph()
    given = {name: graph.input(name, shape, "f32") for name, shape in [("x", [8, 64]), ("t", [1])][::order]}
    hidden = graph.op("matmul", given["x"], graph.parameter("w", [64, 64], "f32"))
    graph.output(graph.op("sum", graph.op("multiply", hidden, given["t"])))
    assert ModelStructure(graph).batch == 8
    assert shardsat.verify(shardsat.plan(graph, "dp=2", train=True, microbatches=4)).failure is None


def test_an_op_that_is_made_again_runs_its_gradient_once_wherever_blocks_end():
    graph = shardsat.load_model("llama3-8b", train=True, layers=1, batch=1, seq=4096)
    graph.names_number_layers = False
    auto, none = (shardsat.plan(graph, "1", train=True, gap=0, recompute=way) for way in ("auto", "none"))
    assert [op.op for op in auto.ops].count("attention_grad") == 1 and auto.cost <= none.cost
