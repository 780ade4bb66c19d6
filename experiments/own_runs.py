"""What one measured run is worth: `calibrate` on a run of a published sweep, and the error on the sweep's other runs.

It also gives the error of the ratio of two runs that differ in one setting, below which `advise` claims no gain.
"""

import argparse
import functools
import itertools
import multiprocessing
import statistics
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fidelity import graph_of
from measuring import print_heading
from published_runs import Run, runs_in

import shardsat
from shardsat.tasks.calibrate.runs import Repricer

LEAST_RUNS = 4
RESULTS = {"id", "step_seconds", "peak_memory_gib", "assumed", "memory_kind"}
# The columns that change together when a user changes one setting.
SETTINGS = (
    {"micro_batch"}, {"tp", "dp", "sequence_parallel"}, {"pp", "dp", "virtual_stages", "schedule"}, {"cp", "dp"},
    {"zero", "zero_group"}, {"recompute"}, {"precision"}, {"overlap_tp"},
)  # fmt: skip


class Priced(NamedTuple):
    run: Run
    plan: shardsat.Plan
    measured: float


class Errors(NamedTuple):
    """Of a sweep: the medians before and after calibrating, and the error of each pair's ratio."""

    source: str
    before: float
    after: float
    of_ratios: list[float]


def priced(run: Run) -> Priced | None:
    try:
        plan = shardsat.estimate(graph_of(run.model), run.recipe, train=True, hardware=run.hardware, **run.options)
    except shardsat.InputError:
        return None
    return Priced(run, plan, float(run.row["step_seconds"]))


def differ_in_one_setting(one: Run, other: Run) -> bool:
    changed = {key for key, value in one.row.items() if value != other.row[key]} - RESULTS
    return bool(changed) and any(changed <= each for each in SETTINGS)


def errors_of(sweep: list[Run], tries: int) -> Errors | None:
    warnings.simplefilter("ignore", shardsat.Notice)
    runs = list(filter(None, map(priced, sweep)))
    if len(runs) < LEAST_RUNS:
        return None
    jobs, after = [Repricer(each.plan, each.plan.hardware) for each in runs], []
    for own in {(2 * step + 1) * len(runs) // (2 * tries) for step in range(tries)}:
        hardware = shardsat.calibrate(plan=runs[own].plan, step_seconds=runs[own].measured).hardware
        after += [abs(jobs[at].seconds(hardware) / each.measured - 1) for at, each in enumerate(runs) if at != own]
    shares = [each.plan.step_seconds / each.measured for each in runs]
    of_ratios = [
        abs(shares[one] / shares[other] - 1)
        for one, other in itertools.combinations(range(len(runs)), 2)
        if differ_in_one_setting(runs[one].run, runs[other].run)
    ]
    before = statistics.median(abs(each - 1) for each in shares)
    return Errors(sweep[0].row["source"], before, statistics.median(after), of_ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="as fidelity.py reads them")
    parser.add_argument("--tries", type=int, default=3, help="runs of each sweep to calibrate on, evenly spaced")
    args = parser.parse_args()
    sweeps = defaultdict(list)
    for run in itertools.chain(*map(runs_in, args.tables)):
        if run.row["outcome"] == "ok" and run.row["step_seconds"] and run.row["group"]:
            sweeps[run.row["source"], run.row["group"]].append(run)
    with multiprocessing.Pool() as pool:
        large = [each for each in sweeps.values() if len(each) >= LEAST_RUNS]
        found = list(filter(None, pool.map(functools.partial(errors_of, tries=args.tries), large, chunksize=1)))
    print_heading(["Source", "Sweeps", "Error", "Calibrated on one run", "Pairs", "Error of their ratio"])
    for source in (*dict.fromkeys(each.source for each in found), "all"):
        own = [each for each in found if source in (each.source, "all")]
        ratios = [error for each in own for error in each.of_ratios]
        before, after = (statistics.median(getattr(each, key) for each in own) for key in ("before", "after"))
        ratio = f"{statistics.median(ratios):.1%}" if ratios else ""
        print(f"| {source} | {len(own)} | {before:.1%} | {after:.1%} | {len(ratios)} | {ratio} |")


if __name__ == "__main__":
    main()
