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
from shardsat.base.jit import Floats, Ints
from shardsat.base.linear import LinearProgram
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import Path, Times
from shardsat.pipeline.waits import START, waits_of
from shardsat.relaxation import resources
from shardsat.relaxation.certificates import ROUNDOFF, Certificate, Term
from shardsat.relaxation.resources import Passes, Repeats
from shardsat.relaxation.splits import Splits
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


class _Answered(NamedTuple):
    """The rows that rest on one answer of a relaxation."""

    costs: LeastCosts
    size: float
    """Their unit."""
    rows: Ints
    """By chunk, from the last one back for as many as have one."""
    whole: Ints | None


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

        If memory `may_overflow`, that has a high price. So a program in which nothing fits has a certificate too.
        """
        self._schedule, self._splits, self._usage = schedule, splits, usage
        self._unit = max(1.0, usage.total / schedule.ranks)
        self._lp = lp = LinearProgram()
        self._step, self._fine = lp.variables(), lp.variables(high=math.inf if may_overflow else 0)
        self._counts = lp.variables(schedule.chunks, low=splits.fewest, high=splits.most)
        self._passes = lp.variables(schedule.chunks, len(schedule.phases))
        self._phases = [[0], [1, 2], [1], [2]] if schedule.splits_backward else [[0], [1]]
        """Those of each whole pass, and then of the halves."""
        self._updates = lp.variables(schedule.ranks)
        self._total = lp.rows(total / self._unit)
        lp.add(self._total, self._passes)
        lp.add(self._total, self._updates, 1 / schedule.microbatches)
        self._again, self._saved = lp.variables(2, schedule.chunks * bool(usage.spare))
        """By chunk, the time of the ops that need not run, and the share of the limit that a microbatch saves."""
        self._answered: list[_Answered] = []
        self._count_blocks()
        for known in filter(None, (usage.passes, usage.waiting)):
            self._bound_passes(known)
        if usage.others:
            self._bound_resources(overlap, limit)
        self._on_paths: list[tuple[Ints, sparse.csr_array]] = []
        self.add_paths(schedule.own_work)

    def solve(self, deadline: Deadline) -> Solution:
        slack = self._usage.rounding * (self._schedule.microbatches if self._schedule.interleave > 1 else 1)
        bound, values, duals = self._lp.minimise([self._step, self._fine], deadline)
        bound = max(0.0, bound * self._unit * (1 - ROUNDOFF) - slack)
        if values is None or duals is None:
            return Solution(bound)
        times = Times(self._unit * values[self._passes], self._unit * values[self._updates])
        weights = np.sum([duals[rows] @ counts for rows, counts in self._on_paths], axis=0)
        mean = Path(weights[: -self._schedule.ranks].reshape(self._passes.shape), weights[-self._schedule.ranks :])
        slope = float(duals[self._total]) * (1 - ROUNDOFF)
        return Solution(bound, values[self._counts], times, mean, slope, self._certificate(bound, duals))

    def _certificate(self, bound: float, duals: Floats) -> Certificate:
        terms = []
        for costs, size, rows, whole in self._answered:
            weights = np.full(self._schedule.chunks, 0.0 if whole is None else duals[whole])
            weights[-len(rows) :] += duals[rows]
            if costs.query and weights.any():
                terms.append(Term(costs.query, costs, weights * self._unit / size))
        return Certificate(bound, tuple(terms))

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

    def _count_blocks(self) -> None:
        lp, splits = self._lp, self._splits
        for sign, limits in ((1, splits.ranks_fewest), (-1, splits.ranks_most)):
            lp.add(lp.rows(sign * splits.blocks), self._counts, sign)
            lp.add(lp.rows(sign * np.array(limits))[self._schedule.owners], self._counts, sign)

    def _least_by_chunk(self, known: Sequence[LeastCosts]) -> tuple[Floats, Floats]:
        """For each of those and by chunk, what a further block costs, and the constant that goes with that."""
        slopes, constants = self._splits.least_sums(np.array([each.blocks for each in known]))
        starts, ends = np.array([each.cut for each in known]).T
        constants[:, 1:] += starts[:, None]
        constants[:, :-1] += ends[:, None]
        return slopes, constants

    def _bound_passes(self, known: Passes[LeastCosts]) -> None:
        """The first chunk may do all of a split pass in the second half."""
        lp, (slopes, constants) = self._lp, self._least_by_chunk(known)
        for at, (own, phases) in enumerate(zip(known, self._phases, strict=False)):
            chunks = slice(at > 1, None)
            rows = lp.rows(constants[at, chunks] / self._unit)
            lp.add(rows[:, None], self._passes[chunks, phases])
            lp.add(rows, self._counts[chunks], -slopes[at, chunks] / self._unit)
            if self._usage.spare and own.lacks_spare and (price := own.prices[resources.BACKWARD]):
                lp.add(rows, self._again[chunks], -price)
            whole = None
            if at < 2:
                whole = lp.rows(own.total(self._schedule.chunks) / self._unit)
                lp.add(whole, self._passes[:, phases])
            self._answered.append(_Answered(own, self._unit, rows, whole))

    def _bound_resources(self, overlap: Overlap, limit: int | None) -> None:
        """The chunks of one rank that have as many microbatches in flight are taken together, as a group."""
        lp, schedule = self._lp, self._schedule
        known = [each for each in self._usage.others if schedule.splits_backward or not each.prices[resources.PENDING]]
        columns = np.column_stack([schedule.owners, *itertools.chain(*schedule.crowds)])
        groups, group_of = np.unique(columns, axis=0, return_inverse=True)
        owners, used = groups[:, 0].astype(int), lp.variables(len(groups), resources.COUNT)
        units = np.where(resources.unit_prices(*resources.MEMORY), limit or 1, self._unit)
        prices = np.array([each.prices for each in known]) * units
        sizes = prices.max(axis=1, keepdims=True)
        prices = np.where(prices > 0, np.maximum(prices, _LEAST_PRICE * sizes), 0)
        slopes, constants = self._least_by_chunk(known)
        rows = lp.rows(constants @ (group_of[:, None] == np.arange(len(groups))) / sizes)
        lp.add(rows[:, :, None], used, (prices / sizes)[:, None, :])
        lp.add(rows[:, group_of], self._counts, -slopes / sizes)
        wholes = lp.rows(np.array([each.total(schedule.chunks) for each in known]) / sizes[:, 0])
        lp.add(wholes[:, None, None], used, (prices / sizes)[:, None, :])
        self._answered += map(_Answered, known, sizes[:, 0], rows[:, group_of], wholes)
        if self._usage.spare:
            again = -(prices / sizes)[:, [resources.BACKWARD]] * [[each.lacks_spare] for each in known]
            lp.add(rows[:, group_of], self._again, again)
            lp.add(wholes[:, None], self._again, again)
            self._bound_spare(units)
            lp.add(rows := lp.rows(np.zeros(len(groups))), used[:, resources.STASH])
            lp.add(rows[group_of], self._saved, -1)
        for own, phases in zip(self._usage.passes, self._phases[:2], strict=False):
            rows = lp.rows(np.zeros(len(groups)))
            lp.add(rows[group_of, None], self._passes[:, phases])
            lp.add(rows[:, None], used, -own.prices)
        self._overlap(used, owners, overlap)
        if limit:
            has_a_layer = (np.arange(schedule.ranks) + schedule.interleave > 1) & (not schedule.splits_backward)
            has_a_layer[schedule.last_rank] = False  # The last block's own working memory is counted with it.
            for counts in np.hsplit(groups[:, 1:], len(schedule.crowds)):
                rows = lp.rows((self._usage.working_bytes * has_a_layer - 1) / limit - 1 - ROUNDOFF)
                lp.add(rows[owners, None], used[:, resources.MEMORY], -np.insert(counts, 0, 1, axis=1))
                lp.add(rows, self._fine, 1 / (_OVERFLOW * schedule.microbatches))

    def _bound_spare(self, units: Floats) -> None:
        lp, known = self._lp, self._usage.spare
        prices = (np.array([each.prices for each in known]) * units)[:, [resources.BACKWARD, resources.STASH]]
        sizes, (slopes, constants) = prices.max(axis=1, keepdims=True), self._least_by_chunk(known)
        rows = lp.rows(constants / sizes)
        lp.add(rows, self._counts, -slopes / sizes)
        wholes = lp.rows(np.array([[each.total()] for each in known]) / sizes)
        for own in (rows, wholes):
            lp.add(own[:, :, None], np.column_stack([self._again, self._saved]), (prices / sizes)[:, None, :])

    def _overlap(self, used: Ints, owners: Ints, overlap: Overlap) -> None:
        """The update has what the windows at the step's ends take beyond the others."""
        lp, ranks = self._lp, self._schedule.ranks
        updating, further = lp.rows(np.zeros(ranks)), lp.variables(2, ranks)
        lp.add(updating, self._updates)
        lp.add(updating[owners, None], used, -resources.time_prices(Repeats(0, 0, 1), overlap))
        lp.add(updating, further, -1)
        priced = np.any([each.prices for each in self._usage.others], axis=0)
        for window, rivals in enumerate(resources.excesses(overlap)):
            for prices in (each for each in rivals if (priced & (each > 0)).any()):
                rows, side = lp.rows(np.zeros(ranks)), window % 2
                lp.add(rows[self._schedule.owners, None], self._passes[:, self._phases[side]])
                lp.add(rows[owners, None], used, -prices - self._usage.passes[side].prices)
                lp.add(rows, further[side], window < 2)
