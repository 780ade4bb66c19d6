"""What a search has found, and the plan that says so. Where processes share the search, each has an outcome."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardsat.base.errors import Notice
from shardsat.planning.building import note_changes
from shardsat.planning.job.job import Job, Offer, Planned
from shardsat.planning.job.recipe_search import BEST_RECIPE_GAP
from shardsat.planning.job.rivals import Rivals, Subject
from shardsat.planning.summary import with_bound, with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import BestRecipe, Searched
from shardsat.solver.settings import within_gap

_CHOSEN = ("recompute", "microbatches", "pipeline", "interleave", "schedule", "tp_overlap", "ep_overlap", "dispatcher")


class Written(NamedTuple):
    """A plan with no bound yet."""

    cost: int
    plan: Plan
    notes: list[str]

    @staticmethod
    def of(job: Job, best: Planned) -> "Written":
        problem, options, found, recipe = best
        with warnings.catch_warnings(record=True, action="always", category=Notice) as notes:
            note_changes(problem)
        options = replace(options, co_shard=problem.co_shard)
        blank = Plan(job.structure.graph, problem.costs.cluster, job.hardware, options, "unknown", 0.0, recipe=recipe)
        return Written(
            best.cost, with_layouts(blank, problem, found, None), [str(each.message) for each in notes or ()]
        )

    def finished(self, bound: float, searched: Searched) -> Plan:
        for note in self.notes:
            warnings.warn(note, Notice, stacklevel=5)
        return with_bound(replace(self.plan, searched=searched), self.cost, int(min(bound, self.cost)))


class Outcome(NamedTuple):
    best: Written | None
    """None where another process has a better plan."""
    bound: float
    recipes_bound: float
    offers: list[Offer]
    planned: int
    bounded: dict[Subject, float]


def searched_by(
    job: Job, rivals: Rivals, outcomes: Sequence[Outcome], is_whole: bool, candidates: int, devices: int | None
) -> Searched:
    """Unless it `is_whole`, some outcomes are lost."""
    options, offers = job.options, list(dict.fromkeys(each for own in outcomes for each in own.offers))
    asked = {name: getattr(options, name) for name in _CHOSEN} | {"stages": options.stages and list(options.stages)}
    listed = rivals.listed(offers, [each.bounded for each in outcomes if is_whole])
    best = None
    if recipe := min((each for each in offers if each.recipe and each.fits), key=lambda each: each.cost, default=None):
        bound = min((each.recipes_bound for each in outcomes), default=math.inf) if is_whole else 0
        best = BestRecipe(str(recipe.recipe), recipe.cost / 1e9, bound >= within_gap(recipe.cost, BEST_RECIPE_GAP))
    return Searched(candidates, sum(each.planned for each in outcomes), devices, best, None, asked, listed)
