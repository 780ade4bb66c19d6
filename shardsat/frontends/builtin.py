"""Models that need no framework. Their parameters have the names and shapes that Hugging Face gives them."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from shardsat.base.errors import InputError, Notice, whole_number
from shardsat.frontends.sizes import DEFAULT_SEQ, Sizes
from shardsat.graph.graph import Graph


class LlamaShape(NamedTuple):
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    key_heads: int = 8
    vocabulary: int = 128_256
    positions: int = 8192
    rope_theta: float = 500_000.0
    tied: bool = False
    flash: bool = True
    """Whether attention is one kernel. If not, its scores are a tensor."""
    fused_norm: bool = True
    """Whether a norm is one op. If not, it is spelled out, in 32 bits."""
    experts: int = 1
    """With more than one, each token goes through `routes` of them."""
    routes: int = 2


class Gpt2Shape(NamedTuple):
    layers: int = 12
    hidden: int = 768
    heads: int = 12
    vocabulary: int = 50_257
    positions: int = 1024
    dropout: bool = True
    feed_forward: int | None = None
    """By default four times `hidden`."""
    flash: bool = True
    joined_qkv: bool = True
    """Whether one weight makes the queries, keys and values, so that it cannot be split by heads."""


Shape = TypeVar("Shape", LlamaShape, Gpt2Shape)
_DROPOUT = 0.1
_RMS_EPSILON = 1e-5
_QKV = ("query", "key", "value")


def resized(shape: Shape, dims: Mapping[str, int]) -> Shape:
    """With the sizes that `--dim` gave. A switch is 0 or 1."""
    known, changed = [name for name in shape._fields if name not in ("layers", "rope_theta")], dict[str, Any]()
    for name, size in dims.items():
        if name not in known:
            warnings.warn(f"dim {name!r} ignored: this model's sizes are {', '.join(known)}.", Notice, stacklevel=2)
        elif isinstance(getattr(shape, name), bool):
            changed[name] = bool(whole_number(size, name, least=0, most=1))
        else:
            changed[name] = whole_number(size, name)
    shape = shape._replace(**changed)
    if shape.hidden % shape.heads:
        raise InputError(f"the {shape.heads} heads do not divide hidden, {shape.hidden}. Change one with --dim.")
    return shape


def mlp(name: str, sizes: Sizes, hidden: int = 4096, feed_forward: int = 16_384) -> Graph:
    graph = Graph(name)
    x = graph.input("x", [sizes.batch, sizes.seq or DEFAULT_SEQ, hidden], sizes.dtype)
    for layer in range(sizes.layers or 1):
        up = graph.parameter(f"layers.{layer}.up.weight", [feed_forward, hidden], sizes.dtype)
        down = graph.parameter(f"layers.{layer}.down.weight", [hidden, feed_forward], sizes.dtype)
        x = graph.op("matmul", x, up, trans_y=True, name=f"block.{layer}.wide")
        x = graph.op("gelu", x, name=f"block.{layer}.active")
        x = graph.op("matmul", x, down, trans_y=True, name=f"block.{layer}.output")
    graph.output(x)
    return graph


def llama(shape: LlamaShape, name: str, sizes: Sizes) -> Graph:
    graph = Graph(name)
    seq, width = sizes.sequence(shape.positions), shape.hidden // shape.heads

    def linear(x: str, module: str, features: int, result: str) -> str:
        weight = graph.parameter(f"{module}.weight", [features, graph.types[x].shape[-1]], sizes.dtype)
        return graph.op("matmul", x, weight, trans_y=True, name=result)

    def norm(x: str, module: str, result: str) -> str:
        weight = graph.parameter(f"{module}.weight", [shape.hidden], sizes.dtype)
        if shape.fused_norm:
            return graph.op("rms_norm", x, weight, epsilon=_RMS_EPSILON, name=result)
        wide = graph.op("cast", x, dtype="f32") if graph.types[x].item_bytes < 4 else x
        mean_square = graph.op("mean", graph.op("pow", wide, exponent=2), axis=-1, keepdim=True)
        unit = graph.op("multiply", wide, graph.op("rsqrt", graph.op("scale", mean_square, bias=_RMS_EPSILON)))
        return graph.op(
            "multiply", unit if wide == x else graph.op("cast", unit, dtype=sizes.dtype), weight, name=result
        )

    def heads(x: str, module: str, count: int, result: str) -> str:
        flat = linear(x, module, count * width, result)
        return graph.op("reshape", flat, shape=[0, 0, count, width], name=f"{result}.heads")

    def feed_forward(x: str, module: str, block: str) -> str:
        gate = linear(x, f"{module}.gate_proj", shape.feed_forward, f"{block}.gate")
        gate = graph.op("silu", gate, name=f"{block}.active")
        up = linear(x, f"{module}.up_proj", shape.feed_forward, f"{block}.wide")
        gated = graph.op("multiply", gate, up, name=f"{block}.gated")
        return linear(gated, f"{module}.down_proj", shape.hidden, f"{block}.mlp_output")

    def mixture(x: str, module: str, block: str) -> str:
        """The gate and the other half have a dim of their own, so that tensor parallelism can split both."""
        scores = linear(x, f"{module}.gate", shape.experts, f"{block}.router")
        choice = graph.op("argsort", scores, descending=True, keep=shape.routes, name=f"{block}.choice")
        share = graph.op("take_along_axis", scores, choice, axis=-1, name=f"{block}.chosen")
        share = graph.op("softmax", share, name=f"{block}.share")
        count, hidden, wide = shape.experts, shape.hidden, shape.feed_forward
        up = graph.parameter(f"{module}.experts.gate_up_proj", [count, 2, wide, hidden], sizes.dtype)
        down = graph.parameter(f"{module}.experts.down_proj", [count, hidden, wide], sizes.dtype)
        return graph.op("experts", x, choice, share, up, down, name=f"{block}.mlp_output")

    ids = graph.input("input_ids", [sizes.batch, seq], "i64")
    table = graph.parameter("model.embed_tokens.weight", [shape.vocabulary, shape.hidden], sizes.dtype)
    x = graph.op("embedding", ids, table, name="embedded")
    tables = _rotary_tables(graph, seq, width, shape.rope_theta, sizes.dtype)
    for layer in range(sizes.layers or shape.layers):
        module, block = f"model.layers.{layer}", f"block.{layer}"
        normed = norm(x, f"{module}.input_layernorm", f"{block}.attention_input")
        query = heads(normed, f"{module}.self_attn.q_proj", shape.heads, f"{block}.query")
        key = heads(normed, f"{module}.self_attn.k_proj", shape.key_heads, f"{block}.key")
        value = heads(normed, f"{module}.self_attn.v_proj", shape.key_heads, f"{block}.value")
        query, key = (graph.op("rotary", each, *tables, name=f"{each}.rotated") for each in (query, key))
        context = _causal_attention(graph, query, key, value, block, shape.flash)
        attended = linear(context, f"{module}.self_attn.o_proj", shape.hidden, f"{block}.attention_output")
        x = graph.op("add", x, attended, name=f"{block}.residual")

        normed = norm(x, f"{module}.post_attention_layernorm", f"{block}.mlp_input")
        down = (mixture if shape.experts > 1 else feed_forward)(normed, f"{module}.mlp", block)
        x = graph.op("add", x, down, name=f"{block}.output")
    x = norm(x, "model.norm", "final")
    head = table if shape.tied else graph.parameter("lm_head.weight", graph.types[table].shape, sizes.dtype)
    logits = graph.op("matmul", x, head, trans_y=True, name="logits")
    graph.output(_loss(graph, logits) if sizes.train else logits)
    return graph


def gpt2(shape: Gpt2Shape, name: str, sizes: Sizes) -> Graph:
    graph = Graph(name)
    seq, hidden = sizes.sequence(shape.positions), shape.hidden

    def linear(x: str, module: str, features: int, result: str) -> str:
        weight = graph.parameter(f"{module}.weight", [graph.types[x].shape[-1], features], sizes.dtype)
        product = graph.op("matmul", x, weight, name=f"{result}.product")
        return graph.op("add", product, graph.parameter(f"{module}.bias", [features], sizes.dtype), name=result)

    def norm(x: str, module: str, result: str) -> str:
        weights = (graph.parameter(f"{module}.{part}", [hidden], sizes.dtype) for part in ("weight", "bias"))
        return graph.op("layer_norm", x, *weights, name=result)

    def dropout(x: str) -> str:
        if not sizes.train or not shape.dropout:
            return x
        keep = 1 - _DROPOUT
        mask = graph.op("random_mask", shape=graph.types[x].shape, keep=keep, seed=len(graph.nodes), name=f"{x}.mask")
        return graph.op("masked", x, mask, scale=1 / keep, name=f"{x}.dropped")

    ids = graph.input("input_ids", [sizes.batch, seq], "i64")
    table = graph.parameter("transformer.wte.weight", [shape.vocabulary, hidden], sizes.dtype)
    positions = graph.parameter("transformer.wpe.weight", [max(seq, shape.positions), hidden], sizes.dtype)
    placed = graph.op("embedding", graph.op("arange", size=seq, name="positions"), positions, name="placed")
    x = dropout(graph.op("add", graph.op("embedding", ids, table, name="tokens"), placed, name="embedded"))
    for layer in range(sizes.layers or shape.layers):
        module, block = f"transformer.h.{layer}", f"block.{layer}"
        normed = norm(x, f"{module}.ln_1", f"{block}.attention_input")
        names = [f"{block}.{part}" for part in _QKV]
        if shape.joined_qkv:
            fused = linear(normed, f"{module}.attn.c_attn", 3 * hidden, f"{block}.fused")
            graph.multi_op("split_with_num", [fused], {"num": 3, "axis": -1}, names)
        else:
            for part, result in zip(_QKV, names, strict=True):
                linear(normed, f"{module}.attn.{part}", hidden, result)
        query, key, value = (
            graph.op("reshape", part, shape=[0, 0, shape.heads, -1], name=f"{part}.heads") for part in names
        )
        context = _causal_attention(graph, query, key, value, block, shape.flash, dropout)
        attended = linear(context, f"{module}.attn.c_proj", hidden, f"{block}.attention_output")
        x = graph.op("add", x, dropout(attended), name=f"{block}.residual")

        wide = linear(
            norm(x, f"{module}.ln_2", f"{block}.mlp_input"),
            f"{module}.mlp.c_fc",
            shape.feed_forward or 4 * hidden,
            f"{block}.wide",
        )
        active = graph.op("gelu", wide, approximate=True, name=f"{block}.active")
        down = linear(active, f"{module}.mlp.c_proj", hidden, f"{block}.mlp_output")
        x = graph.op("add", x, dropout(down), name=f"{block}.output")
    logits = graph.op("matmul", norm(x, "transformer.ln_f", "final"), table, trans_y=True, name="logits")
    graph.output(_loss(graph, logits) if sizes.train else logits)
    return graph


def _rotary_tables(graph: Graph, seq: int, width: int, theta: float, dtype: str) -> list[str]:
    """cos and sin of position x theta^(-2i / width), shaped to broadcast over batch and heads."""
    exponents = graph.op("arange", size=width // 2, step=-2 * math.log(theta) / width, dtype="f32")
    positions = graph.op("arange", size=seq, dtype="f32", name="positions")
    angles = graph.op("einsum", positions, graph.op("exp", exponents), equation="s,i->si")
    angles = graph.op("unsqueeze", graph.op("tile", angles, repeat_times=[2]), axis=1, name="angles")
    return [graph.op("cast", graph.op(function, angles), dtype=dtype, name=function) for function in ("cos", "sin")]


def _causal_attention(
    graph: Graph, query: str, key: str, value: str, block: str, flash: bool, dropout: Callable[[str], str] = str
) -> str:
    """Only scores that are a tensor go through `dropout`: inside a kernel it changes no layout and no price."""
    if flash:
        context = graph.op("flash_attention", query, key, value, causal=True, name=f"{block}.context.heads")
        return graph.op("flatten", context, start_axis=2, name=f"{block}.context")
    (_, seq, groups, width), dtype = graph.types[key]
    if "causal" not in graph.types:
        places = graph.op("arange", size=seq)
        is_seen = graph.op("greater_equal", graph.op("unsqueeze", places, axis=1), places)
        seen, unseen = (graph.op("full", shape=(), value=each, dtype=dtype) for each in (0, -math.inf))
        graph.op("where", is_seen, seen, unseen, name="causal")
    query = graph.op("reshape", query, shape=[0, 0, groups, -1, width], name=f"{block}.query.groups")
    scores = graph.op("einsum", query, key, equation="bqgmd,bkgd->bgmqk", name=f"{block}.scores")
    scores = graph.op("scale", scores, scale=width**-0.5, name=f"{block}.scores.scaled")
    scores = graph.op("add", scores, "causal", name=f"{block}.scores.masked")
    weights = dropout(graph.op("softmax", scores, name=f"{block}.weights"))
    context = graph.op("einsum", weights, value, equation="bgmqk,bkgd->bqgmd", name=f"{block}.context.heads")
    return graph.op("flatten", context, start_axis=2, name=f"{block}.context")


def _loss(graph: Graph, logits: str) -> str:
    """Mean cross entropy, in 32 bits or more. `labels` holds each position's next token."""
    labels = graph.op("unsqueeze", graph.input("labels", graph.types[logits].shape[:-1], "i64"), axis=-1)
    if graph.types[logits].item_bytes < 4:
        logits = graph.op("cast", logits, dtype="f32", name="logits.f32")
    _, losses = graph.multi_op("cross_entropy_with_softmax", [logits, labels], names=["probabilities", "token_losses"])
    return graph.op("mean", losses, name="loss")


_SHAPES: dict[str, LlamaShape | Gpt2Shape] = {
    "gpt2": Gpt2Shape(),
    "llama3-8b": LlamaShape(32, 4096, 14_336, 32),
    "llama3-70b": LlamaShape(80, 8192, 28_672, 64),
    "llama3-405b": LlamaShape(126, 16_384, 53_248, 128, positions=131_072),
    "mixtral-8x7b": LlamaShape(32, 4096, 14_336, 32, vocabulary=32_000, positions=32_768, rope_theta=1e6, experts=8),
}
BUILT_IN = ("mlp", *_SHAPES)


def built_in(name: str, sizes: Sizes, dims: Mapping[str, int]) -> Graph:
    match _SHAPES.get(name):
        case LlamaShape() as shape:
            return llama(resized(shape, dims), name, sizes)
        case Gpt2Shape() as shape:
            return gpt2(resized(shape, dims), name, sizes)
        case _:
            return mlp(name, sizes)
