"""Carrying priced plans through a search: each bound that covers one is checked against its price."""

import contextlib
import random
import warnings
from typing import NamedTuple

import shardsat
from shardsat import Hardware, InputError, Recipe
from shardsat.base.deadline import Deadline
from shardsat.planning.building import hardware_for
from shardsat.planning.job.search import JobSearch
from shardsat.solver.settings import Settings
from shardsat.space.options import Options
from shardsat.step.structure import ModelStructure

_FAMILY = ("dp", "tp", "pp", "cp", "ep", "sp", "micro_batch", "cp_by", "whole_vocab")


class Audited(NamedTuple):
    plan: shardsat.Plan
    bounds: list


def audited(graph, where, hardware, time_limit=10, **keywords):
    """As `plan` would search, with all the bounds that were proved on the way."""
    options = Options.checked(Hardware.load(hardware), True, train=True, threads=1, **keywords)
    settings, bounds = Settings(options.gap), []
    with warnings.catch_warnings(action="ignore"):
        hardware = hardware_for(Hardware.load(hardware), options.costs)
        return Audited(
            JobSearch(graph, where, hardware, options, settings, Deadline(time_limit), bounds.append).plan(), bounds
        )


def covers(covered, plan, blocks):
    pipeline = plan.pipeline
    ranks, interleave = (pipeline.ranks, pipeline.interleave) if pipeline else (1, 1)
    if (covered.ranks, covered.microbatches) != (ranks, plan.options.microbatches):
        return False
    if covered.interleavings is not None and interleave not in covered.interleavings:
        return False
    if covered.splits:
        first, *between, last = plan.options.stages
        if not covered.splits.holds((first + blocks.opens, *between, last + blocks.closes)):
            return False
    if covered.mesh and [size for size in covered.mesh.sizes if size > 1] != [
        size for size in plan.mesh.sizes if size > 1
    ]:
        return False
    if covered.recipes is None:
        return True
    own, keys = Recipe(plan.recipe or ""), _FAMILY + ("zero", "zero_group") * bool(covered.mesh)
    return bool(plan.recipe) and any(
        each.stage_sizes["ep"] == own.stage_sizes["ep"]
        and all(getattr(each, key) == getattr(own, key) for key in keys)
        and recomputes_alike(each, own, exactly=bool(covered.mesh))
        for each in covered.recipes
    )


def recomputes_alike(covered, own, exactly):
    if not exactly and covered.recompute_layers:
        return covered.recompute_layers <= (own.recompute_layers or 0)
    is_same = (covered.recompute, covered.recompute_layers) == (own.recompute, own.recompute_layers)
    return is_same or not (covered.recompute or exactly)


def check(bounds, plans):
    """Returns the arguments whose bounds covered some plan."""
    plans = [each for each in plans if each.fits]
    blocks, seen = ModelStructure(plans[0].graph).blocks if plans else None, set()
    for bound in bounds:
        for plan in (each for each in plans if covers(bound.covers, each, blocks)):
            cost = round(plan.cost * 1e9) if plan.options.objective == "time" else plan.cost
            assert bound.value <= cost, (
                f"{bound} cuts off {plan.recipe or plan.mesh}, stages {plan.options.stages}, at {cost}"
            )
            seen.add(bound.argument)
    return seen


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def random_stages(draw, layers, chunks):
    cuts = sorted(draw.sample(range(layers + 1), chunks - 1))
    return tuple(stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True))


def random_recipe(draw, model, devices, splits_experts):
    """It may be one that does not divide the model."""
    layers = model.blocks.layers
    pp = draw.choice([each for each in divisors(devices) if each <= layers + 2])
    tp = draw.choice(divisors(devices // pp))
    cp = draw.choice([1, *divisors(devices // pp // tp)])
    dp = devices // pp // tp // cp
    zero, group = draw.randrange(4) * (dp * cp > 1), cp * draw.choice(divisors(dp))
    interleave = draw.randint(1, max(1, min(3, (layers + 2) // pp))) if pp > 1 else 1
    micro_batch = draw.choice(divisors(max(1, model.batch // dp)))
    stages = random_stages(draw, layers, pp * interleave) if pp > 1 and draw.random() < 0.6 else None
    recompute = draw.choice([None, None, "selective", "block", "block"])
    shortest = min(stages or [layers // (pp * interleave) - (pp * interleave > 2)])
    some = draw.randint(0, max(0, min(shortest, (layers - 1) // pp))) if recompute == "block" else 0
    return Recipe(
        dp=dp, tp=tp, pp=pp, cp=cp, zero=zero, zero_group=group if zero and group < dp * cp else None,
        ep=draw.choice(divisors(model.experts or 1)) if splits_experts else 1, sp=tp > 1 and draw.random() < 0.5,
        whole_vocab=tp > 1 and draw.random() < 0.3, cp_by=draw.choice([None, "keys"]) if cp > 1 else None,
        micro_batch=micro_batch if micro_batch < model.batch // dp else None, interleave=interleave,
        recompute=recompute, recompute_layers=some or None, stages=stages,
    )  # fmt: skip


def random_estimates(graph, devices, count, seed=0, **options):
    draw, model, found = random.Random(seed), ModelStructure(graph), {}
    for _ in range(30 * count):
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            if (
                len(found) < count
                and (recipe := random_recipe(draw, model, devices, options.get("costs") != "peak")) not in found
            ):
                found[recipe] = shardsat.estimate(graph, recipe, train=True, **options)
    return list(found.values())
