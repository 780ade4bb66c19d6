"""How fast a plan is found: on large models and meshes, with ten times the layers, and on a first run."""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measuring import (
    JOB_COLUMNS,
    MEASURED_COLUMNS,
    TINY,
    Job,
    Measured,
    fresh,
    median,
    median_of,
    print_heading,
    run_plan,
)

JOBS = [
    Job(memory="40GiB", co_shard=False),
    Job(gap=0),
    *(Job(memory=f"{gib}GiB") for gib in (22, 17)),
    Job("llama3-70b", "dp=32,tp=8", "50GiB", batch=64),
    Job(mesh="4x4x8"),
    Job(mesh="4x4x8", memory="11GiB"),
    Job("llama3-405b", "16x16x8", "80GB", seq=2048),
    Job("llama3-405b", "16x16x8", "80GB", batch=256, seq=2048),
    Job("llama3-405b", "16x16x8", "80GB", batch=256),
    Job("llama3-70b", "8x8x8", "72GiB", batch=64),
]
# Each beside the same with ten times the layers.
SCALINGS = [(Job(), Job(layers=320)), (Job(memory="20GiB"), Job(memory="180GiB", layers=320))]
FIRST_RUN = Job(memory="20GiB")


def in_turns(repeats: int, *runs: Callable[[], Measured]) -> list[Measured]:
    """The median of each. They take turns, so that all meet the same changes in the machine's speed."""
    rounds = [[run() for run in runs] for _ in range(repeats)]
    return [median(each) for each in zip(*rounds, strict=True)]


def compare_with(checkout: Path, jobs: list[Job], repeats: int) -> None:
    def theirs(job: Job) -> Measured:
        sys.path.insert(0, str(checkout.resolve()))  # A fresh process inherits the path.
        try:
            return fresh(run_plan, job)
        finally:
            del sys.path[0]

    theirs(jobs[-1])  # It compiles its kernels.
    print_heading(
        [*JOB_COLUMNS, *MEASURED_COLUMNS, *(f"Its {each[0].lower()}{each[1:]}" for each in MEASURED_COLUMNS), "Time"]
    )
    for job in jobs:
        ours, other = in_turns(repeats, partial(fresh, run_plan, job), partial(theirs, job))
        print(f"| {job} | {ours} | {other} | {ours.seconds / other.seconds:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each job; the median time is shown")
    parser.add_argument("--quick", action="store_true", help="tiny jobs and no first run, to check that this works")
    parser.add_argument("--against", type=Path, help="another checkout, to time beside this one")
    args = parser.parse_args()
    jobs, scalings, repeats = (
        ([TINY], [(TINY, TINY._replace(layers=10))], 1) if args.quick else (JOBS, SCALINGS, args.repeats)
    )
    if args.against:
        compare_with(args.against, list(dict.fromkeys([*jobs, *itertools.chain(*scalings)])), repeats)
        return
    if not args.quick:
        warm = median_of(3, run_plan, FIRST_RUN)
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            cold = fresh(run_plan, FIRST_RUN)
        del os.environ["NUMBA_CACHE_DIR"]
        print(f"A first run takes {cold.seconds:.1f} s, and later ones {warm.seconds:.1f} s.")

    print_heading([*JOB_COLUMNS, *MEASURED_COLUMNS, "Seconds under peak costs", "Time"])
    for job in jobs:
        ours, peak = in_turns(
            repeats, partial(fresh, run_plan, job), partial(fresh, run_plan, job._replace(costs="peak"))
        )
        print(f"| {job} | {ours} | {peak.seconds:.1f} | {ours.seconds / peak.seconds:.2f}x |", flush=True)

    print_heading([*JOB_COLUMNS, *MEASURED_COLUMNS, "Time", "Memory"])
    for pair in scalings:
        short, long = (median_of(repeats, run_plan, job) for job in pair)
        print(f"| {pair[0]} | {short} | | |")
        print(f"| {pair[1]} | {long} | {long.seconds / short.seconds:.1f}x | {long.peak_mib / short.peak_mib:.1f}x |")


if __name__ == "__main__":
    main()
