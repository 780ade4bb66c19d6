"""What Megatron-LM calls the parts of a recipe and of a model. The reader and the writer both go by this."""

import itertools

from shardsat.step.transformer.parts import Attention, Mixture, Transformer

DEGREES = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "micro_batch": "micro-batch-size",
}
SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""By the stage of ZeRO."""
CONTEXT_WAYS = {"heads": "a2a", "keys": "all_gather", "ring": "p2p"}
OVERLAPS = {"tp_overlap": "tp-comm-overlap", "ep_overlap": "overlap-moe-expert-parallel-comm"}
GROUP_SIZE = "microbatch-group-size-per-virtual-pipeline-stage"
"""How many microbatches a rank takes through one chunk before it turns to the next."""
FP8_RECIPES = {"fp8": "tensorwise", "fp8-block": "blockwise", "mxfp8": "mxfp8"}
_ACTIVATIONS = {"silu": "swiglu", "quick_gelu": "quick-geglu", "squared_relu": "squared-relu"}

Values = dict[str, object]
"""By flag. A bool is a switch, and None a flag that is left out."""


def model_flags(model: Transformer) -> Values:
    mlp, first = model.mlps[0], model.attention
    return {
        "num-layers": len(model.layers),
        "hidden-size": model.hidden,
        "ffn-hidden-size": mlp.width,
        **_attention(first),
        **_positions(model),
        "vocab-size": model.vocabulary,
        "normalization": "RMSNorm" if model.norm.is_rms else "LayerNorm",
        "norm-epsilon": model.norm.epsilon,
        "apply-layernorm-1p": model.norm.adds_one,
        **{flag: mlp.activation == name for name, flag in _ACTIVATIONS.items()},
        "glu-linear-offset": mlp.offset or None,
        "activation-func-clamp-value": mlp.clamp,
        "disable-bias-linear": not mlp.has_biases,
        "add-qkv-bias": first.has_qkv_biases and not mlp.has_biases,
        "untie-embeddings-and-output-weights": not model.tied,
        "attention-dropout": first.dropout,
        "hidden-dropout": model.dropout,
        "num-experts": None,
        **(_experts(model, model.mixtures[0]) if model.mixtures else {}),
    }


def _attention(attention: Attention) -> Values:
    shared = {
        "num-attention-heads": attention.heads,
        "multi-latent-attention": bool(attention.latent),
        "group-query-attention": attention.key_heads != attention.heads,
        "qk-layernorm": bool(attention.norms),
        "softmax-type": "learnable" if attention.has_sinks else None,
        "attn-logit-softcapping": attention.soft_cap,
    }
    if not attention.latent:
        return shared | {"num-query-groups": attention.key_heads, "kv-channels": attention.head_width}
    return shared | {
        "q-lora-rank": attention.latent.query_rank or None,
        "kv-lora-rank": attention.latent.key_rank,
        "qk-head-dim": attention.head_width - attention.rotated,
        "qk-pos-emb-head-dim": attention.rotated,
        "v-head-dim": attention.latent.value_width,
    }


def _positions(model: Transformer) -> Values:
    """What each query knows of its position, and how far back it sees."""
    attentions, first = [each.attention for each in model.layers], model.attention
    rotated, window = max(each.rotated for each in attentions), max(each.window or 0 for each in attentions)
    return {
        "position-embedding-type": "rope" if rotated else "learned_absolute" if model.positions else "none",
        "rotary-percent": rotated / first.head_width if 0 < rotated < first.head_width and not first.latent else None,
        "no-rope-freq": _by_layer([not each.rotated for each in attentions]),
        "window-size": f"{window - 1},0" if window else None,
        "window-attn-skip-freq": _by_layer([bool(each.window) for each in attentions]),
    }


def _experts(model: Transformer, mixture: Mixture) -> Values:
    router = mixture.router
    return {
        "num-experts": router.experts,
        "moe-layer-freq": _by_layer([isinstance(each.feed_forward, Mixture) for each in model.layers]),
        "moe-ffn-hidden-size": mixture.expert.width,
        "moe-shared-expert-intermediate-size": mixture.shared and mixture.shared.width,
        "moe-shared-expert-gate": mixture.has_shared_gate,
        "moe-router-topk": router.routes,
        "moe-router-score-function": router.score,
        "moe-router-pre-softmax": not router.normalises and router.score == "softmax",
        "moe-router-topk-scaling-factor": router.factor if router.factor != 1 else None,
        "moe-router-num-groups": router.groups if router.groups > 1 else None,
        "moe-router-group-topk": router.chosen_groups if router.groups > 1 else None,
        "moe-router-enable-expert-bias": router.has_balancing_bias,
    }


def _by_layer(marks: list[bool]) -> str | None:
    """As `([0]*3+[1]*58)` or `([1,0]*18)`. None if all layers are alike."""
    if len(set(marks)) == 1:
        return None
    count = len(marks)
    period = next(each for each in range(2, count + 1) if marks == marks[:each] * (count // each))
    if period < count:
        return f"([{','.join(str(int(each)) for each in marks[:period])}]*{count // period})"
    return f"({'+'.join(f'[{int(mark)}]*{len(list(run))}' for mark, run in itertools.groupby(marks))})"
