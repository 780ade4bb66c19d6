"""Attention where torch has no fused kernel. The shared one runs on a few queries at a time, so it holds few scores."""

from collections.abc import Iterator

import torch

from shardsat.runtime.blocks import Span
from shardsat.runtime.kernels.call import KERNELS, Call
from shardsat.runtime.kernels.library import Array
from shardsat.torch.prepared import CPU_ELEMENTS


def attention_in_slabs(call: Call, query: Array, key: Array, value: Array, *others: Array) -> list[Array]:
    key, value, has_mask = *map(call.library.widened, (key, value)), len(others) > call.attrs["has_sinks"]
    output, log_sum = (_zeros(call, result) for result in range(2))
    for rows, own in _slabs(call, query, key):
        given = [*(_of_rows(mask, rows) for mask in others[:has_mask]), *others[has_mask:]]
        output[:, rows], log_sum[:, :, rows] = KERNELS[call.node.op](own, query[:, rows], key, value, *given)
    return [output, log_sum]


def attention_grad_in_slabs(call: Call, *operands: Array) -> list[Array]:
    grad, output, log_sum, query = operands[:4]
    (key, value), masks = map(call.library.widened, operands[4:6]), operands[6:]
    of_query = _zeros(call, 0)
    sums = [torch.zeros_like(each, dtype=key.dtype) for each in operands[4 : 3 + len(call.results)]]
    for rows, own in _slabs(call, query, key):
        given = (grad[:, rows], output[:, rows], log_sum[:, :, rows], query[:, rows], key, value)
        of_query[:, rows], *terms = KERNELS[call.node.op](own, *given, *(_of_rows(mask, rows) for mask in masks))
        for total in (*sums[:2], *(_of_rows(each, rows) for each in sums[2:])):
            total += terms.pop(0)
    return [of_query, *sums]


def _slabs(call: Call, query: Array, key: Array) -> Iterator[tuple[slice, Call]]:
    """Each has about as many scores as the queries have elements. Masks follow the first result's place."""
    batch, (start, size), heads, width = call.results[0]
    step = max(1, max(query.numel(), CPU_ELEMENTS) // (batch.size * heads.size * key.shape[1]))
    for first in range(0, size, step):
        place = (batch, Span(start + first, min(step, size - first)), heads, width)
        yield slice(first, first + step), call._replace(results=[place, *call.results[1:]])


def _of_rows(mask: Array, rows: slice) -> Array:
    return mask[..., rows, :] if mask.shape[-2:-1].numel() > 1 else mask


def _zeros(call: Call, result: int) -> Array:
    dtype = call.library.dtype(call.node.signature.results[result].dtype)
    return call.library.full(tuple(span.size for span in call.results[result]), 0, dtype)
