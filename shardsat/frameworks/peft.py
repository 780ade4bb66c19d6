"""The settings of PEFT and of bitsandbytes, which transformers and DeepSpeed both leave fine-tuning to."""

import re
from typing import Any

from shardsat.base.errors import InputError
from shardsat.frameworks.given import Given
from shardsat.frameworks.job import RunningJob
from shardsat.frameworks.launch import Launch
from shardsat.step.adapters import ALL_LINEAR, Lora
from shardsat.step.fine_tuning import Linears

MARKS = {"peft-type"}
HARMLESS = (
    r"(.*peft-config\.)?(peft-(type|version)|task-type|lora-alpha|base-model-name-or-path|revision|inference-mode"
    r"|init-lora-weights|use-rslora|fan-in-fan-out|auto-mapping\..*|megatron-core|qalora-group-size|loftq-config.*)"
    r"|.*quantization-config\.(quant-method|-?load-in-.bit|llm-int8-threshold|bnb-4bit-(quant-.*|compute-dtype))"
)
_DEFAULT_RANK = 8
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}


def lora_settings(launch: Launch) -> dict[str, Any]:
    """The keywords of `LoraConfig`, and those of `get_peft_model` beside it."""
    if not (lora := launch.structure.lora):
        return {}
    config = {"peft_type": "LORA", "r": lora.rank, "target_modules": _target_modules(launch, lora)}
    arguments = {"peft_arguments": {"autocast_adapter_dtype": False}} if launch.structure.trains_narrow_weights else {}
    return {"peft_config": config} | arguments


def _target_modules(launch: Launch, lora: Lora) -> str | list[str]:
    """The shortest that mean just these modules. With experts, PEFT's all-linear means more."""
    linears = Linears(launch.plan.graph)
    names = list(dict.fromkeys(each.rpartition(".")[2] for each in lora.modules))
    patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(each)) for each in lora.modules)
    ways: list[str | list[str]] = [names] if linears.experts else [ALL_LINEAR, names]
    for way in [*ways, "|".join(patterns)]:
        if set(map(linears.module, linears.targeted([way] if isinstance(way, str) else way))) == set(lora.modules):
            return way
    return "|".join(map(re.escape, lora.modules))


def quantisation_settings(launch: Launch) -> dict[str, Any]:
    """The keywords of `BitsAndBytesConfig`."""
    if not (codes := launch.structure.codes):
        return {}
    launch.note("must not call prepare_model_for_kbit_training, which widens all other weights beyond their price.")
    in_4_bits = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": _DTYPES[launch.dtype],
        # Only weights of a float dtype can be sharded.
        **({"bnb_4bit_quant_storage": _DTYPES[launch.dtype]} if launch.zero == 3 else {}),
    }
    own = in_4_bits if codes == "nf4" else {"load_in_8bit": True}
    return {"quantization_config": {"quant_method": "bitsandbytes", **own}}


def read(given: Given) -> RunningJob:
    """Of the `adapter_config.json` that PEFT saves. Every device then holds the whole model."""
    job = RunningJob("transformers", {"zero": 0, "micro_batch": None}, given.devices)
    read_lora(given, job, "")
    job.unmodelled += given.unheeded(re.compile(HARMLESS))
    return job


def read_lora(given: Given, job: RunningJob, prefix: str) -> None:
    if (kind := given.text(f"{prefix}peft-type")) and kind.strip().lower() != "lora":
        raise InputError(f"its peft_type is {kind[:40]!r}, and only 'LORA' can be priced. Give --lora RANK instead.")
    if rank := given.number(f"{prefix}r") or (kind and _DEFAULT_RANK):
        if not (targets := given.all(f"{prefix}target-modules")):
            raise InputError(
                "it has no target_modules, and PEFT's depend on the type of model. Write them in the file."
            )
        job.options |= {"lora": rank, "lora_targets": tuple(targets)}
        if not given.is_on(f"{prefix.replace('peft-config', 'peft-arguments')}autocast-adapter-dtype", default=True):
            job.options["master_weights"] = False


def read_quantisation(given: Given, job: RunningJob, prefix: str) -> None:
    if given.is_on(f"{prefix}load-in-8bit"):
        job.options["base_dtype"] = "int8"
    elif given.is_on(f"{prefix}load-in-4bit"):
        job.options["base_dtype"] = "nf4"
        if not given.is_on(f"{prefix}bnb-4bit-use-double-quant"):
            job.unmodelled.append("bnb_4bit_use_double_quant: false (the quantised weights take 9% more)")


def optimizer_named(optim: str) -> str | None:
    """From transformers' name for it. A paged one moves its state to the host only when memory runs out."""
    if not re.fullmatch(r"(paged_)?(adamw\w*|sgd|adafactor)", optim) or "4bit" in optim:
        return None
    return "adam8bit" if "8bit" in optim else "adam" if "adamw" in optim else optim
