"""The measured cost model: its forms, against a second writing of them and against published figures."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, Hardware, Layout, Mesh, Notice
from shardsat.cost.hardware import PRESETS
from shardsat.cost.measured import BUCKET_BYTES, MeasuredCosts
from shardsat.cost.model import Packing
from shardsat.cost.routes import Cargo, Router
from shardsat.sharding.moves import Collective
from shardsat.sharding.tensor import TensorType
from shardsat.tasks.strategies import lone_node
from tests.oracles import measured

H100 = Hardware.load("h100")
GIB = 2**30


def seconds(collective, mesh, axes, size, hardware=H100, **packing):
    costs = MeasuredCosts(Mesh(mesh), hardware)
    return costs.traffic(Collective(collective), tuple(axes), size, Packing(**packing)).nanoseconds / 1e9


@given(st.lists(st.sampled_from([2, 3, 4, 6, 8]), min_size=1, max_size=3), st.integers(0, 32), st.data())
def test_every_collective_takes_what_the_manual_says(sizes, power, data):
    mesh, kind = Mesh(sizes), data.draw(st.sampled_from(list(Collective)[1:]))
    axes = data.draw(st.lists(st.sampled_from(mesh.names), min_size=1, unique=True))
    wanted = measured.collective_seconds(kind.value, axes, 2**power, mesh, H100)
    assert seconds(kind, mesh, axes, 2**power) == pytest.approx(wanted, abs=1.1e-9)


@pytest.mark.parametrize(("per_node", "published"), [(1, 49), (2, 98), (4, 196), (8, 321)])
def test_a_ring_across_nodes_gets_the_ports_of_all_its_devices(per_node, published):
    """Bus bandwidths in GB/s, measured on ten H100 nodes."""
    devices = 10 * per_node
    time = seconds("reduce_scatter", {"a": 10, "b": 8 // per_node, "c": per_node}, "ac", 16 * GIB)
    assert 16 * GIB * (devices - 1) / devices / time / 1e9 == pytest.approx(published, rel=0.06)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_reduce", "all_to_all"])
def test_the_spelling_of_the_mesh_does_not_matter(collective):
    assert seconds(collective, "a=64", "a", 2**24) == seconds(collective, "a=8,b=8", "ab", 2**24)
    assert seconds(collective, "a=8,b=8", "a", 2**24) == seconds(collective, "a=2,c=4,b=8", "ca", 2**24)


def test_a_large_collective_over_several_axes_is_one_hop():
    router, cargo = Router(MeasuredCosts(Mesh("a=8,b=8"), H100), by_bytes=False), Cargo(TensorType((2**30,), "f32"))
    for ends, kind in ((("[a*b]", "[-]"), "all_gather"), (("[-] sum(a, b)", "[b*a]"), "reduce_scatter")):
        assert [hop.collective for hop in router.route(cargo, *map(Layout.parse, ends)).hops] == [kind]


def test_an_all_to_all_pools_nothing_and_a_group_that_straddles_nodes_crosses_the_network():
    assert seconds("all_to_all", "a=64", "a", GIB) > 5 * seconds("reduce_scatter", "a=64", "a", GIB)
    assert seconds("all_reduce", "a=4,b=6", "b", GIB) > 3 * seconds("all_reduce", "a=4,b=8", "b", GIB)


def test_a_token_crosses_the_network_once_for_each_node_that_has_an_expert_of_its():
    plain, once = (seconds("all_to_all", "a=32", "a", GIB, **each) for each in ({}, {"routes": 8, "experts": 256}))
    nodes_reached = 4 * (1 - math.comb(192, 8) / math.comb(256, 8))
    assert once / plain == pytest.approx(nodes_reached / 8, rel=0.01)


def test_small_collectives_take_logarithmic_time_and_weights_share_a_buckets_latency():
    few, many = (seconds("all_reduce", [nodes, 8], ["m0", "m1"], 64) for nodes in (16, 1024))
    assert few < many < 2.5 * few
    whole = seconds("all_reduce", "a=64", "a", BUCKET_BYTES)
    assert 1024 * seconds("all_reduce", "a=64", "a", BUCKET_BYTES // 1024, bucketed=True) == pytest.approx(
        whole, rel=0.01
    )
    assert seconds("all_reduce", "a=64", "a", GIB, bucketed=True) == seconds("all_reduce", "a=64", "a", GIB)


@pytest.mark.parametrize(
    ("mesh", "axes", "links"), [("a=4", "a", 3), ("a=4,b=4,c=4", "a", 2), ("a=4,b=4,c=4", "abc", 6)]
)
def test_a_torus_that_wraps_uses_both_directions_and_all_the_axes_that_a_group_reaches(mesh, axes, links):
    tpu = replace(Hardware.load("tpu-v5p"), node_efficiency=1, node_ramp=0)
    devices = Mesh(mesh).pieces(axes)
    rate = 8 * GIB * (devices - 1) / devices / seconds("reduce_scatter", mesh, axes, 8 * GIB, tpu)
    assert rate == pytest.approx(links * tpu.node_bandwidth, rel=0.01)


def op_seconds(op, shapes, layouts=None, mesh="1", hardware=H100, **attrs):
    signature = lone_node(op, shapes, ["bf16"] * len(shapes), attrs).signature
    whole = [Layout.replicated(each.rank) for each in signature.operands + signature.results]
    return (
        MeasuredCosts(Mesh(mesh), hardware).strategy(signature, tuple(map(Layout.parse, layouts or whole))).nanoseconds
        / 1e9
    )


def test_a_kernel_has_a_launch_an_efficiency_and_a_sustained_share():
    short_run = replace(H100, sustained_share=1)
    computing, moving = 2 * 8192**3 / 0.8 / 989e12, 6 * 8192**2 / 0.84 / 3.35e12
    product = op_seconds("matmul", [[8192] * 2] * 2, hardware=short_run)
    assert product == pytest.approx(3.4e-6 + computing + moving / 4, abs=1e-9)
    moving = 2**30 / 0.84 / 3.35e12
    assert op_seconds("relu", [[2**28]], hardware=short_run) == pytest.approx(3.4e-6 + moving, rel=1e-3)
    assert op_seconds("relu", [[2**28]]) == pytest.approx(3.4e-6 + moving / H100.sustained_share, rel=1e-3)
    assert op_seconds("transpose", [[8192] * 2]) == 0


@pytest.mark.parametrize(("window", "pieces"), [(None, 1), (None, 4), (16, 1), (16, 4), (40, 2), (100, 1)])
def test_attention_counts_the_scores_that_each_device_needs(window, pieces):
    plain = replace(H100, flops=1e6, attention_latency=0, attention_ramp=0, attention_efficiency=1, sustained_share=1)
    split, whole = "[-, a, -, -]", "[-, -, -, -]"
    layouts = [split, whole, whole, split, "[-, -, a]"]
    time = op_seconds("flash_attention", [[1, 64, 1, 8]] * 3, layouts, {"a": pieces}, plain, causal=True, window=window)
    assert time * 1e6 / (4 * 8) == pytest.approx(measured.scores_needed(64, 64, window, pieces))


def lone_relu():
    graph = Graph()
    graph.output(graph.op("relu", graph.input("x", [8])))
    return graph


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_says_if_it_was_not_measured_and_leaves_a_reserve(name, recwarn):
    plan = shardsat.plan(lone_relu(), "2", hardware=name)
    notes = [str(each.message) for each in recwarn if each.category is Notice]
    assert any("not measured" in note for note in notes) == (name not in ("a100", "a100-40", "h100", "h200", "b200"))
    assert Hardware.from_json(plan.hardware.to_json()) == PRESETS[name]
    assert plan.options.memory == pytest.approx((1 - plan.hardware.reserved_share) * plan.hardware.memory_bytes)
    assert plan.options.memory < 0.99 * plan.hardware.memory_bytes


def test_a_given_limit_is_taken_as_it_is_and_peak_costs_keep_their_capacities():
    assert shardsat.plan(lone_relu(), "2", memory="80GiB").options.memory == 80 * GIB
    smaller = Hardware.from_json({"base": "h100", "memory_bytes": "40GiB"})
    limits = [
        shardsat.plan(lone_relu(), "2", hardware=each, costs="peak").options.memory for each in ("h100", H100, smaller)
    ]
    assert limits == [80 * 10**9, 80 * 10**9, 40 * GIB]


def test_a_hardware_file_with_only_the_first_keys_loads_and_is_not_called_measured():
    hardware = Hardware.from_json(dict(list(H100.to_json().items())[:9]))
    assert (hardware.flops, hardware.measured) == (989e12, False)
    assert not Hardware.from_json({"base": "h100", "flops": 1e15}).measured
    assert Hardware.from_json({"base": "h100", "network_bandwidth": 1e10}).measured
