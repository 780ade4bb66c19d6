"""1F1B from its description, the other schedules as PyTorch orders them, and a clock that runs them.

Of a schedule of ours, it reads only the name and the three sizes.
"""

import functools
from types import SimpleNamespace

import numpy as np

IN_TORCH = {
    "1f1b": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
    "zb-v": "ScheduleZBVZeroBubble",
    "dualpipe-v": "ScheduleDualPipeV",
}


def chunks_of(schedule, rank):
    if schedule.name in ("zb-v", "dualpipe-v"):
        return [rank, 2 * schedule.ranks - 1 - rank]
    return list(range(rank, schedule.ranks * schedule.interleave, schedule.ranks))


def passes(schedule, rank):
    """A rank's (chunk, phase, microbatch, whether a send follows), in order."""
    if schedule.name != "1f1b":
        return torch_order(schedule, rank)
    ranks, chunks, microbatches = schedule.ranks, schedule.interleave, schedule.microbatches
    size = 1 if chunks == 1 else microbatches // (microbatches // ranks)
    rounds, own = [range(first, first + size) for first in range(0, microbatches, size)], chunks_of(schedule, rank)
    forward = [(chunk, "forward", each, True) for one in rounds for chunk in own for each in one]
    backward = [(chunk, "backward", each, True) for one in rounds for chunk in own[::-1] for each in one]
    ahead = ranks - 1 - rank if chunks == 1 else 2 * (ranks - 1 - rank) + (chunks - 1) * size
    order, forward = forward[:ahead], forward[ahead:]
    while backward:
        order += [*forward[:1], backward[0]]
        forward, backward = forward[1:], backward[1:]
    return order


def torch_order(schedule, rank):
    unsplit = [("backward", True)] if schedule.name == "1f1b" else [("backward", False), ("weight", True)]
    phases = {
        "FORWARD": [("forward", True)],
        "BACKWARD_INPUT": [("backward", True)],
        "BACKWARD_WEIGHT": [("weight", False)],
        "FULL_BACKWARD": unsplit,
    }
    actions = [each for action in _torch_orders(schedule)[rank] if action for each in action.sub_actions or [action]]
    return [
        (each.stage_index, phase, each.microbatch_index, sends)
        for each in actions
        for phase, sends in phases[each.computation_type.name]
    ]


@functools.cache
def _torch_orders(schedule):
    """With stand-ins for the stages, which would need a process group."""
    from torch.distributed.pipelining import schedules

    shared = {"num_stages": schedule.ranks * schedule.interleave, "group_size": schedule.ranks, "group_rank": 0}
    stages = [
        SimpleNamespace(stage_index=chunk, submod=SimpleNamespace(modules=list), **shared)
        for chunk in chunks_of(schedule, 0)
    ]
    return getattr(schedules, IN_TORCH[schedule.name])(stages, schedule.microbatches).pipeline_order


def finishing_times(schedule, time_of):
    """By rank. `time_of(chunk, phase)` is a number, or an array with an entry for each of many plans."""
    left, time_of = [passes(schedule, rank)[::-1] for rank in range(schedule.ranks)], functools.cache(time_of)
    ends, arrivals, last = [0] * schedule.ranks, {}, schedule.ranks * schedule.interleave - 1
    for _ in range(sum(map(len, left))):
        for rank in (rank for rank, order in enumerate(left) if order):
            chunk, phase, microbatch, sends = left[rank][-1]
            direction = 1 if phase == "forward" else -1
            needs_nothing = phase == "weight" or chunk == (0 if phase == "forward" else last)
            if needs_nothing or (chunk, direction, microbatch) in arrivals:
                arrives = 0 if needs_nothing else arrivals[chunk, direction, microbatch]
                ends[rank] = np.maximum(ends[rank], arrives) + time_of(chunk, phase)
                if sends:
                    arrivals[chunk + direction, direction, microbatch] = ends[rank]
                left[rank].pop()
    assert not any(left)
    return ends
