"""Carrying priced plans through a search: each bound that covers one is checked against its price."""

import contextlib
import itertools
import random
import warnings
from typing import NamedTuple

import shardsat
from shardsat import Hardware, InputError, Recipe
from shardsat.base.deadline import Deadline
from shardsat.planning.building import hardware_for
from shardsat.planning.job.search import JobSearch
from shardsat.solver.settings import Settings
from shardsat.space.options import SPEED_UPS, Options
from shardsat.step.structure import ModelStructure

_KEYS = ("dp", "tp", "pp", "cp", "ep", "etp", "sp", "cp_by", "whole_vocab", "dispatcher")
_KEYS += ("zero", "zero_group", "recompute", "recompute_layers")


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


def sizes_of(mesh):
    return [size for size in mesh.sizes if size > 1]


def covers(covered, plan, blocks):
    pipeline = plan.pipeline
    ranks, *order = (pipeline.ranks, pipeline.interleave, pipeline.schedule) if pipeline else (1, 1, "1f1b")
    if covered.ranks != ranks or plan.options.microbatches not in covered.microbatches:
        return False
    if covered.schedules is not None and order not in [[each.interleave, each.name] for each in covered.schedules]:
        return False
    if covered.splits:
        first, *between, last = plan.options.stages
        if not covered.splits.holds((first + blocks.opens, *between, last + blocks.closes)):
            return False
    if covered.mesh and sizes_of(plan.mesh) not in map(sizes_of, (covered.mesh, *covered.joined)):
        return False
    if covered.recipes is None:
        return True
    return bool(plan.recipe) and any(
        stands_for(each, Recipe(plan.recipe), covered.left_open) for each in covered.recipes
    )


def stands_for(covered, own, left_open):
    keys = ["expert_tp" if key == "etp" else key for key in _KEYS if key not in left_open]
    has_enough = (covered.recompute_layers or 0) <= (own.recompute_layers or 0)
    return has_enough and all(getattr(covered, key) == getattr(own, key) for key in keys)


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


def every_split(graph, chunks):
    """Of its layers. The product refuses some."""
    layers = ModelStructure(graph).blocks.layers
    return [each for each in itertools.product(range(layers + 1), repeat=chunks) if sum(each) == layers]


def random_stages(draw, layers, chunks):
    cuts = sorted(draw.sample(range(layers + 1), chunks - 1))
    return tuple(stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True))


def random_recipe(draw, model, devices, splits_experts, asked):
    """It may not divide the model. It has only the schedules and speed-ups that a search for `asked` has."""
    layers = model.blocks.layers
    pp = draw.choice([each for each in divisors(devices) if each <= layers + 2])
    tp = draw.choice(divisors(devices // pp))
    cp = draw.choice([1, *divisors(devices // pp // tp)])
    dp = devices // pp // tp // cp
    zero, group = draw.randrange(4) * (dp * cp > 1), cp * draw.choice(divisors(dp))
    interleave = draw.randint(1, max(1, min(3, (layers + 2) // pp))) if pp > 1 else 1
    schedule = draw.choice([None, None, "zero-bubble", "zero-bubble", "zb-v", "dualpipe-v"]) if pp > 1 else None
    schedule = schedule if asked.get("software") in (None, "torchtitan") else None
    interleave = 2 if schedule in ("zb-v", "dualpipe-v") else interleave
    if pp * interleave > layers + 2:
        raise InputError("too many chunks")
    micro_batch = draw.choice(divisors(max(1, model.batch // dp)))
    stages = random_stages(draw, layers, pp * interleave) if pp > 1 and draw.random() < 0.6 else None
    recompute = draw.choice([None, None, "cheap", "selective", "block", "block"])
    shortest = min(stages or [layers // (pp * interleave) - (pp * interleave > 2)])
    some = draw.randint(0, max(0, min(shortest, (layers - 1) // pp))) if recompute == "block" else 0
    return Recipe(
        dp=dp, tp=tp, pp=pp, cp=cp, zero=zero, zero_group=group if zero and group < dp * cp else None,
        ep=(ep := draw.choice(divisors(model.experts or 1)) if splits_experts else 1),
        sp=tp > 1 and draw.random() < 0.5, schedule=schedule, tp_overlap=bool(tp > 1 and asked.get("tp_overlap")),
        ep_overlap=bool(ep > 1 and asked.get("ep_overlap")), dispatcher=asked.get("dispatcher") if ep > 1 else None,
        whole_vocab=tp > 1 and draw.random() < 0.3, cp_by=draw.choice([None, "keys"]) if cp > 1 else None,
        micro_batch=micro_batch if micro_batch < model.batch // dp else None, interleave=interleave,
        recompute=recompute, recompute_layers=some or None, stages=stages,
        etp=draw.choice([None, *divisors(tp)[:-1]]) if splits_experts and model.experts else None,
    )  # fmt: skip


def random_estimates(graph, devices, count, seed=0, **options):
    draw, model, found = random.Random(seed), ModelStructure(graph), {}
    unswitched = {key: value for key, value in options.items() if key not in SPEED_UPS}
    for _ in range(30 * count):
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            recipe = len(found) < count and random_recipe(draw, model, devices, options.get("costs") != "peak", options)
            if recipe and recipe not in found:
                found[recipe] = shardsat.estimate(graph, recipe, train=True, **unswitched)
    return list(found.values())
