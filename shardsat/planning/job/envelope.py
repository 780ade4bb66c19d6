"""One linear program for many meshes. Those that a relaxation alone cannot rule out mostly cost about the same.

Each is evaluated at the same prices, and the least of their costs hold for them all.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.job import Job
from shardsat.relaxation.mesh import Load, Relaxation
from shardsat.relaxation.resources import Multipliers
from shardsat.relaxation.splits import Splits
from shardsat.relaxation.usage import LeastCosts

# Costs are lowered by this share of the gap more than they have to be, so that the next mesh seldom lowers them again.
_ROOM = 0.2


class Envelope:
    """For one depth of pipeline and one count of microbatches."""

    def __init__(self, job: Job, points: Sequence[tuple[Load, Multipliers]]) -> None:
        self._job, self._points = job, points
        self._least: list[LeastCosts] = []
        self._bounds: dict[PipelineSchedule, float] = {}
        self._most: dict[PipelineSchedule, float] = {}
        """The latest bounds by all paths. Costs only fall, so no later one is higher."""

    def admit(self, relaxation: Relaxation) -> None:
        """From now on, the bounds hold for its mesh too."""
        own = relaxation.costs_at(self._points)
        if self._least and all(map(_is_no_less, own, self._least)):
            return
        room = _ROOM * self._job.settings.gap
        self._least = [_lower(costs, known, room) for costs, known in zip(own, self._least or own, strict=True)]
        self._bounds.clear()

    def bound(self, schedule: PipelineSchedule, enough: float, deadline: Deadline) -> float:
        most = self._most.get(schedule, math.inf)
        if schedule not in self._bounds:
            self._bounds[schedule] = self._solve(schedule, False, deadline)
        if self._bounds.get(schedule, -1) < enough <= most:
            self._bounds[schedule] = self._most[schedule] = self._solve(schedule, True, deadline)
        return self._bounds[schedule]

    def _solve(self, schedule: PipelineSchedule, in_detail: bool, deadline: Deadline) -> float:
        job = self._job
        splits = Splits.every(len(job.structure.blocks.starts), schedule)
        usage = job.relaxations.known_of_all(schedule.ranks, schedule.microbatches)
        usage = usage._replace(others=(*usage.others, *self._least))
        return job.solve_schedule(schedule, splits, usage, in_detail, deadline).bound


def _is_no_less(one: LeastCosts, other: LeastCosts) -> bool:
    return bool((one.blocks >= other.blocks).all() and np.greater_equal(one.cut, other.cut).all())


def _lower(new: LeastCosts, known: LeastCosts, room: float) -> LeastCosts:
    """What borders add is shared out unevenly from mesh to mesh, so the two ends and the cuts get more room."""
    slack = np.full(len(new.blocks), room * np.median(new.blocks))
    slack[[0, -1]] *= 8
    blocks = np.where(new.blocks - slack / 2 < known.blocks, np.minimum(known.blocks, new.blocks - slack), known.blocks)
    start, end = (min(old, own - slack[1] / 2) for old, own in zip(known.cut, new.cut, strict=True))
    return new._replace(blocks=blocks, cut=(start, end))
