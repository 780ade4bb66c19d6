"""A bound on the work of a pipeline's ranks that knows how many microbatches each has in flight.

Each evaluation of a relaxation prices memory in its own way, and so suits some ranks better than others. A rank's
share of the model is measured by its floor, the time of its blocks if their ops are split evenly.
"""

from collections.abc import Sequence

import numpy as np

from shardsat.base.jit import Floats
from shardsat.relaxation import resources
from shardsat.relaxation.usage import LeastCosts


def least_work(
    known: Sequence[LeastCosts], floors: Floats, in_flight: Floats, chunks: Floats, limit: int, ceiling: float
) -> Floats:
    """By schedule, for how long all ranks together are busy in any plan in which none is for `ceiling` or longer.

    `known` count each pass and the update as often as a step does, and so do the blocks' `floors`. `in_flight` is by
    schedule and rank, for the rank's chunk that has fewest.
    """
    costs = np.array([floors, *(each.blocks for each in known)])
    memory = np.array([[0, 0], *(each.prices[[resources.RESIDENT, resources.STASH]] for each in known)])
    sends = min(0, *(min(each.cut) for each in known)) * 2 * chunks
    # A rank with the share x is busy for at least slope * x - allowance, less its blocks' deficits.
    slopes = np.median(costs / np.maximum(1, floors), axis=1).clip(1)
    deficits = slopes[:, None] * floors - costs
    allowances = np.maximum(memory[:, 0], memory[:, 1] / in_flight[:, :, None]) * (limit + 1)
    slack = deficits.clip(0).sum(axis=1) - sends[:, None, None]
    most = ((ceiling + allowances + slack) / slopes).min(axis=2)
    # Each rank is judged by the evaluation that is best for it, against one slope that all share.
    losses = allowances[:, :, None, :] + (slopes[:, None] - slopes).clip(0) * most[:, :, None, None]
    chosen = losses.argmin(axis=3)[..., None] == np.arange(len(slopes))
    lacking = np.where(chosen.any(axis=1)[..., None], deficits, -np.inf).max(axis=2).sum(axis=2)
    work = (slopes * floors.sum() - losses.min(axis=3).sum(axis=1) - lacking).max(axis=1) + sends
    found: Floats = np.where(most.sum(axis=1) < floors.sum(), np.inf, work)
    return found
