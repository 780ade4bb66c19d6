"""Reading a DeepSpeed config."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardsat.base.errors import InputError, located, whole_number
from shardsat.base.units import parse_count
from shardsat.frameworks.job import RunningJob

_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "f16"}
# Settings that change no step's price, and the sizes of buffers, which the price takes to be well chosen.
_HARMLESS = re.compile(
    r"(shardsat|scheduler|fp16|bf16|bfloat16|optimizer\.params|tensorboard|wandb|csv_monitor|comet|checkpoint"
    r"|flops_profiler|comms_logger)\..*|gradient_clipping|steps_per_print|wall_clock_breakdown|dump_state"
    r"|zero_allow_untested_optimizer|zero_force_ds_cpu_optimizer|prescale_gradients|gradient_predivide_factor"
    r"|zero_optimization\.(.*bucket_size|contiguous_gradients|reduce_scatter|allgather_partitions|sub_group_size"
    r"|round_robin_gradients|stage3_(param_persistence_threshold|gather_.*)|offload_\w+\.(?!device).*)"
)


def read_config(config: Mapping[str, Any]) -> RunningJob:
    if config.keys().isdisjoint((*_BATCH, "zero_optimization")):
        raise InputError("it is JSON, and has neither train_batch_size nor zero_optimization. Give a DeepSpeed config.")
    left = dict(_flattened(config, ""))

    def count(key: str, least: int = 1) -> int | None:
        """transformers fills in "auto" from its own arguments."""
        if (value := left.pop(key, None)) in (None, "auto"):
            return None
        with located(key):
            return whole_number(parse_count(value) if isinstance(value, str) else value, "it", least)

    batch, micro_batch, steps = map(count, _BATCH)
    zero = count("zero_optimization.stage", 0) or int(left.pop("zero_optimization", None) is True)
    tp, cp = count("tensor_parallel.autotp_size", 0) or 1, count("sequence_parallel_size") or 1
    recipe = {"zero": zero, "tp": tp, "cp": cp, "ep": count("expert_parallel.autoep_size"), "whole_vocab": tp > 1}
    recipe |= {"recompute": "block" if left.get("shardsat.gradient_checkpointing") else None}  # type: ignore[dict-item]
    job = RunningJob(recipe | {"micro_batch": micro_batch}, count("shardsat.devices"), batch, count("shardsat.seq"))
    if batch and micro_batch and steps:
        if batch % (micro_batch * steps):
            raise InputError(f"{_BATCH[0]} is {batch}, which is no multiple of {micro_batch} x {steps}. Correct one.")
        # Under tensor parallelism, the batch counts either all devices or only the replicas.
        if (counted := batch // micro_batch // steps) % tp or tp == 1:
            job.devices = counted * tp * cp
        else:
            job.batch = None
    job.microbatches = steps
    job.dtype = next((ours for key, ours in _DTYPES.items() if left.get(f"{key}.enabled") is True), None)
    if left.pop("zero_optimization.overlap_comm", zero == 3) is False:
        job.options["overlap"] = 0.0
    if "fp32" in (left.pop("communication_data_type", None), left.pop("data_types.grad_accum_dtype", None)):
        job.options["reduce_dtype"] = "f32"
    if (optimizer := str(left.get("optimizer.type", "adam")).lower()) in ("sgd", "adam", "adamw", "fusedadam"):
        job.options |= {"optimizer": "sgd"} if optimizer == "sgd" else {}
        left.pop("optimizer.type", None)
    if "activation_checkpointing" in config:
        job.unmodelled.append("activation_checkpointing (if the model recomputes its layers, add --recompute block)")
    job.unmodelled += [
        key
        for key, value in left.items()
        if value not in (None, False, "none") and not (_HARMLESS.fullmatch(key) or key.startswith("activation_check"))
    ]
    return job


def _flattened(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
