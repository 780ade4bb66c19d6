"""How each JAX primitive lowers to our ops. Keyword parameters are the primitive's own."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardsat.frontends import composites
from shardsat.frontends.jaxpr import indexing
from shardsat.frontends.lowering import Lowerer, Operand, Ref, need

Ints = Sequence[int]
Lowering = Callable[..., Any]

_SAME_NAME = "exp expm1 log log1p tanh sqrt rsqrt sin cos atan erf abs floor ceil sign"
_RENAMED = {
    **{name: name for name in _SAME_NAME.split()},
    **{"neg": "negative", "logistic": "sigmoid", "max": "maximum", "min": "minimum", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less_than", "le": "less_equal", "gt": "greater_than", "ge": "greater_equal"},
    **{"and": "logical_and", "or": "logical_or", "not": "logical_not", "xor": "not_equal"},
}
_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}


def _elementwise(name: str, to: Lowerer, *operands: Operand, **_: Any) -> Ref:
    need(name not in ("and", "or", "not", "xor") or to.expected.dtype == "bool")
    return to.elementwise(_RENAMED[name], *operands)


def _arithmetic(name: str, to: Lowerer, x: Operand, y: Operand, **_: Any) -> Ref:
    if name == "div" and not to.expected.is_float:
        return composites.truncated_quotient(to, x, y)
    return composites.arithmetic(to, _ARITHMETIC[name], x, y)


def _reduction(name: str, to: Lowerer, x: Operand, axes: Ints, **_: Any) -> Operand:
    need(name not in ("reduce_or", "reduce_and") or to.expected.dtype == "bool")
    return to.op(_REDUCTIONS[name], to.tensor(x), axis=tuple(map(int, axes))) if axes else x


def select(to: Lowerer, which: Operand, *cases: Operand) -> Ref:
    chosen = to.tensor(cases[0])
    for number, case in enumerate(cases[1:], 1):
        chosen = to.elementwise(
            "where", which if len(cases) == 2 else to.elementwise("equal", which, number), case, chosen
        )
    return chosen


def _convert(to: Lowerer, x: Operand, **_: Any) -> Operand:
    """A Ref is cast afterwards, as every result is."""
    return (
        x
        if isinstance(x, Ref)
        else float(x)
        if to.expected.is_float
        else bool(x)
        if to.expected.dtype == "bool"
        else int(x)
    )


def _broadcast(to: Lowerer, x: Operand, shape: Ints, broadcast_dimensions: Ints, **_: Any) -> Ref:
    return composites.broadcast_in_dims(to, to.cast(to.tensor(x), to.expected.dtype), shape, broadcast_dimensions)


def _reshape(to: Lowerer, x: Operand, dimensions: Ints | None = None, new_sizes: Ints | None = None, **_: Any) -> Ref:
    need(dimensions is None or new_sizes is None)
    return to.reshape(to.tensor(x), to.expected.shape)


def _dot(to: Lowerer, x: Operand, y: Operand, dimension_numbers: Any, **_: Any) -> Ref:
    x, y = to.tensor(x), to.tensor(y)
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    if not x_batch and to.rank(y) == 2 and tuple(x_summed) == (to.rank(x) - 1,) and len(y_summed) == 1:
        return composites.product(to, x, y, trans_y=bool(y_summed[0]))
    left, right = list(string.ascii_lowercase[: to.rank(x)]), list(string.ascii_uppercase[: to.rank(y)])
    for own, other in zip((*x_summed, *x_batch), (*y_summed, *y_batch), strict=True):
        right[other] = left[own]
    result = [*(left[dim] for dim in x_batch), *(each for each in left + right if (each in left) != (each in right))]
    return to.op("einsum", x, y, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}")


def _slice(to: Lowerer, x: Ref, start_indices: Ints, limit_indices: Ints, strides: Ints | None) -> Ref:
    for dim, bounds in enumerate(zip(start_indices, limit_indices, strides or [1] * to.rank(x), strict=True)):
        x = composites.take_range(to, x, dim, range(*bounds))
    return x


def _pad(to: Lowerer, x: Ref, value: Operand, padding_config: Sequence[Ints]) -> Ref:
    number = to.known_number(value) if isinstance(value, Ref) else value
    need(number is not None and not any(interior for _, _, interior in padding_config))
    return composites.pad(to, x, [(int(before), int(after)) for before, after, _ in padding_config], number or 0)


def _split(to: Lowerer, x: Ref, sizes: Ints, axis: int) -> list[Ref]:
    return to.multi_op("split", x, sections=tuple(map(int, sizes)), axis=axis)


def _unstack(to: Lowerer, x: Ref, axis: int) -> list[Ref]:
    return [to.reshape(piece, to.expected.shape) for piece in _split(to, x, [1] * to.shape(x)[axis], axis)]


def _sort(to: Lowerer, *operands: Ref, dimension: int, num_keys: int, **_: Any) -> list[Ref]:
    need(num_keys == 1)
    order = to.op("argsort", operands[0], axis=dimension)
    return [to.op("take_along_axis", each, order, axis=dimension) for each in operands]


def _round(to: Lowerer, x: Ref, rounding_method: Any) -> Ref:
    if rounding_method:  # To the nearest even number.
        return to.op("round", x)
    return to.op("trunc", to.op("add", x, to.scale(to.op("sign", x), 0.5)))


def _convolution(
    to: Lowerer,
    x: Ref,
    weight: Ref,
    dimension_numbers: Any,
    window_strides: Ints,
    padding: composites.Pads,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Ref:
    need(set(lhs_dilation) == {1} and batch_group_count == 1)
    image_order, filter_order, result_order = dimension_numbers
    x, weight = to.transpose(x, image_order), to.transpose(weight, filter_order)
    pads = [(int(before), int(after)) for before, after in padding]
    result = composites.convolution(to, x, weight, window_strides, pads, rhs_dilation, feature_group_count)
    return to.transpose(result, np.argsort(result_order).tolist())


def _window(mean: bool, to: Lowerer, x: Ref, window_dimensions: Ints, window_strides: Ints, **params: Any) -> Ref:
    need({*params["base_dilation"], *params["window_dilation"]} == {1})
    pads = [(int(before), int(after)) for before, after in params["padding"]]
    still = [
        dim for dim in range(to.rank(x)) if (window_dimensions[dim], window_strides[dim], *pads[dim]) == (1, 1, 0, 0)
    ]
    need(len(still) >= 2)
    order = [still[0], still[-1], *(dim for dim in range(to.rank(x)) if dim not in (still[0], still[-1]))]
    steps = [[each[dim] for dim in order[2:]] for each in (window_dimensions, window_strides)]
    pooled = composites.pooling(to, to.transpose(x, order), mean, steps[0], steps[1], [pads[dim] for dim in order[2:]])
    return to.transpose(to.scale(pooled, math.prod(window_dimensions) if mean else 1), np.argsort(order).tolist())


PRIMITIVES: dict[str, Lowering] = {
    **{name: functools.partial(_elementwise, name) for name in _RENAMED},
    **{name: functools.partial(_arithmetic, name) for name in _ARITHMETIC},
    **{name: functools.partial(_reduction, name) for name in _REDUCTIONS},
    **dict.fromkeys(
        ("copy", "copy_p", "name", "sharding_constraint", "reshard", "reduce_precision"), lambda to, x, **_: x
    ),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda to, *operands, **_: list(operands)),
    **dict.fromkeys(("reshape", "squeeze", "expand_dims"), _reshape),
    "convert_element_type": _convert,
    "stop_gradient": lambda to, x: to.op("stop_gradient", x) if isinstance(x, Ref) else x,
    "integer_pow": lambda to, x, y: composites.power(to, x, y),
    "pow": composites.power,
    "square": lambda to, x: composites.power(to, x, 2),
    "exp2": lambda to, x, **_: composites.power(to, 2, x),
    "erfc": lambda to, x: to.scale(to.elementwise("erf", x), -1, 1),
    "rem": functools.partial(composites.remainder, floored=False),
    "round": _round,
    "is_finite": lambda to, x: to.elementwise("less_than", to.elementwise("abs", x), math.inf),
    "clamp": lambda to, least, x, most: composites.clip(to, to.tensor(x), least, most),
    "select_n": select,
    "iota": lambda to, shape, dimension, **_: to.expand(
        composites.positions(to, shape, dimension, to.expected.dtype), shape
    ),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda to, x, permutation: to.transpose(x, permutation),
    "rev": lambda to, x, dimensions: composites.flip(to, x, dimensions),
    "tile": lambda to, x, reps: to.op("tile", x, repeat_times=tuple(map(int, reps))),
    "concatenate": lambda to, *pieces, dimension: to.op("concat", *filter(None, pieces), axis=dimension),
    "stack": lambda to, *pieces, axis: to.op("stack", *map(to.tensor, pieces), axis=axis),
    "split": _split,
    "unstack": _unstack,
    "slice": _slice,
    "pad": _pad,
    "dot_general": _dot,
    "argmax": lambda to, x, axes, **_: to.op("argmax", x, axis=axes[0]),
    "argmin": lambda to, x, axes, **_: to.op("argmax", to.scale(x, -1), axis=axes[0]),
    "cumsum": lambda to, x, axis, reverse: to.op("cumsum", x, axis=axis, reverse=reverse),
    "top_k": lambda to, x, k, axis=-1, **_: composites.top_k(to, x, k, axis, largest=True),
    "sort": _sort,
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_window, False),
    "reduce_window_sum": functools.partial(_window, True),
    "gather": indexing.gather,
    "scatter": functools.partial(indexing.scatter, False),
    "scatter-add": functools.partial(indexing.scatter, True),
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
}
