"""How fast the search is: Llama-3-8B's training step under limits that bind, and a race against HiGHS.

Every measurement runs in a fresh process, so each includes loading the compiled kernels and has its own peak memory.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shardsat

GAP = 0.001
FORBIDDEN = 10**18


class Job(NamedTuple):
    model: str = "llama3-8b"
    mesh: str = "dp=8,tp=8"
    memory: str | None = None
    co_shard: bool = True
    batch: int = 32
    layers: int | None = None

    def __str__(self) -> str:
        model = self.model + (f", {self.layers} layers" if self.layers else "")
        return f"{model} | {self.mesh} | {self.batch} | {'on' if self.co_shard else 'off'} | {self.memory or 'none'}"


class Measured(NamedTuple):
    seconds: float
    cost: float | None
    gap: float | None
    peak_mib: int


JOBS = [
    Job(memory="40GiB", co_shard=False),
    Job(),
    *(Job(memory=f"{gib}GiB") for gib in (22, 20, 18, 17)),
    Job("llama3-70b", "dp=32,tp=8", "50GiB", batch=64),
    Job("llama3-405b", "dp=128,tp=8", "141GB", co_shard=False, batch=256),
    Job(mesh="4x4x8", memory="11GiB"),
]
RACES = [Job(layers=2), Job(mesh="tp=8", batch=8), Job()]
QUICK = Job("mlp", "2x2")


def run_shardsat(job: Job, dump: Path | None = None) -> Measured:
    graph = shardsat.load_model(job.model, train=True, batch=job.batch, seq=4096, layers=job.layers)
    options: dict[str, Any] = {"memory": job.memory, "co_shard": job.co_shard, "gap": GAP, "dump_network": dump}
    plan = shardsat.plan(graph, job.mesh, train=True, **options)
    return Measured(plan.search_seconds, plan.cost, plan.gap, _peak_mib())


def run_highs(dump: Path, cutoff: float) -> Measured:
    """The pair ILP: a variable for each choice and each allowed pair. Only the solve is timed."""
    import highspy

    problem = json.loads(dump.read_text())["problem"]
    costs = [np.array(each, dtype=float) for each in problem["nodes"]["costs"]]
    starts = np.cumsum([0, *map(len, costs)])
    choice_count = column_count = int(starts[-1])
    rows = [(np.arange(start, end), np.ones(end - start)) for start, end in itertools.pairwise(starts)]
    for (first, second), cells in zip(problem["edges"]["nodes"], problem["edges"]["costs"], strict=True):
        table = np.array(cells, dtype=float).reshape(len(costs[first]), -1)
        allowed = table < FORBIDDEN
        columns = column_count + np.cumsum(allowed).reshape(table.shape) - 1
        column_count += int(allowed.sum())
        costs.append(table[allowed])
        for node, lines, kept in ((first, columns, allowed), (second, columns.T, allowed.T)):
            for choice, (line, mask) in enumerate(zip(lines, kept, strict=True)):
                rows.append((np.append(line[mask], starts[node] + choice), np.append(np.ones(mask.sum()), -1)))

    solver = highspy.Highs()
    for option, value in {"output_flag": False, "mip_rel_gap": GAP, "time_limit": float(cutoff)}.items():
        solver.setOptionValue(option, value)
    solver.addVars(column_count, np.zeros(column_count), np.ones(column_count))
    # In microseconds, to keep the coefficients in the range that an LP solver likes.
    solver.changeColsCost(column_count, np.arange(column_count), np.concatenate(costs) / 1e3)
    solver.changeColsIntegrality(choice_count, np.arange(choice_count), np.ones(choice_count, dtype=np.uint8))
    totals = (np.arange(len(rows)) < len(starts) - 1).astype(float)
    indices, values = (np.concatenate(part) for part in zip(*rows, strict=True))
    row_starts = np.cumsum([0, *(len(row) for row, _ in rows[:-1])])
    solver.addRows(len(rows), totals, totals, len(indices), row_starts, indices, values)
    start = time.monotonic()
    solver.run()
    seconds, info = time.monotonic() - start, solver.getInfo()
    found = np.isfinite(info.objective_function_value) and np.isfinite(info.mip_gap)
    return Measured(
        seconds, *((info.objective_function_value / 1e6, info.mip_gap) if found else (None, None)), _peak_mib()
    )


def _peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def fresh(function: Any, *args: Any) -> Measured:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measured: Measured = pool.submit(function, *args).result()
    return measured


def median_of(job: Job, repeats: int) -> Measured:
    runs = [fresh(run_shardsat, job) for _ in range(repeats)]
    return runs[0]._replace(seconds=statistics.median(run.seconds for run in runs))


def cells(measured: Measured) -> str:
    result = "no plan | -" if measured.cost is None else f"{measured.cost * 1e3:.2f} | {100 * (measured.gap or 0):.3f}%"
    return f"{measured.seconds:.1f} | {result} | {measured.peak_mib}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="runs of each job; the median time is shown")
    parser.add_argument("--cutoff", type=float, default=120, help="seconds for HiGHS; 0 skips the race")
    parser.add_argument("--quick", action="store_true", help="one tiny job, to check that this script works")
    args = parser.parse_args()
    jobs, races, repeats = ([QUICK], [QUICK], 1) if args.quick else (JOBS, RACES, args.repeats)
    fresh(run_shardsat, Job(memory="5GiB", layers=2))  # Compiles the kernels, if they are not cached yet.

    heading = "| Model | Mesh | Batch | Co-shard | Limit | Search, s | Step, ms | Gap | Process, MiB |"
    print(heading, "|---" * 9 + "|", sep="\n")
    for job in jobs:
        print(f"| {job} | {cells(median_of(job, repeats))} |", flush=True)
    if not args.cutoff:
        return
    print(f"\n{heading} HiGHS, s | Step, ms | Gap | Process, MiB | Ratio |", "|---" * 14 + "|", sep="\n")
    for job in races:
        with tempfile.TemporaryDirectory() as folder:
            dump = Path(folder, "network.json")
            fresh(run_shardsat, job, dump)
            ours, theirs = median_of(job, repeats), fresh(run_highs, dump, args.cutoff)
        finished = theirs.gap is not None and theirs.gap <= GAP
        ratio = f"{'' if finished else 'over '}{theirs.seconds / ours.seconds:.0f}x"
        print(f"| {job} | {cells(ours)} | {cells(theirs)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
