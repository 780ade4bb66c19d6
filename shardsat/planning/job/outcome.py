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
from shardsat.planning.summary import in_units, with_bound, with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import BestRecipe, Rival, Searched
from shardsat.solver.settings import within_gap

MOST_RIVALS = 400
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
    bounded: dict[str, float]
    """By name, the least bounds of candidates that got no plan."""


def searched_by(
    job: Job, outcomes: Sequence[Outcome], is_whole: bool, candidates: int, devices: int | None
) -> Searched:
    """Unless it `is_whole`, some outcomes are lost."""
    options, offers = job.options, list(dict.fromkeys(each for own in outcomes for each in own.offers))
    asked = {name: getattr(options, name) for name in _CHOSEN} | {"stages": options.stages and list(options.stages)}
    rivals = [
        Rival(each.recipe or str(each.candidate), in_units(each.cost, options.objective), each.peak, bool(each.recipe))
        for each in offers
    ]
    bounded: dict[str, float] = {}
    for name, least in sorted((each for own in outcomes for each in own.bounded.items()), key=lambda each: each[1]):
        bounded.setdefault(name, least)
    rivals += [Rival(name, in_units(int(least), options.objective)) for name, least in bounded.items()][:MOST_RIVALS]
    best = None
    if recipe := min((each for each in offers if each.recipe and each.fits), key=lambda each: each.cost, default=None):
        bound = min((each.recipes_bound for each in outcomes), default=math.inf) if is_whole else 0
        best = BestRecipe(str(recipe.recipe), recipe.cost / 1e9, bound >= within_gap(recipe.cost, BEST_RECIPE_GAP))
    return Searched(candidates, sum(each.planned for each in outcomes), devices, best, None, asked, rivals)
