"""A schedule's bound, carried from one mesh to another with no new program.

The duals of a program say how much each of its rows adds to the bound. On another mesh the same rows hold with other
costs of the blocks, so the bound moves by the duals times the differences. Most meshes cost about the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.relaxation.usage import LeastCosts, Query

# Ten times the tolerances of the LP solver.
ROUNDOFF = 1e-6
# A mesh seldom gains more than this share on the one that a certificate was made for.
_MOST_GAIN = 0.01


class Term(NamedTuple):
    costs: LeastCosts
    """A mesh's answer."""
    weights: Floats
    """By chunk, what a nanosecond more of its costs adds to the bound."""

    @property
    def query(self) -> Query:
        assert self.costs.query is not None
        return self.costs.query

    def lack_of(self, other: LeastCosts) -> float:
        """About how much of the bound is lost with those costs."""
        return float(self.weights.mean() * (self.costs.blocks - other.blocks).sum())


Answer = Callable[[Query], LeastCosts]


class Certificate(NamedTuple):
    bound: float
    terms: tuple[Term, ...]
    """For the costs that depend on the mesh."""

    @property
    def is_rough(self) -> bool:
        return all(each.costs.lacks_spare for each in self.terms)

    def bound_by(self, answer: Answer) -> float:
        """For the mesh that gives these answers."""
        return self._moved([answer(each.query) for each in self.terms])

    def bound_up_to(self, enough: float, at_hand: Answer, answer: Answer) -> float:
        """The same, with as few answers as it needs. The others are replaced by the lower ones that are at hand."""
        known, hoped = [at_hand(each.query) for each in self.terms], [each.costs for each in self.terms]
        for at in np.argsort([-each.lack_of(own) for each, own in zip(self.terms, known, strict=True)]).tolist():
            if not (value := self._moved(known)) < enough <= self._moved(hoped) + _MOST_GAIN * self.bound:
                return value
            known[at] = hoped[at] = answer(self.terms[at].query)
        return self._moved(known)

    def _moved(self, answers: list[LeastCosts]) -> float:
        """Each block may lie in the chunk where its difference counts least."""
        if not self.terms:
            return self.bound
        pairs = [(own, each.costs) for own, each in zip(answers, self.terms, strict=True)]
        weights = np.array([each.weights for each in self.terms]).T
        blocks = weights @ [own.blocks - known.blocks for own, known in pairs]
        starts, ends = (weights @ [np.subtract(own.cut, known.cut) for own, known in pairs]).T
        changes = np.concatenate([blocks[0, :1], blocks[:, 1:-1].min(axis=0), blocks[-1, -1:], starts[1:], ends[:-1]])
        if not np.isfinite(changes).all():
            return 0
        return float(self.bound + changes.sum() - ROUNDOFF * np.abs(changes).sum())
