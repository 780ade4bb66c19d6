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
from shardsat.relaxation.certificates import ROUNDOFF, Certificate, Term
from shardsat.relaxation.resources import Passes, Repeats
from shardsat.relaxation.splits import Splits
from shardsat.relaxation.usage import KnownUsage, LeastCosts
from shardsat.space.options import Overlap

# Smaller factors trouble the solver. A higher price only weakens its row.
_LEAST_PRICE = 1e-5
# To exceed the limit by some share costs this many times that share of a step.
_OVERFLOW = 50
_BY_CHUNK = [resources.BACKWARD, resources.STASH, resources.PENDING]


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

        If memory `may_overflow`, that has a high price. So there is a certificate even if nothing fits.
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
        self._again, *self._held = lp.variables(len(_BY_CHUNK), schedule.chunks * bool(usage.others))
        """By chunk, the time of the ops that need not run; and a microbatch's saved and pending shares of the limit."""
        self._answered: list[_Answered] = []
        self._count_blocks()
        for known in filter(None, (usage.passes, usage.waiting)):
            self._bound_passes(known)
        if usage.others:
            self._bound_resources(self._groups(), overlap, limit)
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

    def _groups(self) -> Ints:
        """By chunk. A rank's chunks are one group, unless a relaxation has priced their microbatches in flight."""
        schedule = self._schedule
        if not any(each.query and each.prices[resources.STASH] for each in self._usage.others):
            return schedule.owners
        columns = np.column_stack([schedule.owners, *itertools.chain(*schedule.crowds)])
        return np.unique(columns, axis=0, return_inverse=True)[1]

    def _bound_resources(self, group_of: Ints, overlap: Overlap, limit: int | None) -> None:
        """They are counted by groups of one rank's chunks, but for what each microbatch in flight holds."""
        lp, schedule, is_in = self._lp, self._schedule, group_of[:, None] == np.arange(group_of.max() + 1)
        known = [each for each in self._usage.others if schedule.splits_backward or not each.prices[resources.PENDING]]
        in_groups = [each for each in known if each.query or each.prices[: resources.STASH].any()]
        owners, used = schedule.owners[is_in.argmax(axis=0)], lp.variables(is_in.shape[1], resources.STASH)
        units = np.where(resources.unit_prices(*resources.MEMORY), limit or 1, self._unit)
        if by_chunk := [*self._usage.spare, *(each for each in known if all(each is not own for own in in_groups))]:
            self._bound_chunks(by_chunk, units)
        if in_groups:
            self._bound_groups(in_groups, units, is_in, used)
        for own, phases in zip(self._usage.passes, self._phases[:2], strict=False):
            rows = lp.rows(np.zeros(len(owners)))
            lp.add(rows[group_of, None], self._passes[:, phases])
            lp.add(rows[:, None], used, -own.prices[: resources.STASH])
        self._overlap(used, owners, overlap)
        if limit:
            self._limit_memory(used[:, resources.RESIDENT], owners, limit)

    def _bound_chunks(self, known: list[LeastCosts], units: Floats) -> None:
        lp, prices = self._lp, (np.array([each.prices for each in known]) * units)[:, _BY_CHUNK]
        sizes, (slopes, constants) = prices.max(axis=1, keepdims=True), self._least_by_chunk(known)
        rows = lp.rows(constants / sizes)
        lp.add(rows, self._counts, -slopes / sizes)
        wholes = lp.rows(np.array([[each.total(self._schedule.chunks)] for each in known]) / sizes)
        for own in (rows, wholes):
            lp.add(own[:, :, None], np.column_stack([self._again, *self._held]), (prices / sizes)[:, None, :])

    def _bound_groups(self, known: list[LeastCosts], units: Floats, is_in: Flags, used: Ints) -> None:
        """`is_in` is by chunk and group."""
        lp, prices = self._lp, np.array([each.prices for each in known]) * units
        sizes, (slopes, constants) = prices.max(axis=1, keepdims=True), self._least_by_chunk(known)
        prices = np.where(prices > 0, np.maximum(prices / sizes, _LEAST_PRICE), 0)
        rows = lp.rows(constants @ is_in / sizes)
        wholes = lp.rows(np.array([[each.total(self._schedule.chunks)] for each in known]) / sizes)
        of_chunks, by_chunk = rows[:, is_in.argmax(axis=1)], prices[:, _BY_CHUNK]
        by_chunk[:, 0] *= [-(each.lacks_spare and bool(self._usage.spare)) for each in known]
        lp.add(of_chunks, self._counts, -slopes / sizes)
        for by_group, own in ((rows, of_chunks), (wholes, wholes)):
            lp.add(by_group[:, :, None], used, prices[:, None, : resources.STASH])
            lp.add(own[:, :, None], np.column_stack([self._again, *self._held]), by_chunk[:, None, :])
        self._answered += map(_Answered, known, sizes[:, 0], of_chunks, wholes[:, 0])

    def _limit_memory(self, resident: Ints, owners: Ints, limit: int) -> None:
        lp, schedule = self._lp, self._schedule
        has_a_layer = (np.arange(schedule.ranks) + schedule.interleave > 1) & (not schedule.splits_backward)
        has_a_layer[schedule.last_rank] = False  # The last block's own working memory is counted with it.
        room = 1 + ROUNDOFF - (self._usage.working_bytes * has_a_layer - 1) / limit
        rows = lp.rows(np.tile(-room, (len(schedule.crowds), 1)))
        lp.add(rows[:, owners], resident, -1)
        lp.add(rows[:, None, schedule.owners], self._held, -np.array(schedule.crowds))
        lp.add(rows, self._fine, 1 / (_OVERFLOW * schedule.microbatches))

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
