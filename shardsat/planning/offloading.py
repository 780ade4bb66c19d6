"""`--offload auto`: one search for each set of kinds. The bound is the least of theirs."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.planning.summary import from_units, in_units, with_bound
from shardsat.plans.plan import Plan
from shardsat.recipes.targets import TARGETS
from shardsat.space.options import Options

Search = Callable[[Options, Deadline, float], Plan]
"""It need not look for plans that cannot beat the cost that it is given."""

# From the usually cheapest on.
_KINDS = [(), ("activations",), ("optimizer",), ("optimizer", "activations")]
_KINDS += [("parameters",), ("optimizer", "parameters"), ("parameters", "activations")]
_KINDS += [("optimizer", "parameters", "activations")]
_FOR_THE_FIRST = 0.5


def choices(options: Options) -> list[tuple[str, ...]]:
    if options.offload != "auto":
        return [options.offload]
    if options.memory is None:  # Offloading only adds time.
        return [()]
    return [each for each in _KINDS if not options.target or TARGETS[options.target].can_offload(each)]


def with_best_offloading(
    options: Options, search: Search, floor: Callable[[], float], deadline: Deadline, any_plan: bool = False
) -> Plan:
    """`floor` gives a bound that holds whatever is offloaded, for the searches that time cuts short."""
    if options.offload != "auto":
        return search(options, deadline, math.inf)
    found, notes, bounds, cost, listed = list[Plan](), list[list[str]](), list[float](), math.inf, choices(options)
    for at, kinds in enumerate(listed):
        if at and (not deadline.remaining or (any_plan and cost < math.inf)) and (deadline.seconds or cost < math.inf):
            bounds.append(0)
            continue
        left = len(listed) - at
        share = _FOR_THE_FIRST if cost == math.inf and left > 1 else 1 / left
        with (
            deadline.part(share) as own,
            warnings.catch_warnings(record=True, action="always", category=Notice) as said,
        ):
            try:
                plan = search(replace(options, offload=kinds), own, cost)
            except InputError:  # A target may run no recipe that offloads these.
                if not (at and options.target):
                    raise
                continue
        found.append(plan)
        notes.append([str(each.message) for each in said or () if each.category is Notice])
        bounds.append(math.inf if plan.status == "infeasible" else from_units(plan.lower_bound or 0, "time"))
        cost = min(cost, from_units(plan.cost, "time") if plan.cost is not None else math.inf)
    at = min(range(len(found)), key=lambda at: math.inf if found[at].cost is None else found[at].cost or 0)
    for note in notes[at]:
        warnings.warn(note, Notice, stacklevel=4)
    best = _with_all_searched(found[at], found)
    if min(bounds) == math.inf:
        return replace(best, options=replace(best.options, offload="auto"))
    is_cut_short = any(each < bounds[0] for each in bounds[1:]) and not any_plan
    bound = int(min(bounds[0], *(max(each, floor()) for each in bounds)) if is_cut_short else min(bounds))
    if best.cost is None:
        return replace(best, status="unknown", lower_bound=in_units(bound, "time"))
    return with_bound(best, int(cost), min(bound, int(cost)))


def _with_all_searched(best: Plan, found: list[Plan]) -> Plan:
    """The best recipe is only called so if no search that offloads otherwise has left a better one open."""
    if best.searched is None:
        return best
    searches = [each.searched for each in found if each.searched]
    recipe = best.searched.best_recipe
    others = (each.lower_bound or 0 for each in found if each is not best and each.status != "infeasible")
    if recipe and any(each < recipe.step_seconds for each in others):
        recipe = structs.replace(recipe, proved=False)
    searched = structs.replace(
        best.searched,
        candidates=sum(each.candidates for each in searches),
        planned=sum(each.planned for each in searches),
        best_recipe=recipe,
        unrestricted_bound=None,
        asked=best.searched.asked | {"offload": "auto"},
    )
    return replace(best, searched=searched)
