"""Paddle's ops as ours. Each lowering takes the operands by position and the attributes by name."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardsat.frontends.composites import layers, numbers, places
from shardsat.frontends.lowering import Lowerer, Ref, need

Ints = list[int]


class Operator(NamedTuple):
    lower: Callable[..., Any]
    """It returns one result, or a tuple of the first few. A result may be a list of tensors."""
    tensors: int | None
    """How many of the operands are tensors, where not all are. The rest arrive as lists of numbers."""


OPERATORS: dict[str, Operator] = {}


def _lowers(name: str, tensors: int | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[name] = Operator(lower, tensors)
        return lower

    return register


def _unary(op: str) -> Callable[..., Ref]:
    return lambda to, x: to.op(op, x)


def _binary(op: str) -> Callable[..., Ref]:
    return lambda to, x, y: to.elementwise(op, x, y)


def _reduction(op: str) -> Callable[..., Ref]:
    def lower(to: Lowerer, x: Ref, axis: Ints, *, keepdim: bool, dtype: str = "") -> Ref:
        x = to.cast(x, to.expected.dtype)
        return to.op(op, x, axis=tuple(axis or range(to.rank(x))), keepdim=keepdim) if to.rank(x) else x

    return lower


_UNARY = "exp log sqrt rsqrt sin cos tan tanh sigmoid silu relu abs erf log1p expm1 floor ceil sign logical_not"
_BINARY = "add subtract multiply divide floor_divide maximum minimum logical_and logical_or equal not_equal"
_ORDERS = "less_than less_equal greater_than greater_equal"
OPERATORS |= {name: Operator(_unary(name), None) for name in _UNARY.split()}
OPERATORS |= {name: Operator(_binary(name), None) for name in f"{_BINARY} {_ORDERS}".split()}
OPERATORS |= {name: Operator(_reduction(name), 1) for name in ("sum", "mean", "max", "min")}

_lowers("swish")(_unary("silu"))
_lowers("assign")(lambda to, x: x)
_lowers("share_data")(_unary("stop_gradient"))
_lowers("cast")(lambda to, x, *, dtype: x)
_lowers("square")(lambda to, x: numbers.power(to, x, 2))
_lowers("reciprocal")(lambda to, x: numbers.power(to, x, -1))
_lowers("pow")(lambda to, x, *, y: numbers.power(to, x, y))
_lowers("elementwise_pow")(lambda to, x, y: numbers.power(to, x, y))
_lowers("remainder")(lambda to, x, y: numbers.remainder(to, x, y, floored=True))
_lowers("gelu")(lambda to, x, *, approximate: to.op("gelu", x, approximate=approximate))
_lowers("elu")(lambda to, x, *, alpha: numbers.elu(to, x, alpha))
_lowers("relu6")(lambda to, x: numbers.clip(to, x, 0, 6, flat_at_bounds=True))
_lowers("clip", 1)(lambda to, x, least, most: numbers.clip(to, x, least[0], most[0], flat_at_bounds=True))
_lowers("where")(lambda to, condition, x, y: to.elementwise("where", condition, x, y))
_lowers("masked_fill")(lambda to, x, mask, value: to.elementwise("where", mask, to.cast(value, to.dtype(x)), x))
_lowers("softmax")(lambda to, x, *, axis: to.op("softmax", x, axis=axis))
_lowers("log_softmax")(lambda to, x, *, axis: numbers.log_softmax(to, x, axis))
_lowers("triu")(lambda to, x, *, diagonal: places.triangle(to, x, diagonal, upper=True))
_lowers("tril")(lambda to, x, *, diagonal: places.triangle(to, x, diagonal, upper=False))
_lowers("flip")(lambda to, x, *, axis: places.flip(to, x, axis))
_lowers("transpose")(lambda to, x, *, perm: to.transpose(x, perm))
_lowers("flatten")(lambda to, x, **span: to.op("flatten", x, **span))
_lowers("unsqueeze", 1)(lambda to, x, axis: to.op("unsqueeze", x, axis=axis))
_lowers("tile", 1)(lambda to, x, times: to.op("tile", x, repeat_times=times))
_lowers("expand", 1)(lambda to, x, shape: to.op("expand", x, shape=shape))
_lowers("concat", 1)(lambda to, parts, axis: to.op("concat", *parts, axis=axis[0]))
_lowers("stack")(lambda to, parts, *, axis: to.op("stack", *parts, axis=axis))
_lowers("split", 1)(lambda to, x, sections, axis: to.multi_op("split", x, sections=sections, axis=axis[0]))
_lowers("split_with_num", 1)(lambda to, x, axis, *, num: to.multi_op("split_with_num", x, num=num, axis=axis[0]))
_lowers("take_along_axis")(lambda to, x, index, *, axis: to.op("take_along_axis", x, index, axis=axis))
_lowers("gather", 2)(lambda to, x, index, axis: to.op("gather", x, index, axis=axis[0]))
_lowers("embedding")(lambda to, ids, table, **attrs: to.op("embedding", ids, table, **attrs))
_lowers("einsum")(lambda to, operands, *, equation: to.op("einsum", *operands, equation=equation))
_lowers("bmm")(lambda to, x, y: to.op("matmul", x, y))
_lowers("linear_v2")(
    lambda to, x, weight, bias, *, transpose_weight: layers.product(to, x, weight, bias, transpose_weight)
)
_lowers("full")(lambda to, *, shape, value, dtype: to.full(shape, value, to.expected.dtype))
_lowers("full_like", 1)(lambda to, x, value, *, dtype: to.full(to.shape(x), value[0], to.expected.dtype))
_lowers("full_with_tensor", 0)(lambda to, value, shape, *, dtype: to.full(shape, value[0], to.expected.dtype))


@_lowers("assign_value")
def _values(to: Lowerer, *_: Ref, shape: Ints, dtype: str, values: list[float]) -> Ref:
    return to.constant(np.reshape(values, shape), "constant", to.expected.dtype)


@_lowers("arange", 0)
def _arange(to: Lowerer, start: Ints, stop: Ints, step: Ints, *, dtype: str) -> Ref:
    size = math.ceil((stop[0] - start[0]) / step[0])
    return to.op("arange", size=size, start=start[0], step=step[0], dtype=to.expected.dtype)


@_lowers("scale")
def _scale(to: Lowerer, x: Ref, factor: Ref, *, bias: float, bias_after_scale: bool) -> Ref:
    if (known := to.known_number(factor)) is not None:
        return to.scale(x, known, bias if bias_after_scale else bias * known)
    scaled = to.elementwise("multiply", to.scale(x, 1, 0 if bias_after_scale else bias), to.reshape(factor, ()))
    return to.scale(scaled, 1, bias if bias_after_scale else 0)


@_lowers("leaky_relu")
def _leaky_relu(to: Lowerer, x: Ref, *, negative_slope: float) -> Ref:
    return to.op("where", to.elementwise("greater_than", x, 0), x, to.scale(x, negative_slope))


@_lowers("swiglu")
def _swiglu(to: Lowerer, x: Ref, y: Ref | None) -> Ref:
    gate, other = (x, y) if y else to.multi_op("split_with_num", x, num=2, axis=-1)
    return to.op("multiply", to.op("silu", gate), other)


@_lowers("matmul")
def _matmul(to: Lowerer, x: Ref, y: Ref, *, transpose_x: bool, transpose_y: bool) -> Ref:
    if transpose_x:
        return to.op("matmul", x, y, trans_x=True, trans_y=transpose_y)
    return layers.product(to, x, y, trans_y=transpose_y)


@_lowers("reshape", 1)
def _reshape(to: Lowerer, x: Ref, shape: Ints) -> Ref:
    sizes = [size or to.shape(x)[dim] for dim, size in enumerate(shape)]
    rest = math.prod(to.shape(x)) // abs(math.prod(sizes))
    return to.reshape(x, [rest if size == -1 else size for size in sizes])


@_lowers("squeeze", 1)
def _squeeze(to: Lowerer, x: Ref, axis: Ints) -> Ref:
    dims = {dim % to.rank(x) for dim in axis or range(to.rank(x))}
    return to.reshape(x, [size for dim, size in enumerate(to.shape(x)) if size > 1 or dim not in dims])


@_lowers("unbind")
def _unbind(to: Lowerer, x: Ref, *, axis: int) -> list[Ref]:
    return [_squeeze(to, each, [axis]) for each in to.multi_op("split_with_num", x, num=to.shape(x)[axis], axis=axis)]


@_lowers("slice", 1)
def _slice(to: Lowerer, x: Ref, starts: Ints, ends: Ints, *, axes: Ints, infer_flags: Ints, decrease_axis: Ints) -> Ref:
    x = _strided_slice(to, x, starts, ends, [1] * len(axes), axes=axes)
    return to.reshape(x, [size for dim, size in enumerate(to.shape(x)) if dim not in decrease_axis])


@_lowers("strided_slice", 1)
def _strided_slice(to: Lowerer, x: Ref, starts: Ints, ends: Ints, strides: Ints, *, axes: Ints) -> Ref:
    need(min(strides) > 0)
    for dim, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        x = places.take_range(to, x, dim, range(to.shape(x)[dim])[start:end:stride])
    return x


@_lowers("cumsum", 1)
def _cumsum(to: Lowerer, x: Ref, axis: Ints, *, flatten: bool, exclusive: bool, reverse: bool) -> Ref:
    need(not exclusive)
    return to.op("cumsum", x, axis=axis[0], flatten=flatten, reverse=reverse)


@_lowers("argmax", 1)
def _argmax(to: Lowerer, x: Ref, axis: Ints, *, keepdims: bool, flatten: bool, dtype: str) -> Ref:
    return to.op("argmax", x, axis=None if flatten else axis[0], keepdim=keepdims)


@_lowers("topk", 1)
def _top_k(to: Lowerer, x: Ref, count: Ints, *, axis: int, largest: bool, sorted: bool) -> tuple[Ref, ...]:
    return tuple(places.top_k(to, x, count[0], axis, largest))


@_lowers("dropout", 2)
def _dropout(
    to: Lowerer, x: Ref, _: Ref | None, share: list[float], *, is_test: bool, mode: str, seed: int, fix_seed: bool
) -> Ref:
    keep, scales_in_training = 1 - share[0], mode == "upscale_in_train"
    if is_test or keep == 1:
        return x if scales_in_training else to.scale(x, keep)
    mask = to.op("random_mask", shape=to.shape(x), keep=keep, seed=len(to.graph.nodes))
    return to.op("masked", x, mask, scale=1 / keep if scales_in_training and keep else 1.0)


@_lowers("layer_norm")
def _layer_norm(to: Lowerer, x: Ref, weight: Ref | None, bias: Ref | None, **attrs: Any) -> Ref:
    if bias and not weight:
        weight = to.full(to.shape(bias), 1, to.dtype(bias))
    return to.op("layer_norm", x, *filter(None, (weight, bias)), **attrs)


@_lowers("batch_norm")
def _batch_norm(
    to: Lowerer, x: Ref, mean: Ref, variance: Ref, weight: Ref | None, bias: Ref | None, *, is_test: bool,
    momentum: float, epsilon: float, data_format: str, use_global_stats: bool, trainable_statistics: bool,
) -> Ref:  # fmt: skip
    need(data_format.startswith("NC"))
    return layers.batch_norm(to, x, weight, bias, epsilon, (mean, variance) if is_test else ())[0]


def _pads(paddings: Ints, algorithm: str) -> list[tuple[int, int]]:
    need(algorithm != "SAME")
    if algorithm == "VALID":
        return [(0, 0)] * 2
    return [(each, each) for each in paddings] if len(paddings) == 2 else [tuple(paddings[:2]), tuple(paddings[2:])]  # type: ignore[list-item]


@_lowers("conv2d")
@_lowers("depthwise_conv2d")
def _convolution(
    to: Lowerer, x: Ref, weight: Ref, *, strides: Ints, paddings: Ints, padding_algorithm: str, dilations: Ints,
    groups: int, data_format: str,
) -> Ref:  # fmt: skip
    need(data_format == "NCHW")
    return layers.convolution(to, x, weight, strides, _pads(paddings, padding_algorithm), dilations, groups)


@_lowers("pool2d", 1)
def _pooling(
    to: Lowerer, x: Ref, window: Sequence[int], *, strides: Sequence[int], paddings: Ints, ceil_mode: bool,
    exclusive: bool, data_format: str, pooling_type: str, global_pooling: bool, adaptive: bool, padding_algorithm: str,
) -> Ref:  # fmt: skip
    need(data_format == "NCHW" and not ceil_mode)
    if global_pooling or (adaptive and max(window) == 1):
        return to.op("mean" if pooling_type == "avg" else "max", x, axis=(2, 3), keepdim=True)
    if adaptive:  # The window is then the result's size.
        need(not np.remainder(to.shape(x)[2:], window).any())
        window = strides = np.floor_divide(to.shape(x)[2:], window).tolist()
    pads = _pads(paddings, padding_algorithm)
    return layers.pooling(to, x, pooling_type == "avg", window, strides, pads, counts_padding=not exclusive)


@_lowers("flash_attn")
def _attention(
    to: Lowerer, query: Ref, key: Ref, value: Ref, _: Ref | None, mask: Ref | None, *, dropout: float, causal: bool,
    return_softmax: bool, is_test: bool, rng_name: str,
) -> Ref:  # fmt: skip
    dropping = {"dropout": dropout, "seed": len(to.graph.nodes)} if dropout and not is_test else {}
    return to.op("flash_attention", query, key, value, *filter(None, [mask]), causal=causal, **dropping)


@_lowers("cross_entropy_with_softmax")
def _cross_entropy(
    to: Lowerer, logits: Ref, labels: Ref, *, use_softmax: bool, numeric_stable_mode: bool, **attrs: Any
) -> tuple[Ref, ...]:
    need(use_softmax)
    return tuple(to.multi_op("cross_entropy_with_softmax", logits, labels, **attrs))


ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "full": lambda *, value, **_: value,
    "full_int_array": lambda *, value, **_: value,
    "assign_value": lambda *_, values, **__: values,
    "assign": lambda x: x,
    "cast": lambda x, **_: x,
    "reshape": lambda x, _: x,
    "stack": lambda parts, *, axis: np.stack(parts, axis),
    "concat": lambda parts, axis: np.concatenate(parts, axis.item()),
    "slice": lambda x, starts, ends, *, axes, **_: x[
        tuple(
            slice(starts[axes.index(dim)], ends[axes.index(dim)]) if dim in axes else slice(None)
            for dim in range(x.ndim)
        )
    ],
    "scale": lambda x, factor, *, bias, bias_after_scale: x * factor + bias * (1 if bias_after_scale else factor),
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "floor_divide": np.floor_divide,
}
"""For small operands that are all known. The result takes the shape and the dtype that the program declares."""
