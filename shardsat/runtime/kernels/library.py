"""What kernels need of an array library: the array API standard, and the few things that it lacks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardsat.sharding.tensor import FLOATS, Shape

Array = Any
"""An array of NumPy, torch or JAX."""

LONG_NAMES = {
    "f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8": "float8_e4m3fn",
    "i64": "int64", "i32": "int32", "i8": "int8", "bool": "bool",
}  # fmt: skip


class Library:
    """NumPy's, which the back ends override. With `floats`, every float tensor is held in that dtype."""

    xp: Any = np
    fused: Mapping[str, Callable[..., Any]] = {}
    """The library's own kernels, which take the place of the shared ones."""

    def __init__(self, floats: str | None = "f64") -> None:
        self.floats = floats

    def held_as(self, dtype: str) -> str:
        return self.floats if self.floats and dtype in FLOATS else dtype

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, LONG_NAMES[self.held_as(name)])

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x).astype(self.dtype(dtype), copy=False)

    def widened(self, x: Array) -> Array:
        """In 32-bit floats or more, in which fused layers do their arithmetic."""
        return x if x.dtype in (self.xp.float32, self.xp.float64) else self.cast(x, "f32")

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        return self.xp.full(shape, value, dtype=dtype)

    def arange(self, size: int) -> Array:
        return self.xp.arange(size)

    def at_least(self, flags: Array) -> Array:
        """Indices that take in all the true flags. A library without data-dependent shapes gives them all."""
        return self.xp.nonzero(flags)[0]

    def length(self, needed: Array, most: int) -> int:
        """A dim's size, from data. A library without data-dependent shapes gives the most that it could be."""
        return int(needed)

    def einsum(self, equation: str, *operands: Array) -> Array:
        return np.einsum(equation, *operands, optimize=sum(operand.size for operand in operands) > 4096)

    def erf(self, x: Array) -> Array:
        return np.vectorize(math.erf, otypes=[np.float64])(x)

    def add_at(self, shape: Shape, index: Sequence[Array], values: Array) -> Array:
        """Zeros, plus `values` at the places that `index` gives for the leading dims. Repeated places add up."""
        total = np.zeros(shape, values.dtype)
        np.add.at(total, tuple(index), values)
        return total


NUMPY = Library()
