"""What a block uses, and how multipliers turn that into one cost. Times are for one microbatch, or for once a step."""

from typing import Any, NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.space.options import Overlap
from shardsat.space.overlap import WINDOWED_SHARE
from shardsat.space.timeline import Role
from shardsat.step.program import Pass

FORWARD, BACKWARD, UPDATE, MOVES, FETCH, REDUCE, RETURN, LEAVE, RESIDENT, STASH = range(COUNT := 10)
"""Compute by pass; the activations' moves; the moves of weights and gradients in the forward and in the backward pass,
and once a step beside each of those; memory that is held once; and memory for each microbatch in flight."""

WINDOWS = ((FORWARD, FETCH, RETURN), (BACKWARD, REDUCE, LEAVE))
COMPUTE = {"forward": FORWARD, "backward": BACKWARD, "update": UPDATE}


def of_weights_move(phase: Pass, target: Role) -> int:
    return {"forward": FETCH, "backward": REDUCE, "update": RETURN if target == "held" else LEAVE}[phase]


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


def time_prices(passes: float, overlap: Overlap, at: Multipliers) -> Floats:
    """`passes` counts the microbatches and the bubble. No plan's time is below its usage at these prices."""
    prices = np.zeros(COUNT)
    prices[[FORWARD, BACKWARD, MOVES]], prices[UPDATE] = passes, 1
    exposed = 1 - (WINDOWED_SHARE if overlap == "auto" else overlap)
    for (compute, traffic, once), end, middle in zip(WINDOWS, at.ends, at.middles, strict=True):
        windowed = WINDOWED_SHARE * (overlap == "auto")
        shifted = windowed * (end + (passes - 1) * middle)
        prices[compute] -= shifted
        prices[traffic], prices[once] = exposed * passes + shifted, exposed + windowed * end
    return prices


def step_time(usage: Floats, passes: Any, overlap: Overlap) -> Any:
    """Of a rank. The resources are the last dim."""
    used = usage if usage.ndim == 1 else np.moveaxis(usage, -1, 0)
    exposed = 1 - (WINDOWED_SHARE if overlap == "auto" else overlap)
    time = passes * (used[FORWARD] + used[BACKWARD] + used[MOVES]) + used[UPDATE]
    for compute, traffic, once in WINDOWS:
        time = time + exposed * (passes * used[traffic] + used[once])
        if overlap == "auto":
            beyond = used[traffic] - used[compute]
            time = time + WINDOWED_SHARE * ((passes - 1) * np.maximum(0, beyond) + np.maximum(0, beyond + used[once]))
    return time
