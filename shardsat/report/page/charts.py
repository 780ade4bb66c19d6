"""The page's charts, as coordinates for its SVG."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, get_args

import numpy as np

from shardsat.base.units import format_bytes
from shardsat.plans.plan import Plan
from shardsat.plans.records import Rival
from shardsat.report.folding import fold
from shardsat.report.text import objective_format
from shardsat.space.memory import Category
from shardsat.space.price import Price, RankPrice
from shardsat.space.problem import Problem
from shardsat.step.program import Step

WIDTH, HEIGHT = 440, 190
_COLUMNS = 220
_MOST_TENSORS = 5
_LABEL_WIDTH = 50
# Rivals that cost more than this many times the plan are off the chart.
_FARTHEST = 3


class Share(NamedTuple):
    label: str
    seconds: float
    percent: float
    runs: int
    bytes_sent: int


class Series(NamedTuple):
    label: str
    points: str
    value: str


class Chart(NamedTuple):
    series: list[Series]
    levels: list[tuple[float, str]]
    """Horizontal lines, each with its label."""
    marks: list[tuple[float, str]]
    """Labels along the bottom."""
    limit: float | None = None


class Peak(NamedTuple):
    x: float
    y: float
    where: str
    tensors: list[tuple[str, str, int, int]]
    """The largest that are alive: their folded name, category, count and bytes."""


class Dot(NamedTuple):
    kind: str
    x: float
    y: float
    label: str


def time_shares(plan: Plan) -> list[Share]:
    seconds: dict[str, float] = {"compute": plan.compute_seconds or 0}
    runs: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    if plan.pipeline:
        seconds["pipeline bubble"] = plan.pipeline.bubble_seconds
    for each in (each for each in plan.collectives if each.rank == plan.slowest_rank):
        label = f"{each.kind} over {'*'.join(each.axes)}"
        seconds[label] = seconds.get(label, 0) + each.seconds
        runs[label] += each.repeats
        sent[label] += each.bytes_sent
    ranked = sorted(seconds.items(), key=lambda item: (item[0] != "compute", -item[1]))
    return [
        Share(label, time, 100 * time / (plan.step_seconds or 1), runs[label], sent[label]) for label, time in ranked
    ]


def memory_chart(problem: Problem, whole: Price) -> tuple[Chart, Peak]:
    """Of the fullest rank, stacked by category. Each column shows its highest point, so no peak is lost."""
    schedule, categories, price = problem.schedule, get_args(Category), whole.fullest
    rank = problem.ranks[whole.ranks.index(price)]
    changes = np.zeros((len(categories), rank.horizon + 1), dtype=np.int64)
    for _, start, end, category, size in price.blocks:
        changes[categories.index(category), start] += size
        changes[categories.index(category), end] -= size
    live = changes.cumsum(axis=1)[:, :-1]
    columns = np.array_split(np.arange(rank.horizon), min(_COLUMNS, rank.horizon))
    tops = live[:, [column[live[:, column].sum(axis=0).argmax()] for column in columns]].cumsum(axis=0)
    limit = problem.memory_limit
    shows_limit = limit is not None and limit <= 4 * price.peak
    most = 1.06 * max(price.peak, 1, (limit or 0) * shows_limit)
    edges = np.linspace(0, WIDTH, len(columns) + 1).repeat(2)[1:-1]
    series = [
        Series(
            category,
            _points([0, *edges, WIDTH], [HEIGHT, *(HEIGHT * (1 - top.repeat(2) / most)), HEIGHT]),
            format_bytes(price.memory[category]),
        )
        for category, top in zip(categories, tops, strict=True)
    ]
    running: dict[int, Step] = {}
    for index in rank.steps.tolist():
        step, slot = schedule.program.steps[index], schedule.slots[index]
        if schedule.chunks[slot.ports[0]] == schedule.chunks[slot.ports[-1]]:
            running |= dict.fromkeys(rank.places(schedule.chunks[slot.ports[0]], step.phase, slot.point), step)
    starts = {running[point].phase: point for point in sorted(running, reverse=True)}
    marks = sorted((WIDTH * point / rank.horizon, str(phase)) for phase, point in starts.items())
    marks = [own for own, (after, _) in itertools.pairwise([*marks, (math.inf, "")]) if after - own[0] > _LABEL_WIDTH]
    levels = _levels(0, most, format_bytes, unit=1024 ** int(math.log(most, 1024)))
    chart = Chart(series, levels, marks, HEIGHT * (1 - (limit or 0) / most) if shows_limit else None)
    top = int(live.sum(axis=0).argmax())
    nearest = running.get(min(running, key=lambda point: (abs(point - top), -point), default=-1))
    where = (
        f"in the {nearest.phase} pass, at the {nearest.node.op} that makes {nearest.node.outputs[0]}" if nearest else ""
    )
    return chart, Peak(WIDTH * (top + 0.5) / rank.horizon, HEIGHT * (1 - price.peak / most), where, _largest(price))


def _largest(price: RankPrice) -> list[tuple[str, str, int, int]]:
    sizes: Counter[tuple[str, str]] = Counter()
    for name, category, size in price.at_peak:
        sizes[name, category] += size
    folded = fold((name, (category, size)) for (name, category), size in sizes.items())
    rows = [(name, category, count, count * size) for name, (category, size), count in folded]
    return sorted(rows, key=lambda row: -row[3])[:_MOST_TENSORS]


def rivals_chart(plan: Plan) -> tuple[Chart, list[Dot]] | None:
    """Cost across and memory up. A candidate that only has a bound has no memory, and lies in a strip below."""
    if not (plan.searched and plan.searched.rivals and plan.cost):
        return None
    show, limit = objective_format(plan.options.objective), plan.options.memory
    own = Rival("this plan", plan.cost, plan.peak_memory_bytes)
    rivals = [*(each for each in plan.searched.rivals if each.cost <= _FARTHEST * plan.cost), own]
    lowest, highest = (extreme(each.cost for each in rivals) for extreme in (min, max))
    lowest, highest = lowest - (margin := max(highest - lowest, plan.cost / 100) / 25), highest + margin
    fullest = max(each.peak_memory_bytes or 0 for each in rivals)
    shows_limit = limit is not None and limit <= 4 * fullest
    most = 1.1 * max(1, fullest, (limit or 0) * shows_limit)

    def dot(rival: Rival) -> Dot:
        x, peak = WIDTH * (rival.cost - lowest) / (highest - lowest), rival.peak_memory_bytes
        if peak is None:
            return Dot("bounded", x, HEIGHT + 9, f"{rival.name}: at least {show(rival.cost)}")
        kind = "best" if rival is own else "recipe" if rival.is_recipe else "planned"
        return Dot(kind, x, HEIGHT * (1 - peak / most), f"{rival.name}: {show(rival.cost)}, {format_bytes(peak)}")

    marks = [(WIDTH * (1 - y / HEIGHT), label) for y, label in _levels(lowest, highest, show)]
    levels = _levels(0, most, format_bytes, unit=1024 ** int(math.log(most, 1024)))
    return Chart([], levels, marks, HEIGHT * (1 - (limit or 0) / most) if shows_limit else None), list(map(dot, rivals))


def search_chart(plan: Plan) -> Chart:
    """Zoomed to where the search ends: early bounds are far too low to show."""
    history = [*plan.history, (plan.cost, plan.lower_bound or 0)]
    cost, show = plan.cost or 0, objective_format(plan.options.objective)
    highest = min(max(each or 0 for each, _ in history), 2 * cost)
    lowest = min(min(bound for _, bound in history if bound >= cost / 2 or bound == history[-1][1]), cost)
    margin = max(highest - lowest, cost / 100, 1e-12) / 12
    lowest, highest = max(0, lowest - margin), highest + margin

    def line(values: Iterable[float | None]) -> str:
        edges = np.linspace(0, WIDTH, len(history) + 1).repeat(2)[1:-1]
        pairs = [
            (x, value)
            for x, value in zip(edges, (each for value in values for each in (value, value)), strict=True)
            if value is not None
        ]
        return _points(
            [x for x, _ in pairs],
            [HEIGHT * min(1, max(0, (highest - value) / (highest - lowest))) for _, value in pairs],
        )

    series = [
        Series("cost", line(each for each, _ in history), show(cost)),
        Series("bound", line(bound for _, bound in history), show(plan.lower_bound or 0)),
    ]
    return Chart(series, _levels(lowest, highest, show), [(0, "each step is one improvement")])


def _points(xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _levels(lowest: float, highest: float, show: Callable[..., str], unit: float = 1) -> list[tuple[float, str]]:
    """The labels get as many digits as it takes to tell them apart."""
    rough = (highest - lowest) / unit / 5
    power = 10 ** math.floor(math.log10(rough))
    step = unit * power * next(each for each in (1, 2, 5, 10) if each * power >= rough)
    values = [step * count for count in range(math.ceil(lowest / step), math.floor(highest / step) + 1)]
    digits = next((each for each in range(2, 9) if len({show(value, each) for value in values}) == len(values)), 2)
    labelled = {show(value, digits): value for value in values}
    return [(HEIGHT * (highest - value) / (highest - lowest), label) for label, value in labelled.items()]
