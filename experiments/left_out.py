"""Judges each fitted constant with each source left out in turn: it is fitted to the others, and tried on that one.

A constant may keep its value, or be scaled by one of two factors on all hardware. Each source gives a sample of runs.
"""

import argparse
import csv
import dataclasses
import multiprocessing
import random
import statistics
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from published_runs import Run

import shardsat

FACTORS = {
    "sustained_share": (0.94, 1.06),
    "host_latency": (0.6, 1.5),
    "step_latency": (0.5, 2.0),
    "peer_latency": (0.3, 3.0),
}
Change = tuple[str, float]
UNCHANGED: Change = ("sustained_share", 1.0)


def cannot_matter(run: Run, key: str) -> bool:
    in_one_node = run.recipe.devices <= run.hardware.devices_per_node
    return {
        "host_latency": run.options["cuda_graphs"] or not run.hardware.host_latency,
        "step_latency": in_one_node,
        "peer_latency": in_one_node or run.recipe.ep == 1,
    }.get(key, False)


def errors(run: Run) -> dict[Change, float]:
    warnings.simplefilter("ignore", shardsat.Notice)
    graph, found = run.model.load(), {}
    for key, factor in (UNCHANGED, *((key, each) for key, factors in FACTORS.items() for each in factors)):
        if cannot_matter(run, key):
            found[key, factor] = found[UNCHANGED]
            continue
        hardware = dataclasses.replace(run.hardware, **{key: min(1, getattr(run.hardware, key) * factor)})
        plan = shardsat.estimate(graph, run.recipe, train=True, hardware=hardware, **run.options)
        found[key, factor] = abs(plan.step_seconds / float(run.row["step_seconds"]) - 1)
    return found


def samples(tables: list[Path], size: int) -> dict[str, list[Run]]:
    by_source = defaultdict(list)
    for table in tables:
        with table.open(newline="", encoding="utf-8-sig") as file:
            for row in (each for each in csv.DictReader(file) if each["step_seconds"]):
                by_source[row["source"]].append(Run(defaultdict(str, row), table.parent / "models", {}))
    return {source: random.Random(0).sample(runs, min(size, len(runs))) for source, runs in by_source.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=5, help="how many of each source")
    given = parser.parse_args()
    with multiprocessing.Pool() as pool:
        pending = {name: pool.map_async(errors, runs, 1) for name, runs in samples(given.tables, given.runs).items()}
        by_source = [each.get() for each in pending.values()]
    medians = [{change: statistics.median(each[change] for each in own) for change in own[0]} for own in by_source]
    print("| Constant | Error by factor | Factors chosen | Error on the source left out |\n|---|---|---|---|")
    for key, (low, high) in FACTORS.items():
        tried = [(key, low), UNCHANGED, (key, high)]
        totals = {change: sum(each[change] for each in medians) for change in tried}
        chosen = [min(tried, key=lambda change: totals[change] - own[change]) for own in medians]
        held_out = statistics.mean(own[change] for own, change in zip(medians, chosen, strict=True))
        by_factor = ", ".join(f"{change[1]:g}: {total / len(medians):.1%}" for change, total in totals.items())
        counts = ", ".join(f"{factor:g} for {count}" for (_, factor), count in Counter(chosen).most_common())
        print(f"| `{key}` | {by_factor} | {counts} | {held_out:.1%} |")


if __name__ == "__main__":
    main()
