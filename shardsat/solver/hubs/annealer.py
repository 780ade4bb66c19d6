"""Deterministic annealing: raising messages and multipliers together, on a bound that a soft minimum makes smooth.

Each node then has marginals, the probabilities of its choices, which give the expected load at every point. The
multipliers take a Newton step towards loads that just fit. Both converge slowly alone, so both carry momentum.
"""

import bisect
import copy
import itertools
import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import sweep_magnitude
from shardsat.solver.dual.relaxation import ROUNDOFF
from shardsat.solver.hubs import marginals
from shardsat.solver.hubs.field import Field
from shardsat.solver.network import NO_NODE, Network

_SWEEPS_PER_STEP = 2
_HARD_SWEEPS = 3
# A step looks for one new row in each of this many stretches of the schedule.
_STRETCHES = 12
_CLIMBING_PASSES = 100
_LEAST_DAMPING = 1e-5
_MAX_RETREATS = 12
# Each thread keeps several copies of them.
_MOST_MESSAGES = 12_000_000


def can_anneal(network: Network) -> bool:
    """Marginals are kept for nodes only, so memory on an edge could not be priced."""
    memory_on_edges = network.limit is not None and (network.usages.second != NO_NODE).any()
    if network.maxima or memory_on_edges:
        return False
    return 0 < int(network.degrees @ network.sizes) <= _MOST_MESSAGES


class Annealer:
    """The network must have no parallel edges, as after presolve."""

    def __init__(self, network: Network, deadline: Deadline) -> None:
        self._deadline = deadline
        self.field = field = Field(network)
        self.multipliers = np.zeros(network.horizon)
        """Of a byte at each point. Nearly all are zero."""
        self.marginals = np.zeros(len(field.costs))
        self._damping = 1e-3
        self._network = network
        first, _, table = network.usages
        constant = first == NO_NODE
        self._room = (network.limit or 0) - network.profile(network.smallest[table] * constant).astype(np.float64)
        held = np.flatnonzero(~constant & (network.limit is not None))
        held = held[np.argsort(first[held], kind="stable")]
        nodes, tables = first[held], network.offsets[table[held]]
        columns = [field.starts[nodes], tables, field.sizes[nodes], held]
        self._holdings = np.column_stack([*columns, network.starts[held], network.ends[held]])
        self._bounds = np.searchsorted(nodes, np.arange(len(field.sizes) + 1))
        self._most = network.largest[table[held]].astype(np.float64)
        self._roundings = len(network.costs.table) + len(held) + len(field.links) + len(field.sizes) + 64

    def copy(self) -> "Annealer":
        twin = copy.copy(self)
        twin.field, twin.marginals = self.field.copy(), self.marginals.copy()
        return twin

    def likeliest(self, cells: int) -> list[Ints]:
        """For each node, those of its choices that the messages favour, so that the edges keep about `cells` cells."""
        field = self.field
        starts, beliefs = field.starts[:-1], self.beliefs()[: field.starts[-1]]
        excess = (beliefs - np.minimum.reduceat(beliefs, starts).repeat(field.sizes)) / field.chains.repeat(field.sizes)
        levels = np.sort(excess[excess < np.inf])

        def cells_within(level: float) -> int:
            sizes = np.add.reduceat(excess <= level, starts)
            return int(sizes.repeat(field.degrees) @ sizes[field.links[:, kernels.NEIGHBOUR]])

        kept = excess <= levels[max(0, bisect.bisect_right(levels, cells, key=cells_within) - 1)]
        return [kept[start:end].nonzero()[0] for start, end in itertools.pairwise(field.starts.tolist())]

    def memory_costs(self) -> Floats:
        """What each choice's memory costs at today's multipliers."""
        return self._priced(np.zeros(len(self.marginals)), self.multipliers)

    def cool(self, temperatures: Floats, momentum: float) -> None:
        """One step at each temperature. The field's costs may have changed since the last."""
        field = self.field
        messages, multipliers = field.messages.copy(), self.multipliers
        for step, temperature in enumerate(temperatures.tolist()):
            if step:
                pushed = field.messages - messages
                pushed *= momentum
                pushed += field.messages
                messages, field.messages = field.messages, pushed
                multipliers, self.multipliers = (
                    self.multipliers,
                    np.maximum(0, self.multipliers + momentum * (self.multipliers - multipliers)),
                )
            field.own = self._priced(field.costs, self.multipliers)
            for _ in range(_SWEEPS_PER_STEP):
                self._deadline.check()
                if field.sweep(temperature) == math.inf:
                    return
            self._update_multipliers(temperature)

    def bound(self) -> float:
        """Proved, for the solutions that keep the fixed choices, by hard sweeps on a copy of the messages."""
        field, messages = self.field, self.field.messages.copy()
        field.own = self._priced(field.costs, self.multipliers)
        for _ in range(_HARD_SWEEPS):
            self._deadline.check()
            priced = field.sweep(0.0, messages)
        if priced == math.inf:
            return priced
        rebate = math.fsum((self.multipliers * self._room)[self.multipliers > 0].tolist())
        # A holding's multiplier is a difference of running sums, whose error scales with the sum of all multipliers.
        pricing = (
            (np.count_nonzero(self.multipliers) + 4)
            * self.multipliers.sum()
            * (self._most.sum() + abs(self._room).max())
        )
        sweeping = self._roundings * abs(priced) + sweep_magnitude(field.own, field.nodes, field.links, messages)
        return float(priced - rebate - ROUNDOFF * (2 * pricing + sweeping))

    def beliefs(self) -> Floats:
        """Each choice's priced cost plus all that the messages say of it."""
        field, beliefs = self.field, np.zeros_like(self.field.own)
        kernels.gather_beliefs(beliefs, field.own, field.nodes, field.links, field.messages)
        return beliefs

    def _priced(self, costs: Floats, multipliers: Floats) -> Floats:
        total = costs.copy()
        kernels.add_tables(total, self.field.pool, self._holdings, self._network.term_multipliers(multipliers))
        return total

    def _update_multipliers(self, temperature: float) -> None:
        """With the messages held still. A step that lowers the smoothed bound is taken back and damped."""
        field = self.field
        temperatures, beliefs = temperature * field.chains, self.beliefs()
        level = marginals.soften(self.marginals, beliefs, field.starts, temperatures)
        if not len(self._holdings):
            return
        changes = np.zeros(len(self.multipliers) + 1)
        marginals.expect_changes(changes, self.marginals, field.pool, self._holdings)
        overflow = np.cumsum(changes[:-1]) - self._room
        is_row = self._rows(overflow)
        rows = np.flatnonzero(is_row)
        if not len(rows):
            return
        lower, scratch = np.zeros((len(rows), len(rows))), np.zeros((2, len(rows) + 1))
        rows_before = np.cumsum(np.append(0, is_row))
        marginals.add_curvature(
            lower, self.marginals, field.pool, self._holdings, self._bounds, rows_before, temperatures, scratch
        )
        curvature = lower + np.tril(lower, -1).T
        typical = np.trace(lower) / len(rows) + (1 + abs(overflow[rows]).max()) ** 2 / temperature / len(temperatures)
        trial_marginals = np.empty_like(self.marginals)
        for _ in range(_MAX_RETREATS):
            multipliers, moved = np.zeros_like(self.multipliers), self.multipliers[rows]
            marginals.climb(
                moved, overflow[rows], curvature + np.eye(len(rows)) * self._damping * typical, _CLIMBING_PASSES
            )
            multipliers[rows] = moved
            reached = marginals.soften(
                trial_marginals, self._priced(beliefs, multipliers - self.multipliers), field.starts, temperatures
            )
            if reached - ((moved - self.multipliers[rows]) * self._room[rows]).sum() >= level - 1e-12 * abs(level):
                self.multipliers, self._damping = multipliers, max(self._damping / 3, _LEAST_DAMPING)
                return
            self._damping *= 8

    def _rows(self, overflow: Floats) -> Ints:
        """The points that have a multiplier, and in each stretch the worst of those that overflow without one."""
        is_row = self.multipliers > 0
        length = -(-len(overflow) // _STRETCHES)
        unpriced = np.zeros(_STRETCHES * length)
        unpriced[: len(overflow)] = overflow * ~is_row
        worst = unpriced.reshape(_STRETCHES, length).argmax(axis=1) + length * np.arange(_STRETCHES)
        is_row[worst[unpriced[worst] > 0]] = True
        return is_row.astype(np.int64)
