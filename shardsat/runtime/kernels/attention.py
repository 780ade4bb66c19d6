"""Kernels of attention and rotary embeddings. Scores are [batch, head, query, key]."""

import math
from collections.abc import Sequence

from shardsat.runtime.blocks import Span
from shardsat.runtime.kernels.call import Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.masks import random_mask


@kernel_of("rotary")
@in_wide_floats
def _rotary(call: Call, x: Array, cos: Array, sin: Array) -> Array:
    def quarter_turn(values: Array) -> Array:
        half = values.shape[-1] // 2
        return call.xp.concat([-values[..., half:], values[..., :half]], axis=-1)

    return x * cos - quarter_turn(x * sin) if call.attrs["inverse"] else x * cos + quarter_turn(x) * sin


def causal_mask(call: Call, keys: int) -> Array:
    """[query, key]. The first result of attention, and of its gradient, lies as the queries do."""
    start, size = call.results[0][1]
    own, seen = (start + call.library.arange(size))[:, None], call.library.arange(keys)
    return (seen <= own) & (seen > own - call.attrs["window"]) if call.attrs["window"] else seen <= own


def _score_scale(call: Call, query: Array) -> float:
    scale: float = query.shape[3] ** -0.5 if call.attrs["scale"] is None else call.attrs["scale"]
    return scale


def _for_each_head(call: Call, shared: Array, query: Array) -> Array:
    batch, keys, groups, width = shared.shape
    repeated = call.xp.broadcast_to(shared[:, :, :, None], (batch, keys, groups, query.shape[2] // groups, width))
    return repeated.reshape((batch, keys, -1, width))


def _scores(call: Call, query: Array, key: Array) -> Array:
    scores = call.library.einsum("bqhd,bkhd->bhqk", query, _for_each_head(call, key, query)) * _score_scale(call, query)
    return cap * call.xp.tanh(scores / cap) if (cap := call.attrs["soft_cap"]) else scores


def _weights(call: Call, scores: Array, mask: Array | None) -> tuple[Array, Array]:
    """The softmax of the scores, and their log-sum-exp. As in torch, a query that may see no key gets zeros."""
    xp = call.xp
    hidden = call.library.full((), -math.inf, scores.dtype)
    if mask is not None:
        scores = xp.where(mask, scores, hidden) if mask.dtype == xp.bool else scores + mask
    if call.attrs["causal"]:
        scores = xp.where(causal_mask(call, scores.shape[3]), scores, hidden)
    top = xp.max(scores, axis=-1, keepdims=True)
    blind = top == hidden
    top = call.or_zero(~blind, top)
    weights = xp.exp(scores - top)
    total = xp.sum(weights, axis=-1, keepdims=True) + blind
    return weights / total, (top + xp.log(total))[..., 0]


def _dropped(call: Call, scores: Array) -> Array:
    if not (share := call.attrs["dropout"]):
        return scores
    batch, queries, heads, _ = call.results[0]
    kept = random_mask(call, (batch, heads, queries, Span(0, scores.shape[3])), 1 - share, call.attrs["seed"])
    return call.or_zero(kept, scores / (1 - share))


def mask_and_sinks(call: Call, others: Sequence[Array]) -> tuple[Array | None, Array | None]:
    """From attention's operands after the values."""
    sinks = others[-1] if call.attrs["has_sinks"] else None
    return others[0] if len(others) > call.attrs["has_sinks"] else None, sinks


def with_sinks(call: Call, output: Array, log_sum: Array, sinks: Array | None) -> list[Array]:
    if sinks is None:
        return [output, log_sum]
    total = call.xp.logaddexp(log_sum, call.library.widened(sinks)[:, None])
    return [output * call.xp.permute_dims(call.xp.exp(log_sum - total), (0, 2, 1))[..., None], total]


@kernel_of("flash_attention")
def _attention(call: Call, query: Array, key: Array, value: Array, *others: Array) -> list[Array]:
    (query, key, value), (mask, sinks) = map(call.library.widened, (query, key, value)), mask_and_sinks(call, others)
    weights, log_sum = _weights(call, _scores(call, query, key), mask)
    output = call.library.einsum("bhqk,bkhd->bqhd", _dropped(call, weights), _for_each_head(call, value, query))
    return with_sinks(call, output, log_sum, sinks)


@kernel_of("attention_grad")
def _attention_grad(call: Call, *operands: Array) -> list[Array]:
    einsum = call.library.einsum
    grad, output, log_sum, query, key, value = map(call.library.widened, operands[:6])
    weights, own_sum = _weights(call, scores := _scores(call, query, key), operands[6] if len(operands) > 6 else None)
    weights = weights * call.xp.exp(own_sum - log_sum)[..., None]  # Less than 1 where a sink took its share.
    weight_grad = _dropped(call, einsum("bqhd,bkhd->bhqk", grad, _for_each_head(call, value, query)))
    bias_grad = weights * (weight_grad - einsum("bqhd,bqhd->bhq", grad, output)[..., None])
    score_grad = bias_grad * _score_scale(call, query)
    if cap := call.attrs["soft_cap"]:
        score_grad = score_grad * (1 - (scores / cap) ** 2)

    def by_group(factor: Array, per_query: Array) -> Array:
        per_head = einsum("bhqk,bqhd->bkhd", factor, per_query)
        return call.xp.sum(per_head.reshape((*key.shape[:3], -1, per_head.shape[3])), axis=3)

    query_grad = einsum("bhqk,bkhd->bqhd", score_grad, _for_each_head(call, key, query))
    grads = [query_grad, by_group(score_grad, query), by_group(_dropped(call, weights), grad)]
    if call.attrs["of_mask"]:
        shape = operands[6].shape
        stretched = tuple(dim for dim, size in enumerate((1,) * (4 - len(shape)) + tuple(shape)) if size == 1)
        grads.append((call.xp.sum(bias_grad, axis=stretched) if stretched else bias_grad).reshape(shape))
    return grads
