"""Reading Megatron-Bridge's YAML, whose keys are mostly Megatron-LM's flags, in sections."""

from shardsat.frameworks.given import Given
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.megatron import reader

_SECTIONS = ("model", "train", "dataset", "optimizer", "ddp", "dist", "comm-overlap", "mixed-precision")
"""Those that bear on the price. A later one overrides an earlier one."""
MARKS = {f"{section}.{flag}" for section in ("model", "train") for flag in reader.MARKS}
_FLAGS = {
    "virtual-pipeline-model-parallel-size": "num-virtual-stages-per-pipeline-rank",
    "num-layers-in-first-pipeline-stage": "decoder-first-pipeline-num-layers",
    "num-layers-in-last-pipeline-stage": "decoder-last-pipeline-num-layers",
    "microbatch-group-size-per-vp-stage": "microbatch-group-size-per-virtual-pipeline-stage",
    "sequence-length": "seq-length",
    "num-moe-experts": "num-experts",
    "layernorm-epsilon": "norm-epsilon",
    "grad-reduce-in-fp32": "accumulate-allreduce-grads-in-fp32",
    "fp8": "fp8-format",
    "fp4": "fp4-format",
}
_NARROW_WORDS = {
    "nvfp4": {"--fp4-format": ["e2m1"]},
    "mxfp8": {"--fp8-format": ["e4m3"], "--fp8-recipe": ["mxfp8"]},
    "fp8_subchannel": {"--fp8-format": ["e4m3"], "--fp8-recipe": ["blockwise"]},
    "fp8": {"--fp8-format": ["hybrid"]},
}


def read(given: Given) -> RunningJob:
    words: dict[str, list[str]] = {}
    for section in _SECTIONS:
        for name in sorted(given.names):
            if name.startswith(f"{section}.") and not name.endswith("-target-"):
                key = name.removeprefix(f"{section}.")
                words[f"--{_FLAGS.get(key, key)}"] = given.all(name) or []
    # A recipe of precision may be given by its name, such as bf16_with_fp8_current_scaling_mixed.
    precision = given.text("mixed-precision") or ""
    words |= {f"--{name}": [] for name in ("bf16", "fp16") if precision.startswith(name)}
    if "_with_" in precision:
        known = (own for name, own in _NARROW_WORDS.items() if f"_with_{name}" in precision)
        words |= next(known, {f"--mixed-precision {precision}": []})
    if words.get("--accumulate-allreduce-grads-in-fp32") == ["False"]:
        words["--grad-reduce-in-bf16"] = []
    if len(layout := words.get("--pipeline-model-parallel-layout", [])) > 1:
        words["--pipeline-model-parallel-layout"] = ["|".join("t" * each.count("decoder") for each in layout)]
    job = reader.read(Given(words), is_whole=False)
    job.dtype = job.dtype if {"--bf16", "--fp16"} & words.keys() else None
    return job
