"""What a block uses, and how multipliers turn that into one cost. Times are for one microbatch, or for once a step."""

from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.space.options import Overlap
from shardsat.space.overlap import WINDOWED_SHARE
from shardsat.space.timeline import Role
from shardsat.step.program import Pass

COUNT = 11
FORWARD, BACKWARD, UPDATE, FORWARD_MOVES, BACKWARD_MOVES, FETCH, REDUCE, RETURN, LEAVE, RESIDENT, STASH = range(COUNT)
"""Compute by pass; the activations' moves by pass; the moves of weights and gradients in the forward and the backward
pass, and once a step beside each of those; memory that is held once; and memory for each microbatch in flight."""

WINDOWS = ((FORWARD, FETCH, RETURN), (BACKWARD, REDUCE, LEAVE))
COMPUTE = {"forward": FORWARD, "backward": BACKWARD, "update": UPDATE}
MOVES = (FORWARD_MOVES, BACKWARD_MOVES)


def of_move(is_weight: bool, phase: Pass, target: Role) -> int:
    if not is_weight:
        return MOVES[phase == "backward"]
    return {"forward": FETCH, "backward": REDUCE, "update": RETURN if target == "held" else LEAVE}[phase]


class Repeats(NamedTuple):
    """How often each pass and the update count."""

    forward: float
    backward: float
    update: float

    def windows(self, side: int) -> tuple[float, float]:
        """How many passes of one phase have the traffic of once a step beside them, and how many do not."""
        at_the_end = min(self.update, self[side])
        return at_the_end, self[side] - at_the_end


class Multipliers(NamedTuple):
    memory: float = 0.0
    """Nanoseconds a byte."""
    ends: tuple[float, ...] = (0.0, 0.0)
    middles: tuple[float, ...] = (0.0, 0.0)
    """In the forward and the backward windows, the weight of the traffic. Compute has the rest."""

    def towards(self, other: "Multipliers", share: float) -> "Multipliers":
        def between(own: float, theirs: float) -> float:
            return own + share * (theirs - own)

        ends, middles = tuple(map(between, self.ends, other.ends)), tuple(map(between, self.middles, other.middles))
        return Multipliers(between(self.memory, other.memory), ends, middles)


def windowed_share(overlap: Overlap) -> float:
    return WINDOWED_SHARE * (overlap == "auto")


def time_prices(repeats: Repeats, overlap: Overlap, at: Multipliers | None = None) -> Floats:
    """No rank's passes and update, so repeated, take less than its usage at these prices."""
    prices, windowed, at = np.zeros(COUNT), windowed_share(overlap), at or Multipliers()
    prices[UPDATE], exposed = repeats.update, 1 - (windowed if overlap == "auto" else overlap)
    for side, (compute, traffic, once) in enumerate(WINDOWS):
        at_the_end, others = repeats.windows(side)
        shifted = windowed * (at_the_end * at.ends[side] + others * at.middles[side])
        prices[MOVES[side]], prices[compute] = repeats[side], repeats[side] - shifted
        prices[traffic] = exposed * repeats[side] + shifted
        prices[once] = exposed * repeats.update + windowed * at_the_end * at.ends[side]
    return prices


def busy_time(usage: Floats, microbatches: Ints, overlap: Overlap) -> Floats:
    """Ranks that share this usage are together busy for no less. Its last axes are the count and the resource."""
    prices = time_prices(Repeats(1, 1, 0), overlap), time_prices(Repeats(0, 0, 1), overlap)
    time: Floats = usage @ prices[0] * microbatches + usage @ prices[1]
    for compute, traffic, once in WINDOWS:
        beyond = usage[..., traffic] - usage[..., compute]
        time += windowed_share(overlap) * ((microbatches - 1) * beyond.clip(0) + (beyond + usage[..., once]).clip(0))
    return time


def pass_prices(overlap: Overlap) -> tuple[Floats, Floats]:
    """Of one forward and of one backward pass, if compute hides all the traffic that it may."""
    return time_prices(Repeats(1, 0, 0), overlap), time_prices(Repeats(0, 1, 0), overlap)


def memory_prices(in_flight: float) -> Floats:
    prices = np.zeros(COUNT)
    prices[[RESIDENT, STASH]] = 1, in_flight
    return prices


def longer_streams(usage: Floats) -> Multipliers:
    """All weight goes to the stream that takes longer in each window."""
    beyond = [(usage[traffic] - usage[compute], usage[once]) for compute, traffic, once in WINDOWS]
    return Multipliers(
        0, tuple(float(each + once > 0) for each, once in beyond), tuple(float(each > 0) for each, _ in beyond)
    )
