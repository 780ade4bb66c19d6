"""`estimate`: what a recipe costs, with no search."""

from dataclasses import replace
from typing import Any

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import collecting_rarely, forward_pass, hardware_for
from shardsat.planning.recipes import options_under, priced_recipe, sizes_of
from shardsat.planning.summary import warn_of_stalls, with_layouts
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.recipes.transformer import transformer_of
from shardsat.space.options import KEYWORDS, Options
from shardsat.step.layers import pipeline_blocks
from shardsat.tasks.running.file import as_recipe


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

    `recipe` may also be a file of Megatron-LM's flags, or a DeepSpeed config.

    The plan has no bound, and its `fits` says whether it is within the memory limit. With `devices`, the recipe's
    degrees must multiply to that many.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"estimate needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    for name in options.keys() - KEYWORDS:
        raise InputError(f"an estimate takes no option {name!r}. {suggest(name, KEYWORDS)}")
    clock, hardware, devices = Deadline(), Hardware.load(hardware), devices and whole_number(devices, "devices")
    recipe, options = as_recipe(recipe, graph, devices, options)
    checked = Options.checked(hardware, **options | {"pad": options.get("pad") is not False})
    blocks = pipeline_blocks(forward_pass(graph, recipe.devices, checked)) if recipe.pp > 1 else None
    if (sizes := sizes_of(graph, blocks)) is None:
        raise InputError("a recipe splits a batch, and the model has no input with one. Use plan, with pins.")
    recipe.check(sizes, devices)
    if checked.target and (lacks := list(TARGETS[checked.target].faults(recipe, sizes, transformer_of(graph)))):
        raise InputError(f"{checked.target} cannot run '{recipe}'. It has no {', and no '.join(lacks)}. Change that.")
    checked = options_under(recipe, checked, sizes.batch)
    hardware = hardware_for(hardware, checked.costs)
    blank = Plan(graph, recipe.mesh, hardware, checked, "unknown", 0.0, recipe=str(recipe))
    result = with_layouts(blank, *priced_recipe(graph, recipe, hardware, checked), bound=None)
    warn_of_stalls(result)
    return replace(result, search_seconds=clock.elapsed)
