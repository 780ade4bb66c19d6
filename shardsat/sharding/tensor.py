"""Dtypes, and a tensor's shape and dtype as one value."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardsat.base.errors import InputError, one_of, whole_number

Shape = tuple[int, ...]

# In order of promotion.
ITEM_BYTES = {"bool": 1, "i8": 1, "i32": 4, "i64": 8, "f8": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}
FLOATS = frozenset({"f8", "f16", "bf16", "f32", "f64"})
MAX_RANK = 16
MAX_ELEMENTS = 2**46

_LONG_NAMES = {
    "float64": "f64", "double": "f64", "fp64": "f64",
    "float32": "f32", "float": "f32", "fp32": "f32",
    "float16": "f16", "half": "f16", "fp16": "f16",
    "bfloat16": "bf16",
    "float8": "f8", "float8_e4m3fn": "f8", "float8_e5m2": "f8", "fp8": "f8",
    "int64": "i64", "long": "i64", "int32": "i32", "int8": "i8", "boolean": "bool",
}  # fmt: skip


def parse_dtype(name: object) -> str:
    """The short name for `bf16`, `bfloat16` or `torch.bfloat16`."""
    word = one_of(str(name).rpartition(".")[2], [*ITEM_BYTES, *_LONG_NAMES], "dtype")
    return _LONG_NAMES.get(word, word)


class TensorType(NamedTuple):
    shape: Shape
    dtype: str

    @classmethod
    def checked(cls, shape: Sequence[object], dtype: object) -> "TensorType":
        if len(shape) > MAX_RANK:
            raise InputError(f"the shape has {len(shape)} dims, and may have at most {MAX_RANK}. Merge some.")
        sizes = tuple(whole_number(size, f"dim {dim} of shape {list(shape)}") for dim, size in enumerate(shape))
        if math.prod(sizes) > MAX_ELEMENTS:
            raise InputError(f"shape {list(sizes)} has more than the {MAX_ELEMENTS} elements allowed. Check its sizes.")
        return cls(sizes, parse_dtype(dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.elements * self.item_bytes

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def promote(*tensors: TensorType) -> str:
    """The dtype of a result. As in torch, a 0-d operand widens it only from integer to float."""
    candidates = [tensor for tensor in tensors if tensor.is_float] or tensors or [TensorType((), "f32")]
    dtypes = {tensor.dtype for tensor in candidates if tensor.shape} or {tensor.dtype for tensor in candidates}
    if {"f16", "bf16"} <= dtypes:
        dtypes.add("f32")
    return max(dtypes, key=list(ITEM_BYTES).index)


def floating(dtype: str) -> str:
    return dtype if dtype in FLOATS else "f32"


def widened(dtype: str) -> str:
    """The dtype in which kernels keep statistics such as a mean."""
    return "f64" if dtype == "f64" else "f32"
