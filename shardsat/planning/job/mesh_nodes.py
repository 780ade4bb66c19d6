"""The first two nodes of the search over meshes: all meshes of one pipeline, and then each of them, relaxed."""

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.bounds import Argument, Bound, Covered, Estimate
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.contender import Contender
from shardsat.planning.job.job import Job
from shardsat.planning.job.nodes import FIRST_GOAL, Effort, Node
from shardsat.planning.job.precedents import Precedent
from shardsat.planning.job.split_nodes import OpenSplits
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.mesh import Relaxation
from shardsat.relaxation.resources import Multipliers
from shardsat.relaxation.splits import Splits
from shardsat.sharding.mesh import Mesh

# What is enough may rise, and coming back to a mesh takes longer than going on to the cutoff now.
_MARGIN = 1.001 / FIRST_GOAL
# Each axis delays a mesh's turn as this share of its estimate would. Estimates within the band count as equal.
_OF_AN_AXIS, _BAND = 0.05, 1.1
# A bound loses about this share to the last ranks, which have fewer microbatches in flight. A rough one loses that.
_IN_FLIGHT_LOSS, _ROUGH_LOSS = 0.03, 0.015
# Interleaved chunks wait for the longest. A step loses about this share of that one's excess over the mean.
_UNEVEN_LOSS = 0.1
# Of a mesh's evaluations under fewer microbatches, the latest so many are consulted.
_INHERITED = 3
_ROUGH_STEPS = 7
# A program with so many takes too long to be solved ahead of its turn.
_MANY_CHUNKS = 64


class AllMeshes(Node):
    """Candidates that differ only in their meshes and schedules."""

    def __init__(
        self,
        job: Job,
        candidates: list[Candidate],
        schedules: tuple[PipelineSchedule, ...],
        contenders: list[Contender],
    ) -> None:
        """`contenders` gets those that come out of it."""
        self.bound = Bound(0, Covered(candidates[0].ranks, (candidates[0].microbatches,)))
        self.job, self.schedules, self._contenders = job, schedules, contenders
        self.hints: dict[float, Multipliers] = {}
        """By the microbatches in flight, those of the latest mesh, as a start for the next."""
        self.has_contenders = False
        self._candidates = candidates
        self._is_bounded = False
        # With no pipeline, bounds are quick and plans are close to them. So those show first what is enough.
        self.estimate = Estimate(turn=candidates[0].microbatches if candidates[0].ranks == 1 else math.inf)

    def bound_by_compute(self, enough: float, deadline: Deadline) -> None:
        ranks, count = self._candidates[0].ranks, self._candidates[0].microbatches
        value, estimate = compute_bound(self.job, self.schedules, enough, deadline)
        self.bound = self.job.raised(self.bound, value, Argument.COMPUTE)
        # Among near equals fewer microbatches go first, since their bounds hold for more too.
        band = np.floor(math.log(max(1, estimate.guess), _BAND)) + (ranks > 1)
        self.estimate = replace(self.estimate, guess=_BAND**band + count)

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        self.bound_by_compute(enough, deadline)
        if self._is_bounded and self.bound.value < enough:
            yield from self._meshes()
        else:
            self._is_bounded = True
            self.estimate = self.estimate if self.bound.value < enough else Estimate(self.estimate.guess)
            yield self

    def _meshes(self) -> Iterator[Node]:
        job = self.job
        for finest, *joined in job.crew.own(self._families()):
            if job.relaxations.can_relax(finest):
                yield from (Scout(self, each) for each in joined if not job.has_mesh_plan)
                yield RelaxedMesh(self, finest, tuple(each.mesh for each in joined))
            else:
                yield from (self.contender(finest.under(schedule), self.bound) for schedule in self.schedules)

    def _families(self) -> list[list[Candidate]]:
        """One of all meshes that are alike. Each comes with some that are made by joining its axes."""
        relaxations, first = self.job.relaxations, self._candidates[0]
        if self.job.options.pins:  # A pin names its axes, so their order matters.
            return [[each] for each in self._candidates]
        alike = defaultdict[Hashable, list[Candidate]](list)
        for each in self._candidates:
            alike[relaxations.likeness(each.mesh, each.axis)].append(each)
        if not (first.ranks > 1 and relaxations.can_relax(first) and relaxations.covers_joined_axes):
            return [own[:1] for own in alike.values()]
        families: list[list[Candidate]] = []
        by_borders: dict[frozenset[int], list[Candidate]] = {}
        for own in reversed(alike.values()):
            family = next((each for borders, each in by_borders.items() if own[0].borders < borders), None)
            if family is None:
                families.append(family := [])
                by_borders |= {each.borders: family for each in own}
            family.append(own[0])
        return families[::-1]

    def contender(self, candidate: Candidate, bound: Bound, relaxations: Sequence[Relaxation] = ()) -> Node:
        self.has_contenders = True
        self._contenders.append(contender := Contender(self.job, candidate, relaxations))
        bound = bound._replace(covers=bound.covers._replace(mesh=candidate.mesh, schedules=(candidate.schedule,)))
        if candidate.ranks == 1:
            return contender.node_for((), bound)
        return OpenSplits(contender, contender.splits(), bound)


def compute_bound(
    job: Job, schedules: tuple[PipelineSchedule, ...], enough: float, deadline: Deadline
) -> tuple[float, Estimate]:
    """No pass is shorter than its ops split evenly, and a shorter pass never makes the step longer."""
    relaxations, ranks, count = job.relaxations, schedules[0].ranks, schedules[0].microbatches
    (on_device, on_host), limit = relaxations.even_memory(ranks, count), job.options.memory
    if limit and (on_device > 1 + limit or on_host > 1 + job.hardware.host_share(job.devices)):
        return math.inf, Estimate()
    if job.options.objective != "time":
        return 0, Estimate()
    bubbles = relaxations.bubbles(schedules)
    ceiling = min(job.cutoff(), enough * _MARGIN or math.inf)
    work, busiest = relaxations.least_work((), bubbles, ceiling)
    bounds = bubbles.tighten(work / count, busiest, enough, deadline)
    return min(ceiling, bounds.min()), Estimate(np.maximum(bounds, bubbles.estimated_slopes * work / count).min())


class RelaxedMesh(Node):
    """One mesh, under the schedules that have no nodes of their own yet."""

    def __init__(self, group: AllMeshes, candidate: Candidate, joined: tuple[Mesh, ...] = ()) -> None:
        self._group, self._job, self._candidate = group, group.job, candidate
        self._bubbles: Bubbles = self._job.relaxations.bubbles(group.schedules)
        self._load = self._job.relaxations.whole_load(candidate)
        self._is_waiting = np.ones(len(group.schedules), dtype=np.bool_)
        self._totals, self._busiest, self._bounds = np.zeros((3, len(group.schedules)))
        """By schedule: the least that a microbatch takes through all chunks, with its share of the updates; the
        least work of the busiest rank; and the bound."""
        self._ceiling = math.inf
        """The totals hold only for plans that are quicker than this."""
        self._recalled: Hashable = None
        self._value = 0.0
        self._cut: float | None = None
        """What the latest evaluation gave for the load, and for one more cut of a microbatch."""
        self._usual_in_flight = usual = min(candidate.microbatches, candidate.ranks)
        self._stages = deque([(True, 1.0), (False, 1.0)] if candidate.ranks == 1 else [(True, usual), (True, 1.0)])
        """For each unsettled search for multipliers: whether it is rough, and the microbatches in flight."""
        self.bound = group.bound._replace(covers=group.bound.covers._replace(mesh=candidate.mesh, joined=joined))
        # Fewer axes are far quicker, and show what is enough.
        axes = len(candidate.stage.splitting_axes)
        self.estimate = replace(group.estimate, guess=group.estimate.guess * (1 + _OF_AN_AXIS * axes))
        self.handicap = candidate.handicap
        self._guess: Floats | float = 0.0
        """At the totals, if all ranks had the usual number of microbatches in flight."""
        self._by_precedents, self._has_asked = np.zeros(len(group.schedules)), False

    @functools.cached_property
    def _relaxations(self) -> Sequence[Relaxation]:
        return self._job.relaxations.both(self._candidate)

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        self.is_warm = True
        wanted = min(self._job.cutoff(), enough * _MARGIN)
        self._recall(wanted)
        if self._group.has_contenders:
            floors = [self._precedent(each).floor for each in self._group.schedules]
            self._by_precedents = np.maximum(self._by_precedents, floors)
        self._update(enough, deadline)
        if self.bound.value >= enough:
            pass
        elif self._cut is not None and not self._has_asked and self._group.has_contenders:
            self._ask_precedents(enough)
            self._update(enough, deadline)
        elif self._stages:
            self._relax(wanted, deadline)
            self._recall(wanted)
            self._update(enough, deadline)
        else:
            yield from self._next_contender(enough, deadline)
        if self._is_waiting.any():
            yield self

    def _recall(self, ceiling: float) -> None:
        """What the rough relaxation has proved, also under fewer microbatches."""
        relaxations, (mesh, _, count, *_), ranks = self._job.relaxations, self._candidate, self._candidate.ranks
        known = self._job.rough[mesh]
        fewer = [
            each
            for own in sorted(known)
            if own < count and count in relaxations.covers(ranks, own)
            for each in known[own]
        ]
        priced = fewer[-_INHERITED:] + known.get(count, [])
        if self._recalled == (asked := (ceiling, *map(id, priced))):
            return
        self._recalled = asked
        work, self._busiest = relaxations.least_work(priced, self._bubbles, ceiling)
        if ranks == 1:
            self._totals = np.maximum(self._totals, work / count)
        else:
            self._totals, self._ceiling = work / count, ceiling

    def _relax(self, enough: float, deadline: Deadline) -> None:
        """All ranks are taken together, with all of their memory. The work ends once every bound should be enough."""
        (is_rough, in_flight), (mesh, _, count, *_), chunks = self._stages[0], self._candidate, self._bubbles.chunks
        relaxation, is_pipeline = self._relaxations[not is_rough], self._candidate.ranks > 1
        if self._cut is None:
            self._cut = 2 * relaxation.least_send
            likeliest = (self._bubbles.estimated_slopes * (self._totals + chunks * self._cut)).argmin()
            self._load = self._load._replace(chunks=int(chunks[likeliest]))
        load, further = self._load._replace(in_flight=in_flight), chunks - self._load.chunks
        is_open = self._is_waiting & (self._bounds <= max(enough - 1, self._bounds[self._is_waiting].min()))
        wanted = count * (self._bubbles.totals_for(enough) - further * self._cut)[is_open].max()
        wanted = max(wanted, self._value * (1 + (_IN_FLIGHT_LOSS if is_pipeline else relaxation.setting.tolerance)) + 1)
        if is_rough:
            found = relaxation.maximise(load, wanted, deadline, self._group.hints.get(in_flight), steps=_ROUGH_STEPS)
            self._group.hints[in_flight], self._job.rough[mesh][count] = found.at, relaxation.rough
        else:
            found = relaxation.maximise(load, wanted, deadline, self._relaxations[0].multipliers)
        self._value, self._cut = found.value, sum(found.costs.cut) / count
        if in_flight == self._usual_in_flight:
            self._guess = (self._value / count + further * self._cut) * (1 + _ROUGH_LOSS * is_rough)
            self.is_well_estimated = found.value < wanted
        if not is_pipeline:
            self._totals = np.maximum(self._totals, self._value / count)
        elif found.value == math.inf and in_flight == 1:
            self.bound = self._job.raised(self.bound, math.inf, Argument.RELAXATION)
        if relaxation.is_settled(load):
            self._stages.popleft()
            self._stages = deque() if self._group.has_contenders and is_pipeline else self._stages
            self._value = 0

    def _update(self, enough: float, deadline: Deadline) -> None:
        totals = np.where(self._is_waiting, self._totals, math.inf)
        known = np.maximum(self._busiest, self._by_precedents)
        self._bounds = np.maximum(
            known, np.minimum(self._ceiling, self._bubbles.tighten(totals, known, enough, deadline))
        )
        waiting = tuple(itertools.compress(self._group.schedules, self._is_waiting))
        covers = self.bound.covers._replace(schedules=waiting)
        self.bound = self._job.raised(self.bound, self._bounds[self._is_waiting].min(), Argument.RELAXATION, covers)
        self.estimate = Estimate(self._estimates()[self._is_waiting].min())

    def _estimates(self) -> Floats:
        usual = len(self._job.structure.blocks.starts) / self._bubbles.chunks
        excess = (np.ceil(usual) / usual - 1) * (self._bubbles.chunks > self._bubbles.ranks)
        totals = np.maximum(self._totals, self._guess) * (1 + _UNEVEN_LOSS * excess)
        return np.maximum(self._bounds, self._bubbles.estimated_slopes * totals)

    def _next_contender(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        """The most promising schedule that no precedent rules out."""
        for at in np.argsort(self._estimates()).tolist():
            if self._is_waiting[at] and self._bounds[at] < enough and self._bound_by_precedent(at, enough) < enough:
                yield self._contender(at)
                break
        if self._is_waiting.any():
            self._update(0, deadline)

    def _ask_precedents(self, enough: float) -> None:
        """They are for the hardest schedules, and take fewer evaluations than a search for multipliers would."""
        self._has_asked = True
        for at in np.flatnonzero(self._is_waiting & (self._bounds < enough)).tolist():
            self._bound_by_precedent(at, enough)

    def _precedent(self, schedule: PipelineSchedule) -> Precedent:
        return self._job.precedents.of(schedule, Splits.every(len(self._job.structure.blocks.starts), schedule))

    def _bound_by_precedent(self, at: int, enough: float) -> float:
        value = self._precedent(self._group.schedules[at]).bound(self._relaxations, enough, is_rough=True)
        self._by_precedents[at] = max(self._by_precedents[at], value)
        return float(self._by_precedents[at])

    def _contender(self, at: int) -> Node:
        candidate = self._candidate.under(self._group.schedules[at])
        covers, value = (
            self.bound.covers._replace(schedules=(candidate.schedule,)),
            max(self._bounds[at], self._by_precedents[at]),
        )
        node = self._group.contender(
            candidate, self._job.raised(self.bound, value, Argument.RELAXATION, covers), self._relaxations
        )
        node.estimate, self._is_waiting[at] = Estimate(max(value, self._estimates()[at])), False
        node.is_well_estimated = node.effort is Effort.BOUND
        node.is_warm = candidate.schedule.chunks < _MANY_CHUNKS
        return node


class Scout(RelaxedMesh):
    """A mesh that a finer one covers. It is far quicker, so it has a node of its own until there is a plan to beat."""

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        if not self._job.has_mesh_plan:
            yield from super().refined(enough, deadline)
