"""A chunk of linear attention as a few products, in place of the shared kernel's loop over its tokens."""

from collections.abc import Sequence

import torch

from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.linear_attention import chunked_kernels


def _forward(call: Call, state: Array, chunk: Sequence[Array]) -> tuple[Array, Array]:
    query, key, value, decay, strength = (each.movedim(1, 3) for each in chunk)
    so_far = decay.cumsum(3)
    is_later = torch.ones(2 * decay.shape[3:4], dtype=torch.bool, device=decay.device).triu(1)
    # Only differences are safe to raise: the decay over a whole chunk can be too small to divide by.
    between = (so_far.unsqueeze(4) - so_far.unsqueeze(3)).masked_fill(is_later[..., None], -torch.inf).exp()

    def scores(reader: Array) -> Array:
        if decay.shape[-1] == 1:
            return reader @ key.mT * between[..., 0]
        return (reader.unsqueeze(4) * key.unsqueeze(3) * between).sum(-1)

    if call.attrs["delta"]:  # What a token writes depends on what those before it wrote.
        news = strength * (value - (key * so_far.exp()) @ state)
        written = torch.linalg.solve_triangular(strength * scores(key), news, upper=False, unitriangular=True)
    else:
        written = strength * value
    result = (query * so_far.exp()) @ state + scores(query) @ written
    whole = so_far[..., -1:, :]
    return whole.exp().mT * state + (key * (whole - so_far).exp()).mT @ written, result.movedim(3, 1)


def _backward(call: Call, state: Array, chunk: Sequence[Array], *grads: Array) -> tuple[Array, Sequence[Array]]:
    pull_back = torch.func.vjp(lambda *given: _forward(call, *given), state, list(chunk))[1]
    of_state, of_operands = pull_back(grads)
    return of_state, of_operands


LINEAR_ATTENTION = chunked_kernels(_forward, _backward)
