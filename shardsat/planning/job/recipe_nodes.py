"""The search over recipes. Their templates bound them ever more closely, and those that could still win are priced."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.bounds import Argument, Bound, Covered, Estimate
from shardsat.planning.job.candidates import Schedules
from shardsat.planning.job.job import Job, Planned
from shardsat.planning.job.mesh_nodes import compute_bound
from shardsat.planning.job.nodes import Effort, Node
from shardsat.planning.job.recipe_usage import RecipeUsages, Usage
from shardsat.planning.job.split_nodes import OpenSplits, Pipelined
from shardsat.planning.recipes import options_under, priced_recipe
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.space import families, storages
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.usage import KnownUsage
from shardsat.solver.settings import within_gap
from shardsat.step.partition import even_stages

BEST_RECIPE_GAP = 0.005
"""No recipe is faster by more than this share than the one that is called the best."""


@dataclass
class RecipeSearch:
    """What its nodes share."""

    job: Job
    devices: int
    allows: Callable[[Recipe], bool] = lambda _: True
    needs_layers: bool = False
    """Whether every chunk has to have a layer."""
    best: Planned | None = None
    priced: int = 0
    trusts_templates: bool = True
    """Not once a recipe's price was seen to be below its bound."""
    usages: RecipeUsages = field(init=False)

    def __post_init__(self) -> None:
        self.usages = RecipeUsages(self.job)

    def cutoff(self) -> float:
        """Enough both for the name of the best recipe, and for the plan's gap."""
        return max(within_gap(self.best.cost, BEST_RECIPE_GAP), self.job.cutoff()) if self.best else math.inf

    def roots(self, schedules: Schedules) -> list[Node]:
        return [AllRecipes(self, ranks, count, tuple(own)) for (ranks, count), own in schedules.items()]

    def families(self, ranks: int, microbatches: int) -> Iterator[Recipe]:
        job = self.job
        found = families(job.structure, self.devices, ranks, microbatches, job.options)
        return (each for each in found if any(map(self.allows, storages(each, job.options.train))))


def _lowest(
    search: RecipeSearch, bubbles: Bubbles, known: Bound, totals: Floats, enough: float, deadline: Deadline
) -> tuple[Bound, Estimate]:
    """Of the interleavings, given the time of a microbatch through all chunks under each."""
    bounds = bubbles.tighten(totals, enough, deadline)
    estimate = Estimate(np.maximum(bounds, bubbles.estimated_slopes * totals).min())
    return search.job.raised(known, bounds.min(), Argument.TEMPLATES), estimate


class AllRecipes(Node):
    """Of one pipeline and count of microbatches."""

    def __init__(self, search: RecipeSearch, ranks: int, microbatches: int, interleavings: tuple[int, ...]) -> None:
        self._search, self._key = search, (ranks, microbatches, interleavings)
        self.bound = Bound(0, Covered(ranks, microbatches))

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        search, job, is_new = self._search, self._search.job, self.estimate == Estimate()
        value, self.estimate = compute_bound(job, *self._key, enough, deadline)
        self.bound = job.raised(self.bound, value, Argument.COMPUTE)
        if (is_new and value > 0) or self.bound.value >= enough:
            yield self
        elif recipes := list(search.families(*self._key[:2])):
            times = dict(zip(recipes, search.usages.compute_times(recipes).tolist(), strict=True))
            yield Families(search, job.relaxations.bubbles(*self._key), times, self.bound)


class Families(Node):
    """Those of one pipeline and count of microbatches that have no nodes yet, by the time of their ops alone."""

    def __init__(self, search: RecipeSearch, bubbles: Bubbles, times: dict[Recipe, float], bound: Bound) -> None:
        self._search, self._bubbles = search, bubbles
        self._left = sorted(times.items(), key=lambda item: -item[1])
        self.bound = bound
        self._update(0, Deadline())

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        self._update(enough, deadline)
        if self.bound.value < enough:
            yield Family(self._search, self._bubbles, self._left.pop()[0], self.bound)
        if self._left:
            self._update(0, deadline)
            yield self

    def _update(self, enough: float, deadline: Deadline) -> None:
        known = self.bound._replace(covers=self.bound.covers._replace(recipes=tuple(each for each, _ in self._left)))
        totals = np.full(len(self._bubbles.schedules), self._left[-1][1])
        self.bound, self.estimate = _lowest(self._search, self._bubbles, known, totals, enough, deadline)


class Family(Node):
    """The recipes that run the ops alike, and differ in how they store the weights."""

    def __init__(self, search: RecipeSearch, bubbles: Bubbles, widest: Recipe, bound: Bound) -> None:
        self._search, self._bubbles, self._widest = search, bubbles, widest
        self._usage = search.usages.of_family(widest)
        known = bound._replace(covers=bound.covers._replace(recipes=(widest,)))
        self.bound, self.estimate = _lowest(search, bubbles, known, self._totals(self._usage), 0, Deadline())

    def _totals(self, usage: Usage) -> Floats:
        repeats = Repeats(1, 1, 1 / self._bubbles.schedules[0].microbatches)
        once = resources.busy_time(usage.blocks.sum(axis=0), repeats, self._search.job.options.overlap)
        totals: Floats = once + (self._bubbles.chunks - 1) * usage.cut.sum()
        return totals

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        search, widest = self._search, self._widest
        self.bound, self.estimate = _lowest(
            search, self._bubbles, self.bound, self._totals(self._usage), enough, deadline
        )
        if self.bound.value >= enough:
            yield self
            return
        too_full: dict[int, int] = {}
        """By stage of ZeRO, a group over which nothing fits. A smaller one holds more."""
        for recipe in filter(search.allows, storages(widest, search.job.options.train)):
            if too_full.get(recipe.zero, 1) % recipe.shards or recipe.zero not in too_full:
                usage = search.usages.with_memory(self._usage, recipe)
                if not (
                    fitting := self._bubbles.could_hold(usage.blocks, usage.working, search.job.options.memory)
                ).any():
                    too_full[recipe.zero] = recipe.shards
                    continue
                usage = search.usages.with_weights(usage, recipe)
                covers = self.bound.covers._replace(recipes=(recipe,), mesh=recipe.mesh)
                totals = np.where(fitting, self._totals(usage), math.inf)
                yield from self._nodes_of(recipe, usage, self.bound._replace(covers=covers), totals)

    def _nodes_of(self, recipe: Recipe, usage: Usage, known: Bound, totals: Floats) -> Iterator[Node]:
        job, count = self._search.job, self._bubbles.schedules[0].microbatches
        if recipe.pp > 1:
            yield Interleavings(self._search, self._bubbles, recipe, usage, known, totals)
        else:
            time = resources.busy_time(usage.blocks.sum(axis=0), Repeats(count, count, 1), job.options.overlap)
            yield OneRecipe(self._search, recipe, job.raised(known, time, Argument.TEMPLATES))


class Interleavings(Node):
    """One recipe with a pipeline, under those that have no nodes of their own yet."""

    def __init__(
        self, search: RecipeSearch, bubbles: Bubbles, recipe: Recipe, usage: Usage, bound: Bound, totals: Floats
    ) -> None:
        self._search, self._bubbles, self._recipe, self._usage, self._totals = search, bubbles, recipe, usage, totals
        self.bound = search.job.raised(
            bound,
            bubbles.busiest(usage.blocks @ sum(resources.pass_prices(search.job.options.overlap))),
            Argument.TEMPLATES,
        )
        self._update(0, Deadline())

    def _update(self, enough: float, deadline: Deadline) -> None:
        left = tuple(
            each.interleave
            for each, total in zip(self._bubbles.schedules, self._totals, strict=True)
            if total < math.inf
        )
        known = self.bound._replace(covers=self.bound.covers._replace(interleavings=left))
        self.bound, self.estimate = _lowest(self._search, self._bubbles, known, self._totals, enough, deadline)

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        self._update(enough, deadline)
        if self.bound.value < enough:
            bounds = self._bubbles.bounds(self._totals)
            at = int(np.where(bounds < enough, self._bubbles.estimated_slopes * self._totals, math.inf).argmin())
            bounds = self._bubbles.tighten(
                np.where(np.arange(len(bounds)) == at, self._totals, math.inf), enough, deadline
            )
            schedule, self._totals[at] = self._bubbles.schedules[at], math.inf
            recipe, covers = self._recipe.changed(interleave=schedule.interleave), self.bound.covers
            plans = RecipeSplits(self._search, schedule, recipe, self._usage)
            if self._search.allows(recipe) and not (splits := plans.splits()).is_empty:
                bound = self._search.job.raised(
                    self.bound, bounds[at], Argument.TEMPLATES, covers._replace(interleavings=(schedule.interleave,))
                )
                yield OpenSplits(plans, splits, bound)
            self._update(0, deadline)
        yield self


class RecipeSplits(Pipelined):
    def __init__(self, search: RecipeSearch, schedule: PipelineSchedule, recipe: Recipe, usage: Usage) -> None:
        super().__init__(search.job, schedule)
        self._search, self._recipe, self._usage = search, recipe, usage

    def usage(self, in_detail: bool) -> KnownUsage:
        # A weight has fewer moves than this for each of its ports in a step.
        return self._usage.known(self.job.options.overlap, rounding=len(self.job.structure.graph.parameters) * 8)

    def splits(self) -> Splits:
        splits, blocks = super().splits(), self.job.structure.blocks
        for chunk, is_no_layer in ((0, blocks.opens), (-1, blocks.closes)) if self._search.needs_layers else ():
            splits = splits.limited(chunk, 1 + is_no_layer, splits.blocks)
        return splits

    def node_for(self, split: Split, bound: Bound) -> Node:
        stages, recipe = self.stages(split), self._recipe
        is_usual = stages == even_stages(self.job.structure.blocks, recipe.pp, recipe.interleave)
        return OneRecipe(self._search, recipe.changed(stages=None if is_usual and 0 not in stages else stages), bound)


class OneRecipe(Node):
    effort = Effort.PLAN

    def __init__(self, search: RecipeSearch, recipe: Recipe, bound: Bound) -> None:
        self._search, self._recipe, self.bound = search, recipe, bound

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        search, job, cost = self._search, self._search.job, math.inf
        unsaid = replace(job.options, recompute="none", microbatches=1, interleave=1, pipeline=None, stages=None)
        with warnings.catch_warnings(action="ignore", category=Notice), contextlib.suppress(InputError):
            options = options_under(self._recipe, unsaid, job.structure.batch)
            problem, found = priced_recipe(job.structure.graph, self._recipe, job.hardware, options)
            job.offer(planned := Planned(problem, options, found, str(self._recipe)))
            search.priced += 1
            if found.fits(problem):
                cost, search.trusts_templates = (
                    planned.cost,
                    search.trusts_templates and planned.cost >= self.bound.value,
                )
                search.best = min(search.best or planned, planned, key=lambda each: each.cost)
        self.bound, self.effort = job.raised(self.bound._replace(value=0), cost, Argument.PRICE), Effort.SPENT
        yield self
