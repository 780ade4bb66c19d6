"""A sweep as text, and as plots."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardsat.base.extras import require
from shardsat.base.files import FilePath, write_whole
from shardsat.base.units import format_bytes, format_seconds
from shardsat.pipeline.names import PLAIN
from shardsat.report.capacity import budget_lines
from shardsat.report.clusters import cluster_lines, draw_costs
from shardsat.report.tables import printable, table
from shardsat.report.text import format_gap, format_mfu, format_tokens, objective_format
from shardsat.tasks.sweep.points import Point
from shardsat.tasks.sweep.result import Sweep

_LEADERS_PER_LIMIT = 3
_GIB = 2**30


def describe_sweep(sweep: Sweep, full: bool = False) -> str:
    """The meshes by rank. Under all but the first memory limit only the leaders are listed, unless `full`."""
    if len(sweep.leaders) > 1:
        each_alone = (describe_sweep(_of_cluster(sweep, each), full) for each in sweep.leaders if full)
        return "\n\n".join(["\n".join(cluster_lines(sweep)), *each_alone])
    show, lines = objective_format(sweep.objective), [_title(sweep)]
    if (first := sweep.points[0]).cost is not None:
        lines.append(f"best mesh: {first.mesh}, at {show(first.cost)}")
        lines += budget_lines(sweep.best) if sweep.best else []
    else:
        lines.append("no mesh has a plan. `shardsat plan` on one of them says why.")
    for place, (limit, points) in enumerate(itertools.groupby(sweep.points, lambda point: point.memory)):
        rows: list[Sequence[str]] = [("mesh", "time", "MFU", "tokens/s", "sent", "memory", "gap", "status")]
        for point in list(points)[: None if full or not place else _LEADERS_PER_LIMIT]:
            if point.cost is None:
                remark = f"at least {show(point.lower_bound or 0)}" if point.status == "cut" else printable(point.note)
                rows.append((_shape(point), *[""] * 6, f"{point.status}: {remark}".removesuffix(": ")))
            else:
                sizes = (format_bytes(each or 0) for each in (point.bytes_sent, point.peak_memory_bytes))
                rows.append(
                    (
                        _shape(point),
                        format_seconds(point.step_seconds or 0),
                        format_mfu(point.mfu),
                        format_tokens(point.tokens_per_second),
                        *sizes,
                        format_gap(point.gap or 0),
                        point.status + _schedule(point),
                    )
                )
        lines += [
            "",
            "no memory limit" if limit is None else f"within {format_bytes(limit)}",
            *table(rows, right=range(1, 7)),
        ]
    return "\n".join(lines)


def _title(sweep: Sweep) -> str:
    kind = f" ({printable(name)})" if (name := sweep.points[0].hardware) and not sweep.best else ""
    return f"{printable(sweep.model)} on {sweep.devices} devices{kind}"


def _of_cluster(sweep: Sweep, member: Point) -> Sweep:
    own = [each for each in sweep.points if (each.devices, each.hardware) == (member.devices, member.hardware)]
    return replace(sweep, devices=member.devices or sweep.devices, points=own, best=None)


def _shape(point: Point) -> str:
    """A pipeline's axis alone has a name of its own."""
    axes = [part.partition("=") for part in point.mesh.split(",")]
    if not axes[-1][0].startswith("m"):  # A recipe's.
        return printable(point.mesh)
    pipeline = [f"{name}={size} " for name, _, size in axes[:1] if name != "m0"]
    return "".join(pipeline) + "x".join(size for _, _, size in axes[len(pipeline) :])


def _schedule(point: Point) -> str:
    counts = {"microbatches": point.microbatches, "chunks a rank": point.interleave}
    name = f", {point.schedule}" * (point.schedule not in (None, PLAIN))
    return "".join(f", {count} {what}" for what, count in counts.items() if (count or 1) > 1) + name


def plot_sweep(sweep: Sweep, folder: FilePath) -> list[Path]:
    """Writes `meshes.png`, the ranking under the first limit, and `pareto.png`, time against memory.

    With several clusters those are of the best, and `costs.png` has each one's time against its cost.
    """
    require("plots", "drawing a sweep", "matplotlib")
    from matplotlib.figure import Figure

    written, best = [], min(sweep.leaders, key=lambda each: math.inf if each.cost is None else each.cost)
    alone = _of_cluster(sweep, best) if len(sweep.leaders) > 1 else sweep
    plots = [("meshes", _draw_ranking, alone), ("pareto", _draw_frontier, alone)]
    for name, draw, shown in plots + [("costs", draw_costs, sweep)] * (alone is not sweep):
        figure, picture = Figure(figsize=(7, 4.5), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        axes.set_title(_title(shown), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, shown)
        figure.savefig(picture, format="png", dpi=130)
        written.append(Path(folder, f"{name}.png"))
        write_whole(written[-1], [picture.getvalue()])
    return written


def _draw_ranking(axes: Any, sweep: Sweep) -> None:
    points = [each for each in sweep.points if each.memory == sweep.points[0].memory]
    unit, label = (1e-3, "step time, ms") if sweep.objective == "time" else (_GIB, f"{sweep.objective}, GiB")
    lengths = [(each.cost or each.lower_bound or 0) / unit for each in points]
    bars = axes.barh(
        list(map(_shape, points)), lengths, color=["#c5ccd6" if each.cost is None else "#3b74d4" for each in points]
    )
    remarks = [
        f"{size:.4g}" if each.cost is not None else "at least this" if each.status == "cut" else each.status
        for each, size in zip(points, lengths, strict=True)
    ]
    axes.bar_label(bars, remarks, padding=3, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(label)


def _draw_frontier(axes: Any, sweep: Sweep) -> None:
    def coordinates(points: list[Point]) -> tuple[list[float], list[float]]:
        return [(each.peak_memory_bytes or 0) / _GIB for each in points], [
            (each.step_seconds or 0) * 1e3 for each in points
        ]

    frontier = sweep.frontier[::-1]
    slowest = 1.5 * max(coordinates(frontier)[1], default=0)
    others = [each for each in sweep.points if each.cost is not None and (each.step_seconds or 0) * 1e3 <= slowest]
    axes.scatter(*coordinates(others), color="#c5ccd6", label="other plans")
    axes.step(*coordinates(frontier), "o-", where="post", color="#3b74d4", label="best for its memory")
    for point, *place in zip(frontier, *coordinates(frontier), strict=True):
        axes.annotate(_shape(point), place, xytext=(4, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="peak memory per device, GiB", ylabel="step time, ms")
    axes.legend(frameon=False)
