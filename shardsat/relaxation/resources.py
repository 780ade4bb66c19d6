"""What a block uses, and how multipliers turn that into one cost. Times are for one microbatch, or for once a step."""

import functools
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.space.offload import HostWork
from shardsat.space.options import Overlap
from shardsat.space.overlap import WINDOWED_SHARE
from shardsat.space.timeline import Role
from shardsat.step.program import Pass

Value = TypeVar("Value")

COUNT = 17
FORWARD, BACKWARD, WEIGHT, UPDATE = range(4)
"""Compute. `WEIGHT` is what a split backward pass would defer, and is not part of `BACKWARD`."""
FORWARD_MOVES, BACKWARD_MOVES, WEIGHT_MOVES = range(4, 7)
"""Of activations, less the share that can run beside compute."""
FETCH, REDUCE, RETURN, LEAVE = range(7, 11)
"""The moves of weights and gradients in the forward and the backward pass, and once a step beside each of those."""
FORWARD_HOST, BACKWARD_HOST, WEIGHT_HOST = range(11, 14)
RESIDENT, STASH, PENDING = range(14, COUNT)
"""Memory that is held once, and for each microbatch that awaits its backward pass, or the second half of that."""

MOVES, HOSTS = (FORWARD_MOVES, BACKWARD_MOVES), (FORWARD_HOST, BACKWARD_HOST, WEIGHT_HOST)
MEMORY = [RESIDENT, STASH, PENDING]
_COMPUTE, _LAUNCHES = ([FORWARD], [BACKWARD, WEIGHT]), ([FORWARD_HOST], [BACKWARD_HOST, WEIGHT_HOST])
_ALWAYS = ([FORWARD, FORWARD_MOVES], [BACKWARD, WEIGHT, BACKWARD_MOVES, WEIGHT_MOVES])
_TRAFFIC, _ONCE = (FETCH, REDUCE), (RETURN, LEAVE)
WINDOWS, RIVALS = 4, 2
"""The forward and the backward window at the step's ends, and those between. Traffic and the host vie with compute."""


def of_op(phase: Pass, is_deferred: bool) -> int:
    return WEIGHT if is_deferred else {"forward": FORWARD, "backward": BACKWARD, "update": UPDATE}[phase]


def host_of(compute: int) -> int | None:
    return None if compute == UPDATE else HOSTS[compute]


def of_move(is_weight: bool, phase: Pass, target: Role, is_deferred: bool) -> int:
    if not is_weight:
        return WEIGHT_MOVES if is_deferred else MOVES[phase == "backward"]
    return {"forward": FETCH, "backward": REDUCE, "update": RETURN if target == "held" else LEAVE}[phase]


def of_host_work(work: HostWork) -> int:
    return UPDATE if work.phase == "update" else (_TRAFFIC if work.can_hide else MOVES)[work.phase == "backward"]


class Repeats(NamedTuple):
    """How often each pass and the update count."""

    forward: float
    backward: float
    update: float

    @property
    def by_window(self) -> Floats:
        """Only a pass at the step's end has the traffic of once a step beside it."""
        ends = np.minimum(self.update, self[:2])
        return np.append(ends, self[:2] - ends)


class Multipliers(NamedTuple):
    memory: float = 0.0
    """Nanoseconds a byte."""
    weights: tuple[float, ...] = (0.0,) * (WINDOWS * RIVALS)
    """By window and rival. Compute has the rest."""

    def towards(self, other: "Multipliers", share: float) -> "Multipliers":
        def between(own: float, theirs: float) -> float:
            return own + share * (theirs - own)

        return Multipliers(between(self.memory, other.memory), tuple(map(between, self.weights, other.weights)))


@functools.cache
def excesses(overlap: Overlap) -> Floats:
    """By window and rival, the prices that give what the rival takes beyond compute."""
    prices = np.zeros((WINDOWS, RIVALS, COUNT))
    for window, (traffic, host) in enumerate(prices):
        side = window % 2
        prices[window][:, _COMPUTE[side]], host[_LAUNCHES[side]] = -WINDOWED_SHARE, 1
        traffic[[_TRAFFIC[side], *[_ONCE[side]] * (window < 2)]] = WINDOWED_SHARE * (overlap == "auto")
    return prices


@functools.cache
def _ordinary_prices(overlap: Overlap) -> Floats:
    """Of one forward pass, one backward pass and the update, if compute is the busiest stream."""
    prices, exposed = np.zeros((3, COUNT)), 1 - (WINDOWED_SHARE if overlap == "auto" else overlap)
    for side, own in enumerate(prices[:2]):
        own[_ALWAYS[side]], own[_TRAFFIC[side]] = 1, exposed
    prices[2, [UPDATE, *_ONCE]] = 1, exposed, exposed
    return prices


def time_prices(repeats: Repeats, overlap: Overlap, at: Multipliers | None = None) -> Floats:
    """No rank's passes and update, so repeated, take less than its usage at these prices."""
    prices: Floats = np.array(repeats) @ _ordinary_prices(overlap)
    if at and any(at.weights):
        prices += (repeats.by_window.repeat(RIVALS) * at.weights) @ excesses(overlap).reshape(-1, COUNT)
    return prices


def busy_time(usage: Floats, microbatches: Ints, overlap: Overlap) -> Floats:
    """Ranks that share this usage are together busy for no less. Its last axes are the count and the resource."""
    ordinary, beyond = usage @ _ordinary_prices(overlap).T, usage @ excesses(overlap).reshape(-1, COUNT).T
    beyond = np.maximum(beyond[..., ::RIVALS], beyond[..., 1::RIVALS]).clip(0)
    time: Floats = (ordinary[..., 0] + ordinary[..., 1]) * microbatches + ordinary[..., 2]
    return time + beyond[..., 0] + beyond[..., 1] + (microbatches - 1) * (beyond[..., 2] + beyond[..., 3])


def unit_prices(*chosen: int) -> Floats:
    prices = np.zeros(COUNT)
    prices[list(chosen)] = 1
    return prices


class Passes(NamedTuple, Generic[Value]):
    forward: Value
    backward: Value
    inputs: Value
    weights: Value
    """Those two are the halves of a backward pass that is split."""


@functools.cache
def pass_prices(overlap: Overlap, waits: bool = False) -> Passes[Floats]:
    """If compute is the busiest stream, or if the pass `waits` for the host. Neither half has weights' traffic."""
    halves = unit_prices(BACKWARD, BACKWARD_MOVES), unit_prices(WEIGHT, WEIGHT_MOVES)
    prices = np.array([*_ordinary_prices(overlap)[:2], *halves])
    if waits:
        prices[:, HOSTS] = prices[:, :UPDATE]
        prices[:, :UPDATE] *= 1 - WINDOWED_SHARE
    return Passes(*prices)


def memory_prices(in_flight: float, pending: float = 0) -> Floats:
    prices = np.zeros(COUNT)
    prices[MEMORY] = 1, in_flight, pending
    return prices


def longer_streams(usage: Floats, overlap: Overlap) -> Multipliers:
    """All weight goes to the stream that takes longest in each window."""
    beyond = excesses(overlap) @ usage
    return Multipliers(0, tuple((np.eye(RIVALS)[beyond.argmax(axis=1)] * (beyond > 0)).ravel().tolist()))
