"""`estimate`: what a recipe costs, with no search."""

from dataclasses import replace
from typing import Any

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.base.garbage import collecting_rarely
from shardsat.cost.hardware import Hardware
from shardsat.frameworks.file import as_recipe
from shardsat.graph.graph import Graph
from shardsat.planning.building import as_asked, hardware_for, structure_of
from shardsat.planning.recipes import options_under, priced_recipe
from shardsat.planning.remedies import Priced, of_options, tried
from shardsat.planning.summary import with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import Reason
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.space.options import KEYWORDS, Options

# Seconds after which no further one is begun.
_FOR_REMEDIES = 2


@collecting_rarely()
def estimate(
    graph: Graph,
    recipe: Recipe | FilePath,
    *,
    devices: int | None = None,
    hardware: Hardware | FilePath = "h100",
    **options: Any,
) -> Plan:
    """Price `graph` as the frameworks would run it under `recipe`. The keywords are `plan`'s options.

    `recipe` may also be a launch script, or a file of a framework's settings.

    The plan has no bound, and its `fits` says whether it is within the memory limit. With `devices`, the recipe's
    degrees must multiply to that many.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"estimate needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    for name in options.keys() - KEYWORDS:
        raise InputError(f"an estimate takes no option {name!r}. {suggest(name, KEYWORDS)}")
    clock, hardware, devices = Deadline(), Hardware.load(hardware), devices and whole_number(devices, "devices")
    recipe, options = as_recipe(recipe, graph, devices, options)
    options = {**options, "pad": options.get("pad") is not False}
    if recipe.schedule and options.get("train"):  # The default kernels depend on it.
        options["schedule"] = options.get("schedule") or recipe.schedule
    checked = Options.checked(hardware, **options)
    graph = as_asked(graph, checked)
    structure = structure_of(graph, recipe.devices, checked)
    if not structure.has_batch:
        raise InputError("a recipe splits a batch, and the model has no input with one. Use plan, with pins.")
    recipe.check(structure, devices)
    target = TARGETS.get(str(checked.target))
    checked = options_under(recipe, checked, structure.batch)
    as_run = recipe.changed(schedule=checked.schedule, interleave=checked.interleave)
    if target and (lacks := [*target.model_faults(structure), *target.faults(as_run, structure, checked)]):
        raise InputError(f"{checked.target} cannot run '{recipe}'. It has no {', and no '.join(lacks)}. Change that.")
    hardware = hardware_for(hardware, checked.costs)
    blank = Plan(graph, recipe.mesh, hardware, checked, "unknown", 0.0, recipe=str(recipe))
    result = with_layouts(blank, *priced_recipe(graph, recipe, hardware, checked), bound=None)
    return replace(result, search_seconds=clock.elapsed)


def with_remedies(plan: Plan) -> Plan:
    """For an estimate that does not fit: the options that would make room under the same recipe."""
    recipe, target = Recipe(str(plan.recipe)), TARGETS.get(str(plan.options.target))

    def price(graph: Graph, options: Options) -> Priced | None:
        structure = structure_of(graph, recipe.devices, options)
        if target and any([*target.model_faults(structure), *target.faults(recipe, structure, options)]):
            return None
        problem, found = priced_recipe(graph, recipe, plan.hardware, options)
        return problem, found.price

    # Each trial takes as long as the estimate did, and a model that is too large for two gets none.
    has_time = 2 * plan.search_seconds < _FOR_REMEDIES
    deadline = Deadline(_FOR_REMEDIES if has_time else 0)
    remedies = tried(of_options(plan.graph, plan.options, price), plan.peak_memory_bytes or 0, deadline)
    return replace(plan, reason=Reason([f"memory={plan.options.memory}"], remedies=remedies, minimal=True))
