"""Complex tensors, as far as rotary embeddings use them. Each is held as its real and its imaginary part."""

from dataclasses import dataclass
from typing import Any

from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Operand, Ref, need
from shardsat.frontends.pytorch.aten import LOWERINGS


@dataclass(frozen=True)
class Complex:
    real: Ref
    imaginary: Ref


# These only move elements about, so they take each part alone.
_MOVING = {
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "permute", "transpose",
    "slice", "select", "index", "index_select", "to", "_to_copy", "clone", "contiguous", "alias", "detach", "repeat",
}  # fmt: skip


def from_pairs(to: Lowerer, x: Ref) -> Complex:
    """From a last dim of size 2."""
    return Complex(*(to.reshape(each, to.shape(x)[:-1]) for each in to.multi_op("split_with_num", x, num=2, axis=-1)))


def _multiply(to: Lowerer, x: Complex | Operand, y: Complex | Operand) -> Complex:
    def times(one: Operand, other: Operand) -> Ref:
        return composites.arithmetic(to, "multiply", one, other)

    if isinstance(x, Complex) and isinstance(y, Complex):
        real = to.op("subtract", times(x.real, y.real), times(x.imaginary, y.imaginary))
        return Complex(real, to.op("add", times(x.real, y.imaginary), times(x.imaginary, y.real)))
    number, factor = (x, y) if isinstance(x, Complex) else (y, x)
    assert isinstance(number, Complex) and not isinstance(factor, Complex)
    need(not isinstance(factor, complex))
    return Complex(times(number.real, factor), times(number.imaginary, factor))


_ARITHMETIC: dict[str, Any] = {
    "view_as_complex": from_pairs,
    "view_as_real": lambda to, x: to.op("stack", x.real, x.imaginary, axis=-1),
    "complex": lambda to, *parts: Complex(*(to.expand(each, to.expected.shape) for each in parts)),
    "polar": lambda to, size, angle: _multiply(to, Complex(to.op("cos", angle), to.op("sin", angle)), size),
    "mul": _multiply,
    "real": lambda to, x: x.real,
    "imag": lambda to, x: x.imaginary,
    "conj": lambda to, x: Complex(x.real, to.scale(x.imaginary, -1)),
}


def lower_complex(to: Lowerer, name: str, args: Any, kwargs: Any, makes_complex: bool) -> Complex | Ref:
    """`to.expected` is the type of one part. Raises Unsupported for any other op."""
    if name in _ARITHMETIC:
        result: Complex | Ref = _ARITHMETIC[name](to, *args)
        return result
    need(name in _MOVING and isinstance(args[0], Complex) and makes_complex)
    dtype, to.expected = to.expected.dtype, to.expected._replace(dtype=to.dtype(args[0].real))
    return Complex(
        *(to.cast(LOWERINGS[name](to, part, *args[1:], **kwargs), dtype) for part in (args[0].real, args[0].imaginary))
    )
