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

Answer = Callable[[Query], LeastCosts]


class Certificate(NamedTuple):
    bound: float
    costs: tuple[LeastCosts, ...]
    """Those that a mesh gave as its answers."""
    weights: Floats
    """By chunk and for each of those, what a nanosecond more adds to the bound."""

    @property
    def is_rough(self) -> bool:
        return all(each.lacks_spare for each in self.costs)

    def bound_by(self, answer: Answer) -> float:
        """For the mesh that gives these answers."""
        return self._moved(self._differences(answer)) if self.costs else self.bound

    def bound_up_to(self, enough: float, at_hand: Answer, answer: Answer) -> float:
        """The same, with as few answers as it needs. The others are replaced by the lower ones that are at hand."""
        if not self.costs:
            return self.bound
        known = self._differences(at_hand)
        hoped = np.zeros_like(known)
        for at in np.argsort(self.weights.mean(axis=0) * known[:, :-2].sum(axis=1)).tolist():
            if not (value := self._moved(known)) < enough <= self._moved(hoped) + _MOST_GAIN * self.bound:
                return value
            known[at] = hoped[at] = _difference(self.costs[at], answer)
        return self._moved(known)

    def _differences(self, answer: Answer) -> Floats:
        return np.array([_difference(each, answer) for each in self.costs])

    def _moved(self, differences: Floats) -> float:
        """Each block may lie in the chunk where its difference counts least."""
        blocks, (starts, ends) = (by_chunk := self.weights @ differences)[:, :-2], by_chunk[:, -2:].T
        changes = np.concatenate([blocks[0, :1], blocks[:, 1:-1].min(axis=0), blocks[-1, -1:], starts[1:], ends[:-1]])
        if not np.isfinite(changes).all():
            return 0
        return float(self.bound + changes.sum() - ROUNDOFF * np.abs(changes).sum())


def _difference(known: LeastCosts, answer: Answer) -> Floats:
    """Of the answer to the same query. It is by block, and then at a chunk's start and at its end."""
    assert known.query is not None
    costs = answer(known.query)
    return np.concatenate([costs.blocks - known.blocks, np.subtract(costs.cut, known.cut)])
