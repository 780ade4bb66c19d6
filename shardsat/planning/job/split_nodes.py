"""Branching on how a pipeline's layers are split into chunks. Meshes and recipes both end in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import Path, Times
from shardsat.planning.job.bounds import Argument, Bound, Estimate
from shardsat.planning.job.job import Job
from shardsat.planning.job.nodes import Effort, Node
from shardsat.planning.job.precedents import Precedent, Step
from shardsat.relaxation.certificates import Certificate
from shardsat.relaxation.mesh import Relaxation
from shardsat.relaxation.schedule_lp import ScheduleLp, Solution
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.usage import KnownUsage
from shardsat.sharding.mesh import Mesh
from shardsat.step.partition import chunk_blocks, layers_by_rank, stages_of

_MOST_LESSONS = 4
# Branching takes over from lessons that make up less than this share of what is lacking, or of that share of a bound.
_WORTH_A_LESSON, _WITHIN_REACH = 0.3, 0.02
_MOST_PATHS = 3
# A set looks better by this share for each branching behind it, so that the search soon gets down to a single split.
_PLUNGE = 0.002
_NEARLY = 0.985
# Times that differ by less than this share count as the same.
_SAME = 1e-3


class Pipelined(ABC):
    """Plans that share a schedule, and what is known of their blocks."""

    def __init__(self, job: Job, schedule: PipelineSchedule, relaxations: Sequence[Relaxation] = ()) -> None:
        """`relaxations` are none, or a mesh's rough one and its fine one."""
        self.job = job
        self.relaxations = relaxations
        self.schedule = schedule
        self.opened: set[Split] = set()
        """The splits that have nodes of their own."""
        self.has_plan = False

    @abstractmethod
    def usage(self, in_detail: bool) -> KnownUsage:
        """Details may take longer to find."""

    @abstractmethod
    def node_for(self, split: Split, bound: Bound) -> Node: ...

    def solve(self, splits: Splits, in_detail: bool, deadline: Deadline, paths: Sequence[Path] = ()) -> Solution:
        """By the schedule's own paths if `in_detail`, or else by a few. Those that are given come on top."""
        schedule, options, mean_paths = self.schedule, self.job.options, self.job.mean_paths[self.schedule]
        lp = ScheduleLp(
            schedule, splits, self.usage(in_detail), options.overlap, options.memory, may_overflow=not in_detail
        )
        if in_detail:
            lp.follow_schedule(schedule.landmarks)
        else:
            paths = [*paths, *schedule.usual_paths, *mean_paths]
        if paths:
            lp.add_paths(paths)
        solution = lp.solve(deadline)
        if in_detail and solution.weights and not splits.is_single:
            mean_paths.append(solution.weights)
        return solution

    def on(self, mesh: Mesh) -> "Pipelined":
        """Its like on one of the meshes that its bounds cover too. A recipe's cover only its own."""
        return self

    def learn(self, solution: Solution, deadline: Deadline) -> bool:
        """More about the blocks, where this solution leans on them. Returns whether there was any more."""
        return False

    def dearest_part(self, split: Split) -> tuple[float, list[int]]:
        """A bound that is known for all splits which agree with this one on some chunks, and those chunks."""
        return 0, []

    def splits(self) -> Splits:
        blocks, given = self.job.structure.blocks, self.job.options.stages
        every = Splits.every(len(blocks.starts), self.schedule)
        return every.only(chunk_blocks(blocks, self.schedule, given)) if given else every

    def stages(self, split: Split) -> tuple[int, ...]:
        """As users count them, with neither the embedding nor the loss."""
        blocks = self.job.structure.blocks
        return (split[0] - blocks.opens, *split[1:-1], split[-1] - blocks.closes)


class OpenSplits(Node):
    """It bounds a set of splits, and branches until each rank has whole blocks. It then opens a node for a likely
    split, and leaves the further branching until that has its plan."""

    def __init__(self, plans: Pipelined, splits: Splits, bound: Bound, effort: Effort = Effort.BOUND) -> None:
        self.bound, self.estimate = bound._replace(covers=bound.covers._replace(splits=splits)), Estimate(bound.value)
        self._plans, self._job, self._splits, self.effort = plans, plans.job, splits, effort
        self._is_timed = self._job.options.objective == "time"
        self._proof: Certificate | None = None
        """The best that it has made, and not yet passed on."""
        self._counts: Floats | None = None
        """Those of the solution on which it is to branch."""

    @property
    def has_plan(self) -> bool:  # type: ignore[override]
        return self._plans.has_plan

    @property
    def _precedent(self) -> Precedent:
        """Recipes have none, since their costs are no answers of a relaxation."""
        return self._job.precedents.of(self._plans.schedule, self._splits) if self._plans.relaxations else Precedent()

    def _set_precedent(self, step: Step) -> None:
        if self._plans.relaxations:
            self._job.precedents.add(self._plans.schedule, self._splits, step, self._plans.relaxations[-1])

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        if self._counts is not None:
            yield from self._branch(self._counts)
            return
        if self._follow_precedent(enough, is_rough=True):
            yield self
            return
        if self._precedent.halves and self._job.least_cost < math.inf:
            for child in self._children(self._precedent.halves):
                child.is_warm = self.is_warm
                yield child
            return
        solution = self._relax(enough, deadline) if self._is_timed else Solution(0)
        counts = self._even_counts() if solution.counts is None else solution.counts
        if self.bound.value >= enough:
            yield self
        elif self._splits.is_single:
            yield from self._open([self._splits.fewest], enough, deadline)
        elif solution.fraction:
            # The first plan need not wait for the branching, unless that is about to rule it out.
            if not self._plans.opened and self.bound.value < self._job.cutoff() * _NEARLY:
                opened = list(self._open(self._likely(counts, solution.times), enough, deadline))
                self.estimate = max(self.estimate, Estimate(min((each.bound.value for each in opened), default=0)))
                yield from opened
            self._set_precedent(halves := self._splits.halves_at(solution.fraction))
            yield from self._children(halves)
        else:
            yield from self._open(self._likely(counts, solution.times), enough, deadline)
            self._counts = np.array(self._splits.nearest(counts)) if solution.counts is None else counts
            self.effort = Effort.SHORT_PROOF if self._is_timed else Effort.ENUMERATE
            yield self

    def _on_joined_meshes(self, splits: Splits, bound: Bound) -> Iterator[Node]:
        """They part company where more than a relaxation is solved, since each mesh pads the model in its own way."""
        for mesh in self.bound.covers.joined:
            yield OpenSplits(
                self._plans.on(mesh), splits, bound._replace(covers=bound.covers._replace(mesh=mesh, joined=()))
            )

    def _children(self, parts: list[Splits]) -> Iterator[Node]:
        for each in (each for each in parts if not each.is_empty):
            child = OpenSplits(self._plans, each, self.bound, self.effort)
            child.estimate = Estimate(self.estimate.guess * (1 - _PLUNGE))
            yield child

    def _solve(self, in_detail: bool, deadline: Deadline) -> Solution:
        solution = self._plans.solve(self._splits, in_detail, deadline)
        if solution.certificate and solution.bound > self.bound.value:
            self._proof = solution.certificate
        self.bound = self._job.raised(self.bound, solution.bound, Argument.SCHEDULE)
        self.estimate = max(self.estimate, Estimate(self.bound.value))
        return solution

    def _follow_precedent(self, enough: float, is_rough: bool) -> bool:
        """Returns whether that is enough."""
        value = self._precedent.bound(self._plans.relaxations, enough, is_rough)
        self.bound = self._job.raised(self.bound, value, Argument.SCHEDULE)
        self.estimate = max(self.estimate, Estimate(self.bound.value))
        return self.bound.value >= enough

    def _relax(self, enough: float, deadline: Deadline) -> Solution:
        """By a few paths, and if those are not enough, by the schedule's. Each solution may teach us more."""
        solution = self._solve(False, deadline)
        if self.bound.value < enough:
            self._follow_precedent(enough, is_rough=False)
        for _ in range(_MOST_LESSONS):
            if self.bound.value >= enough:
                break
            solution = self._solve(True, deadline)
            if (known := self.bound.value) >= enough or not self._plans.learn(solution, deadline):
                break
            gain = self._solve(False, deadline).bound - known
            if solution.fraction and gain < _WORTH_A_LESSON * min(enough - known, _WITHIN_REACH * known):
                break
        if self._proof:
            self._set_precedent(self._proof)
            self._proof = None
        return solution

    def _even_counts(self) -> Floats:
        return np.array(chunk_blocks(self._job.structure.blocks, self._plans.schedule), dtype=np.float64)

    def _likely(self, counts: Floats, times: Times | None) -> list[Split]:
        """The nearest split, and those that give each rank as many blocks in even chunks, or all ranks as many.

        The quickest come first, by a guess: the passes are as much above their least as in the solution.
        """
        schedule, blocks, nearest = self._plans.schedule, self._job.structure.blocks, self._splits.nearest(counts)
        if times is None:
            return list(filter(self._splits.holds, [nearest]))
        evened = np.array(stages_of(blocks, schedule, layers_by_rank(schedule, self._plans.stages(nearest))))
        evened[[0, -1]] += blocks.opens, blocks.closes
        others = (tuple(each.astype(int).tolist()) for each in (self._even_counts(), evened))
        passes = self._plans.usage(True).by_phase(schedule.splits_backward)
        before = np.cumsum([[0, *each.blocks] for each in passes], axis=1).T

        def guess(split: Split) -> int:
            least = np.maximum(1, np.diff(before[np.cumsum([0, *split])], axis=0))
            excess = np.bincount(schedule.owners, times.passes.sum(axis=1)) / np.bincount(
                schedule.owners, least.sum(axis=1)
            )
            time = schedule.simulate(times._replace(passes=least * np.median(excess))).time
            return round(math.log(time) / _SAME)

        return sorted(dict.fromkeys(filter(self._splits.holds, [*others, nearest])), key=guess)

    def _open(self, splits: list[Split], enough: float, deadline: Deadline) -> Iterator[Node]:
        """Nodes for them, up to the first whose bound is not enough."""
        for split in (each for each in splits if each not in self._plans.opened):
            covers = self.bound.covers._replace(splits=(only := self._splits.only(split)), joined=())
            value = self._bound_of(only, deadline) if self._is_timed else 0
            self._plans.opened.add(split)
            yield self._plans.node_for(split, bound := self._job.raised(self.bound, value, Argument.SCHEDULE, covers))
            yield from self._on_joined_meshes(only, bound)
            if bound.value < enough:
                return

    def _bound_of(self, only: Splits, deadline: Deadline) -> float:
        """Each solution is simulated, and its critical path added. Planning is dear, so it learns all that it can."""
        paths: list[Path] = []
        while True:
            solution = self._plans.solve(only, True, deadline, paths)
            value, _, times, *_ = solution
            if times is None or value >= self._job.cutoff():
                return value
            run = self._plans.schedule.simulate(times)
            if is_short := run.time > value * (1 + _SAME) and len(paths) + 1 < _MOST_PATHS:
                paths.append(run.critical_path)
            if not (self._plans.learn(solution, deadline) or is_short):
                return value

    def _branch(self, counts: Floats) -> Iterator[Node]:
        """On a fraction if there is one. If not, the split is set apart, with all that are known to be as dear."""
        if halves := self._splits.halves(counts):
            self._set_precedent(halves)
            yield from self._children(halves)
            return
        value, chunks = self._plans.dearest_part(split := self._splits.nearest(counts))
        is_known = value > self.bound.value and (value >= self._job.cutoff() or not self._is_timed)
        agreeing, others = self._splits.parted(split, chunks if is_known else range(len(split)))
        yield from self._children(others)
        if not agreeing.is_empty:
            covers = self.bound.covers._replace(splits=agreeing, joined=())
            yield OpenSplits(
                self._plans, agreeing, self._job.raised(self.bound, value, Argument.RANK, covers), self.effort
            )
            yield from self._on_joined_meshes(agreeing, self.bound)
