"""How each ONNX operator lowers to our ops. Inference has already given the results' types."""

import functools
import math
import warnings

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from shardsat.base.errors import Notice
from shardsat.frontends import composites
from shardsat.frontends.lowering import Ref, need
from shardsat.frontends.onnx_model import sampling
from shardsat.frontends.onnx_model.layers import LAYERS
from shardsat.frontends.onnx_model.operator import Lowering, Operator

IN_THE_TYPE = {
    **dict.fromkeys(("Squeeze", "Unsqueeze"), ("axes",)),
    **dict.fromkeys(("ArgMax", "ArgMin"), ("keepdims",)),
    **dict.fromkeys(("Conv", "ConvTranspose"), ("kernel_shape",)),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), ("ceil_mode", "storage_order")),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), ("output_dtype", "precision", "saturate")),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), ("dtype", "shape", "seed")),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "Range"), ("stash_type",)),
    "Attention": ("q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"),
    "Cast": ("to",),
    "Dropout": ("seed",),
    "EyeLike": ("dtype",),
    "Flatten": ("axis",),
    "Reshape": ("allowzero", "shape"),
    "Split": ("split", "num_outputs"),
    "TopK": ("k", "sorted"),
}
"""The attributes that a lowering need not read: they show in its results' types, or choose only precision or draws."""

_LARGEST_F8 = {
    TensorProto.FLOAT8E4M3FN: 448, TensorProto.FLOAT8E4M3FNUZ: 240,
    TensorProto.FLOAT8E5M2: 57344, TensorProto.FLOAT8E5M2FNUZ: 57344,
}  # fmt: skip
_SAME_NAME = "Abs Sqrt Exp Log Tanh Sigmoid Relu Erf Sin Cos Atan Floor Ceil Round Sign"
_SAME_NAME += " Log1p Expm1 Softplus Tan Asin Acos Sinh Cosh Asinh Acosh Atanh"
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
    to, axes, keeps = at.to, at.setting("axes", 1, []), bool(at.attrs.get("keepdims", 1))
    x = at.x
    if not at.attrs.get("noop_with_empty_axes") or axes:
        axes = axes or list(range(to.rank(x)))
    else:  # Each element is reduced alone.
        x, axes, keeps = to.reshape(x, (*at.shape, 1)), [-1], False
    if ours == "l2":
        return composites.norm(to, x, 2, axes, keeps)
    if ours in ("prod", "logsumexp"):
        return to.reshape(
            (composites.product_over if ours == "prod" else composites.log_sum_exp)(to, x, axes), at.shape
        )
    return to.op(ours, x, axis=axes, keepdim=keeps)


def _argmax(sign: int, at: Operator) -> Ref:
    to, axis, x = at.to, at.attrs.get("axis", 0), at.to.scale(at.x, sign)
    if not at.attrs.get("select_last_index"):
        return to.reshape(to.op("argmax", x, axis=axis), at.shape)
    from_the_end = to.op("argmax", composites.flip(to, x, [axis]), axis=axis)
    return to.reshape(to.scale(from_the_end, -1, to.shape(x)[axis] - 1), at.shape)


def _hardmax(at: Operator) -> Ref:
    need(at.opset >= 13)
    axis = at.attrs.get("axis", -1)
    first = at.to.op("argmax", at.x, axis=axis, keepdim=True)
    return at.to.op("equal", first, composites.positions(at.to, at.shape, axis))


def _one_hot(at: Operator) -> Ref:
    to, axis = at.to, at.attrs.get("axis", -1) % len(at.shape)
    index = composites.wrapped(to, to.cast(at.x, "i64"), at.shape[axis])
    index = to.reshape(index, (*at.shape[:axis], 1, *at.shape[axis + 1 :]))
    off, on = (to.reshape(each, ()) for each in to.multi_op("split_with_num", at.tensor(2), num=2))
    return to.op("where", to.op("equal", index, composites.positions(to, at.shape, axis)), on, off)


def _is_infinite(at: Operator) -> Ref:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if at.attrs.get(name, 1)]
    tested = at.to.op("abs", at.x) if len(signs) == 2 else at.x
    return at.to.elementwise("equal", tested, signs[0] * math.inf if signs else math.nan)


def _bitwise(ours: str, at: Operator) -> Ref:
    need(at.results[0].dtype == "bool")
    return _elementwise(ours, at)


def _cast(at: Operator) -> Ref:
    to, saturates = at.to, at.attrs.get("saturate", 1)
    if at.results[0].dtype != "f8":
        return at.x
    need(most := _LARGEST_F8.get(at.element, 0))
    if at.element != TensorProto.FLOAT8E4M3FN:
        message = f"{TensorProto.DataType.Name(at.element)} is planned as f8, which a back end holds as FLOAT8E4M3FN."
        warnings.warn(message, Notice, stacklevel=2)
    if saturates:
        return composites.clip(to, at.x, -most, most)
    beyond = to.scale(at.x, math.inf if at.element == TensorProto.FLOAT8E5M2 else math.nan)
    return to.op("where", to.elementwise("greater_than", to.op("abs", at.x), most), beyond, at.x)


def _spread(at: Operator, position: int) -> Ref | float:
    """A quantisation's scale or zero point, for each element: there is one for all, for each channel or each block."""
    to, block, axis = at.to, at.attrs.get("block_size", 0), at.attrs.get("axis", 1)
    if (given := at.optional(position)) is None:
        return 0
    if math.prod(to.shape(given)) == 1:
        return to.reshape(given, ())
    if block:
        return to.op("gather", given, to.constant(np.arange(at.shape[axis]) // block, "blocks"), axis=axis)
    return composites.broadcast_in_dims(to, given, at.shape, [axis % len(at.shape)])


def _quantise(at: Operator) -> Ref:
    need(not at.results[0].is_float)
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(at.element))
    steps = at.to.op("round", at.to.elementwise("divide", at.x, _spread(at, 1)))
    return composites.clip(at.to, at.to.elementwise("add", steps, _spread(at, 2)), limits.min, limits.max)


def _dequantise(at: Operator) -> Ref:
    steps = at.to.elementwise("subtract", at.to.cast(at.x, "f32"), _spread(at, 2))
    return at.to.elementwise("multiply", steps, _spread(at, 1))


def _uniform(at: Operator) -> Ref:
    low, draws = at.attrs.get("low", 0.0), at.to.op("random_uniform", shape=at.shape, seed=len(at.to.graph.nodes))
    return at.to.scale(draws, at.attrs.get("high", 1.0) - low, low)


def _eye(at: Operator) -> Ref:
    return at.to.constant(np.eye(at.shape[0], at.shape[1], at.attrs.get("k", 0)), "eye", at.results[0].dtype)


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
    to, x, mode = at.to, at.x, at.word("mode", "constant")
    listed = [pads.get(dim, (0, 0)) for dim in range(rank)]
    if mode != "constant":  # These modes see only what is left of a cropped dim.
        x = composites.pad(to, x, [(min(0, before), min(0, after)) for before, after in listed])
        listed = [(max(0, before), max(0, after)) for before, after in listed]
    if (value := at.optional(2)) and at.known[2] is None:
        is_inside = composites.pad(to, to.full(to.shape(x), 1, "bool"), listed, 0, mode)
        return to.op("where", is_inside, composites.pad(to, x, listed, 0, mode), to.reshape(value, ()))
    return composites.pad(to, x, listed, np.reshape(at.setting("value", 2, 0), -1)[0].item(), mode)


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


def _scattered(at: Operator, x: Ref, index: Ref, axis: int, scatter: str) -> Ref:
    to, reduction = at.to, at.word("reduction", "none")
    need(reduction in ("none", "add"))
    if reduction == "add":
        return to.op("add", x, to.op(scatter, at.tensor(2), index, axis=axis, size=to.shape(x)[axis]))
    return composites.overwrite(to, x, at.tensor(2), index, axis, scatter)


def _scatter_nd(at: Operator) -> Ref:
    return at.to.reshape(_scattered(at, *_by_tuples(at, 0), 0, "scatter_add"), at.shape)


def _scatter_elements(at: Operator) -> Ref:
    to, axis = at.to, at.attrs.get("axis", 0) % len(at.shape)
    index, shape = composites.wrapped(to, at.tensor(1), at.shape[axis]), at.to.shape(at.tensor(1))
    places = [index if dim == axis else composites.positions(to, shape, dim) for dim in range(len(shape))]
    if all(size == whole for dim, (size, whole) in enumerate(zip(shape, at.shape, strict=True)) if dim != axis):
        return _scattered(at, at.x, index, axis, "scatter_along_axis")
    flat = to.expand(composites.joint_index(to, places, at.shape, wrap=False), shape)
    return to.reshape(_scattered(at, to.reshape(at.x, [math.prod(at.shape)]), flat, 0, "scatter_add"), at.shape)


def _range(at: Operator) -> Ref:
    start, step = at.setting("start", 0), at.setting("delta", 2)
    return at.to.op("arange", size=at.shape[0], start=float(start), step=float(step), dtype=at.results[0].dtype)


def _constant_of_shape(at: Operator) -> Ref:
    value = numpy_helper.to_array(at.attrs["value"]).item() if "value" in at.attrs else 0
    return at.to.full(at.shape, value, at.results[0].dtype)


def _cumsum(at: Operator) -> Ref:
    axis = int(np.reshape(at.setting("axis", 1), -1)[0])
    total = at.to.op("cumsum", at.x, axis=axis, reverse=bool(at.attrs.get("reverse")))
    if not at.attrs.get("exclusive"):
        return total
    return composites.padded_along(at.to, total, axis, (-1, 1) if at.attrs.get("reverse") else (1, -1))


def _dropout(at: Operator) -> list[Ref]:
    share = at.setting("ratio", 1, 0.5) * bool(at.setting("training_mode", 2, False))
    mask = at.to.op("random_mask", shape=at.shape, keep=1.0 - share, seed=len(at.to.graph.nodes))
    return [at.to.op("masked", at.x, mask, scale=1 / (1 - share)) if share else at.x, mask]


OPERATORS: dict[str, Lowering] = {
    **{name: functools.partial(_elementwise, ours) for name, ours in _ELEMENTWISE.items()},
    **{
        name: functools.partial(_fold, ours)
        for name, ours in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items()
    },
    **{
        f"Reduce{name}": functools.partial(_reduce, name.lower())
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "L2", "LogSumExp")
    },
    **{f"Bitwise{name}": functools.partial(_bitwise, _ELEMENTWISE[name]) for name in ("And", "Or", "Xor", "Not")},
    **LAYERS,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Resize", "Upsample"), sampling.resize),
    **dict.fromkeys(("ScatterElements", "Scatter"), _scatter_elements),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
    "Identity": lambda at: at.x,
    "GridSample": sampling.grid_sample,
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "Elu": lambda at: composites.elu(at.to, at.x, at.attrs.get("alpha", 1)),
    "Celu": lambda at: composites.elu(at.to, at.x, alpha := at.attrs.get("alpha", 1), input_scale=1 / alpha),
    "Selu": lambda at: composites.elu(at.to, at.x, at.attrs.get("alpha", 1.6732632), at.attrs.get("gamma", 1.050701)),
    "IsInf": _is_infinite,
    "Hardmax": _hardmax,
    "OneHot": _one_hot,
    "EyeLike": _eye,
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda at: at.to.reshape(at.x, at.shape)),
    "Mean": lambda at: at.to.scale(_fold("add", at), 1 / len(at.operands)),
    "Div": _divide,
    "Pow": lambda at: composites.power(at.to, at.x, at.tensor(1)),
    "Mod": lambda at: composites.remainder(at.to, at.x, at.tensor(1), floored=not at.attrs.get("fmod")),
    "Reciprocal": lambda at: composites.power(at.to, at.x, -1),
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
    "Softmax": functools.partial(_softmax, False),
    "LogSoftmax": functools.partial(_softmax, True),
}
