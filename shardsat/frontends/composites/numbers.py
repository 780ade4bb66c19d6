"""Arithmetic that several frameworks have, spelled in our ops."""

import math
from collections.abc import Sequence

from shardsat.frontends.lowering import Lowerer, Operand, Ref
from shardsat.sharding.tensor import FLOATS


def arithmetic(to: Lowerer, op: str, x: Operand, y: Operand) -> Ref:
    """Add, subtract, multiply or divide. With a plain number that is one `scale`, which saves no operand."""
    if isinstance(x, Ref) and not isinstance(y, Ref) and (y or op != "divide"):
        factor, bias = {"add": (1, y), "subtract": (1, -y), "multiply": (y, 0)}.get(op) or (1 / y, 0)
        return to.scale(x, factor, bias)
    if isinstance(y, Ref) and not isinstance(x, Ref) and op != "divide":
        return to.scale(y, *{"add": (1, x), "subtract": (-1, x), "multiply": (x, 0)}[op])
    return to.elementwise(op, x, y)


def power(to: Lowerer, base: Operand, exponent: Operand) -> Ref:
    if isinstance(exponent, Ref) and (known := to.known_number(exponent)) is not None and not to.rank(exponent):
        exponent = known
    if not isinstance(exponent, Ref):
        return to.op("pow", to.tensor(base), exponent=float(exponent))
    raised = to.elementwise("power", base, exponent)
    return raised if to.graph.types[raised].is_float == to.expected.is_float else to.op("round", raised)


def clip(to: Lowerer, x: Ref, least: Operand | None, most: Operand | None, flat_at_bounds: bool = False) -> Ref:
    """An element on a bound keeps its whole gradient, or with `flat_at_bounds` loses it."""
    tests = ("less_equal", "greater_equal") if flat_at_bounds else ("less_than", "greater_than")
    for bound, beyond in zip((least, most), tests, strict=True):
        if bound is not None:
            x = to.elementwise("where", to.elementwise(beyond, x, bound), bound, x)
    return x


def elu(to: Lowerer, x: Ref, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Ref:
    """The exponential sees only the negative elements, since an overflow in the others would spoil their gradient."""
    is_positive = to.elementwise("greater_than", x, 0)
    curve = to.op("expm1", to.scale(to.op("masked", x, is_positive, keep=False), input_scale))
    return to.scale(to.op("where", is_positive, x, to.scale(curve, alpha)), scale)


def mish(to: Lowerer, x: Ref) -> Ref:
    return to.op("multiply", x, to.op("tanh", to.op("softplus", x)))


def root(to: Lowerer, x: Ref, degree: float = 2) -> Ref:
    """The last step of a norm, which has a slope of 0 at 0."""
    is_zero = to.elementwise("equal", x, 0)
    safe = to.elementwise("where", is_zero, 1, x)
    return to.op("masked", to.op("sqrt", safe) if degree == 2 else power(to, safe, 1 / degree), is_zero, keep=False)


def norm(to: Lowerer, x: Ref, order: float, dims: Sequence[int], keepdim: bool) -> Ref:
    over = {"axis": tuple(dims), "keepdim": keepdim}
    if math.isinf(order):
        return to.op("max" if order > 0 else "min", to.op("abs", x), **over)
    if order in (0, 1):
        return to.op("sum", to.op("abs", x) if order else to.elementwise("not_equal", x, 0), **over)
    if order < 0:
        return power(to, to.op("sum", power(to, to.op("abs", x), order), **over), 1 / order)
    terms = power(to, x, 2) if order == 2 else root(to, to.op("abs", x), 1 / order)
    return root(to, to.op("sum", terms, **over), order)


def log_sum_exp(to: Lowerer, x: Ref, dims: Sequence[int]) -> Ref:
    """It keeps its dims."""
    top = to.op("stop_gradient", to.op("max", x, axis=tuple(dims), keepdim=True))
    top = to.op("masked", top, to.elementwise("less_than", to.op("abs", top), math.inf))
    total = to.op("sum", to.op("exp", to.op("subtract", x, top)), axis=tuple(dims), keepdim=True)
    return to.op("add", to.op("log", total), top)


def truncated_quotient(to: Lowerer, x: Operand, y: Operand) -> Ref:
    x, y = to.tensor(x), to.tensor(y)
    if {to.dtype(x), to.dtype(y)} & FLOATS:
        return to.op("trunc", to.elementwise("divide", x, y))
    magnitude = to.elementwise("floor_divide", to.op("abs", x), to.op("abs", y))
    return to.elementwise("multiply", magnitude, to.elementwise("multiply", to.op("sign", x), to.op("sign", y)))


def remainder(to: Lowerer, x: Operand, y: Operand, floored: bool) -> Ref:
    """With the divisor's sign if `floored`, and otherwise with that of `x`."""
    x, y = to.tensor(x), to.tensor(y)
    if floored:
        return to.elementwise("remainder", x, y)
    is_negative = to.elementwise("less_than", x, 0)
    size = to.elementwise("remainder", to.op("where", is_negative, to.op("negative", x), x), to.op("abs", y))
    return to.elementwise("where", is_negative, to.op("negative", size), size)


def log_softmax(to: Lowerer, x: Ref, dim: int) -> Ref:
    """As reductions, so that the dim can be split."""
    shifted = to.op("subtract", x, to.op("stop_gradient", to.op("max", x, axis=dim, keepdim=True)))
    return to.op("subtract", shifted, to.op("log", to.op("sum", to.op("exp", shifted), axis=dim, keepdim=True)))
