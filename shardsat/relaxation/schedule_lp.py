"""The least that a pipeline's step can take over a set of splits, given what is known of its blocks.

The variables are each chunk's number of blocks, its passes' times, and the resources that it uses. Every row holds
for every plan, so the optimum is a lower bound. docs/search.md gives the argument.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Floats, Ints
from shardsat.base.linear import LinearProgram
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import Path, Times
from shardsat.pipeline.waits import START, waits_of
from shardsat.relaxation import resources
from shardsat.relaxation.block_counts import BlockCounts
from shardsat.relaxation.certificates import ROUNDOFF, Certificate
from shardsat.relaxation.resources import Passes, Repeats
from shardsat.relaxation.splits import Splits, Tally
from shardsat.relaxation.usage import KnownUsage, LeastCosts
from shardsat.space.options import Overlap

# Smaller factors trouble the solver. A higher price only weakens its row.
_LEAST_PRICE = 1e-5
# To exceed the limit by some share costs this many times that share of a step.
_OVERFLOW = 50


class Solution(NamedTuple):
    bound: float
    counts: Floats | None = None
    """By chunk, its blocks."""
    times: Times | None = None
    weights: Path | None = None
    """The mean of paths that proves the bound."""
    slope: float = 0.0
    """By how much the bound grows with the `total`."""
    certificate: Certificate | None = None
    fraction: Tally | None = None
    """If some rank has part of a block, the tally with that part rounded away."""


class _Answered(NamedTuple):
    """The rows that rest on one answer of a relaxation."""

    costs: LeastCosts
    size: float
    """Their unit."""
    rows: Ints
    """By chunk."""


class ScheduleLp:
    def __init__(
        self,
        schedule: PipelineSchedule,
        splits: Splits,
        usage: KnownUsage,
        overlap: Overlap = 0,
        limit: int | None = None,
        total: float = 0,
        may_overflow: bool = False,
    ) -> None:
        """All ranks together are busy for at least `total` a microbatch. The first paths are each rank's own work.

        If memory `may_overflow`, that has a high price. So there is a certificate even if nothing fits.
        """
        self._schedule, self._usage = schedule, usage
        self._unit = max(1.0, usage.total / schedule.ranks)
        self._lp = lp = LinearProgram()
        self._step, self._penalty = lp.variables(), lp.variables(high=math.inf if may_overflow else 0)
        known = (*usage.passes, *(usage.waiting or ()), *usage.others, *usage.spare)
        self._counts = BlockCounts(lp, splits, np.array([each.blocks for each in known]))
        self._passes = lp.variables(schedule.chunks, len(schedule.phases))
        self._phases = [[0], [1, 2], [1], [2]] if schedule.splits_backward else [[0], [1]]
        """Those of each whole pass, and then of the halves."""
        self._updates = lp.variables(schedule.ranks)
        self._total = lp.rows(total / self._unit)
        lp.add(self._total, self._passes)
        lp.add(self._total, self._updates, 1 / schedule.microbatches)
        self._again, *self._held = lp.variables(3, schedule.chunks * bool(usage.others))
        """By chunk, the time of the ops that need not run; and a microbatch's saved and pending shares of the limit."""
        self._answered: list[_Answered] = []
        for passes in filter(None, (usage.passes, usage.waiting)):
            self._bound_passes(passes)
        if usage.others:
            self._bound_resources(self._groups(), overlap, limit)
        self._on_paths: list[tuple[Ints, sparse.csr_array]] = []
        self.add_paths(schedule.own_work)

    def solve(self, deadline: Deadline) -> Solution:
        slack = self._usage.rounding * (self._schedule.microbatches if self._schedule.interleave > 1 else 1)
        optimum, values, duals = self._lp.minimise([self._step, self._penalty], deadline)
        bound = max(0.0, optimum * self._unit * (1 - ROUNDOFF) - slack)
        if values is None or duals is None:
            return Solution(bound)
        times = Times(self._unit * values[self._passes], self._unit * values[self._updates])
        weights = np.sum([duals[rows] @ counts for rows, counts in self._on_paths], axis=0)
        mean = Path(weights[: -self._schedule.ranks].reshape(self._passes.shape), weights[-self._schedule.ranks :])
        slope = float(duals[self._total]) * (1 - ROUNDOFF)
        fraction = self._counts.fraction(values, duals, optimum)
        return Solution(
            bound, values[self._counts.totals], times, mean, slope, self._certificate(bound, duals), fraction
        )

    def _certificate(self, bound: float, duals: Floats) -> Certificate:
        counting = [each for each in self._answered if each.costs.query and duals[each.rows].any()]
        weights = np.reshape([duals[rows] * self._unit / size for _, size, rows in counting], (-1, len(self._passes)))
        return Certificate(bound, tuple(each.costs for each in counting), weights.T)

    def add_paths(self, paths: Sequence[Path]) -> None:
        counts = sparse.csr_array(np.array([np.append(each.passes, each.updates) for each in paths]))
        self._lp.add(self._take(counts), self._step)

    def follow_schedule(self, microbatches: frozenset[int]) -> None:
        """Add all paths that change ranks only with these microbatches."""
        lp, ranks, (earlier, later, passes, last) = (
            self._lp,
            self._schedule.ranks,
            waits_of(self._schedule, microbatches),
        )
        ends = lp.variables(int(later.max()) + 1)
        rows = self._take(sparse.block_diag([passes, sparse.eye_array(ranks)], format="csr"))
        waiting, ending = rows[:-ranks], rows[-ranks:]
        lp.add(waiting, ends[later])
        lp.add(waiting[earlier != START], ends[earlier[earlier != START]], -1)
        lp.add(ending, self._step)
        lp.add(ending, ends[last], -1)

    def _take(self, counts: sparse.csr_array) -> Ints:
        """New rows, from whose sums so many passes and updates are taken."""
        rows, cells = self._lp.rows(np.zeros(counts.shape[0])), counts.tocoo()
        self._lp.add(rows[cells.row], np.append(self._passes, self._updates)[cells.col], -cells.data)
        self._on_paths.append((rows, counts))
        return rows

    def _rows_for(self, known: Sequence[LeastCosts], sizes: Floats, groups: Ints) -> Ints:
        """New rows, by chunk, from whose sums those costs are taken. The chunks of a group share theirs."""
        at_cuts = np.zeros((len(known), self._schedule.chunks))
        starts, ends = np.array([each.cut for each in known]).T[:, :, None] / sizes
        at_cuts[:, 1:] += starts
        at_cuts[:, :-1] += ends
        rows = self._lp.rows(at_cuts @ _members(groups))[:, groups]
        self._counts.subtract(rows, np.array([each.blocks for each in known]) / sizes)
        self._answered += map(_Answered, known, sizes[:, 0], rows)
        return rows

    def _bound_passes(self, known: Passes[LeastCosts]) -> None:
        """The first chunk may do all of a split pass in the second half, so both halves have all its time."""
        lp, passes, costs = self._lp, self._passes, known[: len(self._phases)]
        by_pass = self._rows_for(costs, np.full((len(costs), 1), self._unit), np.arange(self._schedule.chunks))
        for at, (rows, own) in enumerate(zip(by_pass, costs, strict=True)):
            lp.add(rows[1:, None], passes[1:, self._phases[at]])
            lp.add(rows[0], passes[0, self._phases[min(at, 1)]])
            if self._usage.spare and own.lacks_spare:
                lp.add(rows, self._again, -own.prices[resources.BACKWARD])

    def _groups(self) -> Ints:
        """By chunk. A rank's chunks are one group, unless a relaxation has priced their microbatches in flight."""
        schedule = self._schedule
        if not any(each.query and each.prices[resources.STASH] for each in self._usage.others):
            return schedule.owners
        columns = np.column_stack([schedule.owners, *itertools.chain(*schedule.crowds)])
        return np.unique(columns, axis=0, return_inverse=True)[1]

    def _bound_resources(self, group_of: Ints, overlap: Overlap, limit: int | None) -> None:
        """They are counted by groups of one rank's chunks, but for what each microbatch in flight holds."""
        lp, schedule, usage = self._lp, self._schedule, self._usage
        known = [each for each in usage.others if schedule.splits_backward or not each.prices[resources.PENDING]]
        firsts = _members(group_of).argmax(axis=0)
        owners, used = schedule.owners[firsts], lp.variables(len(firsts), resources.STASH)
        units = np.where(resources.unit_prices(*resources.MEMORY), limit or 1, self._unit)
        if by_chunk := [*usage.spare, *filter(_is_by_chunk, known)]:
            rows, prices = self._bound_costs(by_chunk, units, np.arange(schedule.chunks))
            lp.add(rows, self._again, prices[:, [resources.BACKWARD]])
        if in_groups := list(itertools.filterfalse(_is_by_chunk, known)):
            rows, prices = self._bound_costs(in_groups, units, group_of)
            lp.add(rows[:, firsts, None], used, prices[:, None, : resources.STASH])
            lacks_spare = [[each.lacks_spare and bool(usage.spare)] for each in in_groups]
            lp.add(rows, self._again, -prices[:, [resources.BACKWARD]] * lacks_spare)
        for own, phases in zip(self._usage.passes, self._phases[:2], strict=False):
            rows = lp.rows(np.zeros(len(owners)))
            lp.add(rows[group_of, None], self._passes[:, phases])
            lp.add(rows[:, None], used, -own.prices[: resources.STASH])
        self._overlap(used, owners, overlap)
        if limit:
            self._limit_memory(used[:, resources.RESIDENT], owners, limit)

    def _bound_costs(self, known: list[LeastCosts], units: Floats, groups: Ints) -> tuple[Ints, Floats]:
        """Their rows by chunk, with what the microbatches in flight hold. And their prices, in the rows' units."""
        prices = np.array([each.prices for each in known]) * units
        sizes = prices.max(axis=1, keepdims=True)
        prices = np.where(prices > 0, np.maximum(prices / sizes, _LEAST_PRICE), 0)
        rows = self._rows_for(known, sizes, groups)
        self._lp.add(rows[:, None, :], self._held, prices[:, resources.STASH :, None])
        return rows, prices

    def _limit_memory(self, resident: Ints, owners: Ints, limit: int) -> None:
        lp, schedule = self._lp, self._schedule
        has_a_layer = (np.arange(schedule.ranks) + schedule.interleave > 1) & (not schedule.splits_backward)
        has_a_layer[schedule.last_rank] = False  # The last block's own working memory is counted with it.
        room = 1 + ROUNDOFF - (self._usage.working_bytes * has_a_layer - 1) / limit
        rows = lp.rows(np.tile(-room, (len(schedule.crowds), 1)))
        lp.add(rows[:, owners], resident, -1)
        lp.add(rows[:, None, schedule.owners], self._held, -np.array(schedule.crowds))
        lp.add(rows, self._penalty, 1 / (_OVERFLOW * schedule.microbatches))

    def _overlap(self, used: Ints, owners: Ints, overlap: Overlap) -> None:
        """The update has what the windows at the step's ends take beyond the others."""
        lp, ranks = self._lp, self._schedule.ranks
        updating, further = lp.rows(np.zeros(ranks)), lp.variables(2, ranks)
        lp.add(updating, self._updates)
        lp.add(updating[owners, None], used, -resources.time_prices(Repeats(0, 0, 1), overlap)[: resources.STASH])
        lp.add(updating, further, -1)
        priced = np.any([each.prices for each in self._usage.others], axis=0)
        for window, rivals in enumerate(resources.excesses(overlap)):
            for prices in (each for each in rivals if (priced & (each > 0)).any()):
                rows, side = lp.rows(np.zeros(ranks)), window % 2
                lp.add(rows[self._schedule.owners, None], self._passes[:, self._phases[side]])
                lp.add(rows[owners, None], used, -(prices + self._usage.passes[side].prices)[: resources.STASH])
                lp.add(rows, further[side], window < 2)


def _members(groups: Ints) -> Flags:
    """By chunk and group."""
    return np.equal.outer(groups, np.arange(groups.max() + 1))


def _is_by_chunk(costs: LeastCosts) -> bool:
    """Whether they are only of what microbatches in flight hold, on any mesh."""
    return not (costs.query or costs.prices[: resources.STASH].any())
