"""An op's sharding rule, as data."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardsat.sharding.tensor import Shape

Dim = tuple[str, ...]
"""The factors that make up one tensor dim, major first. A dim of size 1 has none."""

Term = tuple[Dim, ...]

Labels = tuple[str | None, ...]
"""A name for each dim. One with none is never split."""

ADDITIVE = ("sum", "avg")


@dataclass(frozen=True)
class Rule:
    """Which factors each dim of each operand and result is made of, and what the op needs of them."""

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    factors: tuple[tuple[str, int], ...]
    """Each factor with its size, which is above 1."""
    whole: frozenset[str] = frozenset()
    """The factors that a device must see in full."""
    reduction: str = "sum"
    """How a result that lacks a split factor is put together."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Groups of operands that may be partial together: ((0, 1),) for a sum, ((0,), (1,)) for a product."""
    passes: tuple[str, ...] = ADDITIVE
    """The reductions that commute with the op in those groups."""

    @property
    def result_shapes(self) -> tuple[Shape, ...]:
        sizes = dict(self.factors)
        return tuple(tuple(math.prod(sizes[factor] for factor in dim) for dim in term) for term in self.results)

    @property
    def volume(self) -> int:
        """The number of points in the op's loop nest."""
        return math.prod(size for _, size in self.factors)

    @cached_property
    def reduces(self) -> tuple[bool, ...]:
        """For each result, whether it lacks a factor that may be split."""
        return tuple(not self.whole.issuperset(self.lacked_by(term)) for term in self.results)

    def labels(self, with_whole: bool = False) -> tuple[tuple[Labels, ...], tuple[Labels, ...]]:
        """Of the operands and the results. A dim takes the name of its major factor, if that is major everywhere."""
        minor = {factor for term in self.operands + self.results for dim in term for factor in dim[1:]}
        unnamed = minor if with_whole else minor | self.whole
        operands, results = (
            tuple(tuple(dim[0] if dim and dim[0] not in unnamed else None for dim in term) for term in side)
            for side in (self.operands, self.results)
        )
        return operands, results

    def lacked_by(self, term: Term) -> list[str]:
        present = {factor for dim in term for factor in dim}
        return [factor for factor, _ in self.factors if factor not in present]

    def __str__(self) -> str:
        def side(terms: tuple[Term, ...]) -> str:
            return ", ".join(" ".join(map(_dim_text, term)) for term in terms)

        text = f"{side(self.operands)} -> {side(self.results)}".strip()
        return f"{text}; whole {' '.join(sorted(self.whole))}" if self.whole else text


def _dim_text(dim: Dim) -> str:
    return f"({' '.join(dim)})" if len(dim) > 1 else "".join(dim) or "1"
