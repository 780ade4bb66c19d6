"""What the studies share: their arguments, and how they write a table and a plot."""

import argparse
import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def arguments(description: str | None, optional: Mapping[str, str] = {}, **paths: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few small cases, to see that the study runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the tables and plots")
    for name, meaning in {**paths, **optional}.items():
        parser.add_argument(f"--{name}", type=Path, required=name in paths, help=meaning)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    return given


def write_table(folder: Path, name: str, rows: Sequence[dict[str, Any]]) -> None:
    """As CSV in the folder, and as Markdown on standard output."""
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def plot_bars(
    folder: Path, name: str, rows: Sequence[dict[str, Any]], labels: Sequence[str], columns: Sequence[str], unit: str
) -> None:
    """A group of bars for each row."""
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows) * max(1.4, len(columns))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(columns)
    for index, column in enumerate(columns):
        places = [at + (index + 0.5) * height - 0.4 for at in range(len(rows))]
        bars = axes.barh(places, [row[column] or 0 for row in rows], height, label=column)
        axes.bar_label(bars, [_cell(row[column]) for row in rows], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [", ".join(_cell(row[label]) for label in labels) for row in rows])
    axes.set_xlabel(unit)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(folder / f"{name}.png", dpi=120)
