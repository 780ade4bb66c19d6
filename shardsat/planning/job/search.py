"""The outer search: over meshes, pipelines and microbatches, best first, by bounds that get dearer.

A group of candidates has a floor. Each mesh in it has a sketch, which gets a glance and then a close look. A candidate
that is still in the running then contends: it is planned, and at last searched in full.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardsat.planning.job.candidates import Candidate, Schedules
from shardsat.planning.job.contender import Contender, Job
from shardsat.relaxation.family import Family
from shardsat.relaxation.resources import Multipliers
from shardsat.sharding.mesh import Mesh

# A contender's plan is expected to lie above its sketch's bound by this share of the gap.
_EXPECTED_LOSS = 0.4
# When this share of the time is gone, the best contender so far is planned.
_PATIENCE = 0.6


class _Group(NamedTuple):
    """Candidates that differ only in their meshes and interleavings."""

    candidates: list[Candidate]
    interleavings: list[int]


@dataclass
class _Sketched:
    candidate: Candidate
    family: Family
    waiting: list[int]
    """The places of the interleavings that do not contend yet."""

    @property
    def lowest(self) -> int:
        return min(self.waiting, key=self.family.bounds.__getitem__)


class OuterSearch:
    def __init__(self, job: Job, meshes: dict[int, list[Mesh]], pipeline: str | None, schedules: Schedules) -> None:
        """`meshes` is by depth of pipeline."""
        self.candidates = sum(len(meshes[ranks]) * len(own) for (ranks, _), own in schedules.items())
        self.contenders: list[Contender] = []
        self._job = job
        self._groups = [
            _Group(
                [Candidate(mesh, pipeline if pipeline in mesh.names else None, count) for mesh in meshes[ranks]], own
            )
            for (ranks, count), own in schedules.items()
        ]
        self._heap: list[tuple[float, int, _Group | _Sketched]] = []
        self._serials = itertools.count()
        self._opening = 0.0
        """The bound of what was taken from the heap, and is not back yet."""
        self._finished: set[Contender] = set()
        self._hints: dict[tuple[int, int], Multipliers | None] = {}
        self._likenesses: dict[Mesh, Hashable] = {}

    @property
    def bound(self) -> float:
        """For all candidates."""
        return min(self._opening, self._least_sketched, *(each.bound for each in self.contenders))

    @property
    def _least_sketched(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def unplanned(self) -> Iterator[tuple[float, str]]:
        """Each candidate that got no plan, or group of them, with its bound."""
        yield from ((each.bound, str(each.candidate)) for each in self.contenders if not each.has_plan)
        for bound, _, entry in self._heap:
            if isinstance(entry, _Group):
                first = entry.candidates[0]
                yield bound, f"all meshes with {first.ranks} pipeline ranks and {first.microbatches} microbatches"
            else:
                chunks = entry.family.setting.shares.interleavings[entry.lowest]
                yield bound, str(entry.candidate._replace(interleave=chunks))

    def run(self, report: Callable[[], None]) -> None:
        """Until the job's best plan is within its gap of the bound. Raises OutOfTime."""
        job, latest = self._job, None
        self._push_groups()
        while self.bound < job.cutoff:
            job.deadline.check()
            running = [each for each in self.contenders if each.bound < job.cutoff and each not in self._finished]
            contender = min(running, key=lambda each: (each.effort, each.bound), default=None)
            enough = self._enough(contender)
            if self._least_sketched < enough:
                self._sketch(enough)
            elif contender is None:
                return
            else:
                if latest and latest is not contender:
                    latest.rest()
                latest = contender
                if not contender.advance():
                    self._finished.add(contender)
            report()

    def rules_out(self, cutoff: float) -> bool:
        """Whether the sketches alone show that no candidate costs less."""
        self._push_groups()
        while self.bound < cutoff and not self.contenders:
            self._sketch(cutoff)
        return self.bound >= cutoff

    def first_bound(self) -> float:
        """What the sketches alone say of all candidates, once none of them can be ruled out any further."""
        self._push_groups()
        while self._heap and self._least_sketched < (
            lowest := min((each.bound for each in self.contenders), default=math.inf)
        ):
            self._job.deadline.check()
            self._sketch(lowest)
        return self.bound

    def _enough(self, contender: Contender | None) -> float:
        """Planning is dear, so a contender waits until no sketch can beat the plan that it is expected to get."""
        job = self._job
        if contender is None or contender.effort:
            return job.cutoff
        is_late = job.deadline.elapsed > _PATIENCE * job.deadline.seconds
        if is_late and not any(each.effort for each in self.contenders):
            return 0
        return min(job.cutoff, contender.bound * (1 + _EXPECTED_LOSS * job.settings.gap) * (1 - job.settings.gap))

    def _push(self, bound: float, entry: _Group | _Sketched) -> None:
        heapq.heappush(self._heap, (bound, next(self._serials), entry))

    def _push_groups(self) -> None:
        for group in self._groups:
            self._job.deadline.check()
            self._push(self._job.sketches.floor(group.candidates[0], group.interleavings), group)
        self._opening = math.inf

    def _sketch(self, enough: float) -> None:
        self._opening, _, entry = heapq.heappop(self._heap)
        for each in self._opened(entry) if isinstance(entry, _Group) else [self._refined(entry, enough)]:
            if each.waiting:
                self._push(max(self._opening, each.family.bounds[each.lowest]), each)
        self._opening = math.inf

    def _opened(self, group: _Group) -> Iterator[_Sketched]:
        sketches, distinct = self._job.sketches, dict[Hashable, Candidate]()
        for each in group.candidates:
            if each.mesh not in self._likenesses:  # A pin names its axes, so with one their order matters.
                self._likenesses[each.mesh] = each.mesh if self._job.options.pins else sketches.likeness(each)
            distinct.setdefault(self._likenesses[each.mesh], each)
        for each, chunks in itertools.product(distinct.values(), group.interleavings):
            if not sketches.can_bound(each):
                self.contenders.append(Contender(self._job, each._replace(interleave=chunks), self._opening, None))
        for candidate, family in sketches.families(filter(sketches.can_bound, distinct.values()), group.interleavings):
            yield _Sketched(candidate, family, list(range(len(group.interleavings))))

    def _refined(self, entry: _Sketched, enough: float) -> _Sketched:
        family, key = entry.family, (entry.candidate.ranks, entry.candidate.microbatches)
        while family.bounds[at := entry.lowest] < enough and not family.is_settled(at):
            family.refine(at, enough, self._hints.get(key), self._job.deadline)
            self._hints[key] = family.multipliers
        if family.bounds[at] < enough:
            entry.waiting.remove(at)
            candidate = entry.candidate._replace(interleave=family.setting.shares.interleavings[at])
            self.contenders.append(
                Contender(self._job, candidate, math.ceil(max(self._opening, family.bounds[at])), (family, at))
            )
        return entry
