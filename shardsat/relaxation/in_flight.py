"""Bounds on the work of a pipeline's ranks that know how many microbatches each has in flight.

Each evaluation of a rough relaxation prices memory in its own way, and so suits some ranks better than others. To
compare them, a rank's share of the model is measured in floors, the times of its blocks' ops under an even split.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.relaxation.bubbles import Bubbles

# Counts of microbatches in flight are rounded down to powers of this.
_STEP = 1.25
# A block of at least this share of the usual one's floor counts as a whole one.
_USUAL = 0.93
_ROUNDOFF = 1e-9


class Priced(NamedTuple):
    """What a step's blocks cost at least, without what they save or make again."""

    blocks: Floats
    cut: tuple[float, float]
    memory: float
    """Nanoseconds a byte."""
    backward: float
    """The share of the backward passes' compute that counts."""


SpareCosts = Callable[[float, float, float], Floats]
"""From the price of memory, the share of compute and the microbatches in flight to what that adds to each block."""


def least_work(
    known: Sequence[Priced], spare: SpareCosts, floors: Floats, bubbles: Bubbles, limit: int, ceiling: float
) -> tuple[Floats, Floats]:
    """By schedule, for how long all ranks together are busy, and the busiest, if none is for `ceiling` or longer."""
    levels, level = np.unique(np.floor(np.log(bubbles.least_in_flight) / np.log(_STEP)), return_inverse=True)
    costs = np.array([[each.blocks + spare(each.memory, each.backward, _STEP**at) for each in known] for at in levels])
    costs, level = costs * (1 - _ROUNDOFF), level.reshape(bubbles.least_in_flight.shape)
    cuts, worths = np.array([each.cut for each in known]), np.array([each.memory * (limit + 1) for each in known])
    plain = costs[0].sum(axis=1) + np.outer(bubbles.chunks - 1, cuts.sum(axis=1)) - bubbles.ranks * worths
    if bubbles.ranks == 1:
        return plain.max(axis=1), plain.max(axis=1)
    best = int(plain.min(axis=0).argmax())
    busiest = bubbles.busiest(costs[0, best], known[best].cut) - worths[best]
    # A rank with the share x is busy for at least slope * x - allowance, by each evaluation.
    slopes = _middle(costs / np.maximum(1, floors)).clip(1)
    shares = (costs / slopes[:, :, None]).min(axis=(0, 1))
    # A block may cost less than nothing, where its neighbour bears what their border adds.
    shares, refund = shares.clip(0), -costs.min(axis=(0, 1)).clip(max=0).sum()
    # A rank with both ends of the model has one end of a cut fewer than a rank with one.
    with_ends = np.minimum(np.where(bubbles.is_last[:, :1], 0, cuts.min(axis=1)), cuts.sum(axis=1))
    sends = np.outer(bubbles.chunks / bubbles.ranks - 1, cuts.sum(axis=1)) + with_ends
    slopes, allowances = slopes[level], (worths - sends)[:, None, :]
    most = ((ceiling + refund + allowances) / slopes).min(axis=2)
    # The least total has the cheapest ranks full. Any one price of a share proves a bound on it.
    prices = np.linspace(slopes.min(), slopes.max(), 12)[:, None, None, None]
    losses = (allowances + (prices - slopes).clip(0) * most[:, :, None]).min(axis=3)
    work = (prices[:, 0, 0] * shares.sum() - losses.sum(axis=2)).max(axis=0) - refund
    usual = shares[shares >= _USUAL * _middle(shares)]
    fits = (most.sum(axis=1) >= shares.sum()) & (
        (most // max(1, usual.min())).sum(axis=1) >= len(usual) * (usual.min() >= 1)
    )
    return np.where(fits, np.maximum(work, plain.max(axis=1)), np.inf), busiest


def _middle(values: Floats) -> Floats:
    """Along the last axis. numpy's median takes many times as long."""
    return np.sort(values)[..., values.shape[-1] // 2]
