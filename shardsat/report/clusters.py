"""A sweep over counts of devices and kinds of hardware: what each cluster takes in time and in money."""

from collections.abc import Sequence
from typing import Any

from shardsat.base.units import format_bytes, format_seconds
from shardsat.report.capacity import format_days, format_dollars
from shardsat.report.tables import printable, table
from shardsat.report.text import format_gap, format_mfu, format_tokens
from shardsat.tasks.sweep.points import Point
from shardsat.tasks.sweep.result import Sweep


def _cost(point: Point) -> float:
    """In dollars, or with no price in the devices' time. With no length of the run, it is that of a step."""
    dollars = point.step_dollars if point.dollars is None else point.dollars
    return _time(point) * (point.devices or 1) if dollars is None else dollars


def _time(point: Point) -> float:
    return point.days or point.step_seconds or 0


def _planned(sweep: Sweep) -> list[Point]:
    return [each for each in sweep.leaders if each.cost is not None]


def cluster_lines(sweep: Sweep) -> list[str]:
    """The best plan of each."""
    planned = _planned(sweep)
    lines = [f"{printable(sweep.model)} on {len(sweep.leaders)} clusters"]
    has_prices, has_length = (
        any(getattr(each, key) is not None for each in planned) for key in ("step_dollars", "days")
    )
    for word, measure in [("fastest", _time), ("cheapest", _cost)][: bool(planned) + has_prices]:
        best = min(planned, key=measure)
        lines.append(f"{word}: {best.devices} x {printable(best.hardware or '')}")
    money = ["cost" if has_length else "cost a step"] * has_prices
    rows: list[Sequence[str]] = [
        ("devices", "hardware", "step", *["run"] * has_length, *money, "MFU", "tokens/s", "memory", "gap", "mesh")
    ]
    for each in sweep.leaders:
        cells = [""] * (len(rows[0]) - 3) + [each.status]
        if each.cost is not None:
            cells = [format_seconds(each.step_seconds or 0), *[format_days(each.days or 0)] * has_length]
            cells += [
                *[format_dollars(_cost(each))] * has_prices,
                format_mfu(each.mfu),
                format_tokens(each.tokens_per_second),
            ]
            cells += [format_bytes(each.peak_memory_bytes or 0), format_gap(each.gap or 0), printable(each.mesh)]
        rows.append((str(each.devices), printable(each.hardware or ""), *cells))
    return [*lines, "", *table(rows, right=(0, *range(2, len(rows[0]) - 1)))]


def draw_costs(axes: Any, sweep: Sweep) -> None:
    """A line for each kind of hardware, with a point for each count."""
    planned = _planned(sweep)
    for name in dict.fromkeys(each.hardware for each in planned):
        own = sorted((each for each in planned if each.hardware == name), key=lambda each: each.devices or 0)
        axes.plot(list(map(_cost, own)), list(map(_time, own)), "o-", label=printable(name or "").replace("$", r"\$"))
        for each in own:
            axes.annotate(str(each.devices), (_cost(each), _time(each)), xytext=(5, 4), textcoords="offset points")
    unit = "days" if any(each.days for each in planned) else "seconds"
    cost = "dollars" if any(each.step_dollars is not None for each in planned) else f"device-{unit}"
    of = "the run" if unit == "days" else "a step"
    axes.set(xlabel=f"cost of {of}, {cost}", ylabel=f"time of {of}, {unit}")
    axes.set_title(f"{printable(sweep.model)}, by the count of devices", parse_math=False)
    axes.margins(0.1)
    if planned:
        axes.legend(frameon=False)
