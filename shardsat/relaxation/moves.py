"""The least that one move of a recipe can take: its shortest route among coarse states."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable

import numpy as np

from shardsat.base.jit import Floats
from shardsat.cost.model import CostModel, Packing
from shardsat.cost.routes import Cargo
from shardsat.relaxation import kernels, states
from shardsat.relaxation.pricing import HopPrices, fill_moves, groups_of
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh, divisors
from shardsat.sharding.moves import Collective

WHOLE, PARTIAL = -1, -2
SOMEWHERE = 99
"""For an axis that shrinks a tensor, and never moves it. It is no dim's number."""
# All devices can gather a huge tensor in a time that can still be priced. Beside it, latencies are as good as nothing.
_LONG_SECONDS = 2**22

Digits = tuple[int, ...]
"""For each axis of a recipe's mesh, the dim that it splits, or one of those three."""


class MoveTimes:
    def __init__(self, hops: HopPrices) -> None:
        self._hops = hops
        self._tables: dict[Hashable, Floats] = {}
        self._links = functools.cache(lambda costs, axes: tuple(map(costs.placement, groups_of(axes))))
        self.rates = functools.cache(self._rates)
        self.time = functools.cache(self._time)
        self.half_send = functools.cache(lambda costs, size: float(hops.half_sends(costs, np.array([size]))[0]))

    @staticmethod
    def huge_bytes(costs: CostModel) -> int:
        """No smaller tensor takes less time for each of its bytes."""
        slowest = min(costs.hardware.node_bandwidth, costs.hardware.network_bandwidth)
        return costs.cluster.devices * math.ceil(_LONG_SECONDS * slowest / costs.cluster.devices**2)

    def _rates(self, costs: CostModel) -> Callable[[tuple[Digits, Digits], Packing], float]:
        """From the two ends of a move to the least nanoseconds for each byte of its tensor."""
        nbytes = self.huge_bytes(costs)

        @functools.cache
        def rate(ends: tuple[Digits, Digits], packing: Packing) -> float:
            staying, axes, classes, *coarse = _coarse(costs.mesh.splitting_axes, *ends)
            time = (
                self._table(costs, axes, nbytes, classes, packing._replace(bucketed=False))[tuple(coarse)]
                if axes
                else 0
            )
            return time / nbytes / costs.mesh.pieces(staying) if time < math.inf else 0

        return rate

    def _time(self, costs: CostModel, cargo: Cargo, nbytes: int, before: Digits, after: Digits) -> float:
        names = costs.mesh.splitting_axes
        staying, axes, classes, *coarse = _coarse(names, before, after)
        if not axes:
            return 0
        time = float(
            self._table(costs, axes, nbytes // costs.mesh.pieces(staying), classes, cargo.packing)[tuple(coarse)]
        )
        for side in (before, after) if cargo.unwritten else ():
            time += costs.memory_time(
                nbytes // costs.mesh.pieces(itertools.compress(names, (own >= 0 for own in side)))
            )
        return time if time < math.inf else 0

    def _table(self, costs: CostModel, axes: Axes, nbytes: int, classes: int, packing: Packing) -> Floats:
        if (key := (self._links(costs, axes), nbytes, classes, packing)) not in self._tables:
            count, sizes = states.absent_state(classes, len(axes)) + 1, np.array(list(map(costs.mesh.size, axes)))
            fill_moves(
                classes, sizes, self._hops.on_axes(costs, axes, [nbytes], packing)[0], cells := np.zeros(2 * count**2)
            )
            self._tables[key] = cells[: count**2].reshape(count, count).copy()
        return self._tables[key]


@functools.lru_cache(maxsize=2**14)
def _coarse(names: Axes, before: Digits, after: Digits) -> tuple[Axes, Axes, int, int, int]:
    """The axes that split the same dim at both ends, those of the route if it needs one, its classes and its ends."""
    ends = dict(zip(names, zip(before, after, strict=True), strict=True))
    staying = tuple(axis for axis, (old, new) in ends.items() if old == new >= 0)
    needs_one = any(old not in (new, WHOLE) for old, new in ends.values())
    axes = tuple(axis for axis in ends if axis not in staying and needs_one)
    # Dims are told apart only as far as an all-to-all needs it.
    swapped = {dim for old, new in ends.values() if old != new and min(old, new) >= 0 for dim in (old, new)}
    classes = 1 + bool(swapped)

    def state(side: int) -> int:
        coarse = {WHOLE: kernels.IDLE, PARTIAL: kernels.PARTIAL, max(swapped, default=None): kernels.FIRST_CLASS + 1}
        own = (coarse.get(ends[axis][side], kernels.FIRST_CLASS) for axis in axes)
        return sum(digit * (kernels.FIRST_CLASS + classes) ** at for at, digit in enumerate(own))

    return staying, axes, classes, state(0), state(1)


def fastest_rate(costs_on: Callable[[Mesh], CostModel], devices: int) -> float:
    """The most bytes that a device sends in a nanosecond, in any collective of any group."""
    rates = []
    for inner in divisors(devices)[1:]:
        costs = costs_on(Mesh(outer=devices // inner, inner=inner))
        for axis, collective in itertools.product(costs.mesh.splitting_axes, set(Collective) - {Collective.SLICE}):
            time, sent = costs.traffic(collective, (axis,), MoveTimes.huge_bytes(costs))
            rates.append(sent / time)
    return max(rates, default=1)
