"""A plan as Megatron-LM's flags."""

import math

from shardsat.base.errors import InputError
from shardsat.frameworks.launch import Launch
from shardsat.frameworks.megatron.flags import (
    CONTEXT_WAYS,
    DEGREES,
    FP8_RECIPES,
    GROUP_SIZE,
    OVERLAPS,
    SHARDING_STRATEGIES,
    Values,
    model_flags,
)
from shardsat.frameworks.shell import Flags, flags_text, launch_script
from shardsat.pipeline.one_f_one_b import OneFOneB
from shardsat.step.transformer.parts import Transformer

_ADVICE = "Add your data, tokenizer and learning rate, and what changes no price, such as the rotary base and scaling."
_VOCABULARY_MULTIPLE = 128


def as_flags(launch: Launch) -> str:
    return flags_text(launch, _flags(launch), _ADVICE)


def as_shell(launch: Launch) -> str:
    # Its sharded data parallelism and its experts' overlap need several connections, and its other traffic needs one.
    environment = "" if launch.zero > 1 or launch.recipe.ep_overlap else "CUDA_DEVICE_MAX_CONNECTIONS=1"
    return launch_script(launch, _flags(launch), _ADVICE, "pretrain_gpt.py", environment)


def _flags(launch: Launch) -> Flags:
    model = launch.model
    assert model is not None
    values = model_flags(model) | _inputs(launch, model) | _degrees(launch, model) | _weights(launch)
    values |= _speed_ups(launch, model)
    return {f"--{flag}": value for flag, value in (values | _precision(launch) | _recomputation(launch, model)).items()}


def _inputs(launch: Launch, model: Transformer) -> Values:
    # It pads the vocabulary to a multiple of this times tp, which must add no more than the plan does.
    multiple = math.gcd(_VOCABULARY_MULTIPLE, -(-model.vocabulary // launch.recipe.tp))
    return {
        "make-vocab-size-divisible-by": multiple < _VOCABULARY_MULTIPLE and multiple,
        "seq-length": launch.structure.seq,
        "max-position-embeddings": model.positions or launch.structure.seq,
        # Fused attention needs no mask, and the loader's takes 8 bytes for each pair of positions.
        "no-create-attention-mask-in-dataloader": True,
        "bf16": launch.dtype == "bf16",
        "fp16": launch.dtype == "f16",
        "global-batch-size": launch.structure.batch,
    }


def _degrees(launch: Launch, model: Transformer) -> Values:
    recipe = launch.recipe
    group = OneFOneB(recipe.pp, recipe.interleave, launch.microbatches).round
    experts = {
        "expert-tensor-parallel-size": recipe.expert_tp,
        "moe-grouped-gemm": _groups_experts(model),
    }
    return {
        **{flag: getattr(recipe, key) for key, flag in DEGREES.items() if key != "ep" or model.mixtures},
        "sequence-parallel": recipe.sp and recipe.tp > 1,
        "pipeline-model-parallel-layout": recipe.stages and f"E{'|'.join(map(_layers, recipe.stages))}L",
        GROUP_SIZE: recipe.interleave > 1 and group != recipe.pp and group,
        "cp-comm-type": recipe.cp > 1 and CONTEXT_WAYS[recipe.context_way(launch.structure.key_heads)],
        **(experts if model.mixtures else {}),
    }


def _speed_ups(launch: Launch, model: Transformer) -> Values:
    is_captured, has_deepep = launch.plan.options.cuda_graphs, launch.recipe.dispatcher == "deepep"
    if has_deepep:
        launch.note("needs the library DeepEP for this plan. Without it, plan again with --dispatcher all-to-all.")
    return {
        **{flag: getattr(launch.recipe, key) for key, flag in OVERLAPS.items()},
        "moe-token-dispatcher-type": bool(model.mixtures) and ("flex" if has_deepep else "alltoall"),
        "moe-flex-dispatcher-backend": has_deepep and "deepep",
        "moe-router-dtype": has_deepep and "fp32",
        "cuda-graph-impl": is_captured and "full_iteration",
        "no-check-for-nan-in-loss-and-grad": is_captured,
    }


def _groups_experts(model: Transformer) -> bool:
    return any(not each.expert.has_biases for each in model.mixtures)


def _layers(count: int) -> str:
    return f"t*{count}" if count > 1 else "t" * count


def _weights(launch: Launch) -> Values:
    recipe, options, zero = launch.recipe, launch.plan.options, launch.zero
    copies, is_wide = recipe.dp * recipe.cp // launch.shards, options.reduce_dtype == "f32"
    return {
        "optimizer": "sgd" if options.optimizer == "sgd" else "adam",
        "use-distributed-optimizer": zero > 0,
        "num-distributed-optimizer-instances": zero > 0 and copies > 1 and copies,
        "use-megatron-fsdp": zero > 1,
        "data-parallel-sharding-strategy": zero > 1 and SHARDING_STRATEGIES[zero],
        "megatron-fsdp-main-grads-dtype": zero > 1 and is_wide and "fp32",
        "ckpt-format": zero > 1 and "fsdp_dtensor",
        "overlap-grad-reduce": bool(options.overlap),
        "overlap-param-gather": bool(options.overlap and zero),
        "grad-reduce-in-bf16": launch.dtype == "bf16" and not is_wide,
        "accumulate-allreduce-grads-in-fp32": is_wide,
    }


def _precision(launch: Launch) -> Values:
    precision, gathers = launch.plan.options.precision, launch.zero > 0
    if precision in FP8_RECIPES:
        return {
            "fp8-format": "hybrid" if precision == "fp8" else "e4m3",
            "fp8-recipe": FP8_RECIPES[precision],
            "fp8-param-gather": gathers,
            "reuse-grad-buf-for-mxfp8-param-ag": gathers and precision == "mxfp8",
        }
    return {"fp4-format": "e2m1", "fp4-recipe": "nvfp4", "fp4-param-gather": gathers} if precision == "nvfp4" else {}


def _recomputation(launch: Launch, model: Transformer) -> Values:
    if launch.recipe.recompute == "block":
        method, count = ("block", layers) if (layers := launch.recipe.recompute_layers) else ("uniform", 1)
        return {"recompute-granularity": "full", "recompute-method": method, "recompute-num-layers": count}
    if launch.recipe.recompute in ("cheap", "selective"):
        if model.mixtures and not _groups_experts(model):
            raise InputError(
                "Megatron-LM cannot recompute the activations of experts that have biases. "
                "Plan again with --recompute none or block."
            )
        modules = [
            *["core_attn"] * (launch.recipe.recompute == "selective"),
            "layernorm",
            *["moe_act"] * _groups_experts(model),
        ]
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    return {}
