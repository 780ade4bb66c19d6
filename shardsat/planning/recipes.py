"""Pricing a recipe: the problem that it implies, and the layouts that the frameworks would give it."""

import math
import warnings
from dataclasses import replace
from typing import Any

from shardsat.base.deadline import NEVER, Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.greedy.plans import Baselines
from shardsat.pipeline.names import PLAIN
from shardsat.planning.building import Steps, build_problem, structure_of
from shardsat.planning.mesh.solving import Found
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.space import families, storages, token_splits, with_microbatches
from shardsat.recipes.targets import TARGETS
from shardsat.space.options import Options, without_speed_ups
from shardsat.space.price import Price, price
from shardsat.space.problem import Problem

UNSAID: dict[str, Any] = {
    "recompute": "none",
    "microbatches": 1,
    "interleave": 1,
    "schedule": PLAIN,
    "stages": None,
    "pipeline": None,
}


def options_under(recipe: Recipe, options: Options, batch: int) -> Options:
    """What the recipe leaves open, the options may say."""
    for name in ("recompute", "microbatches", "interleave", "schedule", "offload"):
        if getattr(options, name) == "auto":
            raise InputError(f"an estimate searches for nothing, so --{name} cannot be auto. Give one, or use plan.")
    said: dict[str, Any] = {"recompute": recipe.recompute, "stages": recipe.stages if recipe.pp > 1 else None}
    said["microbatches"] = recipe.micro_batch and recipe.microbatches(batch)
    said["interleave"] = recipe.interleave if recipe.interleave > 1 else None
    said["schedule"] = recipe.schedule
    said["pipeline"] = "pp" if recipe.pp > 1 else None
    said = {name: value for name, value in said.items() if value is not None}
    for name, value in said.items():
        if (other := getattr(options, name)) not in (value, UNSAID[name]):
            raise InputError(f"the recipe '{recipe}' means --{name} {value}, and {other} was given. Leave one out.")
        if value != UNSAID[name] and not options.train:
            raise InputError(f"the recipe '{recipe}' means --{name} {value}, which is for training. Add --train.")
    if recipe.ep > 1 or recipe.expert_tp != recipe.tp:
        said["experts"] = "all-to-all"
    said |= recipe.speed_ups
    if recipe.ep_overlap and not options.train:
        raise InputError(f"the recipe '{recipe}' has ep_overlap, which is for training. Add --train.")
    said["position_groups"] = recipe.position_groups
    options = replace(options, co_shard=True, recompute_layers=recipe.recompute_layers, **said)
    if (share := batch // recipe.dp) % (count := int(options.microbatches)):
        raise InputError(
            f"{count} microbatches do not divide a replica's {share} sequences. "
            f"Use --microbatches {math.gcd(share, count)}, or give micro_batch in the recipe."
        )
    return options


def priced_recipe(
    model: Graph | Steps, recipe: Recipe, hardware: Hardware, options: Options, deadline: Deadline = NEVER
) -> tuple[Problem, Found]:
    """`options` are those under the recipe."""
    problem = build_problem(model, recipe.mesh, hardware, options, deadline=deadline)
    deadline.check()
    maker = Baselines(problem, Deadline(0))
    if (greedy := next(maker.from_roles(recipe.roles, [recipe.storage]), None)) is None:
        raise InputError(f"the recipe '{recipe}' cannot keep the pins, or --tie-layers. Leave them out, or use plan.")
    if whole := maker.starts.unsplit_weights(recipe.roles):
        message = (
            f"tp={recipe.tp} does not divide {len(whole)} of the weights, such as {whole[0]!r}, so they stay whole."
        )
        warnings.warn(message, Notice, stacklevel=3)
    if greedy.repairs:
        message = (
            f"{greedy.repairs} ops cannot run as the recipe has them, and are priced in the nearest way that works."
        )
        warnings.warn(message, Notice, stacklevel=3)
    return problem, Found(greedy.layouts, price(problem, greedy.layouts))


def lean_recipe(
    graph: Graph, options: Options, devices: int, hardware: Hardware, deadline: Deadline
) -> tuple[Problem, Price] | None:
    """With no pipeline: the one that shards most, in the smallest microbatches, with all recomputed that may be."""
    model, target = structure_of(graph, devices, options), TARGETS.get(str(options.target))
    plain = replace(without_speed_ups(options), **UNSAID)
    recompute = options.recompute if options.recompute != "auto" else "block"
    recompute = "none" if target and recompute not in target.recompute else recompute
    splits = token_splits(model, devices, 1, plain) if model.has_batch and not options.pins else ()
    recipes = (
        with_microbatches(each, model.batch, count).changed(recompute=recompute)
        # A device's share of a microbatch is least where tensor and context parallelism are widest.
        for split in sorted(splits, key=lambda each: (-each.position_groups * (each.sp or each.tp == 1), -each.tp))
        for count in [model.batch // split.dp if options.microbatches == "auto" else options.microbatches]
        for family in reversed(families(split, model, plain))
        for each in storages(family, options.train)
        if model.batch // split.dp % count == 0
    )
    for recipe in recipes:
        own = options_under(recipe, plain, model.batch)
        if not (target and any(target.faults(recipe, model, own))):
            problem, found = priced_recipe(graph, recipe, hardware, own, deadline)
            return problem, found.price
    return None
