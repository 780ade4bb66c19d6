"""What a speed-up is worth in pairs of published runs that differ only in it: as measured, and as we predict."""

import argparse
import csv
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Row = dict[str, str]

RESULTS = ("id", "group", "model", "step_seconds", "peak_memory_gib", "memory_kind", "assumed")
# The column, its value without the speed-up and those with it, and the columns that change along with it.
SPEED_UPS = {
    "8-bit products": ("precision", "bf16", ("fp8", "fp8-block", "mxfp8"), ("variant",)),
    "`tp_overlap`": ("overlap_tp", "0", ("1",), ()),
    "`zero-bubble`": ("schedule", "1f1b", ("zb-1p",), ()),
    "`zb-v`": ("schedule", "1f1b", ("zb-v",), ("virtual_stages",)),
    "`deepep`": ("dispatcher", "all-to-all", ("deepep", "hybridep"), ()),
    "`ep_overlap`": ("overlap_ep", "0", ("1",), ()),
}


def pairs(
    runs: list[Row], column: str, without: str, having: tuple[str, ...], along: tuple[str, ...]
) -> Iterator[tuple[Row, Row]]:
    alike = defaultdict(list)
    for run in runs:
        alike[tuple(value for key, value in run.items() if key not in (*RESULTS, column, *along))].append(run)
    for group in alike.values():
        yield from (
            each
            for each in itertools.permutations(group, 2)
            if each[0][column] == without and each[1][column] in having
        )


def read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["step_seconds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("predictions", type=Path, help="from fidelity.py")
    given = parser.parse_args()
    predicted = {row["id"]: float(row["step_seconds"]) for row in read(given.predictions)}
    runs = [run for run in read(given.runs) if run["id"] in predicted]
    print("| Speed-up | Model | Pairs | Measured | Predicted |\n|---|---|---|---|---|")
    for (name, speed_up), has_experts in itertools.product(SPEED_UPS.items(), (False, True)):
        if found := list(pairs([run for run in runs if bool(run["experts"]) == has_experts], *speed_up)):
            measured = [float(slow["step_seconds"]) / float(fast["step_seconds"]) for slow, fast in found]
            ours = [predicted[slow["id"]] / predicted[fast["id"]] for slow, fast in found]
            cells = (f"{statistics.median(each):.2f}x ({min(each):.2f}-{max(each):.2f})" for each in (measured, ours))
            print(f"| {name} | {'with experts' if has_experts else 'dense'} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
