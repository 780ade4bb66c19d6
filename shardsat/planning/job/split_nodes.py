"""Branching on how a pipeline's layers are split into chunks. Meshes and recipes both end in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.bounds import Argument, Bound, Estimate
from shardsat.planning.job.job import Job
from shardsat.planning.job.nodes import Effort, Node
from shardsat.relaxation.schedule_lp import ScheduleLp, Solution, Whole
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.usage import KnownUsage
from shardsat.step.partition import chunk_blocks, even_stages, stages_of

_MOST_LESSONS = 2
_MOST_PATHS = 4
_BRANCHINGS = 200
_CLOSE = 1e-4


class Pipelined(ABC):
    """Plans that share a schedule, and what is known of their blocks."""

    def __init__(self, job: Job, schedule: PipelineSchedule) -> None:
        self.job = job
        self.schedule = schedule
        self.opened: set[Split] = set()
        """The splits that have nodes of their own."""
        self.has_plan = False

    @abstractmethod
    def usage(self) -> KnownUsage | None:
        """None if the objective is not time."""

    @abstractmethod
    def node_for(self, split: Split, bound: Bound) -> Node: ...

    def learn(self, solution: Solution, deadline: Deadline) -> bool:
        """More about the blocks, where this solution leans on them. Returns whether there was any more."""
        return False

    def dearest_part(self, split: Split) -> tuple[float, list[int]]:
        """A bound that is known for all splits which agree with this one on some chunks, and those chunks."""
        return 0, []

    def splits(self) -> Splits:
        blocks, given = self.job.structure.blocks, self.job.options.stages
        if given:
            return Splits.only(chunk_blocks(blocks, self.schedule.ranks, self.schedule.interleave, given))
        return Splits.every(len(blocks.starts), self.schedule.chunks)

    def stages(self, split: Split) -> tuple[int, ...]:
        """As users count them, with neither the embedding nor the loss."""
        blocks = self.job.structure.blocks
        return (split[0] - blocks.opens, *split[1:-1], split[-1] - blocks.closes)


class OpenSplits(Node):
    """It bounds a set of splits, opens a node for a likely one, and later branches."""

    def __init__(self, plans: Pipelined, splits: Splits, bound: Bound, is_first: bool = False) -> None:
        self.bound, self.estimate = bound._replace(covers=bound.covers._replace(splits=splits)), Estimate(bound.value)
        self._plans, self._job, self._splits = plans, plans.job, splits
        self._is_timed = self._job.options.objective == "time"
        self._later = Effort.SHORT_PROOF if self._is_timed else Effort.ENUMERATE
        self.effort = Effort.BOUND if is_first else self._later
        self._lessons = _MOST_LESSONS * is_first
        self._counts: Floats | None = None
        """Those of its latest solution."""

    @property
    def has_plan(self) -> bool:  # type: ignore[override]
        return self._plans.has_plan

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        if self._splits.is_single and not self._lessons:
            yield from self._open([self._splits.fewest], deadline)
        elif self._counts is not None:
            yield from self._branch(self._counts, deadline)
        else:
            self._counts = self._relax(enough, deadline) if self._is_timed else self._even_counts()
            if self._counts is not None:
                self.effort = self._later
                yield from self._open(self._likely(self._counts), deadline)
            yield self

    def _lp(self, splits: Splits) -> ScheduleLp:
        usage, options = self._plans.usage(), self._job.options
        assert usage is not None
        return ScheduleLp(self._plans.schedule, splits, usage, options.overlap, options.memory)

    def _solve(self, whole: Whole, deadline: Deadline, cutoff: float = math.inf) -> Solution:
        solution = self._lp(self._splits).solve(deadline, whole, _BRANCHINGS, cutoff)
        self.bound = self._job.raised(self.bound, solution.bound, Argument.SCHEDULE)
        self.estimate = Estimate(self.bound.value)
        return solution

    def _relax(self, enough: float, deadline: Deadline) -> Floats | None:
        """With fractions of layers, and then with whole ones for each rank. None if a bound was enough."""
        solution = self._solve("nothing", deadline)
        while self.bound.value < enough and self._lessons and self._plans.learn(solution, deadline):
            self._lessons, solution = self._lessons - 1, self._solve("nothing", deadline)
        if self.bound.value < enough and not self._splits.is_single:
            whole = self._solve("ranks", deadline)
            solution = solution if whole.counts is None else whole
        if self.bound.value >= enough:
            return None
        self._lessons = 0
        return self._even_counts() if solution.counts is None else solution.counts

    def _even_counts(self) -> Floats:
        blocks, (ranks, interleave) = (
            self._job.structure.blocks,
            (self._plans.schedule.ranks, self._plans.schedule.interleave),
        )
        return np.array(
            chunk_blocks(blocks, ranks, interleave, even_stages(blocks, ranks, interleave)), dtype=np.float64
        )

    def _likely(self, counts: Floats) -> list[Split]:
        """The nearest split, and those that give each rank as many blocks in even chunks, or all ranks as many."""
        schedule, blocks = self._plans.schedule, self._job.structure.blocks
        nearest = self._splits.nearest(counts, schedule.owners)
        layers = np.bincount(schedule.owners, self._plans.stages(nearest)).astype(int).tolist()
        evened = np.array(stages_of(layers, schedule.interleave))
        evened[[0, -1]] += blocks.opens, blocks.closes
        found = (tuple(each.astype(int).tolist()) for each in (self._even_counts(), evened))
        return [*dict.fromkeys([*filter(self._splits.holds, found), nearest])] if self._is_timed else [nearest]

    def _open(self, splits: list[Split], deadline: Deadline) -> Iterator[Node]:
        """A node for the one with the least bound, unless that has one."""
        bounds = {split: self._bound_of(split, deadline) for split in splits if split not in self._plans.opened}
        if bounds:
            least = min(each.value for each in bounds.values())
            split = next(split for split, bound in bounds.items() if bound.value <= least * (1 + _CLOSE))
            self._plans.opened.add(split)
            yield self._plans.node_for(split, bounds[split])

    def _bound_of(self, split: Split, deadline: Deadline) -> Bound:
        """Each solution is simulated, and its critical path added."""
        only, value = Splits.only(split), 0.0
        for lp in [self._lp(only)] * _MOST_PATHS if self._is_timed else ():
            value, _, times, *_ = lp.solve(deadline)
            if times is None or (run := self._plans.schedule.simulate(times)).time <= value * (1 + _CLOSE):
                break
            lp.add_path(run.critical_path)
        return self._job.raised(self.bound, value, Argument.SCHEDULE, self.bound.covers._replace(splits=only))

    def _branch(self, counts: Floats, deadline: Deadline) -> Iterator[Node]:
        split = self._splits.nearest(counts, self._plans.schedule.owners)
        if not self._is_timed or np.allclose(split, counts, atol=_CLOSE):
            value, chunks = self._plans.dearest_part(split)
            is_known = value > self.bound.value and (value >= self._job.cutoff() or not self._is_timed)
            agreeing, others = self._splits.parted(split, chunks if is_known else range(len(split)))
            yield from (OpenSplits(self._plans, each, self.bound) for each in others)
            covers = self.bound.covers._replace(splits=agreeing)
            yield OpenSplits(self._plans, agreeing, self._job.raised(self.bound, value, Argument.RANK, covers))
        else:
            yield from (
                OpenSplits(self._plans, each, self.bound) for each in self._splits.halves(counts) if not each.is_empty
            )
