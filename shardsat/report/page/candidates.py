"""Why each candidate of the search lost, in words that claim no more than its figure proves."""

from typing import NamedTuple

from shardsat.planning.summary import from_units
from shardsat.plans.plan import Plan
from shardsat.plans.records import Rival
from shardsat.report.comparison import beside_the_plan
from shardsat.report.text import format_gap, objective_format
from shardsat.solver.settings import within_gap


class CandidateRow(NamedTuple):
    rival: Rival
    figure: str
    outcome: str
    is_the_plan: bool


def candidate_rows(plan: Plan) -> list[CandidateRow]:
    """The plans that were priced and then the bounds, each from the cheapest on."""
    rivals, show = plan.searched.rivals if plan.searched else [], objective_format(plan.options.objective)
    figures = plan.cost, plan.peak_memory_bytes
    own = next((each for each in rivals if (each.cost, each.peak_memory_bytes) == figures and each.fits), None)

    def row(rival: Rival) -> CandidateRow:
        if rival.peak_memory_bytes is None:
            return CandidateRow(
                rival, f"at least {show(rival.cost)}" if rival.cost else "", _proved(rival, plan), False
            )
        outcome = f"costs {beside_the_plan(rival.cost or 0, plan)}" if rival.fits else "does not fit"
        return CandidateRow(rival, show(rival.cost), "this plan" if rival is own else outcome, rival is own)

    return sorted(map(row, rivals), key=lambda each: not each.is_the_plan)


def _proved(rival: Rival, plan: Plan) -> str:
    # Each choice of what to offload had a search of its own, and these are the bounds of the one that won.
    is_one_of_several = plan.searched and plan.searched.asked.get("offload") == "auto"
    ruled_out = "ruled out with this plan's offloading" if is_one_of_several else "ruled out"
    if rival.cost is None:
        return f"{ruled_out}: no plan fits{' and keeps the pins' * bool(plan.options.pins)}"
    bound, cost = (from_units(each or 0, plan.options.objective) for each in (rival.cost, plan.cost))
    if bound > cost:
        return f"{ruled_out}: costs at least {beside_the_plan(rival.cost, plan)}"
    if bound == cost:
        return "none is better than this plan"
    if not bound:
        return "open: the search ended before it had a bound"
    state = "within the gap" if bound >= within_gap(cost, plan.options.gap) else "open"
    return f"{state}: could save up to {format_gap(1 - bound / cost)}"
