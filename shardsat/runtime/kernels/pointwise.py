"""Kernels of the elementwise ops and the constants."""

import math
from collections.abc import Callable

import numpy as np

from shardsat.runtime.kernels.call import KERNELS, Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.masks import random_mask, random_uniform
from shardsat.sharding.tensor import promote

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

Function = Callable[[Call, Array], Array]


def _sigmoid(call: Call, x: Array) -> Array:
    """Exact in both tails, and with no overflow."""
    small = call.xp.exp(-call.xp.abs(x))
    return call.xp.where(x < 0, small, call.xp.ones_like(small)) / (1 + small)


def _normal_cdf(call: Call, x: Array) -> Array:
    return (1 + call.library.erf(x / math.sqrt(2))) / 2


def _gelu_gate(call: Call, x: Array) -> Array:
    return (1 + call.xp.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))) / 2


def _gelu_tanh_slope(call: Call, x: Array) -> Array:
    gate = _gelu_gate(call, x)
    return gate + 2 * x * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)


@kernel_of("exp", "log", "tanh", "sqrt", "sin", "cos", "abs", "negative", "log1p", "expm1", "atan")
@kernel_of("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "remainder")
@kernel_of("floor", "ceil", "round", "trunc", "sign")
@kernel_of("add", "subtract", "multiply", "floor_divide", "maximum", "minimum")
def _standard(call: Call, *operands: Array) -> Array:
    return getattr(call.xp, call.node.op)(*map(call.promoted, operands))


@kernel_of("divide")
def _divide(call: Call, x: Array, y: Array) -> Array:
    return _standard(call, x, call.counts.get(call.node.inputs[1], y))


@kernel_of("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
def _comparison(call: Call, *operands: Array) -> Array:
    dtype = promote(*call.node.signature.operands)
    return getattr(call.xp, call.node.op.removesuffix("_than"))(*(call.library.cast(x, dtype) for x in operands))


@kernel_of("logical_and", "logical_or", "logical_not")
def _logical(call: Call, *operands: Array) -> Array:
    return getattr(call.xp, call.node.op)(*(operand != 0 for operand in operands))


_FUNCTIONS: dict[str, Function] = {
    "sigmoid": _sigmoid,
    "rsqrt": lambda call, x: 1 / call.xp.sqrt(x),
    "silu": lambda call, x: x * _sigmoid(call, x),
    "erf": lambda call, x: call.library.erf(x),
    "softplus": lambda call, x: call.or_zero(~(x < 0), x) + call.xp.log1p(call.xp.exp(-call.xp.abs(x))),
    "gelu": lambda call, x: activate(call, "gelu_tanh" if call.attrs["approximate"] else "gelu", x),
    "pow": lambda call, x: x ** call.attrs["exponent"],
}
KERNELS.update({name: in_wide_floats(function) for name, function in _FUNCTIONS.items()})

# Each takes the tensor that the op's gradient hands it: the result (y) or the operand (x).
_SLOPES: dict[str, Function] = {
    "exp": lambda call, y: y,
    "tanh": lambda call, y: 1 - y**2,
    "sigmoid": lambda call, y: y * (1 - y),
    "sqrt": lambda call, y: 0.5 / y,
    "rsqrt": lambda call, y: -0.5 * y**3,
    "relu": lambda call, y: y > 0,
    "log": lambda call, x: 1 / x,
    "sin": lambda call, x: call.xp.cos(x),
    "cos": lambda call, x: -call.xp.sin(x),
    "erf": lambda call, x: 2 / math.sqrt(math.pi) * call.xp.exp(-(x**2)),
    "log1p": lambda call, x: 1 / (1 + x),
    "expm1": lambda call, x: call.xp.exp(x),
    "atan": lambda call, x: 1 / (1 + x**2),
    "tan": lambda call, x: 1 / call.xp.cos(x) ** 2,
    "asin": lambda call, x: (1 - x**2) ** -0.5,
    "acos": lambda call, x: -((1 - x**2) ** -0.5),
    "sinh": lambda call, x: call.xp.cosh(x),
    "cosh": lambda call, x: call.xp.sinh(x),
    "asinh": lambda call, x: (x**2 + 1) ** -0.5,
    "acosh": lambda call, x: (x**2 - 1) ** -0.5,
    "atanh": lambda call, x: 1 / (1 - x**2),
    "softplus": _sigmoid,
    "abs": lambda call, x: call.xp.sign(x),
    "silu": lambda call, x: _sigmoid(call, x) * (1 + x * (1 - _sigmoid(call, x))),
    "gelu": lambda call, x: _normal_cdf(call, x) + x * call.xp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
    "gelu_tanh": _gelu_tanh_slope,
}

_GATES: dict[str, Function] = {"silu": _sigmoid, "gelu": _normal_cdf, "gelu_tanh": _gelu_gate, "relu": _SLOPES["relu"]}


def activate(call: Call, function: str, x: Array) -> Array:
    return x * _GATES[function](call, x)


def slope_at(call: Call, function: str, point: Array) -> Array:
    return _SLOPES[function](call, point)


@kernel_of("chain_rule")
@in_wide_floats
def _chain_rule(call: Call, grad: Array, point: Array) -> Array:
    slope = slope_at(call, call.attrs["function"], point)
    # As in torch, the flat side of relu stops even an infinite gradient, such as that of a root at 0.
    return call.or_zero(slope, grad) if call.attrs["function"] == "relu" else grad * slope


KERNELS["power"] = lambda call, x, y: call.promoted(x) ** call.promoted(y)
KERNELS["relu"] = lambda call, x: call.or_zero(~(x < 0), x)
KERNELS["where"] = lambda call, condition, x, y: call.xp.where(condition != 0, call.promoted(x), call.promoted(y))
KERNELS["with_slope"] = lambda call, value, *_: call.xp.broadcast_to(value, call.shape)
KERNELS["cast"] = lambda call, x: x
# Whoever runs the microbatches adds up their terms, as they arrive in the gradient's layout.
KERNELS["accumulate"] = lambda call, term: term
# The optimizer belongs to the caller. Passing the gradient on still takes it through all of the update's moves.
KERNELS["update"] = lambda call, grad: grad


def _number(call: Call, attr: str) -> float:
    """An integer result must not take a detour through floats."""
    value: float = call.attrs[attr]
    return value if call.node.signature.results[0].is_float or not math.isfinite(value) else int(value)


@kernel_of("scale")
def _scale(call: Call, x: Array) -> Array:
    scaled, bias = _scaled(call, x), _number(call, "bias")
    return scaled + bias if bias else scaled


def _scaled(call: Call, x: Array) -> Array:
    x, scale = call.promoted(x), _number(call, "scale")
    return x if scale == 1 else x * scale


@kernel_of("masked")
def _masked(call: Call, x: Array, mask: Array) -> Array:
    return call.or_zero(mask != 0 if call.attrs["keep"] else mask == 0, _scaled(call, x))


@kernel_of("full")
def _full(call: Call) -> Array:
    return call.library.full(
        call.shape, _number(call, "value"), call.library.dtype(call.node.signature.results[0].dtype)
    )


@kernel_of("arange")
def _arange(call: Call) -> Array:
    (steps,), result = call.positions(call.results[0]), call.node.signature.results[0]
    if result.is_float:
        steps = call.library.cast(steps, "f64" if result.dtype == "f64" else "f32")
    return _number(call, "start") + _number(call, "step") * steps


@kernel_of("constant")
def _constant(call: Call) -> Array:
    values = np.array(call.attrs["values"]).reshape(call.attrs["shape"])
    return call.promoted(values)[tuple(call.positions(call.results[0]))]


KERNELS["random_mask"] = lambda call: random_mask(call, call.results[0], call.attrs["keep"], call.attrs["seed"])
KERNELS["random_uniform"] = lambda call: random_uniform(call, call.results[0], call.attrs["seed"])
