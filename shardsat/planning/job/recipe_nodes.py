"""The search over recipes, from one recipe on: its schedules, its splits of the layers, and its price."""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.bounds import Argument, Bound, Estimate
from shardsat.planning.job.nodes import Effort, Node
from shardsat.planning.job.recipe_search import RecipeSearch
from shardsat.planning.job.recipe_usage import Usage
from shardsat.planning.job.split_nodes import OpenSplits, Pipelined
from shardsat.recipes.recipe import Recipe
from shardsat.relaxation import resources
from shardsat.relaxation.bubbles import Bubbles
from shardsat.relaxation.resources import Repeats
from shardsat.relaxation.splits import Split, Splits
from shardsat.relaxation.usage import KnownUsage
from shardsat.step.partition import even_stages

_LEANER = {None: ("selective", "block"), "cheap": ("selective", "block"), "selective": ("block",), "block": ("block",)}


def _lowest(
    search: RecipeSearch,
    bubbles: Bubbles,
    known: Bound,
    totals: Floats,
    enough: float,
    deadline: Deadline,
    busiest: Floats | float = 0,
) -> tuple[Bound, Estimate]:
    """Of the schedules, given the time of a microbatch through all chunks under each."""
    bounds = bubbles.tighten(totals, busiest, enough, deadline)
    estimate = Estimate(np.maximum(bounds, bubbles.estimated_slopes * totals).min())
    return search.job.raised(known, bounds.min(), Argument.TEMPLATES), estimate


class ScreenedRecipe(Node):
    """One that the screen has let through. With `recompute_layers`, it stands for all that recompute more too."""

    def __init__(self, search: RecipeSearch, bubbles: Bubbles, recipe: Recipe, total: float, bound: Bound) -> None:
        """A microbatch takes at least the `total` through all chunks."""
        self._search, self._bubbles, self._recipe, self.bound = search, bubbles, recipe, bound
        self._totals = np.full(len(bubbles.schedules), total)

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        search, bubbles = self._search, self._bubbles
        # A line takes longer than a closer look at one recipe, so they are drawn only where many recipes come up.
        search.screened[bubbles] += 1
        pays = search.screened[bubbles] > len(bubbles.schedules)
        self.bound, estimate = _lowest(search, bubbles, self.bound, self._totals, enough if pays else 0, deadline)
        self.estimate = max(self.estimate, estimate)
        if self.bound.value >= enough:
            yield self
            return
        recipes = filter(search.allows, self._with_more_layers() if self._recipe.recompute_layers else [self._recipe])
        for recipe in recipes:
            usage = search.usages.of(recipe)
            most_blocks = _most_blocks(search, bubbles, usage)
            if _has_room(most_blocks, usage):
                yield self._node_of(recipe, usage, most_blocks)
                break
        if following := next(recipes, None):
            self._recipe = following
            if "activations" not in search.job.options.offload:  # Or recomputing more layers could save time.
                self._totals = _totals(search, bubbles, search.usages.of(following))
            known = self.bound._replace(covers=self.bound.covers._replace(recipes=(following,)))
            self.bound, self.estimate = _lowest(search, bubbles, known, self._totals, 0, deadline)
            yield self

    def _with_more_layers(self) -> Iterator[Recipe]:
        """From the first that might fit."""
        search, recipe = self._search, self._recipe
        counts = range(recipe.recompute_layers or 1, (search.job.structure.blocks.layers - 1) // recipe.pp + 1)
        least = search.usages.with_any_layers(recipe)

        def might_fit(count: int) -> bool:
            return _has_room(_most_blocks(search, self._bubbles, usage := least(count)), usage)

        first = bisect.bisect_left(counts, True, key=might_fit) if counts and might_fit(counts[-1]) else len(counts)
        return (recipe.changed(recompute_layers=each) for each in counts[first:])

    def _node_of(self, recipe: Recipe, usage: Usage, most_blocks: Floats) -> Node:
        search, covers = self._search, self.bound.covers._replace(recipes=(recipe,), mesh=recipe.mesh, left_open=())
        known = self.bound._replace(covers=covers)
        if recipe.pp > 1:
            return OpenSchedules(search, self._bubbles, recipe, usage, most_blocks, known)
        time = self._bubbles.bounds(_totals(search, self._bubbles, usage))[0]
        return OneRecipe(search, recipe, search.job.raised(known, time, Argument.TEMPLATES))


def _totals(search: RecipeSearch, bubbles: Bubbles, usage: Usage) -> Floats:
    repeats = Repeats(1, 1, 1 / bubbles.microbatches)
    whole = usage.blocks.sum(axis=0)
    overlap = search.job.options.overlap
    prices = resources.time_prices(repeats, overlap, resources.longer_streams(whole, overlap))
    totals: Floats = whole @ prices + (bubbles.chunks - 1) * (usage.cut @ prices).sum()
    return totals


def _most_blocks(search: RecipeSearch, bubbles: Bubbles, usage: Usage) -> Floats:
    """By schedule and rank, how many fit beside the first and the last. It is negative where not even those do."""
    resident, saved = usage.blocks[:, [resources.RESIDENT, resources.STASH]].T
    room = (search.job.options.memory or math.inf) + 1
    if bubbles.ranks == 1 or room == math.inf:
        fits = resident.sum() + (saved.cumsum() + usage.working).max() <= room
        return np.full((len(bubbles.schedules), bubbles.ranks), math.inf if fits else -1)
    at_cuts = bubbles.held_at_cuts(usage.cut[:, resources.RESIDENT], usage.cut[0, resources.STASH])
    return bubbles.most_blocks(resident, saved, room - at_cuts - usage.working[-1] * bubbles.is_last)


def _has_room(most_blocks: Floats, usage: Usage) -> bool:
    """Under some schedule."""
    return bool(((most_blocks.min(axis=1) >= 0) & (most_blocks.sum(axis=1) >= len(usage.blocks) - 2)).any())


def _busiest(search: RecipeSearch, bubbles: Bubbles, usage: Usage, most_blocks: Floats | None = None) -> Floats:
    """By schedule. It is infinite where no split fits."""
    options = search.job.options
    repeats = Repeats(bubbles.microbatches, bubbles.microbatches, 1)
    prices = resources.time_prices(
        repeats, options.overlap, resources.longer_streams(usage.blocks.sum(axis=0), options.overlap)
    )
    return bubbles.busiest(usage.blocks @ prices, (usage.cut @ prices).tolist(), most_blocks)


class OpenSchedules(Node):
    """One recipe with a pipeline, under those that have no nodes of their own yet."""

    def __init__(
        self, search: RecipeSearch, bubbles: Bubbles, recipe: Recipe, usage: Usage, most_blocks: Floats, bound: Bound
    ) -> None:
        self._search, self._bubbles, self._recipe, self._usage, self.bound = search, bubbles, recipe, usage, bound
        self._totals, self._busiest = _totals(search, bubbles, usage), _busiest(search, bubbles, usage, most_blocks)
        self._update(0, Deadline())

    def _update(self, enough: float, deadline: Deadline) -> None:
        left = tuple(itertools.compress(self._bubbles.schedules, self._totals < math.inf))
        known = self.bound._replace(covers=self.bound.covers._replace(schedules=left))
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
        search, recipe = self._search, self._recipe.under(schedule)
        plans, covers = (
            RecipeSplits(search, schedule, recipe, self._usage),
            self.bound.covers._replace(schedules=(schedule,)),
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
        fewest = self._recipe.recompute_layers or int(bool(self._search.target and self._search.target.needs_layers))
        others = [blocks.opens, *[False] * (self.schedule.chunks - 2), blocks.closes]
        for chunk, is_no_layer in enumerate(others):
            if fewest + is_no_layer > 1:
                splits = splits.limited(chunk, fewest + is_no_layer, splits.blocks)
        return splits

    def node_for(self, split: Split, bound: Bound) -> Node:
        stages, recipe = self.stages(split), self._recipe
        is_usual = stages == even_stages(self.job.structure.blocks, self.schedule)
        return OneRecipe(self._search, recipe.changed(stages=None if is_usual and 0 not in stages else stages), bound)


class OneRecipe(Node):
    effort = Effort.PLAN

    def __init__(self, search: RecipeSearch, recipe: Recipe, bound: Bound) -> None:
        self._search, self._recipe, self.bound = search, recipe, bound

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        search, job = self._search, self._search.job
        cost = search.price(self._recipe, deadline)
        search.trusts_templates &= cost >= self.bound.value
        # Templates may count too little memory, and then the next best recipes tend not to fit either.
        for way in _LEANER[self._recipe.recompute] if job.options.recompute == "auto" else ():
            leaner = self._recipe.changed(recompute=way, recompute_layers=None)
            if search.is_poor(self.bound.value) and leaner != self._recipe and search.allows(leaner):
                search.price(leaner, deadline)
        self.has_plan = search.has_plan
        self.bound, self.effort = job.raised(self.bound._replace(value=0), cost, Argument.PRICE), Effort.SPENT
        yield self
