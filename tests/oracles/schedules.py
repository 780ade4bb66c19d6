"""1F1B and interleaved 1F1B, from their descriptions, and a clock that runs them event by event."""

import functools
import heapq

import numpy as np


def passes(ranks, chunks, microbatches, rank):
    """A rank's (chunk, phase, microbatch), in order."""
    size = 1 if chunks == 1 else microbatches // (microbatches // ranks)
    rounds = [range(first, first + size) for first in range(0, microbatches, size)]
    own = list(range(rank, ranks * chunks, ranks))
    forward = [(chunk, "forward", each) for one in rounds for chunk in own for each in one]
    backward = [(chunk, "backward", each) for one in rounds for chunk in own[::-1] for each in one]
    ahead = ranks - 1 - rank if chunks == 1 else 2 * (ranks - 1 - rank) + (chunks - 1) * size
    order, forward = forward[:ahead], forward[ahead:]
    while backward:
        order += [*forward[:1], backward[0]]
        forward, backward = forward[1:], backward[1:]
    return order


def finishing_times(ranks, chunks, microbatches, seconds):
    """By rank. `seconds` is by chunk and phase."""
    left = [passes(ranks, chunks, microbatches, rank) for rank in range(ranks)]
    done, running, busy, ends, now = set(), [], set(), [0] * ranks, 0
    while any(left) or running:
        for rank in set(range(ranks)) - busy:
            if left[rank]:
                chunk, phase, microbatch = left[rank][0]
                before = chunk + (1 if phase == "backward" else -1)
                if before in (-1, ranks * chunks) or (before, phase, microbatch) in done:
                    heapq.heappush(running, (now + seconds[chunk, phase], rank, left[rank].pop(0)))
                    busy.add(rank)
        now, rank, finished = heapq.heappop(running)
        done.add(finished)
        busy.remove(rank)
        ends[rank] = now
    return ends


def finishing_times_of_many(ranks, chunks, microbatches, time_of):
    """The same where `time_of(chunk, phase)` is an array, with an entry for each of many plans."""
    orders, time_of = [passes(ranks, chunks, microbatches, rank) for rank in range(ranks)], functools.cache(time_of)

    @functools.cache
    def end(chunk, phase, microbatch):
        order, before = orders[chunk % ranks], chunk + (1 if phase == "backward" else -1)
        place = order.index((chunk, phase, microbatch))
        arrives = 0 if before in (-1, ranks * chunks) else end(before, phase, microbatch)
        return np.maximum(end(*order[place - 1]) if place else 0, arrives) + time_of(chunk, phase)

    return [end(*order[-1]) for order in orders]
