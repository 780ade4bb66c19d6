"""The least that one move of a recipe can take: its shortest route among coarse states."""

import functools
import math
from collections.abc import Hashable

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.model import CostModel
from shardsat.cost.routes import Cargo
from shardsat.recipes.recipe import STAGE_AXES
from shardsat.relaxation import states
from shardsat.relaxation.pricing import HopPrices, fill_moves, groups_of
from shardsat.sharding.layout import Axes

WHOLE, PARTIAL = -1, -2

Digits = tuple[int, ...]
"""For each axis of a recipe's mesh, the dim that it splits, or one of those two."""


class MoveTimes:
    def __init__(self, hops: HopPrices) -> None:
        self._hops = hops
        self._tables: dict[Hashable, Floats] = {}
        self._links = functools.cache(lambda costs, axes: tuple(map(costs.placement, groups_of(axes))))
        self.time = functools.cache(self._time)
        self.half_send = functools.cache(lambda costs, size: float(hops.half_sends(costs, np.array([size]))[0]))

    def _time(self, costs: CostModel, cargo: Cargo, nbytes: int, before: Digits, after: Digits) -> float:
        """An axis that splits the same dim before and after has no part in the route."""
        ends = {
            axis: own for axis, *own in zip(STAGE_AXES, before, after, strict=True) if axis in costs.mesh.splitting_axes
        }
        staying = [axis for axis, (old, new) in ends.items() if old == new >= 0]
        axes = tuple(axis for axis in ends if axis not in staying)
        if not any(old not in (new, WHOLE) for old, new in ends.values()):
            return 0
        # Dims are told apart only as far as an all-to-all needs it.
        reached = next((new for old, new in ends.values() if old != new and min(old, new) >= 0), None)
        classes = 1 + (reached is not None)

        def state(side: int) -> int:
            coarse = {WHOLE: states.IDLE, PARTIAL: states.PARTIAL, reached: states.FIRST_CLASS + 1}
            own = (coarse.get(ends[axis][side], states.FIRST_CLASS) for axis in axes)
            return sum(digit * (states.FIRST_CLASS + classes) ** at for at, digit in enumerate(own))

        table = self._table(costs, axes, nbytes // costs.mesh.pieces(staying), classes, cargo.bucketed)
        time = float(table[state(0), state(1)])
        for side in (0, 1) if cargo.unwritten else ():
            time += costs.memory_time(nbytes // costs.mesh.pieces(axis for axis, own in ends.items() if own[side] >= 0))
        return time if time < math.inf else 0

    def _table(self, costs: CostModel, axes: Axes, nbytes: int, classes: int, bucketed: bool) -> Floats:
        if (key := (self._links(costs, axes), nbytes, classes, bucketed)) not in self._tables:
            count, sizes = states.absent_state(classes, len(axes)) + 1, np.array(list(map(costs.mesh.size, axes)))
            fill_moves(
                classes, sizes, self._hops.on_axes(costs, axes, [nbytes], bucketed)[0], cells := np.zeros(2 * count**2)
            )
            self._tables[key] = cells[: count**2].reshape(count, count).copy()
        return self._tables[key]
