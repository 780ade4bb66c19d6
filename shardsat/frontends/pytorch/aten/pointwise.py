"""Elementwise ops, constants and random masks. Every result is cast to torch's dtype afterwards."""

import math
from typing import Any

from shardsat.frontends import composites
from shardsat.frontends.composites import arithmetic
from shardsat.frontends.lowering import Lowerer, Operand, Ref, need
from shardsat.frontends.pytorch.aten.registry import LOWERINGS, lowers

_SAME_NAME = "exp expm1 log log1p tanh sigmoid sqrt rsqrt sin cos atan erf silu relu abs floor ceil round trunc sign"
_SAME_NAME += " tan asin acos sinh cosh asinh acosh atanh"
_RENAMED = {
    **{name: name for name in f"{_SAME_NAME} maximum minimum where floor_divide".split()},
    **{name: name for name in ("logical_and", "logical_or", "logical_not")},
    **{"neg": "negative", "sgn": "sign", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less_than", "le": "less_equal", "gt": "greater_than", "ge": "greater_equal"},
}
_ON_FLAGS = {
    **dict.fromkeys(("bitwise_and", "__and__"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "__or__"), "logical_or"),
    **dict.fromkeys(("bitwise_xor", "__xor__"), "not_equal"),
    "bitwise_not": "logical_not",
}


def _renamed(name: str, ours: str) -> None:
    @lowers(name, f"prims.{name}")
    def lowering(to: Lowerer, *operands: Operand) -> Ref:
        need(name not in _ON_FLAGS or to.expected.dtype == "bool")
        if to.expected.dtype == "f64":  # Or an integer operand would go through f32.
            operands = tuple(to.cast(x, "f64") if isinstance(x, Ref) and to.dtype(x) != "bool" else x for x in operands)
        return to.elementwise(ours, *operands)


for _name, _ours in (_RENAMED | _ON_FLAGS).items():
    _renamed(_name, _ours)


@lowers("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "to", "_to_copy", "type_as", "requires_grad_")
@lowers("prims.convert_element_type", "prims.view_of", "prims.clone", "resolve_conj", "resolve_neg", "positive")
def _same_values(to: Lowerer, x: Ref, *_: Any, **__: Any) -> Ref:
    return x


@lowers("detach")
def _detach(to: Lowerer, x: Ref) -> Ref:
    return to.op("stop_gradient", x)


@lowers("shardsat.with_slope")
def _with_slope(to: Lowerer, value: Ref, operand: Ref, slope: Ref) -> Ref:
    return to.op("with_slope", value, operand, slope)


@lowers("copy")
def _copy(to: Lowerer, x: Ref, src: Ref, non_blocking: bool = False) -> Ref:
    return to.expand(src, to.expected.shape)


def _times(to: Lowerer, x: Operand, alpha: float) -> Operand:
    return to.scale(x, alpha) if isinstance(x, Ref) else x * alpha


def _wide(to: Lowerer, x: Operand) -> Operand:
    """In the result's dtype already, where the op would otherwise round on the way."""
    return to.cast(x, to.expected.dtype) if isinstance(x, Ref) and not to.graph.types[x].is_float else x


@lowers("add", "prims.add")
def _add(to: Lowerer, x: Operand, other: Operand, alpha: float = 1) -> Ref:
    return arithmetic(to, "add", _wide(to, x), _times(to, other, alpha))


@lowers("sub", "prims.sub")
def _sub(to: Lowerer, x: Operand, other: Operand, alpha: float = 1) -> Ref:
    return arithmetic(to, "subtract", _wide(to, x), _times(to, other, alpha))


@lowers("rsub")
def _rsub(to: Lowerer, x: Ref, other: Operand, alpha: float = 1) -> Ref:
    return arithmetic(to, "subtract", other, _times(to, _wide(to, x), alpha))


@lowers("mul", "prims.mul")
def _mul(to: Lowerer, x: Operand, other: Operand) -> Ref:
    return arithmetic(to, "multiply", _wide(to, x), other)


@lowers("div", "true_divide", "prims.div")
def _div(to: Lowerer, x: Operand, other: Operand, rounding_mode: str | None = None) -> Ref:
    if rounding_mode == "floor":
        return to.elementwise("floor_divide", x, other)
    if rounding_mode or not to.expected.is_float:
        return composites.truncated_quotient(to, x, other)
    return arithmetic(to, "divide", _wide(to, x), other)


lowers("remainder", "prims.remainder")(lambda to, x, other: composites.remainder(to, x, other, floored=True))
lowers("fmod", "prims.fmod")(lambda to, x, other: composites.remainder(to, x, other, floored=False))
lowers("pow", "prims.pow")(lambda to, x, exponent: composites.power(to, _wide(to, x), _wide(to, exponent)))
lowers("reciprocal", "prims.reciprocal")(lambda to, x: to.op("pow", _wide(to, x), exponent=-1))
lowers("clamp", "clip", "clamp_min")(lambda to, x, min=None, max=None: composites.clip(to, x, min, max))
lowers("clamp_max")(lambda to, x, max: composites.clip(to, x, None, max))
lowers("hardtanh")(lambda to, x, min_val=-1, max_val=1: composites.clip(to, x, min_val, max_val, flat_at_bounds=True))
lowers("relu6")(lambda to, x: composites.clip(to, x, 0, 6, flat_at_bounds=True))
lowers("hardsigmoid")(lambda to, x: to.scale(composites.clip(to, x, -3, 3, flat_at_bounds=True), 1 / 6, 0.5))
lowers("hardswish")(lambda to, x: to.op("multiply", x, LOWERINGS["hardsigmoid"](to, x)))
lowers("elu")(composites.elu)
lowers("celu")(lambda to, x, alpha=1: composites.elu(to, x, alpha, input_scale=1 / alpha))
lowers("selu")(lambda to, x: composites.elu(to, x, 1.6732632423543772, 1.0507009873554805))
lowers("mish")(composites.mish)
lowers("log_sigmoid", "log_sigmoid_forward")(lambda to, x: to.scale(to.op("softplus", to.scale(x, -1)), -1))
lowers("isnan")(lambda to, x: to.op("not_equal", x, x))
lowers("isinf")(lambda to, x: to.elementwise("equal", to.op("abs", x), math.inf))
lowers("prims.isfinite")(lambda to, x: to.elementwise("less_than", to.op("abs", x), math.inf))
lowers("prims.exp2")(lambda to, x: composites.power(to, 2, x))
lowers("prims.log2")(lambda to, x: to.scale(to.op("log", x), 1 / math.log(2)))
lowers("prims.log10")(lambda to, x: to.scale(to.op("log", x), 1 / math.log(10)))
lowers("prims.erfc")(lambda to, x: to.scale(to.op("erf", x), -1, 1))
lowers("gelu")(lambda to, x, approximate="none": to.op("gelu", x, approximate=approximate == "tanh"))


@lowers("sinc", "special_sinc")
def _sinc(to: Lowerer, x: Ref) -> Ref:
    is_zero = to.elementwise("equal", x, 0)
    angle = to.scale(to.elementwise("where", is_zero, 1, to.cast(x, to.expected.dtype)), math.pi)
    return to.elementwise("where", is_zero, 1, to.op("divide", to.op("sin", angle), angle))


def _times_logarithm(name: str, ours: str, neutral: int) -> None:
    """Zero where `x` is, whatever the logarithm."""

    @lowers(name, f"special_{name}")
    def lowering(to: Lowerer, x: Operand, y: Operand) -> Ref:
        has_none = to.op(
            "logical_or", to.elementwise("less_equal", y, neutral - 1), to.elementwise("equal", y, math.inf)
        )
        is_void = to.op("logical_and", to.elementwise("equal", x, 0), has_none)
        return to.elementwise("multiply", x, to.op(ours, to.elementwise("where", is_void, neutral, y)))


_times_logarithm("xlogy", "log", 1)
_times_logarithm("xlog1py", "log1p", 0)


@lowers("softplus")
def _softplus(to: Lowerer, x: Ref, beta: float = 1, threshold: float = 20) -> Ref:
    """Past the usual threshold, the curve and the line agree to rounding."""
    curve = to.scale(to.op("softplus", steep := to.scale(x, beta)), 1 / beta)
    return curve if threshold >= 20 else to.op("where", to.elementwise("greater_than", steep, threshold), x, curve)


@lowers("masked_fill")
def _masked_fill(to: Lowerer, x: Ref, mask: Ref, value: Operand) -> Ref:
    return to.op("masked", x, mask, keep=False) if value == 0 else to.elementwise("where", mask, value, x)


def _filled(to: Lowerer, value: Operand) -> Ref:
    if isinstance(value, Ref):
        return to.expand(value, to.expected.shape)
    return to.full(to.expected.shape, value, to.expected.dtype)


lowers(
    "zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"
)(lambda to, *_, **__: _filled(to, 0))
lowers("ones", "ones_like", "new_ones")(lambda to, *_, **__: _filled(to, 1))
lowers("scalar_tensor")(lambda to, value, **_: _filled(to, value))
lowers("full", "full_like", "fill")(lambda to, _, fill_value, **__: _filled(to, fill_value))
lowers("new_full")(lambda to, _, size, fill_value, **__: _filled(to, fill_value))


@lowers("arange")
def _arange(to: Lowerer, *bounds: float, **_: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return _iota(to, to.expected.elements, start, step)


@lowers("prims.iota")
def _iota(to: Lowerer, length: int, start: float, step: float, **_: Any) -> Ref:
    return to.op("arange", size=length, start=float(start), step=float(step), dtype=to.expected.dtype)


def _mask(to: Lowerer, keep: float) -> Ref:
    return to.op("random_mask", shape=to.expected.shape, keep=float(keep), seed=len(to.graph.nodes))


@lowers("bernoulli")
def _bernoulli(to: Lowerer, x: Ref, p: Operand | None = None, generator: None = None) -> Ref:
    p = x if p is None else p
    return to.op("less_than", _uniform(to), p) if isinstance(p, Ref) else _mask(to, p)


def _uniform(to: Lowerer) -> Ref:
    return to.op("random_uniform", shape=to.expected.shape, seed=len(to.graph.nodes))


def _normal(to: Lowerer) -> Ref:
    """By the Box-Muller transform."""
    radius = to.op("sqrt", to.scale(to.op("log", _uniform(to)), -2))
    return to.op("multiply", radius, to.op("cos", to.scale(_uniform(to), 2 * math.pi)))


lowers("rand", "rand_like")(lambda to, *_, **__: _uniform(to))
lowers("randn", "randn_like")(lambda to, *_, **__: _normal(to))
lowers("uniform")(lambda to, x, low=0, high=1, generator=None: to.scale(_uniform(to), high - low, low))


@lowers("dropout")
def _dropout(to: Lowerer, x: Ref, p: float, train: bool) -> Any:
    return _native_dropout(to, x, p, train)[0]


@lowers("native_dropout")
def _native_dropout(to: Lowerer, x: Ref, p: float, train: bool | None) -> list[Ref]:
    if train is False or not p:
        return [x]
    mask = _mask(to, 1 - p)
    return [to.op("masked", x, mask, scale=1 / (1 - p) if p < 1 else 0.0), mask]
