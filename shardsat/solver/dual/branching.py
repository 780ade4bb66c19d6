"""Branch and bound on the terms that move most memory.

A blend that fits may hold a fraction of one huge weight. Deciding that term closes the gap which it opens.
"""

import heapq
import itertools
import math

import numpy as np

from shardsat.solver.dual.elimination import Ban
from shardsat.solver.dual.multipliers import Blend, Priced, Pricer
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.network import FORBIDDEN


class Tree:
    def __init__(self, incumbent: Incumbent, pricer: Pricer, root: Priced) -> None:
        self._incumbent = incumbent
        self._pricer = pricer
        self._serial = itertools.count()
        self._leaves: list[tuple[float, int, tuple[Ban, ...], Priced]] = [(root.bound, next(self._serial), (), root)]

    @property
    def blend(self) -> Blend:
        """That of the leaf with the lowest bound."""
        return self._leaves[0][3].blend

    def branch(self) -> bool:
        """Split the leaf with the lowest bound. Says whether its blend had a term to split on."""
        _, _, bans, priced = self._leaves[0]
        split = self._widest_swing(priced)
        if split is None:
            return False
        term, size = split
        children = [(*bans, Ban(term, 0, size)), (*bans, Ban(term, size + 1, FORBIDDEN))]
        solved = [self._pricer.improve(child, priced) for child in children]
        heapq.heappop(self._leaves)
        for child, result in zip(children, solved, strict=True):
            heapq.heappush(self._leaves, (result.bound, next(self._serial), child, result))
        self._incumbent.raise_bound(self._leaves[0][0])
        return True

    def _widest_swing(self, priced: Priced) -> tuple[int, int] | None:
        if len(priced.blend) < 2 or priced.bound == math.inf:
            return None
        usages = np.array([candidate.usages for candidate, _ in priced.blend])
        weights = np.array([weight for _, weight in priced.blend])
        mean = weights @ usages / weights.sum()
        swings = (weights @ np.abs(usages - mean)) * self._pricer.rows.term_prices(priced.prices)
        swings *= usages.min(axis=0) < usages.max(axis=0)
        if not swings.any():
            return None
        term = int(swings.argmax())
        return term, int(np.clip(int(mean[term]), usages[:, term].min(), usages[:, term].max() - 1))
