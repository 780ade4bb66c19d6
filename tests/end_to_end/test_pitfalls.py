"""Faults that users of other sharding systems have reported, each as a kind rather than as one sample."""

import math

import numpy as np
import pytest

import shardsat
from shardsat import Graph, InputError, Layout, Mesh
from shardsat.runtime.blocks import block_of, places
from tests.support.plans import plan_of


def chain(arrays, *ops):
    """Each op takes the result before it, and then any inputs that it names. The last result is `y`."""
    graph = Graph()
    for name, array in arrays.items():
        graph.input(name, np.shape(array), "i64" if name == "label" else "f64")
    x = next(iter(arrays))
    for index, (op, others, attrs) in enumerate(ops):
        x = graph.op(op, x, *others, name="y" if index == len(ops) - 1 else f"t{index}", **attrs)
    graph.output(x)
    return graph


def outcome(graph, arrays, mesh, pins):
    plan = plan_of(graph, mesh, pins=pins, gap=0)
    assert shardsat.verify(plan).failure is None
    return plan, shardsat.run(plan, arrays).outputs["y"]


def kinds(plan):
    return [each.kind for each in plan.collectives]


@pytest.mark.parametrize(("shape", "mean"), [((3, 4), 5.5), ((1, 4), 1.5), ((5, 2), 4.5)])
def test_a_mean_never_averages_uneven_shards(shape, mean):
    arrays = {"x": np.arange(math.prod(shape)).reshape(shape)}
    graph = chain(arrays, ("mean", [], {}))
    with pytest.raises(InputError, match=f"'x'.*size, {shape[0]}, does not divide among 2"):
        plan_of(graph, "a=2", pins={"x": "[a, -]"})
    assert outcome(graph, arrays, "a=2", {"x": "[-, a]"})[1] == mean


def test_flattening_cannot_make_uneven_rows_even():
    arrays = {"x": np.arange(12).reshape(6, 2)}
    graph = chain(arrays, ("reshape", [], {"shape": [12]}))
    with pytest.raises(InputError, match="6, does not divide among 4"):
        plan_of(graph, "a=4", pins={"x": "[a, -]"})
    plan, y = outcome(graph, arrays, "a=4", {"y": "[a]"})
    assert (y.tolist(), plan.ops[0].operands) == (list(range(12)), ("[-, -]",))


@pytest.mark.parametrize(("classes", "devices"), [(5, 2), (6, 2), (50257, 2), (250682, 8)])
def test_a_vocabulary_is_never_padded(classes, devices):
    graph = Graph()
    logits, label = graph.input("x", [1, classes], "f64"), graph.input("label", [1, 1], "i64")
    graph.output(graph.multi_op("cross_entropy_with_softmax", [logits, label], names=["p", "y"])[1])
    pins = {} if classes % devices else {"x": "[-, a]"}
    arrays = {"x": np.zeros((1, classes)), "label": [[classes - 1]]}
    assert outcome(graph, arrays, {"a": devices}, pins)[1] == pytest.approx(math.log(classes))


def test_a_bias_or_a_number_is_added_once():
    arrays = {"x": [[1, 2]], "w": [[3], [4]], "b": [10]}
    graph = chain(arrays, ("matmul", ["w"], {}), ("add", ["b"], {}))
    assert outcome(graph, arrays, "a=2", {"x": "[-, a]", "w": "[a, -]", "t0": "[-, -] sum(a)"})[1] == 21
    arrays = {"x": np.arange(10)}
    graph = chain(arrays, ("sum", [], {}), ("scale", [], {"bias": 10}))
    assert outcome(graph, arrays, "a=2", {"x": "[a]", "t0": "[] sum(a)"})[1] == 55


@pytest.mark.parametrize(
    ("terms", "op", "others", "expected"),
    [
        ([[3, 0], [0, 3]], "max", [], 3),
        ([[3], [3]], "minimum", ["two"], 2),
        ([[3], [-1]], "relu", [], 2),
        ([[3], [1]], "multiply", ["t0"], 16),
        ([[3], [1]], "sqrt", [], 2),
    ],
)
def test_a_nonlinear_op_reduces_first_and_pays_for_it(terms, op, others, expected):
    arrays = {"x": terms, "two": 2}
    graph = chain(arrays, ("sum", [], {"axis": 0}), (op, others, {}))
    plan, y = outcome(graph, arrays, "a=2", {"x": "[a, -]", "t0": "[-] sum(a)"})
    assert y == expected
    assert "t0" in [each.tensor for each in plan.collectives if each.bytes_sent]


@pytest.mark.parametrize(("layout", "moves"), [("[-, a]", True), ("[a, -]", False)])
def test_merging_dims_is_free_only_with_the_outer_one_split(layout, moves):
    arrays = {"x": np.arange(8).reshape(2, 4)}
    plan, y = outcome(chain(arrays, ("reshape", [], {"shape": [8]})), arrays, "a=2", {"x": layout, "y": "[a]"})
    assert (y.tolist(), bool(plan.collectives)) == (list(range(8)), moves)


def test_heads_split_no_further_than_there_are_heads():
    arrays = {"k": np.arange(32).reshape(4, 8)}
    graph = chain(arrays, ("reshape", [], {"shape": [4, 2, 4]}))
    with pytest.raises(InputError, match=r"'y'.*size, 2, does not divide among 4"):
        plan_of(graph, "a=4", pins={"y": "[-, a, -]"})
    plan, y = outcome(graph, arrays, "a=4", {"k": "[-, a]"})
    assert (y.ravel().tolist(), bool(plan.collectives)) == (list(range(32)), True)


def test_squeeze_keeps_a_dim_of_local_size_one_and_never_splits_a_real_one():
    arrays = {"x": np.arange(6).reshape(2, 3, 1)}
    plan, y = outcome(chain(arrays, ("squeeze", [], {})), arrays, "a=2", {"x": "[a, -, -]"})
    assert (y.shape, str(plan.tensors["y"]), kinds(plan)) == ((2, 3), "[a, -]", [])
    with pytest.raises(InputError, match="size, 1, does not divide"):
        plan_of(chain({"x": np.ones((1, 4))}, ("squeeze", [], {"axis": 0})), "a=2", pins={"x": "[a, -]"})


@pytest.mark.parametrize("target", ["dtensor", "jax", "paddle"])
def test_a_scalar_stays_replicated_and_passes_through_printing_and_export(target):
    arrays = {"x": [1, 2, 3, 4], "ten": 10}
    graph = chain(arrays, ("add", ["ten"], {}))
    plan, y = outcome(graph, arrays, "a=4", {"x": "[a]"})
    assert (y.tolist(), plan.tensors["ten"], kinds(plan)) == ([11, 12, 13, 14], Layout(()), [])
    assert "optimal" in shardsat.describe(plan)
    assert "'ten': " + ("PartitionSpec()" if target == "jax" else "[Replicate()]") in shardsat.export(
        plan, target, "python"
    )


def test_the_order_of_axes_on_a_dim_is_part_of_the_layout():
    mesh, arrays = Mesh(dp=2, tp=2), {"x": np.arange(4)}
    held = [block_of(arrays["x"], Layout.parse(text), mesh, places(mesh)[1]).item() for text in ("[tp*dp]", "[dp*tp]")]
    plan, y = outcome(chain(arrays, ("identity", [], {})), arrays, mesh, {"x": "[tp*dp]", "y": "[dp*tp]"})
    assert (held, y.tolist(), kinds(plan)) == ([2, 1], [0, 1, 2, 3], ["permute"])
    assert "'x': [_StridedShard(0, split_factor=2), Shard(0)]" in shardsat.export(plan, "dtensor", "python")


def test_a_tied_weight_is_stored_once_and_its_gradient_sums_both_uses():
    graph = Graph()
    table = graph.parameter("E", [8, 4], "f32")
    hidden = graph.op("embedding", graph.input("ids", [2], "i64"), table)
    graph.output(graph.op("matmul", hidden, table, trans_y=True, name="y"))
    plan = plan_of(graph, "a=2", train=True, pins={"E": "[a, -]"})
    weights, ids = np.arange(32.0).reshape(8, 4), [1, 6]
    expected = np.tile(weights[ids].sum(0), (8, 1))
    expected[ids] += weights.sum(0)
    assert plan.memory["weights"] == 64
    np.testing.assert_array_equal(shardsat.run(plan, {"E": weights, "ids": ids}).outputs["E:grad"], expected)


def test_infeasible_comes_with_its_reason():
    graph = Graph()
    graph.output(graph.parameter("w", [280], "f32"))
    graph.input("unrelated", [], "i8")
    reason = plan_of(graph, "8x8", memory=17).reason
    assert (reason.conflict, reason.least_memory_bytes) == (["memory=17"], 140 + 1)
    assert (reason.largest_tensors[0].name, reason.largest_tensors[0].bytes) == ("w", 140)
    pins = {"w": "[-]", "unrelated": "[]"}
    assert plan_of(graph, "8x8", memory=200, pins=pins).reason.conflict == ["w=[-]", "memory=200"]


def test_wide_and_deep_graphs_end_with_a_plan_and_a_bound():
    wide = Graph()
    tables = [(wide.input(f"ids{n}", [64], "i64"), wide.parameter(f"table{n}", [4096, 64])) for n in range(24)]
    joined = wide.op("concat", *(wide.op("embedding", *pair) for pair in tables), axis=1)
    wide.output(wide.op("matmul", joined, wide.parameter("w", [24 * 64, 8])))
    for graph in (wide, shardsat.load_model("mlp", layers=200)):
        plan = shardsat.plan(graph, "8", train=True, memory=None)
        assert plan.lower_bound <= plan.cost
        assert (plan.status == "optimal") == (plan.lower_bound == plan.cost)
        assert shardsat.plan(graph, "8", train=True, memory=None, time_limit=0).status != "infeasible"
