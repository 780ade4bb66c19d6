"""Published figures: pinned to the published layouts the cost is the formula, and unpinned it never rises.

Megatron-LM: arXiv 1909.08053. Sequence parallelism and activation memory: arXiv 2205.05198. ZeRO: arXiv 1910.02054.
"""

from collections import Counter

import pytest

import shardsat
from shardsat import Graph, Layout

BATCH, SEQ, HIDDEN, HEADS, DEVICES = 1, 2048, 12288, 96, 8
SBH = SEQ * BATCH * HIDDEN


def transformer_layer():
    """As the papers have it: attention spelled out, and dropout with one-byte masks."""
    graph = Graph()
    width = HIDDEN // HEADS

    def product(equation, x, weight, shape, name):
        return graph.op("einsum", x, graph.parameter(weight, shape), equation=equation, name=name)

    def dropout(x, name):
        mask = graph.op("random_mask", shape=graph.types[x].shape, keep=0.9, name=f"{name}.mask")
        return graph.op("masked", x, mask, name=name)

    x = graph.input("x", [BATCH, SEQ, HIDDEN], requires_grad=True)
    normed = graph.op("layer_norm", x, name="normed.1")
    q, k, v = (product("bsh,had->bsad", normed, f"w_{n}", [HIDDEN, HEADS, width], f"heads.{n}") for n in "qkv")
    scores = graph.op("einsum", q, k, equation="bsad,btad->bast", name="square.scores")
    weights = dropout(graph.op("softmax", scores, name="square.softmax"), "square.dropped")
    context = graph.op("einsum", weights, v, equation="bast,btad->bsad", name="heads.context")
    attended = product("bsad,adh->bsh", context, "w_out", [HEADS, width, HIDDEN], "stream.attended")
    x = graph.op("add", x, dropout(attended, "stream.dropped.1"), name="stream.middle")
    wide = product("bsh,hf->bsf", graph.op("layer_norm", x, name="normed.2"), "w_up", [HIDDEN, 4 * HIDDEN], "wide.up")
    down = product(
        "bsf,fh->bsh", graph.op("gelu", wide, name="wide.active"), "w_down", [4 * HIDDEN, HIDDEN], "stream.down"
    )
    graph.output(graph.op("add", x, dropout(down, "stream.dropped.2"), name="stream.y"))
    return graph


def layer_pins(stream, saved_input):
    held = {
        "x": stream,
        "stream.*": stream,
        "normed.?": stream,
        "heads.*": "[-, -, tp, -]",
        "square.*": "[-, tp, -, -]",
        "wide.*": "[-, -, tp]",
        "w_[qkv]": "[-, tp, -]",
        "w_out": "[tp, -, -]",
        "w_up": "[-, tp]",
        "w_down": "[tp, -]",
    }
    pins = {f"{name}{role}": layout for role in ("", ":grad", ":saved") for name, layout in held.items()}
    return pins | {"normed.?:saved": saved_input}


def saved_bytes(plan):
    """What the backward pass keeps of the activations. The papers leave out the norms' statistics."""
    total = 0
    for name, tensor in plan.graph.types.items():
        layout = plan.tensors.get(f"{name}:saved")
        if layout and name not in plan.graph.parameters and tensor.rank > 2:
            total += tensor.nbytes // plan.mesh.pieces(layout.split_axes)
    return total


def counts(plan):
    return Counter((each.kind, each.phase) for each in plan.collectives)


def pinned_and_free(graph, mesh, pins, **options):
    """The pinned plan for each objective, after checking that freeing it under the same memory costs no more."""
    plans, options = [], {"costs": "peak"} | options
    for objective in ("bytes", "time"):
        pinned = shardsat.plan(graph, mesh, train=True, pins=pins, objective=objective, memory=None, gap=0, **options)
        limit = pinned.peak_memory_bytes
        free = shardsat.plan(graph, mesh, train=True, objective=objective, memory=limit, gap=0, **options)
        assert (pinned.status, free.status) == ("optimal", "optimal")
        assert free.cost <= pinned.cost
        plans.append(pinned)
    return plans


def test_megatron_has_two_all_reduces_each_way():
    for plan in pinned_and_free(transformer_layer(), "tp=8", layer_pins("[-, -, -]", "[-, -, -]")):
        assert counts(plan) == {("all_reduce", "forward"): 2, ("all_reduce", "backward"): 2}
        assert plan.bytes_sent == 352_321_536
        assert saved_bytes(plan) == 578_813_952


def test_sequence_parallelism_sends_the_same_bytes():
    for plan in pinned_and_free(transformer_layer(), "tp=8", layer_pins("[-, tp, -]", "[-, -, -]")):
        assert counts(plan) == {
            (kind, p): 2 for kind in ("all_gather", "reduce_scatter") for p in ("forward", "backward")
        }
        assert plan.bytes_sent == 352_321_536


def test_sequence_parallelism_saves_least_by_gathering_again():
    for plan in pinned_and_free(transformer_layer(), "tp=8", layer_pins("[-, tp, -]", "[-, tp, -]")):
        assert saved_bytes(plan) == 358_612_992
        assert counts(plan)["all_gather", "backward"] == 4
        assert plan.bytes_sent == 352_321_536 + 2 * (2 * SBH * 7 // 8)


def test_unsharded_activation_memory():
    plan = shardsat.plan(transformer_layer(), "1", train=True, costs="peak")
    assert saved_bytes(plan) == 2_868_903_936
    assert plan.memory["activations"] >= 2_868_903_936


PARAMETERS = 7_500_000_000


@pytest.mark.parametrize(
    ("weight", "gradient", "state", "resident", "elements_sent"),
    [
        ("[-, -]", "[-, -]", "[-, -]", 16 * PARAMETERS, 2),
        ("[-, -]", "[-, -] sum(dp)", "[dp, -]", 4 * PARAMETERS + 12 * PARAMETERS // 64, 2),
        ("[-, -]", "[dp, -]", "[dp, -]", 2 * PARAMETERS + 14 * PARAMETERS // 64, 2),
        ("[dp, -]", "[dp, -]", "[dp, -]", 16 * PARAMETERS // 64, 3),
    ],
    ids=["data-parallel", "zero-1", "zero-2", "zero-3"],
)
def test_zero_stages(weight, gradient, state, resident, elements_sent):
    graph = Graph()
    x = graph.input("h0", [2**20, 40_000], requires_grad=True)
    for layer, shape in enumerate([[40_000, 46_875], [40_000, 46_875]] * 2):
        x = graph.op("matmul", x, graph.parameter(f"w{layer}", shape), trans_y=layer % 2 == 1, name=f"h{layer + 1}")
    graph.output(x)
    pins = {"h*": "[dp, -]", "h*:grad": "[dp, -]", "h*:saved": "[dp, -]"}
    pins |= {"w*": weight, "w*:saved": weight, "w*:grad": gradient, "w*:optimizer": state}
    for plan in pinned_and_free(graph, "dp=64", pins):
        assert sum(plan.memory[part] for part in ("weights", "gradients", "optimizer")) == resident
        assert plan.bytes_sent == 2 * elements_sent * PARAMETERS * 63 // 64
        assert plan.tensors["w0:optimizer"] == Layout.parse(state)


@pytest.mark.parametrize(
    ("mesh", "sent"), [("x=1,y=4", 1.5), ("x=2,y=4", 1.75), ("x=2,y=8", 1.375), ("x=4,y=16", 0.84375)]
)
def test_weight_stationary_mlp(mesh, sent):
    """arXiv 2211.05102, with the ring factors kept: 2T(E(Y - 1) + F(X - 1)) / n elements, in units of TE."""
    tokens, width = 256, 4096
    graph = Graph()
    wide = graph.op(
        "matmul", graph.input("in", [tokens, width]), graph.parameter("up", [width, 4 * width]), name="wide"
    )
    active = graph.op("gelu", wide, name="active")
    graph.output(graph.op("matmul", active, graph.parameter("down", [4 * width, width]), name="out"))
    pins = {"up": "[x, y]", "down": "[y, x]", "in": "[-, x*y]", "out": "[-, x*y]", "wide": "[-, y*x]"}
    plan = shardsat.plan(graph, mesh, pins=pins, objective="bytes", co_shard=True, gap=0)
    assert plan.bytes_sent == sent * tokens * width * 2
