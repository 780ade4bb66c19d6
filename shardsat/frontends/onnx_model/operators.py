"""How each ONNX operator lowers to our ops. Inference has already given the results' types."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import numpy_helper

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Ref, Unsupported, need
from shardsat.sharding.tensor import Shape, TensorType


class Operator(NamedTuple):
    to: Lowerer
    operands: Sequence[Ref | None]
    known: Sequence[np.ndarray | None]
    attrs: Mapping[str, Any]
    opset: int
    results: Sequence[TensorType]

    @property
    def x(self) -> Ref:
        return self.tensor(0)

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    def optional(self, position: int) -> Ref | None:
        return self.operands[position] if position < len(self.operands) else None

    def tensor(self, position: int) -> Ref:
        if (found := self.optional(position)) is None:
            raise Unsupported
        return found

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What older opsets give as an attribute and newer ones as an input, which must then be a constant."""
        if self.optional(position) is None:
            return self.attrs.get(name, default)
        if (value := self.known[position]) is None:
            raise Unsupported
        return value.tolist()

    def word(self, name: str, default: str) -> str:
        return str(self.attrs[name].decode()) if name in self.attrs else default


Lowering = Callable[[Operator], Any]

_SAME_NAME = "Abs Sqrt Exp Log Tanh Sigmoid Relu Erf Sin Cos Atan Floor Ceil Round Sign"
_ELEMENTWISE = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{"Neg": "negative", "Where": "where", "Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal"},
    **{"Less": "less_than", "Greater": "greater_than", "LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{"And": "logical_and", "Or": "logical_or", "Not": "logical_not", "Xor": "not_equal"},
}


def _elementwise(ours: str, at: Operator) -> Ref:
    return at.to.elementwise(ours, *map(at.tensor, range(len(at.operands))))


def _fold(ours: str, at: Operator) -> Ref:
    return functools.reduce(functools.partial(at.to.elementwise, ours), filter(None, at.operands))


def _divide(at: Operator) -> Ref:
    return (
        _elementwise("divide", at)
        if at.results[0].is_float
        else composites.truncated_quotient(at.to, at.x, at.tensor(1))
    )


def _reduce(ours: str, at: Operator) -> Ref:
    axes = at.setting("axes", 1, [])
    if not axes and at.attrs.get("noop_with_empty_axes"):
        return at.x
    return at.to.op(ours, at.x, axis=axes, keepdim=bool(at.attrs.get("keepdims", 1)))


def _argmax(sign: int, at: Operator) -> Ref:
    need(not at.attrs.get("select_last_index"))
    return at.to.reshape(at.to.op("argmax", at.to.scale(at.x, sign), axis=at.attrs.get("axis", 0)), at.shape)


def _softmax(log: bool, at: Operator) -> Ref:
    to, x, axis = at.to, at.x, at.attrs.get("axis", -1 if at.opset >= 13 else 1)
    if at.opset < 13:  # These take all the dims from the axis on as one.
        x, axis = to.reshape(x, (*at.shape[:axis], math.prod(at.shape[axis:]))), -1
    return to.reshape(composites.log_softmax(to, x, axis) if log else to.op("softmax", x, axis=axis), at.shape)


def _slice(at: Operator) -> Ref:
    x, starts = at.x, at.setting("starts", 1)
    axes, steps = at.setting("axes", 3, range(len(starts))), at.setting("steps", 4, [1] * len(starts))
    for dim, *bounds in zip(axes, starts, at.setting("ends", 2), steps, strict=True):
        x = composites.take_range(at.to, x, dim, range(at.to.shape(x)[dim])[slice(*bounds)])
    return x


def _pad(at: Operator) -> Ref:
    margins, rank = at.setting("pads", 1), len(at.shape)
    axes = [dim % rank for dim in at.setting("axes", 3, range(rank))]
    pads = dict(zip(axes, zip(margins[: len(axes)], margins[len(axes) :], strict=True), strict=True))
    value = np.reshape(at.setting("value", 2, 0), -1)[0].item()
    return composites.pad(
        at.to, at.x, [pads.get(dim, (0, 0)) for dim in range(rank)], value, at.word("mode", "constant")
    )


def _gather(ours: str, at: Operator) -> Ref:
    to, axis, index = at.to, at.attrs.get("axis", 0), at.known[1]
    size = to.shape(at.x)[axis]
    if ours == "gather" and index is not None and index.size == 1:
        return to.reshape(composites.take_range(to, at.x, axis, range(size)[index.item() :][:1]), at.shape)
    return to.op(ours, at.x, composites.wrapped(to, at.tensor(1), size), axis=axis)


def _by_tuples(at: Operator, batch_dims: int) -> tuple[Ref, Ref]:
    """The operand with the dims that the index tuples address as one, and the index into that."""
    to, (*batch, count), shape = at.to, at.to.shape(at.tensor(1)), at.to.shape(at.x)
    columns = [to.reshape(composites.take_range(to, at.tensor(1), -1, range(n, n + 1)), batch) for n in range(count)]
    indices = [*(composites.positions(to, batch, dim) for dim in range(batch_dims)), *columns]
    merged = to.reshape(at.x, (math.prod(shape[: len(indices)]), *shape[len(indices) :]))
    return merged, composites.joint_index(to, indices, shape[: len(indices)])


def _scatter_nd(at: Operator) -> Ref:
    need(at.word("reduction", "none") == "none")
    merged, index = _by_tuples(at, 0)
    return at.to.reshape(composites.overwrite(at.to, merged, at.tensor(2), index, 0, "scatter_add"), at.shape)


def _range(at: Operator) -> Ref:
    start, step = at.setting("start", 0), at.setting("delta", 2)
    return at.to.op("arange", size=at.shape[0], start=float(start), step=float(step), dtype=at.results[0].dtype)


def _constant_of_shape(at: Operator) -> Ref:
    value = numpy_helper.to_array(at.attrs["value"]).item() if "value" in at.attrs else 0
    return at.to.full(at.shape, value, at.results[0].dtype)


def _cumsum(at: Operator) -> Ref:
    axis = int(np.reshape(at.setting("axis", 1), -1)[0])
    total = at.to.op("cumsum", at.x, axis=axis, reverse=bool(at.attrs.get("reverse")))
    return at.to.op("subtract", total, at.x) if at.attrs.get("exclusive") else total


def _dropout(at: Operator) -> list[Ref]:
    share = at.setting("ratio", 1, 0.5) * bool(at.setting("training_mode", 2, False))
    mask = at.to.op("random_mask", shape=at.shape, keep=1.0 - share, seed=len(at.to.graph.nodes))
    return [at.to.op("masked", at.x, mask, scale=1 / (1 - share)) if share else at.x, mask]


def _gemm(at: Operator) -> Ref:
    to, bias = at.to, at.optional(2)
    x = to.transpose(at.x, (1, 0)) if at.attrs.get("transA") else at.x
    bias = bias and to.scale(bias, at.attrs.get("beta", 1))
    return composites.product(
        to, to.scale(x, at.attrs.get("alpha", 1)), at.tensor(1), bias, bool(at.attrs.get("transB"))
    )


def _layer_norm(ours: str, at: Operator) -> Ref:
    to, axis = at.to, at.attrs.get("axis", -1) % len(at.shape)
    need(ours == "layer_norm" or axis == len(at.shape) - 1)
    weights = [
        to.reshape(to.expand(each, at.shape[axis:]), [math.prod(at.shape[axis:])]) for each in at.operands[1:] if each
    ]
    begin = {"begin_norm_axis": axis} if ours == "layer_norm" else {}
    return to.op(ours, at.x, *weights, epsilon=at.attrs.get("epsilon", 1e-5), **begin)


def _batch_norm(at: Operator) -> Ref:
    need(not at.attrs.get("training_mode"))
    mean, variance = (composites.per_channel(at.to, at.tensor(position), at.x) for position in (3, 4))
    centred = at.to.op("subtract", at.x, mean)
    return composites.rescaled(at.to, centred, variance, at.attrs.get("epsilon", 1e-5), at.tensor(1), at.tensor(2))


def _windows(at: Operator, window: Sequence[int]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """Strides, pads and dilations. The pads after the image are those that the result's size calls for."""
    count, mode = len(window), at.word("auto_pad", "NOTSET")
    strides, dilations = at.attrs.get("strides", [1] * count), at.attrs.get("dilations", [1] * count)
    given, pads = at.attrs.get("pads", [0] * 2 * count), []
    for dim, (size, out) in enumerate(zip(at.to.shape(at.x)[2:], at.shape[2:], strict=True)):
        total = max(0, (out - 1) * strides[dim] + (window[dim] - 1) * dilations[dim] + 1 - size)
        before = (total + (mode == "SAME_LOWER")) // 2 if mode.startswith("SAME") else given[dim]
        pads.append((before, max(given[count + dim], total - before)))
    return strides, pads, dilations


def _convolution(transposed: bool, at: Operator) -> Ref:
    to, weight, bias, groups = at.to, at.tensor(1), at.optional(2), at.attrs.get("group", 1)
    strides, pads, dilations = _windows(at, to.shape(weight)[2:])
    if transposed:
        need(at.word("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in at.attrs)
        margins = at.attrs.get("pads", [0] * 2 * len(pads))
        need(margins[: len(pads)] == margins[len(pads) :])
        size = at.shape[2:]
        result = composites.transposed_convolution(
            to, at.x, weight, size, strides, margins[: len(pads)], dilations, groups
        )
    else:
        result = composites.convolution(to, at.x, weight, strides, pads, dilations, groups)
    return to.op("add", result, composites.per_channel(to, bias, result)) if bias else result


def _pool(mean: bool, at: Operator) -> Ref:
    window, counts_padding = at.attrs["kernel_shape"], bool(at.attrs.get("count_include_pad"))
    strides, pads, dilations = _windows(at, window)
    need(set(dilations) == {1} and not (counts_padding and at.attrs.get("ceil_mode")))
    return composites.pooling(at.to, at.x, mean, window, strides, pads, counts_padding)


def _attention(at: Operator) -> Ref:
    """In its plain form. The standard's own definition covers caches and soft caps."""
    to, swap = at.to, (0, 2, 1, 3)
    need(not any(at.operands[4:]) and not at.attrs.get("softcap") and len(at.results) == 1)
    operands = [at.tensor(position) for position in range(3)]
    if to.rank(at.x) == 4:
        operands = [to.transpose(each, swap) for each in operands]
    else:
        heads = (at.attrs["q_num_heads"], at.attrs["kv_num_heads"], at.attrs["kv_num_heads"])
        operands = [
            to.op("reshape", each, shape=(0, 0, count, -1)) for each, count in zip(operands, heads, strict=True)
        ]
    mask = [to.unexpanded(each) for each in at.operands[3:4] if each]
    output = to.op(
        "flash_attention", *operands, *mask, causal=bool(at.attrs.get("is_causal")), scale=at.attrs.get("scale")
    )
    return to.transpose(output, swap) if to.rank(at.x) == 4 else to.reshape(output, at.shape)


OPERATORS: dict[str, Lowering] = {
    **{name: functools.partial(_elementwise, ours) for name, ours in _ELEMENTWISE.items()},
    **{
        name: functools.partial(_fold, ours)
        for name, ours in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items()
    },
    **{f"Reduce{name}": functools.partial(_reduce, name.lower()) for name in ("Sum", "Mean", "Max", "Min")},
    **dict.fromkeys(("Identity", "Cast", "CastLike"), lambda at: at.x),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda at: at.to.reshape(at.x, at.shape)),
    "Mean": lambda at: at.to.scale(_fold("add", at), 1 / len(at.operands)),
    "Div": _divide,
    "Pow": lambda at: composites.power(at.to, at.x, at.tensor(1)),
    "Mod": lambda at: composites.remainder(at.to, at.x, at.tensor(1), floored=not at.attrs.get("fmod")),
    "Reciprocal": lambda at: composites.power(at.to, at.x, -1),
    "Softplus": lambda at: composites.softplus(at.to, at.x),
    "Gelu": lambda at: at.to.op("gelu", at.x, approximate=at.word("approximate", "none") == "tanh"),
    "Clip": lambda at: composites.clip(
        at.to, at.x, at.optional(1) or at.attrs.get("min"), at.optional(2) or at.attrs.get("max")
    ),
    "IsNaN": lambda at: at.to.op("not_equal", at.x, at.x),
    "Dropout": _dropout,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Expand": lambda at: at.to.expand(at.x, at.shape),
    "Tile": lambda at: at.to.op("tile", at.x, repeat_times=at.setting("repeats", 1)),
    "Transpose": lambda at: at.to.transpose(at.x, at.attrs.get("perm", range(len(at.shape))[::-1])),
    "Concat": lambda at: at.to.op("concat", *filter(None, at.operands), axis=at.attrs["axis"]),
    "Split": lambda at: at.to.multi_op(
        "split",
        at.x,
        sections=[each.shape[at.attrs.get("axis", 0)] for each in at.results],
        axis=at.attrs.get("axis", 0),
    ),
    "Slice": _slice,
    "Pad": _pad,
    "Trilu": lambda at: composites.triangle(at.to, at.x, at.setting("k", 1, 0), bool(at.attrs.get("upper", 1))),
    "Gather": functools.partial(_gather, "gather"),
    "GatherElements": functools.partial(_gather, "take_along_axis"),
    "GatherND": lambda at: at.to.op("gather", *_by_tuples(at, at.attrs.get("batch_dims", 0)), axis=0),
    "ScatterND": _scatter_nd,
    "ArgMax": functools.partial(_argmax, 1),
    "ArgMin": functools.partial(_argmax, -1),
    "CumSum": _cumsum,
    "TopK": lambda at: composites.top_k(
        at.to, at.x, at.shape[at.attrs.get("axis", -1)], at.attrs.get("axis", -1), bool(at.attrs.get("largest", 1))
    ),
    "MatMul": lambda at: composites.product(at.to, at.x, at.tensor(1)),
    "Gemm": _gemm,
    "Einsum": lambda at: at.to.op("einsum", *filter(None, at.operands), equation=at.word("equation", "")),
    "Softmax": functools.partial(_softmax, False),
    "LogSoftmax": functools.partial(_softmax, True),
    "LayerNormalization": functools.partial(_layer_norm, "layer_norm"),
    "RMSNormalization": functools.partial(_layer_norm, "rms_norm"),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda at: composites.group_norm(
        at.to, at.x, at.shape[1], at.attrs.get("epsilon", 1e-5), at.tensor(1), at.tensor(2)
    ),
    "Attention": _attention,
    "Conv": functools.partial(_convolution, False),
    "ConvTranspose": functools.partial(_convolution, True),
    "MaxPool": functools.partial(_pool, False),
    "AveragePool": functools.partial(_pool, True),
    "GlobalAveragePool": lambda at: at.to.op("mean", at.x, axis=tuple(range(2, len(at.shape))), keepdim=True),
}
