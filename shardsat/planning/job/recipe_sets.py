"""The search over recipes, down to one recipe: the split of the tokens, the experts, and then all else."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.planning.job.bounds import Argument, Bound, Covered, Estimate
from shardsat.planning.job.candidates import Schedules
from shardsat.planning.job.mesh_nodes import compute_bound
from shardsat.planning.job.nodes import Node
from shardsat.planning.job.recipe_nodes import ScreenedRecipe
from shardsat.planning.job.recipe_screen import Screen, Screened, Way
from shardsat.planning.job.recipe_search import RecipeSearch
from shardsat.planning.job.short_steps import Form
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.space import families, with_microbatches

_STORAGE = ("zero", "zero_group", "recompute", "recompute_layers")
_FURTHER_WAYS = (Way("cheap"), Way("selective"), Way("block"), Way("block", 1))
# The more that is left open, the further a set's best recipe tends to lie above its estimate.
_OF_ALL, _OF_A_SPLIT, _OF_A_FAMILY, _OF_A_RECIPE = 1.15, 1.15, 1.1, 1.03


def recipe_roots(search: RecipeSearch, schedules: Schedules) -> list[Node]:
    alike: dict[tuple[int, Form], dict[int, tuple[PipelineSchedule, ...]]] = defaultdict(dict)
    for (ranks, count), own in schedules.items():
        alike[ranks, search.job.relaxations.steps.rough_form(ranks, count)][count] = own
    return [AllRecipes(search, *key, own) for key, own in alike.items()]


class Alternatives(Node):
    """Sets whose bounds are known, and which get nodes of their own one at a time."""

    def __init__(self, known: Bound, bounds: Floats, estimates: Floats, node_for: Callable[[int, float], Node]) -> None:
        """`node_for` is given a set's number and its bound."""
        self._bounds, self._estimates, self._node_for = (
            np.maximum(known.value, bounds.ravel()),
            estimates.flatten(),
            node_for,
        )
        self.bound = known._replace(covers=known.covers._replace(recipes=()), argument=Argument.TEMPLATES)
        """It is the least of those that are left. Each is audited when it gets its node."""
        self._update()

    def _update(self) -> None:
        self.bound = self.bound._replace(value=float(np.floor(self._bounds.min(initial=math.inf))))
        self.estimate = Estimate(self._estimates[self._bounds < math.inf].min(initial=math.inf))

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        deadline.check()
        at = int(np.where(np.floor(self._bounds) < enough, self._estimates, math.inf).argmin())
        node = self._node_for(at, self._bounds[at])
        node.estimate, self._bounds[at] = Estimate(self._estimates[at]), math.inf
        self._update()
        yield from (node, self)


class AllRecipes(Node):
    """Of one depth of pipeline, and of counts of microbatches that share a rough form."""

    def __init__(
        self, search: RecipeSearch, ranks: int, form: Form, schedules: dict[int, tuple[PipelineSchedule, ...]]
    ) -> None:
        self._search, self._ranks, self._form, self._schedules = search, ranks, form, schedules
        self.bound = Bound(0, Covered(ranks, tuple(schedules)))

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        search, job, is_new = self._search, self._search.job, self.estimate == Estimate()
        is_due = job.has_mesh_plan or not is_new  # A hunt looks at all depths first, and takes only some.
        if is_due and not job.crew.claims((self._ranks, self._form)):
            return
        found = {}
        for count, own in self._schedules.items():
            deadline.check()
            found[count] = compute_bound(job, own, 0 if is_new else enough, deadline)
        self.bound = job.raised(self.bound, min(value for value, _ in found.values()), Argument.COMPUTE)
        known = {count: value for count, (value, _) in found.items() if value < math.inf}
        self.estimate = Estimate(_OF_ALL * min((found[count][1].guess for count in known), default=0))
        if (is_new and self.estimate.guess) or self.bound.value >= enough:
            yield self
        elif splits := search.splits(self._ranks, known):
            bubbles = [job.relaxations.bubbles(self._schedules[count]) for count in known]
            screen = Screen(job, search.usages, self._form, bubbles, np.array(list(known.values())))
            make = functools.partial(TokenSplit, search, screen)
            yield _sets(
                search,
                self.bound,
                splits,
                screen.of_splits(splits),
                _OF_A_SPLIT,
                ("ep", "etp", "dispatcher", *_STORAGE),
                make,
            )


def _sets(
    search: RecipeSearch,
    known: Bound,
    recipes: list[Recipe],
    screened: Screened,
    pessimism: float,
    left_open: tuple[str, ...],
    make: Callable[[Recipe, Bound], Node],
) -> Node:
    """Each recipe stands for one, under all counts of microbatches."""

    def node_for(at: int, value: float) -> Node:
        covers = known.covers._replace(recipes=(recipes[at],), left_open=left_open)
        return make(recipes[at], search.job.raised(known, value, Argument.TEMPLATES, covers))

    return Alternatives(known, screened.bounds.min(axis=-1), screened.estimates.min(axis=-1) * pessimism, node_for)


class TokenSplit(Node):
    """The recipes that run the ops outside the experts alike."""

    def __init__(self, search: RecipeSearch, screen: Screen, split: Recipe, bound: Bound) -> None:
        self._search, self._screen, self._split, self.bound = search, screen, split, bound

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        search, screen, job = self._search, self._screen, self._search.job
        counts, make = screen.counts.tolist(), functools.partial(Family, search, screen)
        found = [
            each for each in families(self._split, job.structure, job.options) if any(search.storages(each, counts))
        ]
        yield _sets(search, self.bound, found, screen.of_families(self._split, found), _OF_A_FAMILY, _STORAGE, make)


class Family(Node):
    """The recipes that run the ops alike, and differ in how they store the weights and in what they recompute."""

    def __init__(self, search: RecipeSearch, screen: Screen, widest: Recipe, bound: Bound) -> None:
        self._search, self._screen, self._widest, self.bound = search, screen.dividing(widest.dp), widest, bound

    def refined(self, enough: float, deadline: Deadline) -> Iterator[Node]:
        search, screen, job, known = self._search, self._screen, self._search.job, self.bound
        storages = list(search.storages(self._widest, screen.counts.tolist()))
        ways = [Way(self._widest.recompute), *_FURTHER_WAYS * (job.options.recompute == "auto")]
        bounds, estimates, totals = screen.of_storages(self._widest, storages, ways)

        def node_for(number: int, value: float) -> Node:
            way, storage, at = place = tuple(map(int, np.unravel_index(number, bounds.shape)))
            recipe = storages[storage].changed(recompute=ways[way].recompute, recompute_layers=ways[way].layers)
            recipe = with_microbatches(recipe, job.structure.batch, count := int(screen.counts[at]))
            left_open = ("recompute_layers",) * bool(recipe.recompute_layers)
            covers = known.covers._replace(microbatches=(count,), recipes=(recipe,), left_open=left_open)
            bound = job.raised(known, value, Argument.TEMPLATES, covers)
            return ScreenedRecipe(search, screen.bubbles[at], recipe, totals[place], bound)

        yield Alternatives(known, bounds, estimates * _OF_A_RECIPE, node_for)
