"""Kernels of the elementwise ops and the constants."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardsat.runtime.call import KERNELS, Array, Call, kernel_of

_erf = np.vectorize(math.erf, otypes=[np.float64])
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Array) -> Any:
    return (1 + np.tanh(x / 2)) / 2


def _normal_cdf(x: Array) -> Any:
    return (1 + _erf(x / math.sqrt(2))) / 2


def _gelu_gate(x: Array) -> Any:
    return (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))) / 2


def _gelu_tanh_slope(x: Array) -> Any:
    gate = _gelu_gate(x)
    return gate + 2 * x * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sqrt", "sin", "cos", "abs", "negative", "where")},
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("equal", "not_equal", "less_equal", "greater_equal")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_not")},
    "less_than": np.less,
    "greater_than": np.greater,
    "sigmoid": _sigmoid,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "cast": lambda x: x,
}
KERNELS.update({name: lambda call, *operands: _FUNCTIONS[call.node.op](*operands) for name in _FUNCTIONS})

# Each takes the tensor that the op's gradient hands it: the result (y) or the operand (x).
_SLOPES: dict[str, Callable[[Array], Any]] = {
    "exp": lambda y: y,
    "tanh": lambda y: 1 - y**2,
    "sigmoid": lambda y: y * (1 - y),
    "sqrt": lambda y: 0.5 / y,
    "rsqrt": lambda y: -0.5 * y**3,
    "relu": lambda y: y > 0,
    "log": lambda x: 1 / x,
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
    "abs": np.sign,
    "silu": lambda x: _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "gelu": lambda x: _normal_cdf(x) + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
    "gelu_tanh": _gelu_tanh_slope,
}

KERNELS["chain_rule"] = lambda call, grad, point: grad * _SLOPES[call.attrs["function"]](point)
KERNELS["gelu"] = lambda call, x: x * (_gelu_gate(x) if call.attrs["approximate"] else _normal_cdf(x))
KERNELS["scale"] = lambda call, x: x * call.attrs["scale"] + call.attrs["bias"]
KERNELS["pow"] = lambda call, x: x ** call.attrs["exponent"]
KERNELS["masked"] = lambda call, x, mask: np.where((mask != 0) == call.attrs["keep"], x * call.attrs["scale"], 0)
KERNELS["full"] = lambda call: np.full(call.shape, call.attrs["value"])
KERNELS["arange"] = lambda call: call.attrs["start"] + call.attrs["step"] * np.r_[call.results[0]]


@kernel_of("random_mask")
def _random_mask(call: Call) -> Any:
    draws = np.random.default_rng(abs(call.attrs["seed"])).random(call.attrs["shape"])
    return draws[call.results[0]] < call.attrs["keep"]
