"""Attention on torch's fused kernels. Tensors are turned to torch's order, [batch, head, position, width]."""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from shardsat.runtime.kernels.attention import causal_mask, mask_and_sinks, with_sinks
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array
from shardsat.torch.slabs import attention_grad_in_slabs, attention_in_slabs

_ATEN = torch.ops.aten


class _Part(NamedTuple):
    """Keys that one call of a kernel takes."""

    keys: slice
    causal: bool = False
    mask: Array | None = None


def _parts(call: Call, keys: int, mask: Array | None) -> list[_Part]:
    """A kernel's causal flag counts from its first query. So the keys before a device's own queries go apart."""
    (start, size), causal, window = call.results[0][1], call.attrs["causal"], call.attrs["window"]
    if mask is None and not causal:
        return [_Part(slice(None))]
    if mask is None and not (window and window < start + size):
        return [_Part(slice(start))] * (start > 0) + [_Part(slice(start, start + size), True)] * (start < keys)
    dtype, hidden = call.library.dtype(call.node.signature.results[0].dtype), -torch.inf
    bias = torch.zeros((), dtype=dtype, device=call.library.arange(0).device)
    if mask is not None:
        bias = torch.where(mask, bias, hidden) if mask.dtype == torch.bool else mask.to(dtype)
    bias = torch.where(causal_mask(call, keys), bias, hidden) if causal else bias
    return [_Part(slice(None), mask=bias.reshape((1,) * (4 - bias.ndim) + bias.shape))]


def _has_own_kernels(query: Array, key: Array, value: Array, parts: list[_Part]) -> bool:
    """Whether there are kernels that give the log-sum-exp, and take it."""
    if query.is_cuda and parts[0].mask is None and query.shape[3] % 8 == 0:
        asked = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, query.shape[1] > key.shape[1])
        has_squares = all(key[:, :, each.keys].shape[2] == query.shape[2] for each in parts if each.causal)
        return has_squares and bool(torch.backends.cuda.can_use_flash_attention(asked))
    return bool(query.is_cpu and query.shape[3] == value.shape[3])


def _turned(call: Call, *tensors: Array) -> list[Array]:
    promoted = (call.promoted(each) for each in tensors)
    return [(each if each.stride(3) == 1 else each.contiguous()).transpose(1, 2) for each in promoted]


def _forward(query: Array, key: Array, value: Array, part: _Part, scale: float | None) -> Any:
    given = (query, key[:, :, part.keys], value[:, :, part.keys], 0.0, part.causal)
    if query.is_cuda:
        return _ATEN._scaled_dot_product_flash_attention(*given, scale=scale)[:2]
    return _ATEN._scaled_dot_product_flash_attention_for_cpu(*given, attn_mask=part.mask, scale=scale)


def _backward(grad: Array, query: Array, key: Array, value: Array, *results: Array, part: _Part, scale: Any) -> Any:
    given = (grad, query, key := key[:, :, part.keys], value[:, :, part.keys], *results)
    if query.is_cuda:
        no_draws = torch.zeros(2, dtype=torch.uint64, device=query.device)
        lengths = (None, None, query.shape[2], key.shape[2])
        return _ATEN._scaled_dot_product_flash_attention_backward(
            *given, *lengths, 0.0, part.causal, no_draws, no_draws[0], scale=scale
        )
    return _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
        *given, 0.0, part.causal, attn_mask=part.mask, scale=scale
    )


def _merged(one: Any, other: Any) -> tuple[Array, Array]:
    total = torch.logaddexp(one[1], other[1])
    return sum(output * (log_sum - total).exp()[..., None] for output, log_sum in (one, other)), total


def _by_public_kernel(call: Call, query: Array, key: Array, value: Array, mask: Array | None) -> Array:
    """It picks any fused kernel that fits, and keeps the log-sum-exp to itself."""
    part, *others = _parts(call, key.shape[2], mask)
    part = _Part(slice(None), mask=causal_mask(call, key.shape[2])) if others else part
    if (group := query.shape[1] // key.shape[1]) > 1:  # Else only the kernel that holds all scores would be left.
        key, value = (each.repeat_interleave(group, 1) for each in (key, value))
    return functional.scaled_dot_product_attention(
        query, key[:, :, part.keys], value[:, :, part.keys], part.mask,
        is_causal=part.causal, scale=call.attrs["scale"],
    ).transpose(1, 2)  # fmt: skip


def attention(needs_log_sums: bool, call: Call, *operands: Array) -> Any:
    """Torch's kernels have no soft cap, and their dropout would depend on the layout."""
    if not (call.attrs["dropout"] or call.attrs["soft_cap"]):
        (query, key, value), (mask, sinks) = _turned(call, *operands[:3]), mask_and_sinks(call, operands[3:])
        if _has_own_kernels(query, key, value, parts := _parts(call, key.shape[2], mask)):
            found = (_forward(query, key, value, part, call.attrs["scale"]) for part in parts)
            output, log_sum = functools.reduce(_merged, found)
            return with_sinks(call, output.transpose(1, 2), log_sum, sinks)
        if not needs_log_sums:
            placeholder = query.new_zeros([span.size for span in call.results[1]])
            return [_by_public_kernel(call, query, key, value, mask), placeholder]
    return attention_in_slabs(call, *operands)


def attention_grad(needs_log_sums: bool, call: Call, *operands: Array) -> Any:
    if call.attrs["dropout"] or call.attrs["soft_cap"]:
        return attention_grad_in_slabs(call, *operands)
    grad, output, query, key, value = _turned(call, *operands[:2], *operands[3:6])
    mask, scale = operands[6] if len(operands) > 6 else None, call.attrs["scale"]
    parts = _parts(call, key.shape[2], mask)
    if not call.attrs["of_mask"] and _has_own_kernels(query, key, value, parts):
        log_sum = operands[2].to(torch.promote_types(query.dtype, torch.float32)).contiguous()
        found = [_backward(grad, query, key, value, output, log_sum, part=part, scale=scale) for part in parts]
        of_queries, of_keys, of_values = zip(*found, strict=True)
        joined = [functools.reduce(torch.add, of_queries), *(_for_all_keys(each, key) for each in (of_keys, of_values))]
        return [each.transpose(1, 2) for each in joined]
    if needs_log_sums:
        return attention_grad_in_slabs(call, *operands)
    with torch.enable_grad():  # The public kernel's backward pass is reached only by running its forward one again.
        leaves = [each.detach().requires_grad_() for each in operands[3 : 3 + len(call.results)]]
        query, key, value = _turned(call, *leaves[:3])
        again = _by_public_kernel(call, query, key, value, leaves[3] if call.attrs["of_mask"] else mask)
        return list(torch.autograd.grad(again, leaves, grad.transpose(1, 2)))


def _for_all_keys(parts: tuple[Array, ...], key: Array) -> Array:
    """The keys after a device's last query get nothing from it."""
    unseen = key.shape[2] - sum(each.shape[2] for each in parts)
    joined = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
    return functional.pad(joined, (0, 0, 0, unseen)) if unseen else joined
