"""The search over recipes. Their templates bound them ever more closely, and those that could still win are priced."""

import contextlib
import itertools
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
from shardsat.recipes.space import families, recomputing, storages
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.usage import KnownUsage
from shardsat.solver.settings import within_gap
from shardsat.step.partition import even_stages

BEST_RECIPE_GAP = 0.005
"""No recipe is faster by more than this share than the one that is called the best."""
_LEANER = {None: ("selective", "block"), "selective": ("block",), "block": ("block",)}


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

    def price(self, recipe: Recipe) -> float:
        """It is offered as a plan. Its cost is infinite if it does not fit, or cannot run."""
        job = self.job
        unsaid = replace(job.options, recompute="none", microbatches=1, interleave=1, pipeline=None, stages=None)
        with warnings.catch_warnings(action="ignore", category=Notice), contextlib.suppress(InputError):
            options = options_under(recipe, unsaid, job.structure.batch)
            problem, found = priced_recipe(job.structure.graph, recipe, job.hardware, options)
            job.offer(planned := Planned(problem, options, found, str(recipe)))
            self.priced += 1
            if found.fits(problem):
                self.best = min(self.best or planned, planned, key=lambda each: each.cost)
                return planned.cost
        return math.inf


def _lowest(
    search: RecipeSearch,
    bubbles: Bubbles,
    known: Bound,
    totals: Floats,
    enough: float,
    deadline: Deadline,
    busiest: Floats | float = 0,
) -> tuple[Bound, Estimate]:
    """Of the interleavings, given the time of a microbatch through all chunks under each."""
    bounds = bubbles.tighten(totals, busiest, enough, deadline)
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
        self._totals = _totals(search, bubbles, self._usage)
        known = bound._replace(covers=bound.covers._replace(recipes=(widest,)))
        self.bound, estimate = _lowest(search, bubbles, known, self._totals, 0, Deadline())
        self.estimate = Estimate(estimate.guess * search.usages.optimism(widest))

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        search, options = self._search, self._search.job.options
        busiest = _busiest(search, self._bubbles, self._usage)
        self.bound, _ = _lowest(search, self._bubbles, self.bound, self._totals, enough, deadline, busiest)
        if self.bound.value >= enough:
            yield self
            return
        variants = (
            each
            for each in recomputing(self._widest, search.job.structure.blocks.layers, options)
            if any(map(search.allows, storages(each, options.train)))
        )
        yield from (Family(search, self._bubbles, each, self.bound) for each in variants)
        too_full: list[Recipe] = []
        for recipe in filter(search.allows, storages(self._widest, options.train)):
            if not any(recipe.zero == other.zero and other.shards % recipe.shards == 0 for other in too_full):
                usage = search.usages.with_memory(self._usage, recipe)
                most_blocks = _most_blocks(search, self._bubbles, usage)
                if ((most_blocks.min(axis=1) >= 0) & (most_blocks.sum(axis=1) >= len(usage.blocks) - 2)).any():
                    yield self._node_of(recipe, search.usages.with_weights(usage, recipe), most_blocks)
                else:
                    too_full.append(recipe)

    def _node_of(self, recipe: Recipe, usage: Usage, most_blocks: Floats) -> Node:
        search, known = (
            self._search,
            self.bound._replace(covers=self.bound.covers._replace(recipes=(recipe,), mesh=recipe.mesh)),
        )
        if recipe.pp > 1:
            return Interleavings(search, self._bubbles, recipe, usage, most_blocks, known)
        time = self._bubbles.bounds(_totals(search, self._bubbles, usage))[0]
        return OneRecipe(search, recipe, search.job.raised(known, time, Argument.TEMPLATES))


def _totals(search: RecipeSearch, bubbles: Bubbles, usage: Usage) -> Floats:
    repeats = Repeats(1, 1, 1 / bubbles.microbatches)
    whole = usage.blocks.sum(axis=0)
    prices = resources.time_prices(repeats, search.job.options.overlap, resources.longer_streams(whole))
    totals: Floats = whole @ prices + (bubbles.chunks - 1) * (usage.cut @ prices).sum()
    return totals


def _most_blocks(search: RecipeSearch, bubbles: Bubbles, usage: Usage) -> Floats:
    """By interleaving and rank, how many fit beside the first and the last. It is negative where not even those do."""
    resident, saved = usage.blocks[:, [resources.RESIDENT, resources.STASH]].T
    room = (search.job.options.memory or math.inf) + 1
    if bubbles.ranks == 1 or room == math.inf:
        fits = resident.sum() + (saved.cumsum() + usage.working).max() <= room
        return np.full((len(bubbles.schedules), bubbles.ranks), math.inf if fits else -1)
    at_cuts = bubbles.held_at_cuts(usage.cut[:, resources.RESIDENT], usage.cut[0, resources.STASH])
    return bubbles.most_blocks(resident, saved, room - at_cuts - usage.working[-1] * np.eye(bubbles.ranks)[-1])


def _busiest(search: RecipeSearch, bubbles: Bubbles, usage: Usage, most_blocks: Floats | None = None) -> Floats:
    """By interleaving. It is infinite where no split fits."""
    options = search.job.options
    repeats = Repeats(bubbles.microbatches, bubbles.microbatches, 1)
    prices = resources.time_prices(repeats, options.overlap, resources.longer_streams(usage.blocks.sum(axis=0)))
    return bubbles.busiest(usage.blocks @ prices, (usage.cut @ prices).tolist(), most_blocks)


class Interleavings(Node):
    """One recipe with a pipeline, under those that have no nodes of their own yet."""

    def __init__(
        self, search: RecipeSearch, bubbles: Bubbles, recipe: Recipe, usage: Usage, most_blocks: Floats, bound: Bound
    ) -> None:
        self._search, self._bubbles, self._recipe, self._usage, self.bound = search, bubbles, recipe, usage, bound
        self._totals, self._busiest = _totals(search, bubbles, usage), _busiest(search, bubbles, usage, most_blocks)
        self._update(0, Deadline())

    def _update(self, enough: float, deadline: Deadline) -> None:
        left = tuple(each.interleave for each in itertools.compress(self._bubbles.schedules, self._totals < math.inf))
        known = self.bound._replace(covers=self.bound.covers._replace(interleavings=left))
        self.bound, self.estimate = _lowest(
            self._search, self._bubbles, known, self._totals, enough, deadline, self._busiest
        )

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        self._update(enough, deadline)
        if self.bound.value < enough:
            bubbles, totals = self._bubbles, self._totals
            is_open = np.maximum(bubbles.bounds(totals), self._busiest) < enough
            at = int(np.where(is_open, bubbles.estimated_slopes * totals, math.inf).argmin())
            value = bubbles.tighten(
                np.where(np.arange(len(totals)) == at, totals, math.inf), self._busiest, enough, deadline
            )[at]
            yield from self._node_of(bubbles.schedules[at], value)
            totals[at] = math.inf
            self._update(0, deadline)
        yield self

    def _node_of(self, schedule: PipelineSchedule, value: float) -> Iterator[Node]:
        search, recipe = self._search, self._recipe.changed(interleave=schedule.interleave)
        plans, covers = (
            RecipeSplits(search, schedule, recipe, self._usage),
            self.bound.covers._replace(interleavings=(schedule.interleave,)),
        )
        if search.allows(recipe) and not (splits := plans.splits()).is_empty:
            yield OpenSplits(plans, splits, search.job.raised(self.bound, value, Argument.TEMPLATES, covers))


class RecipeSplits(Pipelined):
    def __init__(self, search: RecipeSearch, schedule: PipelineSchedule, recipe: Recipe, usage: Usage) -> None:
        super().__init__(search.job, schedule)
        self._search, self._recipe, self._usage = search, recipe, usage

    def usage(self, in_detail: bool) -> KnownUsage:
        # A weight has fewer moves than this for each of its ports in a step.
        return self._usage.known(self.job.options.overlap, rounding=len(self.job.structure.graph.parameters) * 8)

    def splits(self) -> Splits:
        splits, blocks = super().splits(), self.job.structure.blocks
        fewest = self._recipe.recompute_layers or int(self._search.needs_layers)
        others = [blocks.opens, *[False] * (self.schedule.chunks - 2), blocks.closes]
        for chunk, is_no_layer in enumerate(others):
            if fewest + is_no_layer > 1:
                splits = splits.limited(chunk, fewest + is_no_layer, splits.blocks)
        return splits

    def node_for(self, split: Split, bound: Bound) -> Node:
        stages, recipe = self.stages(split), self._recipe
        is_usual = stages == even_stages(self.job.structure.blocks, recipe.pp, recipe.interleave)
        return OneRecipe(self._search, recipe.changed(stages=None if is_usual and 0 not in stages else stages), bound)


class OneRecipe(Node):
    effort = Effort.PLAN

    def __init__(self, search: RecipeSearch, recipe: Recipe, bound: Bound) -> None:
        self._search, self._recipe, self.bound = search, recipe, bound
        search.job.hopeful.add(bound.covers[:2])

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        search, job = self._search, self._search.job
        cost = search.price(self._recipe)
        search.trusts_templates &= cost >= self.bound.value
        # Templates may count too little memory, and then the next best recipes tend not to fit either.
        for way in _LEANER[self._recipe.recompute] if job.options.recompute == "auto" else ():
            leaner = self._recipe.changed(recompute=way, recompute_layers=None)
            if search.best is None and leaner != self._recipe and search.allows(leaner):
                search.price(leaner)
        self.has_plan = search.best is not None
        self.bound, self.effort = job.raised(self.bound._replace(value=0), cost, Argument.PRICE), Effort.SPENT
        yield self
