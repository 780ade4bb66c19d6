"""Moves, compute time, memory and hardware."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, Hardware, InputError, Layout, Mesh
from shardsat.base.deadline import Deadline
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Cargo, Router
from shardsat.sharding.tensor import TensorType
from tests.oracles import costs
from tests.support.problems import TOY

SIZE = 2**28
TENSOR = TensorType((8192, 8192), "f32")


def route(before, after, mesh="dp=4,tp=8", hardware="h100"):
    router = Router(PeakCosts(Mesh(mesh), Hardware.load(hardware)), by_bytes=False)
    return [
        hop
        for hop in router.route(Cargo(TENSOR), Layout.parse(before), Layout.parse(after)).hops
        if hop.collective != "slice"
    ]


@pytest.mark.parametrize(
    ("before", "after", "kind", "steps", "sent"),
    [
        ("[tp, -]", "[-, -]", "all_gather", 7, SIZE * 7 // 8),
        ("[-, -] sum(tp)", "[tp, -]", "reduce_scatter", 7, SIZE * 7 // 8),
        ("[-, -] max(tp)", "[-, -]", "all_reduce", 14, 2 * SIZE * 7 // 8),
        ("[tp, -]", "[-, tp]", "all_to_all", 7, SIZE // 8 * 7 // 8),
    ],
)
def test_ring_formulas(before, after, kind, steps, sent):
    for mesh, latency, bandwidth in (("tp=8", 1000, 450), ("tp=8,inner=1", 1000, 450), ("tp=8,inner=3", 5000, 50)):
        (hop,) = route(before, after, mesh)
        assert (hop.collective, hop.traffic) == (kind, (steps * latency + -(-sent // bandwidth), sent))


def test_an_all_to_all_on_a_torus_takes_a_quarter_of_an_all_gather():
    (gather,), (exchange,) = (route("[x, -]", after, "x=16", "tpu-v5p") for after in ("[-, -]", "[-, x]"))
    assert exchange.traffic.nanoseconds - 15_000 == pytest.approx((gather.traffic.nanoseconds - 15_000) / 4, abs=1)


def test_slicing_is_free_and_changing_the_order_of_axes_is_not():
    assert route("[-, -]", "[dp*tp, -]") == []
    assert [hop.collective for hop in route("[dp*tp, -]", "[tp*dp, -]")] == ["permute"]


def test_swapping_unequal_axes_gathers_nothing():
    hops = route("[dp, tp]", "[tp, dp]")
    assert {hop.collective for hop in hops} <= {"all_to_all", "permute"}
    assert sum(hop.traffic.bytes_sent for hop in hops) < 3 * SIZE // 32


def test_a_two_level_all_reduce_crosses_the_network_with_a_shard():
    hops = [(hop.collective, hop.axes) for hop in route("[-, -] sum(dp, tp)", "[-, -]")]
    assert hops == [("reduce_scatter", ("tp",)), ("all_reduce", ("dp",)), ("all_gather", ("tp",))]


@given(
    st.lists(st.sampled_from([1, 3, 4, 8, 12]), max_size=3), st.sampled_from(["2x2", "2x3", "4x2", "2x2x2"]), st.data()
)
def test_every_move_is_the_cheapest(shape, mesh, data):
    tensor, mesh, by_bytes = TensorType(tuple(shape), "f32"), Mesh(mesh), data.draw(st.booleans())
    layouts = costs.layouts(tensor.shape, mesh, True, ("sum", "max"))
    source = data.draw(st.sampled_from(layouts))
    table = Router(PeakCosts(mesh, TOY), by_bytes).table(Cargo(tensor), [source], layouts, Deadline())
    found = {
        target: tuple(part[0, at] for part in table[1:]) for at, target in enumerate(layouts) if table.possible[0, at]
    }
    assert found == costs.moves_from(tensor, source, mesh, TOY, by_bytes)


def test_compute_time_is_the_slower_of_arithmetic_and_memory():
    graph = Graph()
    graph.output(graph.op("matmul", graph.input("x", [8192, 8192]), graph.parameter("w", [8192, 8192])))
    assert shardsat.plan(graph, "4", costs="peak").compute_seconds == pytest.approx(2 * 8192**3 / 4 / 989e12, abs=1e-9)
    graph = Graph()
    graph.output(graph.op("relu", graph.input("x", [8192, 8192])))
    assert shardsat.plan(graph, "4", costs="peak").compute_seconds == pytest.approx(
        2 * 2 * 8192**2 / 4 / 3.35e12, abs=1e-9
    )


def two_products(transposed):
    graph = Graph()
    x = graph.input("h0", [4096, 256], requires_grad=True)
    for layer in range(4):
        weight = graph.parameter(f"w{layer}", [256, 256])
        weight = graph.op("transpose", weight, name=f"view{layer}") if transposed else weight
        x = graph.op("matmul", x, weight, trans_y=not transposed, name=f"h{layer + 1}")
    graph.output(x)
    return graph


def test_a_view_holds_no_memory():
    plain, viewed = (shardsat.plan(two_products(flag), "1").peak_memory_bytes for flag in (False, True))
    assert plain == viewed == 2 * (4 * 256 * 256 + 3 * 4096 * 256)


def test_a_view_does_not_keep_a_gathered_weight_for_free():
    pins = {"h*": "[dp, -]", "h*:grad": "[dp, -]", "w*": "[dp, -]"}
    kept, again = (
        shardsat.plan(
            two_products(True), "dp=4", train=True, pins=pins | {"view*:saved": layout}, objective="memory", gap=0
        )
        for layout in ("[-, -]", "[-, dp]")
    )
    assert again.tensors["w0:saved"] == Layout.parse("[dp, -]")
    assert kept.peak_memory_bytes >= again.peak_memory_bytes + 2 * 256 * 256


def test_uses_in_one_pass_share_a_gather():
    graph = Graph()
    x = graph.input("x", [64, 4096])
    graph.output(*(graph.op("matmul", x, graph.parameter(f"w{n}", [4096, 4096]), name=f"y{n}") for n in "qkv"))
    plan = shardsat.plan(graph, "tp=4", pins={"x": "[tp, -]", "w?": "[-, tp]", "y?": "[-, tp]"})
    assert [(each.kind, each.tensor) for each in plan.collectives] == [("all_gather", "x")]


@pytest.mark.parametrize(
    ("dtype", "optimizer", "parts"),
    [("bf16", "adam", (2, 2, 12)), ("f32", "adam", (4, 4, 8)), ("bf16", "sgd", (2, 2, 0))],
)
def test_bytes_per_parameter(dtype, optimizer, parts):
    graph = Graph()
    graph.output(graph.op("sum", graph.parameter("w", [1000], dtype)))
    memory = shardsat.plan(graph, "1", train=True, optimizer=optimizer).memory
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == tuple(1000 * part for part in parts)


def test_a_hardware_file_may_build_on_a_preset(tmp_path):
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps({"base": "a100", "memory_bytes": "40 GiB", "network_bandwidth": 12.5e9}))
    hardware = Hardware.load(path)
    assert (hardware.flops, hardware.memory_bytes, hardware.network_bandwidth) == (312e12, 40 * 2**30, 12.5e9)
    assert Hardware.from_json(hardware.to_json()) == hardware


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"base": "h100", "flop": 1}, "Did you mean 'flops'"),
        ({"base": "h100", "flops": 0}, "flops is 0"),
        ({"base": "h100", "node_latency": -1}, "node_latency is -1"),
        ({"flops": 1e12}, "missing required field 'memory_bytes'"),
    ],
)
def test_bad_hardware(data, message):
    with pytest.raises(InputError, match=message):
        Hardware.from_json(data)
