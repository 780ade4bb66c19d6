"""Deciding the hubs: the nodes, such as a mask that every layer reads, whose many edges make the relaxation loose.

There are two ways, and each finds what the other misses.
"""

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.hubs.annealer import Annealer

HUB_DEGREE = 12

_BATCH_GROWTH = 1.4
_STEPS_PER_BATCH = 8
_STEPS_PER_PULL = 3
_FIRST_PULL = 0.7
_PULL_GROWTH = 1.1
_MAX_PULLS = 50
_DECIDED = 0.9


class Dive:
    """`noise` breaks the ties between mirror images, and makes one dive differ from the next.

    With `care` below 1, it takes fewer and bolder steps.
    """

    def __init__(
        self, annealer: Annealer, temperature: float, noise: float, care: float, rng: np.random.Generator
    ) -> None:
        self._annealer = annealer
        self._field = annealer.field
        self._temperature = temperature
        self._noise = noise
        self._rng = rng
        self._haste = care**-0.5

    def fix_in_turn(self, degree: float) -> None:
        """Fix the nodes with more edges than `degree`, most first, in growing batches."""
        field, batch = self._field, 1.0
        while len(hubs := np.flatnonzero(field.degrees > degree)):
            ranks = np.argsort(-self._shaken(field.degrees[hubs].astype(np.float64)))
            self._fix(hubs[ranks[: int(batch)]], self._shaken(self._annealer.marginals))
            self._annealer.cool(self._steps(_STEPS_PER_BATCH), momentum=0.8)
            batch *= _BATCH_GROWTH**self._haste

    def fix_together(self, degree: float) -> None:
        """Draw all such nodes towards their likelier choices, a little more each round, until they agree.

        Hubs that depend on each other then settle on the same mirror image.
        """
        annealer, field = self._annealer, self._field
        is_hub = field.degrees > degree
        if not is_hub.any():
            return
        costs, count = field.costs, field.starts[-1]
        weights = (is_hub * field.chains * self._temperature).repeat(field.sizes)
        leanings, pull = self._noise * self._rng.standard_normal(count), _FIRST_PULL
        field.costs = costs.copy()
        for _ in range(_MAX_PULLS):
            marginals = annealer.marginals[:count]
            if (np.maximum.reduceat(marginals, field.starts[:-1])[is_hub] > _DECIDED).all():
                break
            field.costs[:count] -= pull * weights * (marginals + leanings * (marginals > 0.01))
            annealer.cool(self._steps(_STEPS_PER_PULL), momentum=0.7)
            pull *= _PULL_GROWTH**self._haste
        field.costs = costs
        self._fix(np.flatnonzero(is_hub), annealer.marginals)
        annealer.cool(self._steps(_STEPS_PER_BATCH), momentum=0.8)

    def _steps(self, count: int) -> Floats:
        return np.full(round(count / self._haste), self._temperature)

    def _fix(self, nodes: Ints, marginals: Floats) -> None:
        starts = self._field.starts
        likeliest = [marginals[starts[node] : starts[node + 1]].argmax() for node in nodes]
        self._field.fix(nodes, np.array(likeliest, dtype=np.int64))

    def _shaken(self, values: Floats) -> Floats:
        shaken: Floats = values * np.exp(4 * self._noise * self._rng.standard_normal(len(values)))
        return shaken
