"""What the nodes of the search over recipes share."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.planning.job.candidates import Schedules
from shardsat.planning.job.crew import Figure
from shardsat.planning.job.job import Job, Planned
from shardsat.planning.job.recipe_usage import RecipeUsages
from shardsat.planning.job.target import TargetFilter
from shardsat.planning.recipes import UNSAID, options_under, priced_recipe
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.space import families, storages, token_splits, with_microbatches
from shardsat.relaxation.bubbles import Bubbles
from shardsat.solver.settings import within_gap
from shardsat.space.options import without_speed_ups

BEST_RECIPE_GAP = 0.005
"""No recipe is faster by more than this share than the one that is called the best."""
_POOR = 1.2


@dataclass
class RecipeSearch:
    job: Job
    target: TargetFilter | None = None
    priced: int = 0
    own_cost: float = math.inf
    """Of the best one that fits, of those that this process has priced."""
    trusts_templates: bool = True
    """Not once a recipe's price was seen to be below its bound."""
    screened: Counter[Bubbles] = field(default_factory=Counter)
    """By depth and count of microbatches, how many recipes the screen has let through."""
    usages: RecipeUsages = field(init=False)

    def __post_init__(self) -> None:
        self.usages = RecipeUsages(self.job)

    @property
    def least_cost(self) -> float:
        return self.job.crew.least(Figure.RECIPE_COST)

    @property
    def has_plan(self) -> bool:
        return self.least_cost < math.inf

    def is_poor(self, bound: float) -> bool:
        """Whether the best so far is unlikely to be a fair baseline, given a bound on some others."""
        return self.least_cost > _POOR * bound

    def allows(self, recipe: Recipe, experts_anyhow: bool = False) -> bool:
        """Whether it may be run. With `experts_anyhow`, whether one may that differs in its experts alone."""
        return self.target is None or self.target.allows(recipe, experts_anyhow)

    def cutoff(self) -> float:
        """Enough both for the name of the best recipe, and for the plan's gap."""
        cost = min(self.job.ceiling, self.least_cost)
        return max(within_gap(int(cost), BEST_RECIPE_GAP), self.job.cutoff()) if cost < math.inf else math.inf

    def splits(self, ranks: int, counts: Iterable[int]) -> list[Recipe]:
        """Of the tokens."""
        job, counts = self.job, list(counts)
        found = token_splits(job.structure, job.devices, ranks, job.options)
        return [each for each in found if any(self.storages(each, counts, experts_anyhow=True))]

    def storages(self, family: Recipe, counts: list[int], experts_anyhow: bool = False) -> Iterator[Recipe]:
        """Those that may be run with some of these counts of microbatches. If any does, the least or the most does."""
        batch = self.job.structure.batch
        dividing = [count for count in counts if batch // count % family.dp == 0]
        for recipe in storages(family, self.job.options.train):
            ends = (with_microbatches(recipe, batch, count) for count in {*dividing[:1], *dividing[-1:]})
            if any(self.allows(each, experts_anyhow=experts_anyhow) for each in ends):
                yield recipe

    def allows_any(self, schedules: Schedules) -> bool:
        job = self.job
        return any(
            any(self.storages(family, counts))
            for ranks in {ranks for ranks, _ in schedules}
            for counts in [[count for own, count in schedules if own == ranks]]
            for split in token_splits(job.structure, job.devices, ranks, job.options)
            for family in families(split, job.structure, job.options)
        )

    def price(self, recipe: Recipe, deadline: Deadline) -> float:
        """It is offered as a plan. Its cost is infinite if it does not fit, or cannot run."""
        variants = self.target.variants(recipe) if self.target else [recipe]
        if variants and (cost := self._price(variants[0], deadline)) < math.inf:
            return cost
        return min((self._price(each, deadline) for each in variants[1:]), default=math.inf)

    def _price(self, recipe: Recipe, deadline: Deadline) -> float:
        job = self.job
        unsaid = replace(without_speed_ups(job.options), **UNSAID)
        with warnings.catch_warnings(action="ignore", category=Notice), contextlib.suppress(InputError):
            options = options_under(recipe, unsaid, job.structure.batch)
            problem, found = priced_recipe(job.steps, recipe, job.hardware, options, deadline)
            job.offer(planned := Planned(problem, options, found, str(recipe)))
            self.priced += 1
            if found.fits(problem):
                self.own_cost = min(self.own_cost, planned.cost)
                job.crew.post(Figure.RECIPE_COST, self.own_cost)
                return planned.cost
        return math.inf
