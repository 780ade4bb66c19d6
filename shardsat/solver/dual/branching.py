"""Branch and bound on the terms that move most memory.

The master LP's combination may hold a fraction of one huge weight. Deciding that term closes the gap which it opens.
"""

import heapq
import itertools
import math

import numpy as np

from shardsat.solver.dual.elimination import Restriction
from shardsat.solver.dual.master_lp import Combination
from shardsat.solver.dual.multipliers import DualPoint, LagrangianDual
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.network import FORBIDDEN


class Tree:
    def __init__(self, incumbent: Incumbent, dual: LagrangianDual, root: DualPoint) -> None:
        self._incumbent = incumbent
        self._dual = dual
        self._serial = itertools.count()
        self._leaves: list[tuple[float, int, tuple[Restriction, ...], DualPoint]] = [
            (root.bound, next(self._serial), (), root)
        ]

    @property
    def combination(self) -> Combination:
        """That of the leaf with the lowest bound."""
        return self._leaves[0][3].combination

    def branch(self) -> bool:
        """Split the leaf with the lowest bound. Says whether its combination had a term to split on."""
        _, _, restrictions, point = self._leaves[0]
        split = self._widest_swing(point)
        if split is None:
            return False
        term, size = split
        children = [
            (*restrictions, Restriction(term, 0, size)),
            (*restrictions, Restriction(term, size + 1, FORBIDDEN)),
        ]
        solved = [self._dual.maximise(child, point) for child in children]
        heapq.heappop(self._leaves)
        for child, result in zip(children, solved, strict=True):
            heapq.heappush(self._leaves, (result.bound, next(self._serial), child, result))
        self._incumbent.raise_bound(self._leaves[0][0])
        return True

    def _widest_swing(self, point: DualPoint) -> tuple[int, int] | None:
        if len(point.combination) < 2 or point.bound == math.inf:
            return None
        usages = np.array([candidate.usages for candidate, _ in point.combination])
        weights = np.array([weight for _, weight in point.combination])
        mean = weights @ usages / weights.sum()
        swings = (weights @ np.abs(usages - mean)) * self._dual.rows.term_multipliers(point.multipliers)
        swings *= usages.min(axis=0) < usages.max(axis=0)
        if not swings.any():
            return None
        term = int(swings.argmax())
        return term, int(np.clip(int(mean[term]), usages[:, term].min(), usages[:, term].max() - 1))
