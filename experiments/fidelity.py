"""Predicts published training runs with `shardsat.estimate`. It only turns a row's columns into a user's options.

Reads a CSV file with a row for each run, and writes `id, step_seconds, peak_memory_gib, fits, nearest` for each.
A blank cell means the product's default. Where no option says what a run did, `nearest` says what was priced instead.
A run that cannot be priced gets blanks. Both kinds of row are counted on standard error.
"""

import argparse
import csv
import functools
import itertools
import multiprocessing
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from published_runs import Model, Run, runs_in

import shardsat

COLUMNS = ("id", "step_seconds", "peak_memory_gib", "fits", "nearest")


@functools.lru_cache(maxsize=2)
def graph_of(model: Model) -> shardsat.Graph:
    return model.load()


def predict(run: Run) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
            plan = shardsat.estimate(graph_of(run.model), run.recipe, train=True, hardware=run.hardware, **run.options)
    except shardsat.InputError as error:
        return {"id": run.row["id"], "reason": str(error)}
    figures = plan.step_seconds, (plan.peak_memory_bytes or 0) / 2**30, int(bool(plan.fits))
    return dict(zip(COLUMNS, (run.row["id"], *figures, "; ".join(run.nearest)), strict=True))


def predict_all(runs: list[Run]) -> list[dict[str, Any]]:
    return list(map(predict, runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key of all hardware")
    args = parser.parse_args()
    changes = {key: float(value) for key, _, value in (each.partition("=") for each in args.set)}
    runs = runs_in(args.jobs, changes)
    by_model = defaultdict(list)
    for run in runs:
        by_model[run.model].append(run)
    with multiprocessing.Pool() as pool:
        found = pool.map(predict_all, sorted(by_model.values(), key=len, reverse=True), chunksize=1)
    predictions = {each["id"]: each for each in itertools.chain(*found)}
    with args.output.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(predictions[run.row["id"]] for run in runs)
    for what, count in Counter(each for run in runs for each in run.nearest).most_common():
        print(f"{count} runs: {what}", file=sys.stderr)
    for reason, count in Counter(each["reason"] for each in predictions.values() if "reason" in each).most_common():
        print(f"{count} runs were not priced: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
