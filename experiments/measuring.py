"""One measurement in a fresh process, which loads its own libraries and has its own peak memory. Linux only."""

import multiprocessing
import re
import statistics
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import shardsat

GAP = 0.001


class Job(NamedTuple):
    """A training step with Adam on the `h100` preset."""

    model: str = "llama3-8b"
    mesh: str = "dp=8,tp=8"
    memory: str | None = None
    co_shard: bool = True
    batch: int = 32
    seq: int = 4096
    layers: int | None = None
    gap: float = GAP
    costs: str = "measured"
    overlap: float | None = None

    def __str__(self) -> str:
        notes = [f"{self.layers} layers"] * bool(self.layers) + ["no co-shard"] * (not self.co_shard)
        model = ", ".join([self.model, *notes, *["`--gap 0`"] * (not self.gap)])
        return f"{model} | {self.mesh} | {self.batch} x {self.seq} | {self.memory or 'none'}"

    def graph(self) -> shardsat.Graph:
        return shardsat.load_model(self.model, train=True, batch=self.batch, seq=self.seq, layers=self.layers)

    def options(self) -> dict[str, Any]:
        names = ("memory", "co_shard", "gap", "costs", "overlap")
        return {"train": True} | {name: getattr(self, name) for name in names}


TINY = Job("mlp", "2x2", seq=512)
JOB_COLUMNS = ("Model", "Mesh", "Batch", "Limit")


class Measured(NamedTuple):
    seconds: float
    cost: float | None = None
    bound: float | None = None
    peak_mib: int = 0
    status: str = ""

    @property
    def gap(self) -> float | None:
        return None if not self.cost or self.bound is None else max(0.0, 1 - self.bound / self.cost)

    def __str__(self) -> str:
        result = "none | -" if self.gap is None or not self.cost else f"{self.cost / 1e6:.2f} | {self.gap:.3%}"
        return f"{self.seconds:.3g} | {result} | {self.peak_mib}"


MEASURED_COLUMNS = ("Seconds", "Step, ms", "Gap", "Process, MiB")


def run_plan(job: Job) -> Measured:
    plan = shardsat.plan(job.graph(), job.mesh, **job.options())
    return Measured(plan.search_seconds, plan.cost and plan.cost * 1e9, plan.lower_bound and plan.lower_bound * 1e9)


def fresh(function: Callable[..., Measured], *args: Any, patience: float | None = None) -> Measured:
    """A function that overruns `patience` is killed, and counts as having found nothing."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, function, args))
    process.start()
    theirs.close()
    try:
        measured: Measured = ours.recv() if ours.poll(patience) else Measured(patience or 0)
        return measured._replace(peak_mib=peak_mib(process.pid))
    finally:
        process.kill()
        process.join()


def median_of(repeats: int, function: Callable[..., Measured], *args: Any) -> Measured:
    return median([fresh(function, *args) for _ in range(repeats)])


def median(runs: Sequence[Measured]) -> Measured:
    return runs[0]._replace(seconds=statistics.median(run.seconds for run in runs))


def peak_mib(pid: int | None) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def print_heading(columns: Sequence[str]) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def _answer(pipe: Connection, function: Callable[..., Measured], args: tuple[Any, ...]) -> None:
    pipe.send(function(*args))
    pipe.recv()  # Stay alive, so that the peak can be read.
