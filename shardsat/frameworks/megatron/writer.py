"""A plan as Megatron-LM's flags."""

from shardsat.frameworks.launch import Launch
from shardsat.frameworks.shell import Flags, flags_text, launch_script
from shardsat.recipes.targets import context_way

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""By the stage of ZeRO."""
_ADVICE = "Add your data, tokenizer and learning rate, and what changes no price, such as the rotary base."


def as_flags(launch: Launch) -> str:
    return flags_text(launch, _flags(launch), _ADVICE)


def as_shell(launch: Launch) -> str:
    # Its sharded data parallelism needs several connections, and its other kinds of parallelism need one.
    environment = "" if launch.zero > 1 else "CUDA_DEVICE_MAX_CONNECTIONS=1"
    return launch_script(launch, _flags(launch), _ADVICE, "pretrain_gpt.py", environment)


def _flags(launch: Launch) -> Flags:
    batch = {"--global-batch-size": launch.structure.batch, "--micro-batch-size": launch.micro_batch}
    return {**_model(launch), **batch, **_degrees(launch), **_weights(launch), **_recomputation(launch)}


def _model(launch: Launch) -> Flags:
    model, nodes = launch.model, launch.plan.graph.nodes
    assert model is not None
    has_dropout = any(node.op == "random_mask" or node.attrs.get("dropout") for node in nodes)
    is_grouped = model.key_heads != model.heads
    experts = {
        "--num-experts": model.experts,
        "--moe-router-topk": model.routes,
        "--moe-token-dispatcher-type": "alltoall",
        "--moe-grouped-gemm": not model.has_biases,
    }
    return {
        "--num-layers": model.layers,
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.feed_forward,
        "--num-attention-heads": model.heads,
        "--kv-channels": model.head_width,
        "--group-query-attention": is_grouped,
        "--num-query-groups": is_grouped and model.key_heads,
        "--vocab-size": model.vocabulary,
        "--seq-length": launch.structure.seq,
        "--max-position-embeddings": model.positions or launch.structure.seq,
        "--position-embedding-type": "learned_absolute" if model.positions else "rope",
        "--normalization": "LayerNorm" if model.has_layer_norm else "RMSNorm",
        "--swiglu": model.gated,
        "--disable-bias-linear": not model.has_biases,
        "--add-qkv-bias": model.has_qkv_biases and not model.has_biases,
        "--untie-embeddings-and-output-weights": not model.tied,
        **({} if has_dropout else {"--attention-dropout": 0.0, "--hidden-dropout": 0.0}),
        **(experts if model.experts else {}),
        "--bf16": launch.dtype == "bf16",
        "--fp16": launch.dtype == "f16",
    }


def _degrees(launch: Launch) -> Flags:
    recipe = launch.recipe
    by_heads = context_way(recipe, launch.structure) == "heads"
    experts = {
        "--expert-model-parallel-size": recipe.ep,
        "--expert-tensor-parallel-size": 1 if recipe.splits_experts_over_tp else recipe.tp,
    }
    return {
        "--tensor-model-parallel-size": recipe.tp,
        "--sequence-parallel": recipe.sp and recipe.tp > 1,
        "--pipeline-model-parallel-size": recipe.pp,
        "--pipeline-model-parallel-layout": recipe.stages and f"E{'|'.join(map(_layers, recipe.stages))}L",
        "--context-parallel-size": recipe.cp,
        "--cp-comm-type": recipe.cp > 1 and ("a2a" if by_heads else "all_gather"),
        **(experts if launch.structure.experts else {}),
    }


def _layers(count: int) -> str:
    return f"t*{count}" if count > 1 else "t" * count


def _weights(launch: Launch) -> Flags:
    recipe, options, zero = launch.recipe, launch.plan.options, launch.zero
    copies = recipe.dp * recipe.cp // launch.shards
    return {
        "--optimizer": "sgd" if options.optimizer == "sgd" else "adam",
        "--use-distributed-optimizer": zero > 0,
        "--num-distributed-optimizer-instances": zero == 1 < copies and copies,
        "--use-megatron-fsdp": zero > 1,
        "--data-parallel-sharding-strategy": zero > 1 and SHARDING_STRATEGIES[zero],
        "--ckpt-format": zero > 1 and "fsdp_dtensor",
        "--overlap-grad-reduce": bool(options.overlap),
        "--overlap-param-gather": bool(options.overlap and zero),
        "--grad-reduce-in-bf16": launch.dtype == "bf16" and options.reduce_dtype != "f32",
        "--accumulate-allreduce-grads-in-fp32": options.reduce_dtype == "f32",
    }


def _recomputation(launch: Launch) -> Flags:
    if launch.recipe.recompute == "block":
        return {"--recompute-granularity": "full", "--recompute-method": "uniform", "--recompute-num-layers": 1}
    if launch.recipe.recompute == "selective":
        launch.note(
            "keeps the results of a dense MLP's activation, which the plan recomputes. "
            "Leave room for them, or plan again with --recompute none or block."
        )
        modules = ["core_attn", "layernorm", *["moe_act"] * bool(launch.structure.experts)]
        return {"--recompute-granularity": "selective", "--recompute-modules": modules}
    return {}
