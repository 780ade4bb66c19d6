"""Advice, as text."""

from collections.abc import Sequence

from shardsat.base.units import format_bytes, format_seconds
from shardsat.cost.model import ERROR_BETWEEN_RUNS
from shardsat.cost.software import OWN
from shardsat.report.tables import printable, table
from shardsat.tasks.advise.advice import Advice, Suggestion


def describe_advice(advice: Advice) -> str:
    """The job as it is, and the changes from the best on."""
    today, plan = advice.today, advice.plan
    memory = format_bytes(today.peak_memory_bytes) + (f" of {format_bytes(advice.memory)}" if advice.memory else "")
    job = f"{printable(plan.graph.name)} on {plan.mesh.devices} x {printable(advice.hardware.name)}"
    sections = [
        [
            f"{job}: {format_seconds(today.step_seconds)} a step, {memory}{', so it does not fit' * (not today.fits)}",
            f"under {today.recipe}",
        ],
        _rows("change", advice.changes) or [no_change(advice)],
        _rows("faster, but too large", advice.too_large),
        advice_remarks(advice),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def format_gain(gain: float) -> str:
    """One that the model cannot tell from none gets no figure."""
    return "about none" if abs(gain) < ERROR_BETWEEN_RUNS else f"{gain:.0%}"


def no_change(advice: Advice) -> str:
    return f"No single change {'gains enough to be sure of' if advice.today.fits else 'saves memory'}."


def suggestion_cells(each: Suggestion) -> tuple[str, ...]:
    """The step, the gain, the memory and remarks."""
    remarks = {"does not fit": not each.fits, "changes the training's results": each.changes_results}
    figures = format_seconds(each.step_seconds), format_gain(each.gain), format_bytes(each.peak_memory_bytes)
    return *figures, ", ".join(filter(remarks.get, remarks))


def _rows(title: str, changes: list[Suggestion]) -> list[str]:
    rows: list[Sequence[str]] = [(title, "step", "gain", "memory", "")]
    for each in changes:
        rows.append((each.change, *suggestion_cells(each)))
        rows += [(f"    {printable(setting)}",) for setting in each.settings]
    return table(rows, right=(1, 2, 3)) if changes else []


def advice_remarks(advice: Advice) -> list[str]:
    lines = [
        f"{advice.tried} changes were priced, each alone. Times are modelled, "
        f"and a gain under {ERROR_BETWEEN_RUNS:.0%} is within the model's error."
    ]
    if advice.untried:
        lines.append(f"Time ran out before {'; '.join(advice.untried)}. Give shardsat advise a higher --time-limit.")
    if advice.plan.options.software == OWN:
        lines.append("For your framework's flags, give estimate your launch script as --recipe, or a --target.")
    return [*lines, "For several changes together, use shardsat plan --devices with --target."]
