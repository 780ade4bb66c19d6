"""Kernels that take tokens to the slots of their experts, and back."""

from typing import NamedTuple

from shardsat.rules.ops.routing import grouped
from shardsat.runtime.blocks import Span
from shardsat.runtime.kernels.call import Call, kernel_of
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.tensor import Shape


class _Seats(NamedTuple):
    """For each token and route, where it stands in this device's queues. Tokens keep their order."""

    places: list[Array]
    """Its two groups, its expert and its slot."""
    is_here: Array
    longest: Array


def _seats(call: Call, choice: Array, groups: Shape, experts: Span) -> _Seats:
    xp, library = call.xp, call.library
    outer, rows, inner, columns = grouped(tuple(choice.shape), groups)
    shape = (outer, rows, inner, columns, choice.shape[-1])
    expert = xp.moveaxis(library.cast(choice, "i64").reshape(shape), 2, 1).reshape((outer, inner, -1)) - experts.start
    wants = library.cast(expert[..., None] == library.arange(experts.size), "i64")
    taken = xp.cumulative_sum(wants, axis=2)
    slot, is_here = xp.sum(taken * wants, axis=-1) - 1, (expert >= 0) & (expert < experts.size)
    index = (library.arange(outer)[:, None, None], library.arange(inner)[:, None], expert, slot)

    def by_token(values: Array) -> Array:
        spread = xp.broadcast_to(values, expert.shape).reshape((outer, inner, rows, columns, -1))
        return xp.moveaxis(spread, 1, 2).reshape(choice.shape)

    return _Seats([by_token(each) for each in index], by_token(is_here), xp.max(taken))


def _within(call: Call, seats: _Seats, slots: int) -> tuple[list[Array], Array]:
    is_seated = seats.is_here & (seats.places[-1] < slots)
    return [call.or_zero(is_seated, each) for each in seats.places], is_seated[..., None]


@kernel_of("longest_queue")
def _longest_queue(call: Call, choice: Array) -> Array:
    queues, whole = call.attrs["queues"], call.node.signature.operands[0].shape
    _, rows, _, columns = grouped(whole, queues)
    is_flat = queues[0] > whole[0]
    groups = (
        (choice.shape[0] * choice.shape[1], 1) if is_flat else (choice.shape[0] // rows, choice.shape[1] // columns)
    )
    return _seats(call, choice, groups, Span(0, queues[2])).longest


@kernel_of("dispatch")
def _dispatch(call: Call, x: Array, choice: Array, longest: Array | None = None) -> Array:
    outer, inner, experts, priced, width = call.shape
    seats = _seats(call, choice, call.shape, call.results[0][2])
    most = choice.shape[0] * choice.shape[1] * choice.shape[2] // (outer * inner)
    slots = max(priced, call.library.length(seats.longest if longest is None else longest, most))
    index, is_seated = _within(call, seats, slots)
    routed = call.xp.broadcast_to(x, (*choice.shape, width))
    return call.library.add_at((outer, inner, experts, slots, width), index, call.or_zero(is_seated, routed))


@kernel_of("collect")
def _collect(call: Call, queues: Array, choice: Array, _: Array | None = None) -> Array:
    index, is_seated = _within(call, _seats(call, choice, tuple(queues.shape), call.operands[0][2]), queues.shape[3])
    return call.or_zero(is_seated, queues[tuple(index)])
