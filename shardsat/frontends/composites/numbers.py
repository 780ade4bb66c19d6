"""Arithmetic that several frameworks have, spelled in our ops."""

import math

from shardsat.frontends.lowering import Lowerer, Operand, Ref, need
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
    need(isinstance(base, Ref) or base > 0)  # A tensor's base is taken to be positive, as its gradient needs.
    logarithm = to.op("log", base) if isinstance(base, Ref) else math.log(base)
    return to.op("exp", arithmetic(to, "multiply", exponent, logarithm))


def clip(to: Lowerer, x: Ref, least: Operand | None, most: Operand | None) -> Ref:
    """An element on a bound keeps its whole gradient."""
    for bound, beyond in ((least, "less_than"), (most, "greater_than")):
        if bound is not None:
            x = to.elementwise("where", to.elementwise(beyond, x, bound), bound, x)
    return x


def truncated_quotient(to: Lowerer, x: Operand, y: Operand) -> Ref:
    x, y = to.tensor(x), to.tensor(y)
    if {to.dtype(x), to.dtype(y)} & FLOATS:
        return to.op("trunc", to.elementwise("divide", x, y))
    magnitude = to.elementwise("floor_divide", to.op("abs", x), to.op("abs", y))
    return to.elementwise("multiply", magnitude, to.elementwise("multiply", to.op("sign", x), to.op("sign", y)))


def remainder(to: Lowerer, x: Operand, y: Operand, floored: bool) -> Ref:
    quotient = to.elementwise("floor_divide", x, y) if floored else truncated_quotient(to, x, y)
    return arithmetic(to, "subtract", x, arithmetic(to, "multiply", quotient, y))


def log_softmax(to: Lowerer, x: Ref, dim: int) -> Ref:
    """As reductions, so that the dim can be split."""
    shifted = to.op("subtract", x, to.op("stop_gradient", to.op("max", x, axis=dim, keepdim=True)))
    return to.op("subtract", shifted, to.op("log", to.op("sum", to.op("exp", shifted), axis=dim, keepdim=True)))


def softplus(to: Lowerer, x: Ref) -> Ref:
    tail = to.op("log1p", to.op("exp", to.op("negative", to.op("abs", x))))
    return to.op("add", to.elementwise("maximum", x, 0), tail)
