"""How each set of splits was bounded on earlier meshes. The same proof mostly serves the next one."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.crew import Crew
from shardsat.relaxation.certificates import Certificate
from shardsat.relaxation.mesh import Relaxation
from shardsat.relaxation.splits import Splits

_KEPT = 3

Step = Certificate | list[Splits]
"""Of a proof: a bound on a set, or its division."""


@dataclass
class Precedent:
    certificates: deque[Certificate] = field(default_factory=lambda: deque(maxlen=_KEPT))
    """The latest first."""
    halves: list[Splits] = field(default_factory=list)

    floor: float = 0
    """What the certificates prove of any mesh."""

    def bound(self, relaxations: Sequence[Relaxation], enough: float, is_rough: bool) -> float:
        """On the mesh of these two, the rough one and the fine one, by the certificates that are rough or not."""
        best = self.floor
        for each in self.certificates:
            if best < enough and each.is_rough == is_rough:
                value = each.bound_up_to(
                    enough,
                    lambda query: relaxations[not query.is_rough].at_hand(query),
                    lambda query: relaxations[not query.is_rough].answer(query),
                )
                best = max(best, value)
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

    def add(self, schedule: PipelineSchedule, splits: Splits, step: Step, relaxation: Relaxation) -> None:
        floor = step.bound_by(relaxation.on_any_mesh) if isinstance(step, Certificate) else 0
        self._keep(schedule, splits, step, floor)
        # The schedule itself would take along all that it has cached.
        self._crew.tell((type(schedule), astuple(schedule), splits, step, floor))

    def _keep(self, schedule: PipelineSchedule, splits: Splits, step: Step, floor: float) -> None:
        known = self._known[schedule, splits]
        known.floor = max(known.floor, floor)
        if isinstance(step, Certificate):
            known.certificates.appendleft(step)
        else:
            known.halves = step
