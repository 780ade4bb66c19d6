"""How fast `plan --devices` proves its gap, beside the best recipe; and what chosen recomputation gains."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_heading

import shardsat

# Each a model, its devices, its batch and its sequence's length, and then further options.
JOBS = [
    ("llama3-8b", 64, 64, 8192),
    ("llama3-8b", 64, 64, 8192, "--layers", "320", "--memory", "720GiB"),
    ("llama3-8b", 64, 256, 4096),
    ("llama3-8b", 96, 192, 8192),
    ("llama3-70b", 512, 512, 8192),
    ("llama3-405b", 16384, 2048, 8192),
    ("mixtral-8x7b", 256, 256, 4096),
]
TINY = ("mlp", 4, 8, 512)


def row_of(model: str, devices: int, batch: int, seq: int, *flags: str) -> str:
    """The whole command, in a fresh process."""
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "plan.json"), time.monotonic()
        job = [model, "--train", "--devices", devices, "--batch", batch, "--seq", seq, *flags, "-o", path]
        process = subprocess.Popen(
            [sys.executable, "-m", "shardsat", "plan", *map(str, job)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - start, status
        plan = json.loads(path.read_text())
    searched, options = plan["searched"], plan["options"]
    cells = [
        " ".join([model, *flags]), devices, f"{batch} x {seq}", f"{searched['candidates']:,}",
        f"{plan['search_seconds']:.1f}", f"{seconds:.1f}",
        usage.ru_maxrss // 1024, f"{plan['gap']:.2%}", f"{plan['step_seconds']:.3f}",
        f"`{shardsat.Mesh(plan['mesh'])}`", options["microbatches"], options["interleave"],
        f"{searched['best_recipe']['step_seconds'] / plan['step_seconds']:.2f}x",
    ]  # fmt: skip
    return f"| {' | '.join(map(str, cells))} |"


def recomputation(layers: int) -> None:
    """Under a limit halfway between the peaks of `none` and `block`."""
    graph = shardsat.load_model("llama3-8b", train=True, layers=layers, batch=16, seq=8192)
    job = {"mesh": "dp=8", "train": True}
    peaks = [shardsat.plan(graph, **job, memory=None, recompute=each).peak_memory_bytes for each in ("none", "block")]
    print_heading(["Recompute", "Limit, GiB", "Seconds", "Step, ms", "Gap", "Against block"])
    plans = {
        each: shardsat.plan(graph, **job, memory=sum(peaks) // 2, recompute=each)
        for each in ("block", "selective", "auto")
    }
    for name, plan in plans.items():
        if plan.cost:
            against = plan.cost / plans["block"].cost - 1
            figures = f"{plan.search_seconds:.1f} | {plan.cost * 1e3:.2f} | {plan.gap:.2%} | {against:+.1%}"
            print(f"| `{name}` | {sum(peaks) / 2**31:.1f} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case, to see that the benchmark runs")
    is_quick = parser.parse_args().quick
    if not is_quick:
        row_of(*JOBS[0])  # It compiles the kernels.
    print_heading(
        ["Model", "Devices", "Batch", "Candidates", "Search, s", "Command, s", "Process, MiB", "Gap", "Step, s", "Mesh",
         "Microbatches", "Chunks", "Best recipe"]
    )  # fmt: skip
    for job in [TINY] if is_quick else JOBS:
        print(row_of(*job), flush=True)
    recomputation(2 if is_quick else 8)


if __name__ == "__main__":
    main()
