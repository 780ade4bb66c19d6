"""Jobs off the ordinary path: many axes, long sequences, wide ops, many pins and tight limits.

Each runs once, in a fresh process with 6 GB of address space.
"""

import argparse
import resource
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from measuring import Measured, fresh, print_heading

import shardsat

ADDRESS_SPACE = 6 * 10**9


class HardJob(NamedTuple):
    """A training step with Adam on the `h100` preset, by default with `--co-shard`."""

    title: str
    graph: Callable[[], shardsat.Graph]
    mesh: str
    time_limit: float
    options: Mapping[str, Any] = {}


def model(name: str = "llama3-8b", **sizes: Any) -> Callable[[], shardsat.Graph]:
    return partial(shardsat.load_model, name, train=True, **sizes)


def concatenated(count: int) -> shardsat.Graph:
    graph = shardsat.Graph()
    x = graph.input("x", [4096, 1024])
    products = [graph.op("matmul", x, graph.parameter(f"w{each}", [1024, 64])) for each in range(count)]
    graph.output(graph.op("concat", *products, axis=1))
    return graph


def residual_blocks(count: int) -> shardsat.Graph:
    graph = shardsat.Graph()
    x = graph.input("x", [512, 1024])
    for block in range(count):
        x = graph.op("add", x, graph.op("relu", graph.op("matmul", x, graph.parameter(f"w{block}", [1024, 1024]))))
    graph.output(x)
    return graph


def tensor_parallel_pins(layers: int) -> dict[str, str]:
    layouts = dict.fromkeys(("q", "k", "v", "gate", "up"), "[tp, -]") | dict.fromkeys(("o", "down"), "[-, tp]")
    return {f"*.{at}.*.{name}_proj.weight": layout for at in range(layers) for name, layout in layouts.items()}


BATCH = {"batch": 32, "seq": 4096}
JOBS = [
    HardJob(
        "llama3-405b, 128 x 131072, `--recompute block`",
        model("llama3-405b", batch=128, seq=131072),
        "dp=128,cp=16,tp=8",
        30,
        {"recompute": "block", "gap": 0.01},
    ),
    HardJob("gpt2, 2 layers", model("gpt2", layers=2), "2x2x2x2", 40, {"gap": 0.01}),
    HardJob("gpt2, 2 layers", model("gpt2", layers=2), "2x2x2x2x2", 5),
    HardJob("2,000 matmuls into one concat", partial(concatenated, 2000), "4x4", 10),
    HardJob(
        "llama3-8b, 320 layers, 2,240 glob pins",
        model(layers=320),
        "dp=8,tp=8",
        5,
        {"pins": tensor_parallel_pins(320), "memory": None},
    ),
    HardJob("llama3-8b, 2 layers, 2.85GiB", model(layers=2, **BATCH), "8x8", 10, {"memory": "2.85GiB"}),
    HardJob("llama3-8b, 1 layer, 2.13GiB", model(layers=1, **BATCH), "4x4x4", 10, {"memory": "2.13GiB"}),
    HardJob("llama3-8b, `--objective bytes`", model(**BATCH), "8x8", 10, {"objective": "bytes"}),
    HardJob("llama3-8b, 64 x 8192", model(batch=64, seq=8192), "8x8", 10),
    HardJob("llama3-8b, 64 x 8192, 34GiB", model(batch=64, seq=8192), "8x8", 10, {"memory": "34GiB"}),
    HardJob("1,000 residual blocks, 3.1GB", partial(residual_blocks, 1000), "2x4", 20, {"memory": "3.1GB"}),
    HardJob(
        "the same, 5GB, `--costs peak`, no co-shard",
        partial(residual_blocks, 1000),
        "2x4",
        20,
        {"memory": "5GB", "costs": "peak", "co_shard": False},
    ),
]
QUICK = [HardJob("40 matmuls into one concat", partial(concatenated, 40), "2x2", 60)]


def run(job: HardJob) -> Measured:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    warnings.simplefilter("ignore", shardsat.Notice)
    options = {"train": True, "co_shard": True, "time_limit": job.time_limit, **job.options}
    plan = shardsat.plan(job.graph(), job.mesh, **options)
    return Measured(plan.search_seconds, plan.cost, plan.lower_bound, status=plan.status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="the jobs to run, counted from 1; default: all")
    parser.add_argument("--quick", action="store_true", help="one tiny job, to check that this script works")
    args = parser.parse_args()
    print_heading(["Job", "Mesh", "Time limit, s", "Seconds", "Gap", "Process, MiB"])
    for job in QUICK if args.quick else [JOBS[row - 1] for row in args.rows] or JOBS:
        found = fresh(run, job)
        gap = found.status if found.gap is None or found.status == "optimal" else f"{found.gap:.2%}"
        print(f"| {job.title} | {job.mesh} | {job.time_limit} | {found.seconds:.1f} | {gap} | {found.peak_mib} |")


if __name__ == "__main__":
    main()
