"""Kernels of linear attention. They go chunk by chunk, and keep only the states at which the chunks start.

Operands are [batch, time, group, member, width], and a state is [batch, group, member, key's width, value's width].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardsat.runtime.kernels.call import KERNELS, Call, Kernel, in_wide_floats
from shardsat.runtime.kernels.library import Array

Forward = Callable[[Call, Array, Sequence[Array]], tuple[Array, Array]]
"""From the state before a chunk and its operands, to the state after it and its result."""
Backward = Callable[[Call, Array, Sequence[Array], Array, Array], tuple[Array, Sequence[Array]]]
"""From what Forward takes and the gradients of what it gives, to the gradients of what it takes."""


def chunked_kernels(forward: Forward, backward: Backward) -> dict[str, Kernel]:
    """The op's kernel and its gradient's, from what they do with one chunk."""

    def attend(call: Call, *operands: Array) -> Array:
        chunks = _chunks(call, operands)
        state, results = _first_state(call, chunks[0]), []
        for chunk in chunks:
            state, result = forward(call, state, chunk)
            results.append(result)
        return call.xp.concat(results, axis=1).reshape(operands[2].shape)

    def attend_grad(call: Call, grad: Array, *operands: Array) -> list[Array]:
        chunks = _chunks(call, (*operands, grad))
        states = [_first_state(call, chunks[0])]
        for *chunk, _ in chunks[:-1]:
            states.append(forward(call, states[-1], chunk)[0])
        of_state, found = states[0], []
        for *chunk, of_result in reversed(chunks):
            of_state, grads = backward(call, states.pop(), chunk, of_state, of_result)
            found.append(grads)
        pieces = zip(*reversed(found), strict=True)
        return [call.xp.concat(each, axis=1).reshape(own.shape) for each, own in zip(pieces, operands, strict=True)]

    return {"linear_attention": in_wide_floats(attend), "linear_attention_grad": in_wide_floats(attend_grad)}


def _chunks(call: Call, operands: Sequence[Array]) -> list[list[Array]]:
    (batch, time, groups, _), length = operands[0].shape, call.attrs["chunk"]
    dtype = "f64" if any(each.dtype == call.xp.float64 for each in operands) else "f32"
    shapes = ((batch, time, groups, each.shape[2] // groups, -1) for each in operands)
    shaped = [call.library.cast(each, dtype).reshape(shape) for each, shape in zip(operands, shapes, strict=True)]
    return [[each[:, start : start + length] for each in shaped] for start in range(0, time, length)]


def _first_state(call: Call, chunk: Sequence[Array]) -> Array:
    batch, _, groups, members, width = chunk[2].shape
    return call.library.full((batch, groups, members, chunk[1].shape[-1], width), 0, chunk[2].dtype)


class _Token(NamedTuple):
    decayed: Array
    """The state before the token writes."""
    news: Array
    """What it writes under its key, at full strength."""
    state: Array


def _read(call: Call, state: Array, key: Array) -> Array:
    return call.xp.sum(key[..., None] * state, axis=-2)


def _outer(key: Array, value: Array) -> Array:
    return key[..., None] * value[..., None, :]


def _tokens(call: Call, state: Array, chunk: Sequence[Array]) -> list[_Token]:
    tokens = []
    for at in range(chunk[0].shape[1]):
        _, key, value, decay, strength = (each[:, at] for each in chunk)
        decayed = call.xp.exp(decay)[..., None] * state
        news = value - _read(call, decayed, key) if call.attrs["delta"] else value
        state = decayed + _outer(key, strength * news)
        tokens.append(_Token(decayed, news, state))
    return tokens


def _token_by_token(call: Call, state: Array, chunk: Sequence[Array]) -> tuple[Array, Array]:
    states = [token.state for token in _tokens(call, state, chunk)]
    return states[-1], _read(call, call.xp.stack(states, axis=1), chunk[0])


def _back_token_by_token(
    call: Call, state: Array, chunk: Sequence[Array], of_state: Array, of_result: Array
) -> tuple[Array, Sequence[Array]]:
    xp, found = call.xp, []
    for at, token in reversed(list(enumerate(_tokens(call, state, chunk)))):
        query, key, _, decay, strength, grad = (each[:, at] for each in (*chunk, of_result))
        of_state = of_state + _outer(query, grad)
        of_written = _read(call, of_state, key)
        of_value = strength * of_written
        of_query = xp.sum(token.state * grad[..., None, :], axis=-1)
        of_key = xp.sum(of_state * (strength * token.news)[..., None, :], axis=-1)
        if call.attrs["delta"]:
            of_key = of_key - xp.sum(token.decayed * of_value[..., None, :], axis=-1)
            of_state = of_state - _outer(key, of_value)
        of_decay = xp.sum(of_state * token.decayed, axis=-1)
        found.append((of_query, of_key, of_value, of_decay, of_written * token.news))
        of_state = of_state * xp.exp(decay)[..., None]
    grads = [xp.stack(each, axis=1) for each in zip(*reversed(found), strict=True)]
    broadcast = [tuple(dim for dim in (3, 4) if operand.shape[dim] == 1) for operand in chunk]
    return of_state, [
        xp.sum(each, axis=dims, keepdims=True) if dims else each for each, dims in zip(grads, broadcast, strict=True)
    ]


KERNELS.update(chunked_kernels(_token_by_token, _back_token_by_token))
