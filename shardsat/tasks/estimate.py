"""`estimate`: what a recipe costs, with no search."""

import math
import warnings
from dataclasses import replace
from typing import Any

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.baselines.anatomy import batched_inputs
from shardsat.baselines.plans import Baselines
from shardsat.baselines.recipe import Recipe, Sizes
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import build_problem, hardware_for
from shardsat.planning.result import Plan
from shardsat.planning.solving import Found
from shardsat.planning.summary import with_layouts
from shardsat.rules.ops.definition import Trait
from shardsat.space.options import DEFAULTS, KEYWORDS, Options
from shardsat.space.price import price


def estimate(
    graph: Graph,
    recipe: Recipe | str,
    *,
    devices: int | None = None,
    hardware: Hardware | FilePath = "h100",
    **options: Any,
) -> Plan:
    """Price `graph` as the frameworks would run it under `recipe`. The keywords are `plan`'s options.

    The plan has no bound, and its `fits` says whether it is within the memory limit. With `devices`, the recipe's
    degrees must multiply to that many.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"estimate needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    for name in options.keys() - KEYWORDS:
        raise InputError(f"an estimate takes no option {name!r}. {suggest(name, KEYWORDS)}")
    clock, recipe, hardware, sizes = Deadline(), Recipe(recipe), Hardware.load(hardware), _sizes(graph)
    checked = _with_recipe(Options.checked(hardware, **options), recipe, sizes, devices)
    hardware = hardware_for(hardware, checked.costs)
    problem = build_problem(graph, recipe.mesh, hardware, checked)
    maker = Baselines(problem, Deadline(0))
    if (greedy := next(maker.from_roles(recipe.roles, [recipe.storage]), None)) is None:
        raise InputError(f"the recipe '{recipe}' cannot keep the pins, or --tie-layers. Leave them out, or use plan.")
    if whole := maker.anatomy.unsplit_weights(recipe.roles):
        message = (
            f"tp={recipe.tp} does not divide {len(whole)} of the weights, such as {whole[0]!r}, so they stay whole."
        )
        warnings.warn(message, Notice, stacklevel=2)
    if greedy.repairs:
        message = (
            f"{greedy.repairs} ops cannot run as the recipe has them, and are priced in the nearest way that works."
        )
        warnings.warn(message, Notice, stacklevel=2)
    blank = Plan(graph, recipe.mesh, hardware, checked, "unknown", 0.0, recipe=str(recipe))
    result = with_layouts(blank, problem, Found(greedy.layouts, price(problem, greedy.layouts)), bound=None)
    return replace(result, search_seconds=clock.elapsed)


def _sizes(graph: Graph) -> Sizes:
    batched = batched_inputs(graph)
    if not batched:
        raise InputError("a recipe splits a batch, and the model has no input with one. Use plan, with pins.")
    name, dims = next(iter(batched.items()))
    shape = graph.types[name].shape
    heads = (node.signature.operands[1].shape[2] for node in graph.nodes if node.has(Trait.ATTENTION))
    return Sizes(shape[0], shape[1] if len(dims) > 1 else 1, math.gcd(*heads))


def _with_recipe(options: Options, recipe: Recipe, sizes: Sizes, devices: int | None) -> Options:
    """What the recipe leaves open, the options may say."""
    recipe.check(sizes, devices and whole_number(devices, "devices"))
    said: dict[str, Any] = {"recompute": recipe.recompute}
    said["microbatches"] = recipe.micro_batch and recipe.microbatches(sizes.batch)
    said = {name: value for name, value in said.items() if value is not None}
    for name, value in said.items():
        if (other := getattr(options, name)) not in (value, DEFAULTS[name]):
            raise InputError(f"the recipe '{recipe}' means --{name} {value}, and {other} was given. Leave one out.")
        if value != DEFAULTS[name] and not options.train:
            raise InputError(f"the recipe '{recipe}' means --{name} {value}, which is for training. Add --train.")
    options = replace(options, co_shard=True, pad=True, **said)
    if (share := sizes.batch // recipe.dp) % options.microbatches:
        raise InputError(
            f"{options.microbatches} microbatches do not divide a replica's {share} sequences. "
            f"Use --microbatches {math.gcd(share, options.microbatches)}, or give micro_batch in the recipe."
        )
    return options
