"""Ops with no operands. Each device makes its own block."""

import math

from shardsat.base.errors import InputError
from shardsat.rules.notation import bind, dim_names, line
from shardsat.rules.ops.definition import Ints, Outcome, Trait, op
from shardsat.sharding.tensor import TensorType, floating, parse_dtype


def _generated(shape: Ints, dtype: str) -> Outcome:
    result = TensorType.checked(shape, dtype)
    dims = dim_names(result.rank)
    return Outcome(bind(line([], [dims]), [], sizes=dict(zip(dims, result.shape, strict=True))), result.dtype)


@op("full", Trait.FUSES, differentiable=False)
def full(*, shape: Ints, value: float, dtype: str = "f32") -> Outcome:
    return _generated(shape, dtype)


@op("arange", Trait.FUSES, differentiable=False)
def arange(*, size: int, start: float = 0.0, step: float = 1.0, dtype: str = "i64") -> Outcome:
    return _generated((size,), dtype)


@op("random_mask", Trait.FUSES, differentiable=False)
def random_mask(*, shape: Ints, keep: float, seed: int = 0) -> Outcome:
    """True with probability `keep`. An element depends on the seed and its position alone, so replicas agree."""
    if not 0 <= keep <= 1:
        raise InputError(f"keep is {keep}. Give a probability from 0 to 1.")
    return _generated(shape, "bool")


@op("random_uniform", Trait.FUSES, differentiable=False)
def random_uniform(*, shape: Ints, seed: int = 0, dtype: str = "f32") -> Outcome:
    """Between 0 and 1, and like a random mask the same under every layout."""
    return _generated(shape, floating(parse_dtype(dtype)))


@op("constant", differentiable=False)
def constant(*, shape: Ints, values: tuple[int | float, ...], dtype: str = "f32") -> Outcome:
    """`values` is in row-major order."""
    outcome = _generated(shape, dtype)
    if len(values) != math.prod(shape):
        raise InputError(f"it has {len(values)} values for the shape {list(shape)}. Give {math.prod(shape)}.")
    return outcome
