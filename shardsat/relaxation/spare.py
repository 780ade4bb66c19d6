"""What saving activations or making them again costs on any mesh, if all devices share that evenly.

A rough skeleton leaves this part out, so the two add up. It depends on one number, the price of a saved byte in
nanoseconds of the backward pass. A least cost is concave in a price, so it lies above the lines between known points.
"""

import copy
import math

import numpy as np

from shardsat.base.jit import Floats
from shardsat.relaxation import resources
from shardsat.relaxation.blocks import BlockSolver, Effort
from shardsat.relaxation.pricing import Tables
from shardsat.relaxation.skeleton import Kind, Skeleton
from shardsat.relaxation.usage import LeastCosts

# Around the price at which a byte is worth the time to read it. They lie closest where most choices change.
_PRICES = np.append(0, 1.5 ** np.concatenate([np.arange(-6, 0, 2), np.arange(0, 11, 0.5), np.arange(11, 20)]))
_TOLERANCE = 1e-4
_MOST_LINES = 7
_FREE = 1e-30


def only_spare(skeleton: Skeleton) -> Skeleton:
    """Only the ops that need not run take time, and only activations take room."""

    def kind(whole: Kind) -> Kind:
        return whole._replace(
            vertices=tuple(
                each if each.op and each.op.is_optional else each._replace(resource=None) for each in whole.vertices
            ),
            edges=tuple(each for each in whole.edges if not (each.item_bytes and each.form.is_weight)),
            held=tuple(each for each in whole.held if not each[1].is_weight and each[3] in resources.MEMORY),
        )

    return skeleton._replace(kinds=list(map(kind, skeleton.kinds)), launch_time=0)


class Spare:
    def __init__(self, solver: BlockSolver, tables: Tables, time_of_a_byte: float) -> None:
        """Both are for one device, and for sizes that no device exceeds."""
        self._prices, found = _PRICES * time_of_a_byte, list[Floats]()
        self._holds_once = np.array(
            [any(each[3] == resources.RESIDENT for each in kind.held) for kind in solver.networks.skeleton.kinds]
        )[solver.networks.skeleton.blocks]

        def least(prices: Floats, tolerance: float) -> Floats:
            solved = solver.solve(tables, prices, Effort(tolerance, 1, is_afresh=True, rounds_off=False))
            return solver.least_costs(solved, tables, prices).blocks.clip(0)

        for price in self._prices:
            found.append(least(_prices(1, price, price), _TOLERANCE * max(found[-1]) if found else math.inf))
        self.resident, self.saved, self.pending = (
            least(resources.unit_prices(each), _TOLERANCE) for each in resources.MEMORY
        )
        """By block, the least bytes that it holds of each kind."""
        self._costs = np.maximum.accumulate(found)
        self._slopes = np.vstack([np.diff(self._costs, axis=0) / np.diff(self._prices)[:, None], 0 * found[0]])

    def scaled(self, share: float) -> "Spare":
        """For devices that each have at least this share of every tensor and op."""
        smaller = copy.copy(self)
        smaller._costs, smaller._slopes, smaller.resident, smaller.saved, smaller.pending = (
            share * each for each in (self._costs, self._slopes, self.resident, self.saved, self.pending)
        )
        return smaller

    def lines(self) -> tuple[LeastCosts, ...]:
        """At the prices where most is made again instead of saved."""
        costs, slopes = self._costs * ~self._holds_once, self._slopes @ ~self._holds_once
        chosen = 1 + np.argsort(np.diff(slopes[:-1]) * self._prices[1:-1])[:_MOST_LINES]
        return tuple(LeastCosts(_prices(1, 0, self._prices[at]), costs[at]) for at in sorted(chosen))

    def usage(self, prices: Floats) -> Floats:
        """By block and resource, a usage that costs the least at these prices."""
        resident, stash = prices[[resources.RESIDENT, resources.STASH]] / max(_FREE, prices[resources.BACKWARD])
        at = np.searchsorted(self._prices, np.where(self._holds_once, min(resident, stash), stash), side="right") - 1
        blocks, usage = np.arange(len(at)), np.zeros((len(at), resources.COUNT))
        held = self._slopes[at, blocks]
        usage[:, resources.BACKWARD] = self._costs[at, blocks] - held * self._prices[at]
        usage[blocks, np.where(self._holds_once & (resident < stash), resources.RESIDENT, resources.STASH)] = held
        usage[:, resources.PENDING] = self.pending
        return usage


def _prices(backward: float, resident: float, stash: float) -> Floats:
    prices = np.zeros(resources.COUNT)
    prices[[resources.BACKWARD, resources.RESIDENT, resources.STASH]] = backward, resident, stash
    return prices
