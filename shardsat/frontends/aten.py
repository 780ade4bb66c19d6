"""How each ATen op lowers to ours. Parameters have ATen's names, since exported calls may use them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from shardsat.errors import InputError
from shardsat.frontends.lowering import Lowerer, Ref

Lowering = Callable[..., Any]
Operand = Ref | float

LOWERINGS: dict[str, Lowering] = {}
_SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _renamed(name: str, ours: str) -> None:
    LOWERINGS[name] = lambda to, *operands: to.op(ours, *map(to.tensor, operands))


for _name in ("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos", "silu", "relu", "abs"):
    _renamed(_name, _name)
for _name in ("maximum", "minimum", "where", "matmul", "logical_and", "logical_or", "logical_not"):
    _renamed(_name, _name)
for _name, _ours in {
    "bmm": "matmul",
    "neg": "negative",
    "detach": "stop_gradient",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}.items():
    _renamed(_name, _ours)


@lowers("alias", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy", "type_as")
def _same_values(to: Lowerer, x: Ref, *_: Any, **__: Any) -> Ref:
    """Every result is cast to the dtype that torch gives it, so a conversion needs nothing more."""
    return x


@lowers("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(to: Lowerer, x: Ref, *_: Any) -> Ref:
    return to.reshape(x, to.expected.shape)


@lowers("expand")
def _expand(to: Lowerer, x: Ref, *_: Any) -> Ref:
    if math.prod(to.shape(x)) == to.expected.elements:
        return to.reshape(x, to.expected.shape)
    return to.op("expand", x, shape=to.expected.shape)


@lowers("repeat")
def _repeat(to: Lowerer, x: Ref, repeats: Sequence[int]) -> Ref:
    return to.op("tile", x, repeat_times=tuple(repeats))


@lowers("permute")
def _permute(to: Lowerer, x: Ref, dims: Sequence[int]) -> Ref:
    return to.transpose(x, [dim % len(dims) for dim in dims])


@lowers("transpose", "t")
def _transpose(to: Lowerer, x: Ref, dim0: int = 0, dim1: int = -1) -> Ref:
    perm = list(range(len(to.shape(x))))
    if perm:
        perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return to.transpose(x, perm)


@lowers("slice")
def _slice(to: Lowerer, x: Ref, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Ref:
    if step != 1:
        raise InputError(f"its step is {step}, and only 1 is supported. Reshape the dim and select from it.")
    if to.shape(x) == to.expected.shape:
        return x
    first, stop, _ = slice(start, end).indices(to.shape(x)[dim])
    return to.op("slice", x, axes=[dim], starts=[first], ends=[stop])


@lowers("select")
def _select(to: Lowerer, x: Ref, dim: int, index: int) -> Ref:
    index %= to.shape(x)[dim]
    return to.op("slice", x, axes=[dim], starts=[index], ends=[index + 1], decrease_axis=[dim])


@lowers("split", "split_with_sizes")
def _split(to: Lowerer, x: Ref, size: int | Sequence[int], dim: int = 0) -> list[Ref]:
    length = to.shape(x)[dim]
    sections = [min(size, length - start) for start in range(0, length, size)] if isinstance(size, int) else size
    return to.multi_op("split", x, sections=tuple(sections), axis=dim)


@lowers("chunk")
def _chunk(to: Lowerer, x: Ref, chunks: int, dim: int = 0) -> Any:
    return _split(to, x, -(-to.shape(x)[dim] // chunks), dim)


@lowers("cat")
def _cat(to: Lowerer, tensors: Sequence[Ref], dim: int = 0) -> Ref:
    return to.op("concat", *tensors, axis=dim)


@lowers("stack")
def _stack(to: Lowerer, tensors: Sequence[Ref], dim: int = 0) -> Ref:
    return to.op("stack", *tensors, axis=dim)


@lowers("pad")
def _pad(to: Lowerer, x: Ref, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Ref:
    if mode != "constant":
        raise InputError(f"its mode is {mode!r}. Pad with a constant.")
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return to.op("pad", x, paddings=[(0, 0)] * (len(to.shape(x)) - len(pairs)) + pairs, value=float(value or 0))


@lowers("arange")
def _arange(to: Lowerer, *bounds: float, **_: Any) -> Ref:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return to.op("arange", size=to.expected.elements, start=float(start), step=float(step), dtype=to.expected.dtype)


@lowers("add")
def _add(to: Lowerer, x: Ref, other: Operand, alpha: float = 1) -> Ref:
    return to.op("add", x, to.scale(other, alpha)) if isinstance(other, Ref) else to.scale(x, 1, other * alpha)


@lowers("sub")
def _sub(to: Lowerer, x: Ref, other: Operand, alpha: float = 1) -> Ref:
    return to.op("subtract", x, to.scale(other, alpha)) if isinstance(other, Ref) else to.scale(x, 1, -other * alpha)


@lowers("rsub")
def _rsub(to: Lowerer, x: Ref, other: float) -> Ref:
    return to.scale(x, -1, float(other))


@lowers("mul")
def _mul(to: Lowerer, x: Ref, other: Operand) -> Ref:
    return to.op("multiply", x, other) if isinstance(other, Ref) else to.scale(x, other)


@lowers("div")
def _div(to: Lowerer, x: Ref, other: Operand) -> Ref:
    return to.op("divide", x, to.tensor(other)) if isinstance(other, Ref) or not other else to.scale(x, 1 / other)


@lowers("pow")
def _pow(to: Lowerer, x: Operand, exponent: Operand) -> Ref:
    if isinstance(exponent, Ref) or not isinstance(x, Ref):
        raise InputError("its exponent is a tensor. Write it as exp(exponent * log(base)).")
    return to.op("pow", x, exponent=float(exponent))


@lowers("gelu")
def _gelu(to: Lowerer, x: Ref, approximate: str = "none") -> Ref:
    return to.op("gelu", x, approximate=approximate == "tanh")


def _reduction(name: str, ours: str) -> None:
    @lowers(name)
    def lowering(
        to: Lowerer, x: Ref, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Ref:
        return to.op(ours, to.cast(x, dtype) if dtype else x, axis=tuple(dim or ()), keepdim=keepdim)


for _name, _ours in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items():
    _reduction(_name, _ours)


@lowers("softmax")
def _softmax(to: Lowerer, x: Ref, dim: int, dtype: Any = None) -> Ref:
    return to.op("softmax", to.cast(x, to.expected.dtype), axis=dim)


@lowers("dropout")
def _dropout(to: Lowerer, x: Ref, p: float, train: bool) -> Ref:
    if not train or not p:
        return x
    mask = to.op("random_mask", shape=to.shape(x), keep=1.0 - p, seed=len(to.graph.nodes))
    return to.op("masked", x, mask, scale=1 / (1 - p) if p < 1 else 0.0)


def _product(to: Lowerer, x: Ref, weight: Ref, bias: Ref | None, trans_y: bool) -> Ref:
    rows = to.unflattened(x) if bias is None or len(to.shape(bias)) <= 1 else x
    product = to.op("matmul", rows, weight, trans_y=trans_y)
    return to.reshape(product if bias is None else to.op("add", product, bias), to.expected.shape)


@lowers("linear")
def _linear(to: Lowerer, x: Ref, weight: Ref, bias: Ref | None = None) -> Ref:
    return _product(to, x, weight, bias, trans_y=True)


@lowers("mm")
def _mm(to: Lowerer, x: Ref, weight: Ref) -> Ref:
    return _product(to, x, weight, None, trans_y=False)


@lowers("addmm")
def _addmm(to: Lowerer, bias: Ref, x: Ref, weight: Ref) -> Ref:
    return _product(to, x, weight, bias, trans_y=False)


@lowers("einsum")
def _einsum(to: Lowerer, equation: str, operands: Sequence[Ref], path: Any = None) -> Ref:
    return to.op("einsum", *operands, equation=equation)


@lowers("embedding")
def _embedding(to: Lowerer, weight: Ref, indices: Ref, padding_idx: int = -1) -> Ref:
    return to.op("embedding", indices, weight, padding_idx=padding_idx, zero_padding=False)


@lowers("layer_norm")
def _layer_norm(
    to: Lowerer,
    x: Ref,
    shape: Sequence[int],
    weight: Ref | None = None,
    bias: Ref | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Ref:
    weights = [to.reshape(each, [math.prod(shape)]) for each in (weight, bias) if weight and each]
    normed = to.op("layer_norm", x, *weights, begin_norm_axis=-len(shape), epsilon=eps)
    return to.op("add", normed, bias) if bias and not weight else normed


@lowers("scaled_dot_product_attention")
def _attention(
    to: Lowerer,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_mask: Ref | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Ref:
    if len(to.shape(query)) != 4:
        raise InputError(f"its query has rank {len(to.shape(query))}. Shape it [batch, heads, sequence, width].")
    operands = [to.transpose(each, _SWAP_HEADS_AND_SEQUENCE) for each in (query, key, value)]
    dropout = {"dropout": dropout_p, "seed": len(to.graph.nodes)} if dropout_p else {}
    output = to.op("flash_attention", *operands, *filter(None, [attn_mask]), causal=is_causal, scale=scale, **dropout)
    return to.transpose(output, _SWAP_HEADS_AND_SEQUENCE)


@lowers("cross_entropy_loss")
def _cross_entropy(
    to: Lowerer, logits: Ref, target: Ref, weight: Ref | None = None, reduction: int = 1, ignore_index: int = -100
) -> Ref:
    """`reduction` is 0 for none, 1 for the mean over the labels that count, and 2 for the sum."""
    if weight or len(to.shape(logits)) != 2 or len(to.shape(target)) != 1:
        raise InputError("only [examples, classes] logits with hard labels and no class weights are supported.")
    logits = to.unflattened(logits)
    labels = to.reshape(target, (*to.shape(logits)[:-1], 1))
    losses = to.multi_op("cross_entropy_with_softmax", logits, labels, ignore_index=ignore_index)[1]
    if reduction == 0:
        return to.reshape(losses, to.expected.shape)
    total = to.op("sum", losses)
    if reduction == 2:
        return total
    return to.op("divide", total, to.op("sum", to.op("not_equal", labels, to.tensor(ignore_index))))
