"""Reading accelerate's YAML, or the arguments of transformers as we export them."""

import re

from shardsat.base.errors import InputError, one_of
from shardsat.frameworks import peft
from shardsat.frameworks.given import Given, plain
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.transformers.keys import DTYPES, SWITCHES

MARKS = {"distributed-type", "distributed-config.fsdp-size"}
_DTYPES = {"bf16": "bf16", "fp16": "f16", "no": "f32", "false": "f32"}
# FSDP's first strategies, in the order of their numbers, each with its stage of ZeRO.
_STRATEGIES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}
_WITH_THE_WEIGHTS: tuple[str, ...] = ("optimizer", "parameters")
_HARMLESS = re.compile(
    rf"{peft.HARMLESS}"
    r"|model-arguments\.attn-implementation|training-arguments\.accelerator-config\..*\.sync-each-batch"
    r"|shardsat\..*|distributed-config\.(tp|fsdp)-plan.*|compute-environment|debug|downcast-bf16|enable-cpu-affinity|gpu-ids"
    r"|machine-rank|main-.*|rdzv-.*|same-network|tpu-.*|fsdp-config\.fsdp-(version|auto-wrap-policy|state-dict-type"
    r"|transformer-layer-cls-to-wrap|cpu-ram-efficient-loading|sync-module-states|use-orig-params|.*-prefetch.*)"
    r"|deepspeed-config\.(zero3-.*|gradient-clipping|deepspeed-(multinode-launcher|hostfile))"
)


def read(given: Given) -> RunningJob:
    job = _of_accelerate(given) if "distributed-type" in given.names else _of_arguments(given)
    job.recipe["whole_vocab"] = (job.recipe.get("tp") or 1) > 1
    job.unmodelled += given.unheeded(_HARMLESS)
    return job


def _of_arguments(given: Given) -> RunningJob:
    copies, shards, tp = (
        given.number(f"distributed-config.{name}-size") or 1 for name in ("dp-replicate", "fsdp", "tp")
    )
    recipe, seq = {"tp": tp, "zero": 3 * (shards > 1)}, given.number("shardsat.seq")
    job = RunningJob("transformers", recipe, copies * shards * tp, seq=seq)
    job.copies, job.microbatches = copies, given.number("training-arguments.gradient-accumulation-steps")
    job.recipe["ep"] = given.number("distributed-config.ep-size")
    job.recipe["micro_batch"] = given.number("training-arguments.per-device-train-batch-size")
    job.recipe["recompute"] = "block" if given.is_on("training-arguments.gradient-checkpointing") else None
    is_narrow = given.is_on("training-arguments.bf16") | (given.text("model-arguments.dtype") == DTYPES["bf16"])
    job.dtype = "bf16" if is_narrow else "f32"
    optimizer = peft.optimizer_named((given.text("training-arguments.optim") or "adamw").lower())
    job.options = {"optimizer": optimizer} if optimizer not in (None, "adam") else {}
    job.unmodelled += ["training_arguments.optim"] * (optimizer is None)
    if given.is_on("distributed-config.fsdp-mixed-precision"):
        job.dtype, job.options["master_weights"] = "bf16", True
    kinds = _WITH_THE_WEIGHTS * given.is_on("distributed-config.fsdp-cpu-offload")
    kinds += ("activations",) * given.is_on("training-arguments.activation-checkpointing-kwargs.offload")
    job.options |= {"offload": kinds} if kinds else {}
    peft.read_lora(given, job, "peft-config.")
    peft.read_quantisation(given, job, "model-arguments.quantization-config.")
    job.options |= {
        name: value for key, (name, value) in SWITCHES.items() if given.is_on(f"training-arguments.{plain(key)}")
    }
    return job


def _of_accelerate(given: Given) -> RunningJob:
    job = RunningJob("transformers", {"zero": 0, "micro_batch": None}, given.number("num-processes"))
    kind = one_of(given.text("distributed-type"), ["no", "false", "multi_gpu", "fsdp", "deepspeed"], "distributed_type")
    precision, machines = (given.text("mixed-precision") or "").lower(), given.number("num-machines") or 1
    job.dtype = _DTYPES.get(precision)
    job.unmodelled += [f"mixed_precision: {precision}"] * bool(precision and not job.dtype)
    if kind == "deepspeed":
        if other := given.text("deepspeed-config.deepspeed-config-file"):
            raise InputError(f"its settings are in {other[:200]}. Give that file, with --devices {job.devices or 'N'}.")
        job.software, zero = "deepspeed", given.number("deepspeed-config.zero-stage", 0)
        job.recipe["zero"] = 2 if zero is None else zero
        job.microbatches = given.number("deepspeed-config.gradient-accumulation-steps")
        job.options = {} if zero == 3 else {"overlap": 0.0}
        keys = {"optimizer": (2, "offload-optimizer-device"), "parameters": (3, "offload-param-device")}
        offered = {
            kind: f"deepspeed-config.{key}" for kind, (least, key) in keys.items() if job.recipe["zero"] >= least
        }
        kinds = tuple(kind for kind, key in offered.items() if given.is_on(key))
        job.options |= {"offload": kinds} if kinds else {}
        job.unmodelled += [given.spelled(offered[kind]) for kind in kinds if given.text(offered[kind]) != "cpu"]
    elif kind == "fsdp":
        strategy = _strategy(given)
        job.recipe["zero"], job.copies = _STRATEGIES[strategy], machines if strategy.startswith("hybrid") else 1
        job.recipe["recompute"] = "block" if given.is_on("fsdp-config.fsdp-activation-checkpointing") else None
        job.options |= {"offload": _WITH_THE_WEIGHTS} if given.is_on("fsdp-config.fsdp-offload-params") else {}
        if job.dtype in ("bf16", "f16"):  # It widens what it trains to 32 bits, however that was loaded.
            job.options["master_weights"] = True
    copies, _, tp, cp = (
        given.number(f"parallelism-config.parallelism-config-{name}-size")
        for name in ("dp-replicate", "dp-shard", "tp", "cp")
    )
    job.recipe |= {"tp": tp, "cp": cp, "cp_by": "keys" if (cp or 1) > 1 else None}
    job.copies = copies or job.copies
    return job


def _strategy(given: Given) -> str:
    """FSDP2 has a switch in its place."""
    texts = [given.text(f"fsdp-config.fsdp-{name}") for name in ("sharding-strategy", "reshard-after-forward")]
    text = next(filter(None, texts), "true").lower()
    others = {"true": "full_shard", "false": "shard_grad_op"} | {
        str(at): name for at, name in enumerate(_STRATEGIES, 1)
    }
    return one_of(others.get(text, text), _STRATEGIES, "sharding strategy")
