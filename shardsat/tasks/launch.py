"""Whether a framework can run a plan, and as which recipe."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace

from shardsat.base.errors import InputError, Notice
from shardsat.base.units import format_bytes, format_seconds
from shardsat.frameworks.launch import Launch
from shardsat.planning.building import structure_of
from shardsat.planning.reopen import as_priced_today
from shardsat.plans.plan import Plan
from shardsat.recipes.recipe import Recipe
from shardsat.recipes.targets import TARGETS
from shardsat.space.options import Options
from shardsat.step.batch import batched_inputs
from shardsat.tasks.command import targeted_command
from shardsat.tasks.estimate import estimate


def launch_of(plan: Plan, target: str) -> Launch:
    """Raises InputError unless the target can run this very plan."""
    if plan.cost is None:
        raise InputError(f"the file holds no plan: its search ended as {plan.status}. Plan again.")
    if not plan.options.train:
        raise InputError(f"{target} trains, and the plan is for a forward pass. Plan with --train --target {target}.")
    plan = as_priced_today(plan)
    structure = structure_of(plan.graph, plan.mesh.devices, plan.options)
    if not (plan.graph.parameters and structure.has_batch):
        raise InputError(f"{target} splits a batch, and the model has no input with one. Export it --to dtensor.")
    if lacks := list(TARGETS[target].model_faults(structure)):
        raise InputError(f"{target} has no {', and no '.join(lacks)}. Plan with a --target that is given the model.")
    priced = plan if plan.recipe or plan.options.pins else _nearest_recipe(plan)
    if plan.options.pins:
        lacks = ["pins of single tensors"]
    elif priced is None or (priced is not plan and not (priced.fits and (priced.cost or 0) <= (plan.cost or 0))):
        lacks = list(_own_choices(plan, priced))
    else:
        recipe = settled(Recipe(str(priced.recipe)), priced.options, structure.batch)
        run = priced if priced.options.software == target else _run_by(priced, target)
        lacks = list(TARGETS[target].faults(recipe, structure, run.options))
        if plan.lower_bound is not None and plan.fits and not run.fits:
            lacks.append(f"room for it: with its own copies, the peak is {format_bytes(run.peak_memory_bytes or 0)}")
        if not lacks:
            _note_differences(launch := Launch(run, target, recipe, structure), plan)
            return launch
    raise InputError(
        f"{target} cannot express this plan. It has no {', and no '.join(lacks)}. "
        f"For the best plan that it can run:\n  {targeted_command(plan, target)}"
    )


def _run_by(plan: Plan, software: str) -> Plan:
    with warnings.catch_warnings(action="ignore", category=Notice):
        keywords = plan.options.under(software) | {"target": None}
        return estimate(plan.graph, str(plan.recipe), hardware=plan.hardware, **keywords)


def _note_differences(launch: Launch, asked: Plan) -> None:
    if not asked.recipe:
        launch.note(f"gets the recipe {launch.plan.recipe}, which costs no more than the plan's own layouts.")
    if asked.options.software != launch.target:
        time, peak = format_seconds(launch.plan.step_seconds or 0), format_bytes(launch.plan.peak_memory_bytes or 0)
        launch.note(f"has kernels and copies of its own, with which a step takes {time} and {peak}.")
    if not launch.plan.fits:
        launch.note("will run out of memory under these settings: the recipe does not fit.")


def settled(recipe: Recipe, options: Options, batch: int) -> Recipe:
    """With all that the options say of it."""
    passes = {"micro_batch": batch // recipe.dp // int(options.microbatches), "recompute": options.recompute}
    chunks = {"interleave": options.interleave, "stages": options.stages, "schedule": options.schedule}
    switches = {key: getattr(options, key) for key in ("tp_overlap", "ep_overlap")}
    switches |= {"dispatcher": options.dispatcher} if recipe.ep > 1 else {}
    return Recipe(**vars(recipe) | passes | switches | (chunks if recipe.pp > 1 else {}))


def _nearest_recipe(plan: Plan) -> Plan | None:
    """The estimate of the recipe that splits the batch and stores the largest weight as the plan does."""
    graph, mesh, options = plan.graph, plan.mesh, plan.options
    pp = plan.pipeline.ranks if plan.pipeline else 1
    products = [op for op in plan.ops if op.phase == "forward" and op.op == "matmul"]
    data = plan.tensors[next(iter(batched_inputs(graph)))].dims[0]
    used = {name for op in products[: len(products) // 2 + 1] for name in op.inputs}
    weight = max(graph.parameters, key=lambda name: (name in used, graph.types[name].elements))
    sharded = [
        stage
        for stage, suffix in enumerate((":optimizer", ":grad", ""), 1)
        if (layout := plan.tensors.get(weight + suffix)) and not set(data).isdisjoint(layout.split_axes)
    ]
    zero = 3 if 3 in sharded else min(len(sharded), 1 + (options.microbatches != 1))
    tp, recompute = (
        mesh.devices // pp // mesh.pieces(data),
        "none" if options.recompute == "auto" else options.recompute,
    )
    found = []
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore", category=Notice):
        keywords = replace(options, pipeline=None, recompute=recompute).keywords()
        for sp in (False, True)[:tp]:
            recipe = Recipe(dp=mesh.pieces(data), tp=tp, pp=pp, zero=zero, sp=sp)
            found.append(estimate(graph, recipe, hardware=plan.hardware, **keywords))
    return min(found, key=lambda each: (not each.fits, each.cost), default=None)


def _own_choices(plan: Plan, nearest: Plan | None) -> Iterator[str]:
    if plan.options.recompute == "auto" and plan.recomputed:
        yield f"way to recompute {len(plan.recomputed)} tensors that were chosen one by one"
    instead = ""
    if nearest and nearest.cost and plan.cost:
        worse = f"costs {nearest.cost / plan.cost - 1:.2%} more" if nearest.fits else "does not fit"
        instead = f" (the recipe most like them, {nearest.recipe}, {worse})"
    yield f"layouts that are chosen tensor by tensor{instead}"
