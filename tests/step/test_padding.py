"""Padding changes the sizes that are priced, and no value."""

import math

import numpy as np
import pytest

import shardsat
from shardsat import Graph, Mesh, Notice
from shardsat.frontends import builtin
from shardsat.frontends.sizes import Sizes
from shardsat.planning.reopen import reopen
from shardsat.step.padding import Padding, padded
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of
from tests.support.problems import TOY

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")


def odd_llama(tied, train=True):
    shape = builtin.LlamaShape(2, 16, 32, 4, key_heads=2, vocabulary=25, tied=tied)
    return builtin.llama(shape, "odd", Sizes.checked(6, 8, 2, "f64", train))


@pytest.mark.parametrize("backend", ["simulate", "jax"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_padded_step_gives_the_models_own_loss_and_gradients(tied, backend):
    graph = odd_llama(tied)
    with pytest.warns(Notice, match="padded to divide"):
        plan = shardsat.estimate(graph, "dp=3,tp=2,zero=3", train=True, hardware=TOY)
    assert str(plan.tensors["model.embed_tokens.weight"]).count("p") == 2
    arrays = arrays_for(graph)
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, backend, dtype="f64").outputs, 1e-6)
    assert shardsat.verify(shardsat.Plan.from_json(plan.to_json())).failure is None


def test_logits_come_back_without_the_added_classes():
    graph = odd_llama(tied=True, train=False)
    plan, arrays = plan_of(graph, "tp=2", pad=True, pins={"logits": "[-, -, tp]"}), arrays_for(graph)
    assert_unsharded_results(plan, arrays, shardsat.run(plan, arrays, dtype="f64").outputs)


def test_zero_runs_on_96_devices_and_holds_the_largest_shard():
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=96)
    plan = shardsat.estimate(graph, "dp=96,zero=3", train=True)
    least = sum(
        min(2 * tensor.elements // size * math.ceil(size / 96) for size in tensor.shape)
        for tensor in map(graph.types.get, graph.parameters)
    )
    assert plan.memory["weights"] == least
    assert shardsat.plan(graph, "96", train=True, objective="memory", gap=0.1).memory["weights"] > 10 * least


def test_what_divides_is_left_alone_and_so_is_a_dim_whose_added_entries_would_count():
    assert padded(shardsat.load_model("llama3-8b", train=True, layers=1), Mesh("64x8"))[1] == {}
    assert padded(shardsat.load_model("gpt2", train=True, layers=1), Mesh("8x8"))[1] == {
        "transformer.wte.weight": [Padding(0, 50_257, 50_304)]
    }
    graph = Graph()
    table = graph.parameter("table", [25, 8])
    graph.output(graph.op("embedding", graph.input("ids", [4], "i64"), table), graph.op("softmax", table, axis=0))
    assert padded(graph, Mesh("2"))[1] == {}


def test_an_export_pads_each_weight_to_the_shape_that_its_layout_is_for():
    plan, names = shardsat.estimate(graph := odd_llama(True), "dp=3,tp=2,zero=3", train=True), {}
    with pytest.warns(Notice, match="for padded shapes"):
        exec(shardsat.export(plan, "jax", "python"), names)
    shapes = reopen(plan).problem.schedule.program.types
    assert names["PADDING"]
    for name, weight in arrays_for(graph).items():
        longer = np.asarray(names["padded"](name, weight))
        assert longer.shape == shapes[name].shape
        np.testing.assert_allclose(longer[longer != 0], weight[weight != 0], rtol=1e-6)
