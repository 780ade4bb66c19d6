"""Kernels of the fused layers: softmax, norms, attention and convolution."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardsat.graph.ops.convolution import pair
from shardsat.runtime.call import KERNELS, Array, Call, kernel_of


def _log_sum_exp(x: Array, axis: int) -> Any:
    return np.logaddexp.reduce(x, axis, keepdims=True)


KERNELS["softmax"] = lambda call, x: np.exp(x - _log_sum_exp(x, call.attrs["axis"]))
KERNELS["softmax_grad"] = lambda call, grad, y: y * (grad - (grad * y).sum(call.attrs["axis"], keepdims=True))


@kernel_of("cross_entropy_with_softmax")
def _cross_entropy(call: Call, logits: Array, label: Array) -> list[Array]:
    axis = call.attrs["axis"] % logits.ndim
    surprise = _log_sum_exp(logits, axis) - logits
    if not call.attrs["soft_label"]:
        classes = np.indices(logits.shape)[axis]
        label = (classes == label) & (label != call.attrs["ignore_index"])
    return [np.exp(-surprise), (surprise * label).sum(axis, keepdims=True)]


def _rows(x: Array, kept: int) -> Array:
    """With the normalised dims as one."""
    return x.reshape(*x.shape[:kept], -1)


def _normalised(x: Array, statistics: tuple[Array, ...], call: Call) -> tuple[Array, Array]:
    """The rows before the scale, and what they were multiplied by."""
    rows = _rows(x, statistics[0].ndim)
    if len(statistics) == 1:
        return rows * statistics[0][..., None], statistics[0][..., None]
    inverse = (statistics[1][..., None] + call.attrs["epsilon"]) ** -0.5
    return (rows - statistics[0][..., None]) * inverse, inverse


@kernel_of("layer_norm", "rms_norm")
def _norm(call: Call, x: Array, scale: Any = 1, bias: Any = 0) -> list[Array]:
    rows = _rows(x, len(call.results[1]))
    statistics: tuple[Array, ...] = (rows.mean(-1), rows.var(-1))
    if call.node.op == "rms_norm":
        statistics = (((rows**2).mean(-1) + call.attrs["epsilon"]) ** -0.5,)
    return [(_normalised(x, statistics, call)[0] * scale + bias).reshape(x.shape), *statistics]


@kernel_of("norm_grad")
def _norm_grad(call: Call, grad: Array, x: Array, *rest: Array) -> Any:
    count = 1 + call.attrs["centred"]
    unit, inverse = _normalised(x, rest[:count], call)
    rows = grad.reshape(unit.shape) * (rest[count] if rest[count:] else 1)
    along = unit * (rows * unit).mean(-1, keepdims=True) + call.attrs["centred"] * rows.mean(-1, keepdims=True)
    return ((rows - along) * inverse).reshape(x.shape)


@kernel_of("norm_scale_grad")
def _norm_scale_grad(call: Call, grad: Array, x: Array, *statistics: Array) -> Any:
    unit = _normalised(x, statistics, call)[0]
    return (grad.reshape(unit.shape) * unit).reshape(-1, unit.shape[-1]).sum(0)


@kernel_of("rotary")
def _rotary(call: Call, x: Array, cos: Array, sin: Array) -> Any:
    def quarter_turn(values: Array) -> Array:
        first, second = np.split(values, 2, axis=-1)
        return np.concatenate([-second, first], axis=-1)

    return x * cos - quarter_turn(x * sin) if call.attrs["inverse"] else x * cos + quarter_turn(x) * sin


def _score_scale(call: Call, query: Array) -> Any:
    return query.shape[3] ** -0.5 if call.attrs["scale"] is None else call.attrs["scale"]


def _for_each_head(shared: Array, query: Array) -> Array:
    return shared.repeat(query.shape[2] // shared.shape[2], axis=2)


def _scores(call: Call, query: Array, key: Array, mask: Array | None) -> Any:
    scores = np.einsum("bqhd,bkhd->bhqk", query, _for_each_head(key, query)) * _score_scale(call, query)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if call.attrs["causal"]:
        positions = np.r_[call.results[0][1]]
        scores = np.where(positions[:, None] >= np.arange(key.shape[1]), scores, -np.inf)
    return scores


@kernel_of("flash_attention")
def _attention(call: Call, query: Array, key: Array, value: Array, mask: Array | None = None) -> list[Array]:
    scores = _scores(call, query, key, mask)
    log_sum = _log_sum_exp(scores, -1)
    return [np.einsum("bhqk,bkhd->bqhd", np.exp(scores - log_sum), _for_each_head(value, query)), log_sum[..., 0]]


@kernel_of("attention_grad")
def _attention_grad(
    call: Call,
    grad: Array,
    output: Array,
    log_sum: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
) -> list[Array]:
    weights = np.exp(_scores(call, query, key, mask) - log_sum[..., None])
    weight_grad = np.einsum("bqhd,bkhd->bhqk", grad, _for_each_head(value, query))
    score_grad = weights * (weight_grad - np.einsum("bqhd,bqhd->bhq", grad, output)[..., None])
    score_grad *= _score_scale(call, query)

    def by_group(factor: Array, per_query: Array) -> Any:
        per_head = np.einsum("bhqk,bqhd->bkhd", factor, per_query)
        return per_head.reshape(*key.shape[:3], -1, per_head.shape[3]).sum(3)

    query_grad = np.einsum("bhqk,bkhd->bqhd", score_grad, _for_each_head(key, query))
    return [query_grad, by_group(score_grad, query), by_group(weights, grad)]


def _padded(call: Call, image: Array) -> Array:
    return np.pad(image, [(0, 0), (0, 0), *((size, size) for size in pair(call.attrs["paddings"], "paddings", 0))])


def _taps(
    call: Call, padded: Array, window: tuple[int, ...], output: tuple[int, ...]
) -> Iterator[tuple[int, int, Array]]:
    """For each cell of the filter, a view of the image cells that it meets."""
    down, across = pair(call.attrs["strides"], "strides", 1)
    for row, column in np.ndindex(*window[2:]):
        yield row, column, padded[:, :, row::down, column::across][:, :, : output[2], : output[3]]


@kernel_of("conv2d")
def _conv2d(call: Call, image: Array, weights: Array) -> Any:
    taps = _taps(call, _padded(call, image), weights.shape, call.shape)
    return sum(np.einsum("nchw,oc->nohw", cells, weights[:, :, row, column]) for row, column, cells in taps)


@kernel_of("conv2d_image_grad")
def _conv2d_image_grad(call: Call, grad: Array, weights: Array) -> Array:
    padded = _padded(call, np.zeros(call.shape))
    for row, column, cells in _taps(call, padded, weights.shape, grad.shape):
        cells += np.einsum("nohw,oc->nchw", grad, weights[:, :, row, column])
    top, left = pair(call.attrs["paddings"], "paddings", 0)
    return padded[:, :, top : top + call.shape[2], left : left + call.shape[3]]


@kernel_of("conv2d_filter_grad")
def _conv2d_filter_grad(call: Call, grad: Array, image: Array) -> Array:
    total = np.zeros(call.shape)
    for row, column, cells in _taps(call, _padded(call, image), call.shape, grad.shape):
        total[:, :, row, column] = np.einsum("nohw,nchw->oc", grad, cells)
    return total
