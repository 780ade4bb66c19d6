"""How each set of splits was bounded on earlier meshes. The same proof mostly serves the next one."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.crew import Crew
from shardsat.relaxation.certificates import Certificate
from shardsat.relaxation.mesh import Relaxation
from shardsat.relaxation.splits import Splits

# A mesh seldom gains more than this factor on the one that a certificate was made for.
_MOST_GAIN = 1.01
_KEPT = 3

Step = Certificate | list[Splits]
"""Of a proof: a bound on a set, or its division."""


@dataclass
class Precedent:
    certificates: deque[Certificate] = field(default_factory=lambda: deque(maxlen=_KEPT))
    """The latest first."""
    halves: list[Splits] = field(default_factory=list)

    def bound(self, relaxations: Sequence[Relaxation], enough: float, is_rough: bool) -> float:
        """On the mesh of these two, the rough one and the fine one, by the certificates that are rough or not."""
        best = 0.0
        for each in self.certificates:
            if best < enough <= each.bound * _MOST_GAIN and each.is_rough == is_rough:
                best = max(best, each.bound_by(lambda query: relaxations[not query.is_rough].answer(query)))
        return best


class Precedents:
    """Of all processes."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._known = defaultdict[tuple[PipelineSchedule, Splits], Precedent](Precedent)

    def of(self, schedule: PipelineSchedule, splits: Splits) -> Precedent:
        for kind, sizes, *told in self._crew.news():
            self._keep(kind(*sizes), *told)
        return self._known[schedule, splits]

    def add(self, schedule: PipelineSchedule, splits: Splits, step: Step) -> None:
        self._keep(schedule, splits, step)
        # The schedule itself would take along all that it has cached.
        self._crew.tell((type(schedule), (schedule.ranks, schedule.interleave, schedule.microbatches), splits, step))

    def _keep(self, schedule: PipelineSchedule, splits: Splits, step: Step) -> None:
        if isinstance(step, Certificate):
            self._known[schedule, splits].certificates.appendleft(step)
        else:
            self._known[schedule, splits].halves = step
