"""In which order recipes are looked at: by their estimates to find a good one, and by their bounds to prove it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

from shardsat.base.deadline import Deadline
from shardsat.planning.job.candidates import Schedules
from shardsat.planning.job.nodes import BestFirst, Effort
from shardsat.planning.job.recipe_search import BEST_RECIPE_GAP, RecipeSearch
from shardsat.planning.job.recipe_sets import recipe_roots

# A recipe is priced as soon as no other promises to take less than this share of its time.
_CLEARLY_BETTER = 0.99
# Over that share of the time limit, this one falls to nothing. After as long again, or so many seconds, a hunt ends.
_PATIENCE, _AT_LEAST = 0.1, 5
_MOST_MISFITS = 6


class RecipeQueue(BestFirst):
    def __init__(self, search: RecipeSearch, schedules: Schedules, time_limit: float) -> None:
        super().__init__(recipe_roots(search, schedules), search.cutoff, BEST_RECIPE_GAP)
        self._search, self._patience = search, _PATIENCE * time_limit

    def find_first(self, deadline: Deadline) -> None:
        """Without a pipeline, a recipe is only a few steps from its price. Under a target, it has to be a good plan."""
        if not self._search.target:
            with self._without_pipelines():
                self._hunt(deadline)
        if not self._search.has_plan:
            self._hunt(deadline, gives_up=not self._search.target)

    def improve_if_poor(self, bound: float, deadline: Deadline) -> None:
        if self._search.is_poor(bound):
            self._hunt(deadline)

    def step_for_the_gap(self, deadline: Deadline) -> bool:
        """It proves no more than the plan needs."""
        return self.step(deadline, ceiling=self._search.job.cutoff())

    def finish_a_depth(self, enough: float, deadline: Deadline) -> bool:
        """The lowest, short of proofs. The others are left for whichever process is free first.

        Returns whether there was anything to do.
        """
        if self.lowest >= enough:
            return False
        ranks, has_stepped = self._light[0][-1].bound.covers.ranks, False
        with self.only(lambda each: each.bound.covers.ranks == ranks):
            while self.step(deadline, most=Effort.PLAN, ceiling=min(enough, self._search.job.cutoff())):
                has_stepped = True
                deadline.check()
        return has_stepped

    def proving(self, bound: float, deadline: Deadline) -> Iterator[None]:
        """Step by step, until no recipe can beat the best. The quick part comes first, in case time runs out."""
        with self._without_pipelines():
            while deadline.remaining and self.step(deadline):
                yield
        self.improve_if_poor(bound, deadline)
        while deadline.remaining and self.step(deadline):
            yield

    def _without_pipelines(self) -> AbstractContextManager[None]:
        return self.only(lambda each: each.bound.covers.ranks == 1)

    def _hunt(self, deadline: Deadline, gives_up: bool = True) -> None:
        """For one that fits and beats the best so far, unless several in a row turn out not to."""
        search, start, patience = self._search, deadline.elapsed, self._patience
        known, most_priced = search.least_cost, search.priced + _MOST_MISFITS
        longest = max(2 * patience, _AT_LEAST) if gives_up and patience else math.inf
        self.rank_by_estimates()
        while (
            search.own_cost >= known and search.priced < most_priced and (spent := deadline.elapsed - start) < longest
        ):
            # The first half goes by no clock, so that a short search takes the same course every time.
            share = _CLEARLY_BETTER * min(1, 2 - 2 * spent / patience) if spent < patience else 0
            self.has_plan = False
            if not (deadline.remaining and self.step(deadline, is_late=not self.promises(share))):
                break
        self.has_plan = search.has_plan
