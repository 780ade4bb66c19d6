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


class Term(NamedTuple):
    costs: LeastCosts
    weights: Floats
    """By chunk, what a nanosecond more of its costs adds to the bound."""


class Certificate(NamedTuple):
    bound: float
    terms: tuple[Term, ...]
    """For the costs that depend on the mesh."""

    @property
    def is_rough(self) -> bool:
        return all(each.costs.lacks_spare for each in self.terms)

    def bound_by(self, answer: Callable[[Query], LeastCosts]) -> float:
        """For the mesh that gives these answers. Each block may lie in the chunk where its difference counts least."""
        if not self.terms:
            return self.bound
        pairs = [(answer(costs.query), costs) for costs, _ in self.terms if costs.query]
        weights = np.array([each.weights for each in self.terms]).T
        blocks = weights @ [own.blocks - known.blocks for own, known in pairs]
        starts, ends = (weights @ [np.subtract(own.cut, known.cut) for own, known in pairs]).T
        changes = np.concatenate([blocks[0, :1], blocks[:, 1:-1].min(axis=0), blocks[-1, -1:], starts[1:], ends[:-1]])
        if not np.isfinite(changes).all():
            return 0
        return float(self.bound + changes.sum() - ROUNDOFF * np.abs(changes).sum())
