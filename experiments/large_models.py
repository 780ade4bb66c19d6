"""How `plan --devices` does on today's largest models, from a config alone, beside the layout that was published."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from measuring import print_heading

import shardsat


class Job(NamedTuple):
    config: str | dict[str, Any]
    """The name of a file in the folder, or the config itself."""
    devices: int
    batch: int
    published: str | None = None
    """As a recipe, with the data-parallel degree that fills the devices."""
    hardware: str = "h100"


# The published layouts are from arXiv 2412.19437, 2507.20534 and Megatron-Bridge's performance archive.
# DualPipe on 16 ranks is DualPipeV on 8, twice.
OVERLAPPED = "ep_overlap,zero=1,micro_batch=1,recompute=selective"
JOBS = [
    Job("deepseek-v3", 2048, 15360, f"pp=8,dp=256,ep=64,schedule=dualpipe-v,dispatcher=deepep,{OVERLAPPED}", "h200"),
    Job("kimi-k2", 2048, 16384, f"pp=16,dp=128,ep=16,interleave=2,{OVERLAPPED}", "h200"),
    Job("qwen3-235b-a22b", 512, 4096, "pp=8,dp=32,tp=2,sp,ep=32,etp=1,zero=1,micro_batch=1,interleave=4"),
    Job("gpt-oss-120b", 64, 512, "pp=4,dp=16,ep=8,zero=1,micro_batch=1,recompute=selective"),
    Job({"model_type": "qwen3_next"}, 256, 1024),
]
TINY = Job({"model_type": "llama", "num_hidden_layers": 2}, 4, 4, "dp=4,zero=1")
SEQ = 4096


class Run(NamedTuple):
    status: int
    seconds: float
    peak_mib: int


def command(cache: Path, *words: object) -> Run:
    """In a fresh process."""
    start, env = time.monotonic(), os.environ | {"SHARDSAT_CACHE": str(cache)}
    process = subprocess.Popen([sys.executable, "-m", "shardsat", *map(str, words)], stdout=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Run(process.returncode, time.monotonic() - start, usage.ru_maxrss // 1024)


def row_of(job: Job, configs: Path, folder: Path) -> list[object]:
    """The plan's run finds the cache of imports empty, and the estimate's finds it filled."""
    if isinstance(job.config, str):
        shutil.copy(configs / f"{job.config}.json", folder / "config.json")
    else:
        (folder / "config.json").write_text(json.dumps(job.config))
    sizes = [folder, "--train", "--hardware", job.hardware, "--batch", job.batch, "--seq", SEQ, "-o"]
    cache, planned, priced = (folder / name for name in ("cache", "plan.json", "published.json"))
    run = command(cache, "plan", *sizes, planned, "--devices", job.devices, "--gap", "2%")
    name = job.config if isinstance(job.config, str) else job.config["model_type"]
    cells: list[object] = [name, f"{job.devices} {job.hardware}", job.batch, f"{run.seconds:.0f}", run.peak_mib]
    if run.status:
        return [*cells, "no plan", *["-"] * 6]
    plan = json.loads(planned.read_text())
    cells += [f"{plan['gap']:.2%}", f"{plan['step_seconds']:.2f}", f"`{shardsat.Mesh(plan['mesh'])}`"]
    cells += [plan["options"]["microbatches"], "no" if command(cache, "verify", planned).status else "yes"]
    if job.published is None:
        return [*cells, "-", "-"]
    estimated = command(cache, "estimate", *sizes, priced, "--recipe", job.published)
    ratio = json.loads(priced.read_text())["step_seconds"] / plan["step_seconds"]
    return [*cells, f"{ratio:.2f}x{', does not fit' * bool(estimated.status)}", f"{estimated.seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder with deepseek-v3.json, kimi-k2.json and so on")
    parser.add_argument("--quick", action="store_true", help="one small case, to see that the benchmark runs")
    arguments = parser.parse_args()
    print_heading(
        ["Model", "Devices", "Batch", "Command, s", "Process, MiB", "Gap", "Step, s", "Mesh", "Microbatches",
         "Verifies", "Published", "Its estimate, s"]
    )  # fmt: skip
    for job in [TINY] if arguments.quick else JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(map(str, row_of(job, arguments.configs, Path(folder))))} |", flush=True)


if __name__ == "__main__":
    main()
