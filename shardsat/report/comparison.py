"""A comparison on one screen."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import astuple

from shardsat.base.units import format_bytes, format_seconds
from shardsat.plans.plan import Plan
from shardsat.report.tables import printable, table
from shardsat.report.text import (
    describe,
    format_gap,
    format_mfu,
    format_tokens,
    heading,
    objective_format,
    summary,
    verdict,
)
from shardsat.tasks.compare.comparison import Baseline, Comparison
from shardsat.tasks.compare.losses import OpChoice

TOTALS = ("time", "MFU", "tokens/s", "sent", "memory")
APART = "outside this plan's space, since they co-shard, break a pin or have their own mesh"

_MAX_RECIPES = 8
_MAX_APART = 3
_MAX_LOSSES = 3
# A smaller one would be shown as 1.00x.
_LEAST_RATIO = 1.005
_WIDTH = 120
_INDENT = " " * 21


def describe_comparison(comparison: Comparison, full: bool = False) -> str:
    """The verdict, the figures side by side, and where the best baseline loses. With `full`, no row is left out."""
    plan, best = comparison.plan, comparison.best
    opening = (
        [describe(plan)]
        if plan.cost is None
        else [*summary(plan), "", heading(plan), verdict(plan), *headline(comparison)]
    )
    given = [each for each in comparison.baselines + comparison.apart if each.source == "given"]
    merge_alone = [each for each in comparison.baselines if each.source == "plan"]
    explained = [best, *merge_alone * full] if best else merge_alone
    sections = [opening, _figures(comparison, full), *(_losses(each, plan, full) for each in explained + given)]
    return "\n\n".join("\n".join(section) for section in sections if section)


def headline(comparison: Comparison) -> list[str]:
    plan, best = comparison.plan, comparison.best
    if best is None:
        lines = ["No baseline fits" + (" in memory." if any(comparison.baselines) else " the pins.")]
    elif best.cost == plan.cost and plan.status == "optimal":
        lines = [f"The baseline '{best.name}' is already optimal."]
    elif best.cost == plan.cost and plan.gap is not None:
        lines = [f"Nothing better than the baseline '{best.name}' was found (gap {format_gap(plan.gap)})."]
    else:
        # The best recipe, which stands beside it, may have any mesh.
        among = "on this plan's mesh " * bool(plan.searched and plan.searched.devices)
        lines = [f"The best baseline {among}that fits costs {beside_the_plan(best.cost, plan)}: {best.name}."]
    lines += [
        f"From the plan's own inputs and weights, the greedy merge costs {beside_the_plan(each.cost, plan)}."
        for each in comparison.baselines
        if each.source == "plan" and each.fits and each.cost * _LEAST_RATIO <= (plan.cost or 0)
    ]
    winners = [
        each for each in comparison.apart if each.source == "unaided" and each.fits and each.cost < (plan.cost or 0)
    ]
    lines += [_of_own_recipe(each, plan) for each in comparison.apart if each.source == "recipe" and plan.cost]
    return lines + [f"Add --co-shard: with it, '{each.name}' would beat this plan." for each in winners[:1]]


def _of_own_recipe(recipe: Baseline, plan: Plan) -> str:
    fit = "" if recipe.fits else ", and does not fit"
    return f"Your recipe, {recipe.name}, costs {recipe.cost / (plan.cost or 1):.2f}x the plan{fit}."


def beside_the_plan(cost: float, plan: Plan) -> str:
    """An estimate, or a plan for a target, may cost more than a baseline."""
    if cost == plan.cost:
        return "the same as the plan"
    if plan.cost and cost / plan.cost >= _LEAST_RATIO:
        return f"{format_ratio(cost, plan)} the plan"
    return f"{_difference(cost, plan)} {'more' if cost > (plan.cost or 0) else 'less'} than the plan"


def _difference(cost: float, plan: Plan) -> str:
    return objective_format(plan.options.objective)(abs(cost - (plan.cost or 0)))


def format_ratio(cost: float, plan: Plan) -> str:
    return f"{cost / plan.cost:.2f}x" if plan.cost else ""


def _figures(comparison: Comparison, full: bool) -> list[str]:
    plan = comparison.plan

    def rows_of(baselines: list[Baseline], most: int) -> list[Sequence[str]]:
        """The cheapest, and whatever else must be seen: the best that fits, the pins, and those that are no recipe."""
        always = ("pins", comparison.best and comparison.best.name)
        shown = [
            each
            for place, each in enumerate(baselines)
            if full or place < most or each.source != "unaided" or each.name in always
        ]
        rows: list[Sequence[str]] = [
            (
                printable(each.name),
                *totals(each),
                format_ratio(each.cost, plan),
                "yes" if each.fits else "NO",
                str(each.repairs or ""),
            )
            for each in shown
        ]
        hidden = Counter(each.fits for each in baselines if each not in shown)
        remark = f"... {hidden.total()} costlier ones, of which {hidden[False]} do not fit: --full lists them"
        return rows + [(remark,)] * bool(hidden)

    repairs = "repairs" if any(each.repairs for each in comparison.baselines + comparison.apart) else ""
    rows: list[Sequence[str]] = [("", *TOTALS, "ratio", "fits", repairs)]
    rows += [("plan", *totals(plan))] * (plan.cost is not None)
    rows += rows_of(comparison.baselines, _MAX_RECIPES)
    if comparison.apart:
        rows += [("",), (f"{APART}:",)]
        rows += rows_of(comparison.apart, _MAX_APART)
    return table(rows, right=range(1, 9))


def totals(priced: Plan | Baseline) -> tuple[str, ...]:
    """Under the headings of `TOTALS`."""
    sent, peak = priced.bytes_sent or 0, priced.peak_memory_bytes or 0
    rates = format_mfu(priced.mfu), format_tokens(priced.tokens_per_second)
    return format_seconds(priced.step_seconds or 0), *rates, format_bytes(sent), format_bytes(peak)


def losses_heading(baseline: Baseline, plan: Plan) -> str | None:
    """None if it loses nothing."""
    if not baseline.losses or baseline.cost <= (plan.cost or 0):
        return None
    rank = baseline.losses[0].rank
    where = "" if rank is None else f" on a device of rank {rank}"
    return f"Where '{printable(baseline.name)}' loses most{where}, of {_difference(baseline.cost, plan)} net:"


def _losses(baseline: Baseline, plan: Plan, full: bool) -> list[str]:
    if not (opening := losses_heading(baseline, plan)):
        return []
    show = objective_format(plan.options.objective)
    lines = [opening]
    for loss in baseline.losses[: None if full else _MAX_LOSSES]:
        others = f" and {len(loss.tensors) - 1} like it" if len(loss.tensors) > 1 else ""
        lines.append(f"{show(loss.loss):>11}  {loss.op} that makes {printable(loss.tensors[0])}{others}")
        for word, choice in (("chose", loss.chosen), ("better", loss.better)):
            lines.append(f"{word:>19}  {choice.strategy}, at {show(choice.cost)}{' each' * bool(others)}")
            if loss.chosen.collectives != loss.better.collectives:
                lines += textwrap.wrap(
                    collectives_line(choice), _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT
                )
    return lines


def collectives_line(choice: OpChoice) -> str:
    by_pass: dict[str, list[str]] = {}
    for (phase, kind, axes), count in Counter(map(astuple, choice.collectives)).items():
        by_pass.setdefault(phase, []).append(f"{f'{count} ' * (count > 1)}{kind}({'*'.join(axes)})")
    return "; ".join(f"{phase} {' '.join(texts)}" for phase, texts in by_pass.items())
