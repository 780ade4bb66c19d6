"""Plots the predictions of fidelity.py against the measured step times and peaks, with a colour for each source."""

import argparse
import csv
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, str]
BAND = 0.2


def rows_of(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def scatter(axes: Axes, pairs: list[tuple[Row, Row]], column: str, sources: list[str], what: str) -> None:
    values = [float(row[column]) for pair in pairs for row in pair]
    low, high = min(values, default=1) / 1.3, max(values, default=1) * 1.3
    ends = [low, high]
    axes.fill_between(ends, [(1 - BAND) * end for end in ends], [(1 + BAND) * end for end in ends], color="0.92")
    axes.plot(ends, ends, color="0.4", linewidth=0.7)
    for index, source in enumerate(sources):
        points = [(float(run[column]), float(ours[column])) for run, ours in pairs if run["source"] == source]
        if points:
            label = f"{source} ({len(points)})"
            axes.scatter(*zip(*points, strict=True), s=14, color=f"C{index}", alpha=0.7, linewidths=0, label=label)
    scale = "log" if high > 20 * low else "linear"
    axes.set(xscale=scale, yscale=scale, xlim=ends, ylim=ends, xlabel=f"measured {what}", ylabel=f"predicted {what}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the runs, with their sources and results")
    parser.add_argument("predictions", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    predicted = {row["id"]: row for row in rows_of(args.predictions) if row["step_seconds"]}
    timed = [
        (run, predicted[run["id"]]) for run in rows_of(args.runs) if run["id"] in predicted and run["step_seconds"]
    ]
    weighed = [pair for pair in timed if pair[0]["memory_kind"] == "allocated"]
    sources = sorted({run["source"] for run, _ in timed})
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    scatter(left, timed, "step_seconds", sources, "step, s")
    scatter(right, weighed, "peak_memory_gib", sources, "peak, GiB")
    figure.suptitle(f"Published training runs. The grey band is {BAND:.0%} either way.", fontsize=10)
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
