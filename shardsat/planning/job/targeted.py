"""The best plan that one framework can run: a search over its recipes alone."""

import contextlib
import math
from dataclasses import replace

from msgspec import structs

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.job.recipe_search import Allowed, RecipeSearch
from shardsat.planning.job.whole_job import WholeJob
from shardsat.planning.recipes import sizes_of
from shardsat.plans.plan import Plan, Reason
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.recipes.transformer import transformer_of
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings
from shardsat.space.options import Options

_DEGREES = ("pp", "dp", "cp", "tp")
# A recipe is left unpriced only if its estimate, less this share, shows that it cannot win or cannot fit.
_LEAST_DOUBT = 0.005
_DOUBT_OF_MEMORY = 0.02
# A small model's estimates are worse, and its prices come cheap. So recipes of this many ops in all are priced anyway.
_OPS_PRICED_ANYWAY = 1500


class TargetedJob(WholeJob):
    def __init__(
        self,
        graph: Graph,
        where: Mesh | int,
        hardware: Hardware,
        options: Options,
        settings: Settings,
        deadline: Deadline,
    ) -> None:
        self._name, self._target = str(options.target), TARGETS[str(options.target)]
        self._degrees = _degrees_of(where)
        if options.pins or options.tie_layers or options.objective != "time":
            flag = "--pin" if options.pins else "--tie-layers" if options.tie_layers else "--objective"
            raise InputError(f"--target looks for the fastest of a framework's recipes, and takes no {flag}. Drop one.")
        if self._degrees:
            options = replace(options, pipeline=str(self._degrees["pp"]))
        super().__init__(
            graph, where if isinstance(where, int) else where.devices, hardware, options, settings, deadline
        )
        if (sizes := sizes_of(graph, self._sketches.blocks)) is None:
            raise InputError("a framework splits a batch, and the model has no input with one. Leave out --target.")
        self._sizes, self._model = sizes, transformer_of(graph)
        self._refusals: dict[str, None] = {}
        self._has_any = False
        self._doubt = _LEAST_DOUBT
        self._priced = 0

    def _allows(self, recipe: Recipe) -> bool:
        if any(getattr(recipe, key) != size for key, size in self._degrees.items()):
            return False
        if self._job.options.recompute == "auto" and recipe.recompute in self._target.rough_recompute:
            return False
        faults = list(self._target.faults(recipe, self._sizes, self._model))
        if len(faults) == 1:
            self._refusals[faults[0]] = None
        self._has_any |= not faults
        return not faults

    def plan(self) -> Plan:
        job, target = self._job, self._target
        allowed = Allowed(self._allows, not target.splits_vocabulary, not target.has_stages_without_layers)
        self._recipes = RecipeSearch(self._sketches, self._sizes, self._devices, self._schedules, job.options, allowed)
        while not job.best or job.deadline.remaining:
            self._recipes.unseen_bytes = -_DOUBT_OF_MEMORY * (job.options.memory or 0)
            is_cheap = self._priced * len(job.graph.nodes) < _OPS_PRICED_ANYWAY
            if not self._price_next_recipe(math.inf if is_cheap else job.cutoff / (1 - self._doubt)):
                break
            self._report()
        if not self._has_any:
            lacks = f" It has no {', and no '.join(list(self._refusals)[:3])}." if self._refusals else ""
            raise InputError(
                f"{self._name} can run no recipe for this job on {self._devices} devices.{lacks} "
                "Change the devices, the batch or the options, or leave out --target."
            )
        result, unrestricted = self._result(), None
        with contextlib.suppress(OutOfTime):
            unrestricted = self._search.first_bound() / 1e9 if job.best else None
        assert result.searched is not None
        counts = {"candidates": self._priced, "planned": self._priced}
        searched = structs.replace(result.searched, **counts, best_recipe=None, unrestricted_bound=unrestricted)
        return replace(result, searched=searched)

    def _priced_recipe(self, estimate: float, price: int) -> None:
        """An estimate that was too high widens the doubt about all others."""
        self._priced += 1
        self._doubt = max(self._doubt, 2 * (1 - price / estimate))

    @property
    def _bound(self) -> float:
        """The cost is a proved optimum only once no recipe is left. Until then the doubt stays in the gap."""
        best = self._job.best.cost if self._job.best else math.inf
        left = self._recipes.least_left if self._recipes else 0
        return best if left == math.inf else min(left, best) * (1 - self._doubt)

    def reason(self) -> Reason:
        return Reason([f"memory={self._job.options.memory}", f"target={self._name}"], minimal=False)


def _degrees_of(where: Mesh | int) -> dict[str, int]:
    if isinstance(where, int):
        return {}
    if strangers := [axis for axis in where.splitting_axes if axis not in _DEGREES]:
        raise InputError(
            f"with --target, a mesh's axes are degrees, and {strangers[0]!r} is none of {', '.join(_DEGREES)}. "
            f"Rename it, or give --devices {where.devices}."
        )
    return dict.fromkeys(_DEGREES, 1) | {axis: where.size(axis) for axis in where.splitting_axes}
