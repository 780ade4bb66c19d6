"""Reading torchtitan's TOML, or the flags that override it."""

import re

from shardsat.base.errors import InputError
from shardsat.frameworks.given import Given, plain
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.torchtitan.keys import DEGREES, DTYPES, INTERLEAVED, SCHEDULES
from shardsat.pipeline.names import PLAIN

_REPLICAS, _SHARDS = (f"parallelism.data-parallel-{kind}-degree" for kind in ("replicate", "shard"))
MARKS = {_REPLICAS, _SHARDS, "training.local-batch-size", *(f"parallelism.{plain(each)}" for each in DEGREES.values())}
_CONVERTERS = {"float8": "fp8", "mx": "mxfp8"}
_OVERLAP = (
    "compile.enable-async-tensor-parallel",
    "parallelism.enable-async-tensor-parallel",
    "experimental.enable-async-tensor-parallel",
)
_HARMLESS = re.compile(
    r"(job|profiling|metrics|model|lr-scheduler|checkpoint|validation|comm|debug|dataloader)\.(?!converters).*"
    r"|optimizer\.(lr|eps|beta.|weight-decay)|training\.(max-norm|steps|dataset.*|seed|gc-.*|disable-cuda-graphs)"
    r"|(quantize|float8|mx)\..*|compile\..*|activation-checkpoint\.selective-ac-option|module|config"
    r"|nnodes|nproc-per-node|node-rank|master-.*|rdzv-.*|standalone|role|tee|local-ranks-filter"
)


def read(given: Given) -> RunningJob:
    job = RunningJob(
        "torchtitan", {key: given.number(f"parallelism.{plain(name)}") or 1 for key, name in DEGREES.items()}
    )
    job.seq, job.batch = given.number("training.seq-len"), _unless_open(given.number("training.global-batch-size", -1))
    dtype = given.text("training.mixed-precision-param") or DTYPES["bf16"]
    job.dtype = next((ours for ours, theirs in DTYPES.items() if theirs == dtype), None)
    job.options = {} if given.is_on("compile.enable", "training.compile") else {"kernels": "eager"}
    is_split = given.is_on("parallelism.enable-sequence-parallel", default=True)
    job.recipe["sp"] = is_split and job.recipe["tp"] > 1 and not given.is_on("parallelism.no-enable-sequence-parallel")
    job.recipe["tp_overlap"] = given.is_on(*_OVERLAP) and job.recipe["tp"] > 1
    job.recipe["cp_by"] = "keys" if job.recipe["cp"] > 1 else None
    for part in (_data, _pipeline, _precision, _recomputation):
        part(given, job)
    if (given.text("optimizer.name") or "adam").lower() not in ("adam", "adamw"):
        job.unmodelled.append("optimizer.name")
    job.unmodelled += given.unheeded(_HARMLESS)
    return job


def _unless_open(count: int | None) -> int | None:
    """-1 leaves it to the other settings."""
    return count if count and count > 0 else None


def _data(given: Given, job: RunningJob) -> None:
    tp, cp, pp = (job.recipe[key] for key in ("tp", "cp", "pp"))
    job.copies, shards = given.number(_REPLICAS) or 1, _unless_open(given.number(_SHARDS, -1))
    job.devices = job.copies * shards * tp * cp * pp if shards else given.devices
    reshards = given.text("parallelism.fsdp-reshard-after-forward") or "default"
    if shards == cp == 1:
        job.recipe["zero"] = 0
    elif pp > 1:
        job.recipe["zero"] = 3 if reshards == "always" else 1
    else:
        job.recipe["zero"] = 2 if reshards == "never" else 3
    job.recipe["micro_batch"] = given.number("training.local-batch-size")


def _pipeline(given: Given, job: RunningJob) -> None:
    size = given.number("parallelism.pipeline-parallel-microbatch-size") or 1
    schedule = given.text("parallelism.pipeline-parallel-schedule") or SCHEDULES[PLAIN]
    parts, local = given.all("parallelism.module-fqns-per-model-part"), job.recipe["micro_batch"]
    if job.recipe["pp"] == 1:
        return
    if local and local % size:
        raise InputError(f"torchtitan would reject this job: microbatches of {size} do not divide {local} sequences.")
    job.recipe["micro_batch"], job.microbatches = size, local and local // size
    if parts:
        job.recipe["stages"] = tuple(len(re.findall(r"layers\.\d", each)) for each in parts)
    else:
        job.recipe["interleave"] = 1 if schedule.lower() in ("1f1b", "gpipe") else 2
    known = {theirs.lower(): ours for ours, theirs in SCHEDULES.items() if ours != PLAIN}
    job.recipe["schedule"] = known.get(schedule.lower())
    if schedule.lower() not in (*known, PLAIN, INTERLEAVED.lower()):
        job.unmodelled.append(f"the schedule {schedule} (the price is for 1F1B)")


def _precision(given: Given, job: RunningJob) -> None:
    """Only its older releases name converters outside Python."""
    for name in re.findall(r"[\w.]+", " ".join(given.all("model.converters") or ())):
        if precision := _CONVERTERS.get(name.removeprefix("quantize.linear.")):
            job.options["precision"] = precision
        else:
            job.unmodelled.append(f"the converter {name}")


def _recomputation(given: Given, job: RunningJob) -> None:
    chosen = [name for name in given.names if name.startswith("activation-checkpoint:") and given.is_on(name)]
    mode = chosen[0].partition(":")[2] if chosen else given.text("activation-checkpoint.mode")
    job.recipe["recompute"] = "block" if mode == "full" else None
    if mode not in ("full", "none"):
        job.unmodelled.append(f"{mode or 'the default'} activation checkpointing (the price is for none)")
