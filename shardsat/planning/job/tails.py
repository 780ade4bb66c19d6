"""Bounds on a mesh under all counts of microbatches from some count on.

Smaller microbatches only add launches, latencies and weights' traffic. So once those rule a mesh out even with no
room needed for activations, one relaxation spares all that follow.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

from shardsat.base.deadline import Deadline
from shardsat.planning.job.candidates import Candidate
from shardsat.planning.job.job import Job
from shardsat.relaxation.resources import Multipliers
from shardsat.sharding.mesh import Mesh


class Tails:
    """For one depth of pipeline. A tail starts at every doubling of the count."""

    def __init__(self, job: Job, ranks: int, counts: Sequence[int]) -> None:
        self._job, self._ranks = job, ranks
        self._given = counts
        self._values: dict[Mesh, dict[int, float]] = defaultdict(dict)
        """By a tail's number, for how long all ranks together are busy at least."""
        self._hint: Multipliers | None = None
        self._likely = 0.0
        """The number of the longest tail that is worth a try, going by the latest mesh."""

    def least_work(self, candidate: Candidate, enough: float, deadline: Deadline) -> float:
        """Of all ranks together. Each tail that covers the candidate is tried once, until one is `enough`."""
        counts = [
            each for each in self._given if self._job.relaxations.steps.form(self._ranks, each).microbatches is None
        ]
        if candidate.microbatches not in counts:
            return 0
        starts = sorted({each.bit_length(): each for each in reversed(counts[:-1])}.values())
        own, values = bisect.bisect(starts, candidate.microbatches), self._values[candidate.mesh]

        def best() -> float:
            return max((value for number, value in values.items() if number < own), default=0)

        for number in range(math.ceil(self._likely - 0.25), own):
            if best() < enough and all(tried < number or value >= enough for tried, value in values.items()):
                first, *further = counts[counts.index(starts[number]) :]
                values[number] = self._evaluate(candidate._replace(microbatches=first), further, enough, deadline)
                self._likely = max(0, self._likely - 0.25) if values[number] >= enough else number + 0.5
        return best()

    def _evaluate(self, first: Candidate, further: Sequence[int], enough: float, deadline: Deadline) -> float:
        relaxations = self._job.relaxations
        relaxation, load = relaxations.of(first, True, further), relaxations.whole_load(first)
        value, _, self._hint = relaxation.maximise(load, enough, deadline, self._hint, may_give_up=True)
        return value
