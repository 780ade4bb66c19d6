"""For published large runs: how much faster is the best plan than the recipe that was used, and which choice gains it?

Both are priced by the cost model. A gain is claimed only if it is larger than the model's error.
"""

import contextlib
import csv
import multiprocessing
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from published_runs import Run
from study import arguments, plot_bars, write_table

import shardsat

Row = dict[str, str]

LEAST_DEVICES = 256
MODELS_PER_SOURCE = 2
# A little above the error in docs/fidelity.md on a source that the constants were not fitted to.
TYPICAL_ERROR = 0.16
CHOICES = {
    "recomputation": ("recompute",),
    "sequence parallelism": ("sp",),
    "microbatches and chunks": ("micro_batch", "interleave", "schedule"),
    "ZeRO": ("zero",),
    "degrees": ("dp", "tp", "pp", "cp", "ep", "zero_group", "micro_batch", "interleave", "schedule", "stages", "cp_by"),
}


def largest_runs(rows: list[Row], least_devices: int) -> list[Row]:
    """Of each source, its largest models. Of each model, the fastest run on the most devices."""
    timed = [row for row in rows if row["outcome"] == "ok" and int(row["devices"]) >= least_devices]
    timed.sort(key=lambda row: (int(row["devices"]), int(row["global_batch"]) / float(row["step_seconds"])))
    by_model = {(row["source"], row["layers"], row["hidden"]): row for row in timed}
    ranked = sorted(by_model.values(), key=lambda row: -int(row["layers"]) * int(row["hidden"]) ** 2)
    sources = sorted({row["source"] for row in ranked})
    return [
        row for source in sources for row in [each for each in ranked if each["source"] == source][:MODELS_PER_SOURCE]
    ]


def study(row: Row) -> dict[str, Any]:
    warnings.simplefilter("ignore", shardsat.Notice)
    run = Run(defaultdict(str, row), Path(), {})
    graph, used, job = run.model.load(), run.recipe, {"train": True, "hardware": run.hardware, **run.options}
    priced = shardsat.estimate(graph, used, **job)
    # The run fitted, so its peak is allowed even where that is above the default limit.
    job["memory"] = max(priced.options.memory, priced.peak_memory_bytes)
    plan = shardsat.plan(graph, devices=used.devices, **job)
    # A search that runs out of time may not have come to the recipe that was used.
    best = min(plan.searched.best_recipe or priced, priced, key=lambda each: each.step_seconds)
    better, gains = shardsat.Recipe(best.recipe), {"layouts op by op": best.step_seconds / plan.step_seconds}
    for choice, keys in CHOICES.items():
        with contextlib.suppress(shardsat.InputError):
            changed = shardsat.Recipe(**vars(used) | {key: getattr(better, key) for key in keys})
            if changed != used and (found := shardsat.estimate(graph, changed, **job)).fits:
                gains[choice] = priced.step_seconds / found.step_seconds
    error, saved = priced.step_seconds / float(row["step_seconds"]) - 1, 1 - plan.step_seconds / priced.step_seconds
    largest = max(gains, key=gains.__getitem__)
    gain = 1 - 1 / gains[largest]
    return {
        "source": row["source"],
        "model": row["model"],
        "devices": used.devices,
        "measured, s": float(row["step_seconds"]),
        "priced, s": priced.step_seconds,
        "error, %": round(100 * error),
        "best recipe saves, %": round(100 * (1 - best.step_seconds / priced.step_seconds)),
        "plan saves, %": round(100 * saved),
        "gap, %": round(100 * plan.gap, 1),
        "largest single choice": f"{largest}, {gain:.0%}" if gain >= 0.005 else "none gains alone",
        "claimed": "yes" if saved > max(abs(error), TYPICAL_ERROR) else "no",
    }


def main() -> None:
    given = arguments(__doc__, runs="the published runs, as fidelity.py reads them, with their outcomes and times")
    with given.runs.open(newline="", encoding="utf-8-sig") as file:
        runs = largest_runs(list(csv.DictReader(file)), 1 if given.quick else LEAST_DEVICES)
    with multiprocessing.Pool(maxtasksperchild=1) as pool:
        rows = pool.map(study, runs[: 1 if given.quick else None], chunksize=1)
    write_table(given.out, "published_gains", rows)
    plot_bars(given.out, "published_gains", rows, ["model", "devices"], ["plan saves, %", "error, %"], "% of the step")


if __name__ == "__main__":
    main()
