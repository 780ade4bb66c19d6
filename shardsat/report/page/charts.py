"""The page's charts. Places are percentages of the plot, so that it can stretch while its labels keep their size."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from shardsat.base.units import format_bytes
from shardsat.plans.plan import Plan
from shardsat.report.text import objective_format
from shardsat.space.memory import CATEGORIES
from shardsat.space.price import Price
from shardsat.space.problem import Problem
from shardsat.space.ranks import Rank
from shardsat.space.timeline import Schedule
from shardsat.step.program import Step

_COLUMNS = 220
# A limit above this many times the peak is off the chart.
_FARTHEST = 4


class Series(NamedTuple):
    label: str
    points: str
    value: str


class Chart(NamedTuple):
    series: list[Series]
    levels: list[tuple[float, str]]
    """Horizontal lines, each with its label."""
    spans: list[tuple[float, float, str]]
    """Along the bottom: where each starts, its width and its label."""
    limit: float | None = None


class Peak(NamedTuple):
    x: float
    y: float
    step: Step | None
    """The nearest."""


def memory_chart(problem: Problem, whole: Price, number: int) -> tuple[Chart, Peak]:
    """Of that rank, stacked by category. Each column shows its highest point, so no peak is lost."""
    rank, price, limit = problem.ranks[number], whole.ranks[number], problem.memory_limit
    holdings, sizes = price.held
    changes = np.zeros((len(CATEGORIES), rank.horizon + 1))
    np.add.at(changes, (holdings.category, holdings.start), sizes.astype(float))
    np.subtract.at(changes, (holdings.category, holdings.end), sizes.astype(float))
    live = changes.cumsum(axis=1)[:, :-1]
    totals, borders = live.sum(axis=0), np.linspace(0, rank.horizon, min(_COLUMNS, rank.horizon) + 1).round()
    highest = [start + totals[start:stop].argmax() for start, stop in itertools.pairwise(borders.astype(int))]
    shown_limit = limit if limit is not None and limit <= _FARTHEST * price.peak else None
    most, edges = 1.06 * max(price.peak, 1, shown_limit or 0), 100 * borders / rank.horizon
    heights = 100 * (1 - live[:, highest].cumsum(axis=0) / most)
    series = [
        Series(category, _points([0, *edges.repeat(2)[1:-1], 100], [100, *own.repeat(2), 100]), format_bytes(size))
        for (category, size), own in zip(price.memory.items(), heights, strict=True)
    ]
    running, spans = _running(problem.schedule, rank), []
    starts = [next(run) for _, run in itertools.groupby(sorted(running), lambda point: running[point].phase)]
    for start, stop in itertools.pairwise([*starts, rank.horizon]):
        spans.append((100 * start / rank.horizon, 100 * (stop - start) / rank.horizon, str(running[start].phase)))
    levels = _levels(0, most, format_bytes, unit=1024 ** int(math.log(most, 1024)))
    column, top = int(totals[highest].argmax()), int(totals.argmax())
    nearest = running.get(min(running, key=lambda point: (abs(point - top), -point), default=-1))
    peak = Peak(float(edges[column : column + 2].mean()), float(heights[-1, column]), nearest)
    return Chart(series, levels, spans, None if shown_limit is None else 100 * (1 - shown_limit / most)), peak


def _running(schedule: Schedule, rank: Rank) -> dict[int, Step]:
    """By point of the rank's timeline."""
    running: dict[int, Step] = {}
    for index in rank.steps.tolist():
        step, slot = schedule.program.steps[index], schedule.slots[index]
        if (chunk := schedule.chunks[slot.ports[0]]) == schedule.chunks[slot.ports[-1]]:
            running |= dict.fromkeys(rank.places(chunk, schedule.stretch(step.phase, slot.point), slot.point), step)
    return running


def search_chart(plan: Plan) -> Chart | None:
    """Zoomed to where the search ends: early bounds are far too low to show."""
    if plan.lower_bound is None or not plan.history:
        return None
    history = [*plan.history, (plan.cost, plan.lower_bound)]
    cost, show = plan.cost or 0, objective_format(plan.options.objective)
    highest = min(max(each or 0 for each, _ in history), 2 * cost)
    lowest = min(min(bound for _, bound in history if bound >= cost / 2 or bound == plan.lower_bound), cost)
    margin = max(highest - lowest, cost / 100, 1e-12) / 12
    lowest, highest = max(0, lowest - margin), highest + margin

    def line(values: Iterable[float | None]) -> str:
        edges = np.linspace(0, 100, len(history) + 1).repeat(2)[1:-1]
        pairs = [
            (x, value)
            for x, value in zip(edges, (each for value in values for each in (value, value)), strict=True)
            if value is not None
        ]
        return _points(
            [x for x, _ in pairs],
            [100 * min(1, max(0, (highest - value) / (highest - lowest))) for _, value in pairs],
        )

    series = [
        Series("cost", line(each for each, _ in history), show(cost)),
        Series("bound", line(bound for _, bound in history), show(plan.lower_bound) if plan.lower_bound else "none"),
    ]
    return Chart(series, _levels(lowest, highest, show), [(0, 100, "each step is one improvement")])


def _points(xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in zip(xs, ys, strict=True))


def _levels(lowest: float, highest: float, show: Callable[..., str], unit: float = 1) -> list[tuple[float, str]]:
    """The labels get as many digits as it takes to tell them apart."""
    rough = (highest - lowest) / unit / 5
    power = 10 ** math.floor(math.log10(rough))
    step = unit * power * next(each for each in (1, 2, 5, 10) if each * power >= rough)
    values = [step * count for count in range(math.ceil(lowest / step), math.floor(highest / step) + 1)]
    digits = next((each for each in range(2, 9) if len({show(value, each) for value in values}) == len(values)), 2)
    labelled = {show(value, digits) if value else "0": value for value in values}
    return [(100 * (highest - value) / (highest - lowest), label) for label, value in labelled.items()]
