"""Kernels of a mixture of experts. They take the device's experts one at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from shardsat.runtime.kernels.call import Call, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.pointwise import activate, slope_at


class _Visit(NamedTuple):
    """The tokens that one expert serves."""

    rows: Array
    chosen: Array
    """[token, route]: whether the route leads to this expert."""
    weight: Array
    """[token, 1]."""
    halves: Array
    """[half, token, hidden], before the activation."""
    hidden: Array


def _visits(call: Call, x: Array, choice: Array, share: Array, up: Array) -> Iterator[_Visit]:
    xp, first = call.xp, call.operands[-1][0].start
    for expert in range(up.shape[0]):
        chosen = choice == first + expert
        rows = call.library.at_least(xp.any(chosen, axis=-1))
        halves = call.library.widened(call.library.einsum("td,hfd->htf", x[rows], up[expert]))
        hidden = activate(call, call.attrs["activation"], halves[0]) * (halves[1] if up.shape[1] > 1 else 1)
        weight = xp.sum(call.or_zero(chosen[rows], share[rows]), axis=-1, keepdims=True)
        yield _Visit(rows, chosen[rows], weight, halves, hidden)


def _by_token(x: Array) -> Array:
    return x.reshape((-1, x.shape[-1]))


@kernel_of("experts")
def _experts(call: Call, x: Array, choice: Array, share: Array, up: Array, down: Array) -> Array:
    x, up, down = map(call.promoted, (_by_token(x), up, down))
    total: Array = 0
    for expert, visit in enumerate(_visits(call, x, _by_token(choice), _by_token(share), up)):
        served = call.library.einsum("tf,df->td", call.promoted(visit.hidden * visit.weight), down[expert])
        total = total + call.library.add_at(x.shape, [visit.rows], served)
    return total.reshape(call.shape)


@kernel_of("experts_grad")
def _experts_grad(
    call: Call, grad: Array, x: Array, choice: Array, share: Array, up: Array, down: Array
) -> list[Array]:
    library, xp, activation = call.library, call.xp, call.attrs["activation"]
    grad, tokens, up, down = map(call.promoted, (_by_token(grad), _by_token(x), up, down))
    shares = _by_token(share)
    x_grad: Array = 0
    share_grad: Array = 0
    up_grads, down_grads = [], []
    for expert, (rows, chosen, weight, halves, hidden) in enumerate(
        _visits(call, tokens, _by_token(choice), shares, up)
    ):
        pulled = library.einsum("td,df->tf", grad[rows], down[expert])
        gate_grad = pulled * weight * slope_at(call, activation, halves[0])
        if up.shape[1] > 1:
            half_grads = xp.stack([gate_grad * halves[1], pulled * weight * activate(call, activation, halves[0])])
        else:
            half_grads = gate_grad[None]
        half_grads = call.promoted(half_grads)
        x_grad = x_grad + library.add_at(tokens.shape, [rows], library.einsum("htf,hfd->td", half_grads, up[expert]))
        share_grad = share_grad + library.add_at(
            shares.shape, [rows], xp.sum(pulled * hidden, axis=-1)[:, None] * chosen
        )
        up_grads.append(library.einsum("htf,td->hfd", half_grads, tokens[rows]))
        down_grads.append(library.einsum("td,tf->df", grad[rows], call.promoted(hidden * weight)))
    return [x_grad.reshape(x.shape), share_grad.reshape(share.shape), xp.stack(up_grads), xp.stack(down_grads)]
