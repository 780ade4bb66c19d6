"""Weights that are stored in 4 or 8 bits. Each block of their last dim has its codes, and a byte for their scale."""

import math

from shardsat.base.errors import InputError, one_of
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Outcome, Trait, op
from shardsat.sharding.tensor import TensorType, parse_dtype

CODE_BITS = {"nf4": 4, "int8": 8}
_BLOCK = 64


def _block_bytes(block: int, codes: str) -> int:
    return -(-block * CODE_BITS[one_of(codes, CODE_BITS, "kind of codes")] // 8) + 1


def quantised(weight: TensorType, codes: str) -> tuple[TensorType, int]:
    """As it is stored, and the elements in a block."""
    block = math.gcd(weight.shape[-1], _BLOCK)
    return TensorType((*weight.shape[:-1], weight.shape[-1] // block, _block_bytes(block, codes)), "i8"), block


@op("dequantise", Trait.REARRANGES | Trait.EXPANDS, differentiable=False)
def dequantise(stored: TensorType, *, codes: str, block: int, dtype: str) -> Outcome:
    if block < 1 or stored.rank < 2 or stored.shape[-1] != _block_bytes(block, codes):
        raise InputError(f"its last dim must be the bytes of a block of {block} codes and a scale. Correct its shape.")
    rule = bind("... b k -> ... (b j)", [stored.shape], sizes={"j": block}, whole=["k", "j"])
    return Outcome(rule, parse_dtype(dtype), flops=stored.elements // stored.shape[-1] * block)
