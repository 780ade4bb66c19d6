"""In which order meshes are looked at, and when one is planned ahead of its turn."""

import functools
import math
from collections import deque
from collections.abc import Sequence

from shardsat.base.deadline import Deadline
from shardsat.planning.job.crew import PLANNER, Figure
from shardsat.planning.job.job import Job
from shardsat.planning.job.mesh_nodes import AllMeshes
from shardsat.planning.job.nodes import BestFirst, Effort, Node
from shardsat.planning.job.recipe_queue import RecipeQueue

# At these shares of the time, the best mesh so far is planned.
_DIVES = (0.35, 0.7)
# The planner first plans a mesh with no pipeline, unless its step takes more than this many times its compute.
# A pipeline is then likely to spare much of that traffic.
_MUCH_TRAFFIC = 1.25
# Once plans have taken this share of the time, the bounds have their turn, however poor the best plan is.
_FOR_PLANS = 0.25
# For this share of the time, or so many seconds, work is done in the quickest order and not by the lowest bound.
# The second share is for a job that is hard.
_UNHURRIED, _LONGEST_UNHURRIED = (0.75, 0.3), 45
# A mesh's plan is expected to lie above its bound by this share of the gap.
_EXPECTED_LOSS = 0.4
# A pipeline's plan tends to cost this many times its estimate.
_PIPELINES_LOSS = 1.08
# Plans lose about alike to their bounds. So one that is not expected below this multiple of a planned bound can wait.
_AS_PROMISING = 1.003


Group = tuple[int | None, tuple[int, ...]]
"""A depth of pipeline, and a count of microbatches."""


def _group_of(node: Node) -> Group:
    return node.bound.covers.ranks, node.bound.covers.microbatches


class MeshQueue(BestFirst):
    def __init__(self, job: Job, roots: Sequence[AllMeshes]) -> None:
        super().__init__(roots, job.cutoff, job.settings.gap, _EXPECTED_LOSS)
        self.roots, self._job = roots, job
        self._dives, self._has_scouted = list(_DIVES), False

    @functools.cached_property
    def _groups(self) -> deque[Group]:
        """Bounds hold for more microbatches too. And processes that start at opposite depths repeat fewer proofs."""
        sign = 1 if self._job.crew.number % 2 else -1
        return deque(sorted(map(_group_of, self.roots), key=lambda each: (sign * (each[0] or 0), each[1])))

    def advance(self, recipes: RecipeQueue, deadline: Deadline, most: Effort) -> bool:
        """One step, and a dive if one is due. Returns whether there was anything left to do."""
        is_busy = self._step_while_waiting(recipes, deadline) or self._finish_a_group(deadline)
        if not (is_busy or self.step(deadline, most=most)):
            return False
        self.may_run_out = self._may_run_out(deadline)
        if not self.is_scouting:
            self._dive_if_due(deadline)
        self._note_plans(deadline)
        return True

    def _dive_if_due(self, deadline: Deadline) -> None:
        is_first, self._has_scouted = not self._has_scouted, True
        if is_first and self._job.crew.number == PLANNER and self._has_little_traffic():
            self._dive(deadline)
        if self._dives and deadline.is_past(self._dives[0]):
            del self._dives[0]
            self._dive(deadline)

    def _note_plans(self, deadline: Deadline) -> None:
        """Its own, for the other processes, and theirs."""
        job = self._job
        self.has_plan |= (job.least_cost < math.inf and not self._dives) or self._has_planned_enough(deadline)
        if self.has_plan:
            job.crew.post(Figure.MESH_COST, job.least_cost)
        # A plan can take long, so no further one is begun while the bounds may be left far behind.
        self.has_plan |= job.has_mesh_plan or (self.may_run_out and job.crew.least(Figure.PLANNED_BOUND) < math.inf)

    def let_pass(self, recipes: RecipeQueue, deadline: Deadline) -> bool:
        """If there is time, recipes come after the light steps. Returns whether they had a turn."""
        is_their_turn = self.has_plan and (self.may_run_out or self.lowest >= self._job.cutoff())
        if not (is_their_turn and recipes.lowest < self.lowest):
            return False
        is_shared = self._job.crew.size > 1 and not self._may_run_out(deadline)
        return (is_shared and recipes.finish_a_depth(self._job.cutoff(), deadline)) or recipes.step_for_the_gap(
            deadline
        )

    def _finish_a_group(self, deadline: Deadline) -> bool:
        """While there is time, and no better plan in sight."""
        if not (self.has_plan and self._groups) or self.may_run_out or self._has_one_to_plan():
            return False
        group = self._groups.popleft()
        with self.only(lambda each: _group_of(each) == group):
            while not (self._may_run_out(deadline) or self._has_one_to_plan()):
                if not self.step(deadline, most=Effort.BOUND):
                    break
        return True

    def _has_one_to_plan(self) -> bool:
        cutoff = self._job.cutoff()
        return any(
            each.effort is Effort.PLAN and self.enough_for(each.bound.value) < cutoff for *_, each in self._heavy
        )

    def _may_run_out(self, deadline: Deadline) -> bool:
        """It is likely to, where a plan lies more than the gap above the bound of its own mesh."""
        self._job.crew.post(Figure.PLANNED_BOUND, self._least_planned)
        is_hard = self._job.crew.least(Figure.PLANNED_BOUND) < self._job.cutoff()
        return deadline.elapsed > min(_UNHURRIED[is_hard] * deadline.seconds, _LONGEST_UNHURRIED)

    def _has_planned_enough(self, deadline: Deadline) -> bool:
        return self._job.least_cost < math.inf and self._heavy_seconds > _FOR_PLANS * deadline.seconds

    def _step_while_waiting(self, recipes: RecipeQueue, deadline: Deadline) -> bool:
        """While another process expects a better first plan, bounds are raised to what that one would need."""
        crew, own = self._job.crew, math.inf if self.has_plan else self.expected
        crew.post(Figure.EXPECTED_BOUND, own)
        if (expected := crew.least(Figure.EXPECTED_BOUND)) >= own:
            return False
        enough = min(self._job.cutoff(), self.enough_for(expected))
        return recipes.finish_a_depth(enough, deadline) or self.step_lightly(enough, deadline)

    def _has_little_traffic(self) -> bool:
        plain = (each for each in self.nodes if each.is_well_estimated and each.bound.covers.ranks == 1)
        likely = min((each.estimate.guess for each in plain), default=math.inf)
        return likely < _MUCH_TRAFFIC * self.roots[0].bound.value

    def _dive(self, deadline: Deadline) -> None:
        """In case time runs out before the first plan's turn, follow the best well-estimated node to a plan now."""
        hope = min(self.enough_for(self._job.cutoff()), self._least_planned * _AS_PROMISING)
        guesses = {each: each.estimate.guess for each in self.nodes if each.is_well_estimated}
        guesses |= {each: each.bound.value for each in self.nodes if each.effort is Effort.PLAN}
        likely = {
            each: guess * each.handicap * (_PIPELINES_LOSS if each.bound.covers.ranks != 1 else 1)
            for each, guess in guesses.items()
            if guess < hope
        }
        likeliest = min(likely, key=likely.__getitem__, default=None)
        had_plan, self.has_plan, self._heavy_steps = self.has_plan, False, 0
        with self.only(lambda each: each is likeliest):
            while not (self.has_plan or self._has_planned_enough(deadline)) and self._least_estimate() < hope:
                if not self.step(deadline, most=Effort.PLAN):
                    break
        self.has_plan, self._heavy_steps = had_plan or self.has_plan, 0

    def _least_estimate(self) -> float:
        plannable = [each.bound.value for *_, each in self._heavy[:1] if each.effort is Effort.PLAN]
        return min([*plannable, *(estimate.guess for estimate, *_ in self._promising[:1])], default=math.inf)
