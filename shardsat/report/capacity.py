"""A plan's days and dollars, why fewer devices will not do, and what would make room."""

from shardsat.base.units import format_bytes, format_seconds
from shardsat.plans.plan import Plan
from shardsat.plans.records import Remedy
from shardsat.report.tables import table

_HOURS_A_DAY, _SECONDS_AN_HOUR = 24, 3600


def format_count(count: float) -> str:
    """As `--tokens` takes it."""
    scales = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    scale, unit = next((each for each in scales if count >= each[0]), (1, ""))
    return f"{count / scale:.4g}{unit}"


def format_days(days: float) -> str:
    if (hours := days * _HOURS_A_DAY) < 1:
        return f"{hours * 60:.1f} minutes" if hours * 60 >= 1 else format_seconds(hours * _SECONDS_AN_HOUR)
    return f"{days:,.1f} days" if days >= 1 else f"{hours:.1f} hours ({days:.2f} days)"


def format_dollars(dollars: float) -> str:
    return f"${dollars:,.0f}" if dollars >= 100 else f"${dollars:.2f}" if dollars >= 0.1 else f"${dollars:.2g}"


def budget_lines(plan: Plan) -> list[str]:
    price = plan.options.price
    if budget := plan.budget:
        hours = f"{budget.device_hours:,.{0 if budget.device_hours >= 100 else 2}f} device-hours"
        cost = "" if budget.dollars is None else f", {format_dollars(budget.dollars)} at ${price:.2f} each"
        tokens = format_count(plan.options.tokens or 0)
        return [f"{tokens} tokens take {budget.steps:,} steps: {format_days(budget.days)}, {hours}{cost}"]
    if price is None:
        return []
    an_hour, rate = price * plan.mesh.devices, plan.tokens_per_second
    for_tokens = f", or {format_dollars(an_hour / _SECONDS_AN_HOUR / rate * 1e9)} for 1B tokens" if rate else ""
    return [f"{format_dollars(an_hour)} an hour{for_tokens}"]


def too_few_lines(plan: Plan) -> list[str]:
    if not (plan.is_current and plan.searched and (fewer := plan.searched.too_few)):
        return []
    share, limit = format_bytes(fewer.even_share_bytes or 0), format_bytes(plan.options.memory or 0)
    causes = {
        "weights": f"even shares of the weights, gradients and state take {share} of {limit}",
        "host": "their hosts have no room for what is offloaded",
        "bounds": f"every plan on them is proved to need over {limit}"
        + ", or more of the host" * bool(plan.options.offload),
        "options": "the options allow no plan on them",
    }
    count = f"{fewer.devices} device{'s' * (fewer.devices > 1)}"
    if fewer.proof is None:
        return [f"no plan was found on {count}, but none is ruled out. For a proof, raise --time-limit"]
    return [f"the job does not fit on {count}: {causes[fewer.proof]}"]


def remedy_lines(plan: Plan) -> list[str]:
    remedies, share = plan.reason.remedies if plan.reason else [], plan.hardware.host_share(plan.mesh.devices)

    def remarks(each: Remedy) -> str:
        said = {
            "fits": each.fits,
            f"{format_bytes(each.host_memory_bytes)} on the host": each.host_memory_bytes,
            f"which has {format_bytes(share)}": each.host_memory_bytes > share,
            "changes the training's results": each.changes_results,
        }
        return ", ".join(filter(said.get, said))

    rows = [("", each.change, format_bytes(each.peak_memory_bytes), remarks(each)) for each in remedies]
    return ["What would help, with the peak of a plan found for each:", *table(rows, right=(2,))] if rows else []
