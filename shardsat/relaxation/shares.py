"""From bounds on blocks to a bound on a pipeline, however its layers are shared out among its ranks.

The first block is always on the first rank, and the last on the last. A rank's bound grows with its number of the
others, so the slowest rank's is at least what the best sharing of those gives.
"""

import math

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.pipeline.passes import in_flight_at_first_turn
from shardsat.relaxation.blocks import Bounded


class Shares:
    """Arrays are by interleaving, by rank, and by the rank's number of inner blocks."""

    def __init__(self, blocks: int, ranks: int, interleavings: list[int], microbatches: int) -> None:
        self.ranks = ranks
        self.interleavings = interleavings
        self.inner = max(0, blocks - 2)
        self.chunks = np.array(interleavings)[:, None]
        self.passes: Floats = microbatches + (ranks - 1) / self.chunks[:, 0]
        self.counts = np.arange(min(self.inner, 2 * math.ceil(self.inner / ranks) + 1) + 1)
        """Any more than the last count for as many."""
        self.is_first, self.is_last = np.arange(ranks) == 0, np.arange(ranks) == ranks - 1
        self.fewest: Ints = self.chunks - self.is_first - self.is_last if ranks > 1 else self.inner + 0 * self.chunks
        self.in_flight = np.full((len(interleavings), ranks, max(interleavings)), np.inf)
        """By chunk. Those that a rank does not have are infinite."""
        for at, interleave in enumerate(interleavings):
            for rank in range(ranks):
                self.in_flight[at, rank, :interleave] = in_flight_at_first_turn(ranks, interleave, microbatches, rank)
        self._cuts = [self.chunks - ends for ends in (self.is_first, self.is_last)]
        self._lone = blocks == 1

    def totals(self, blocks: Floats, cut: tuple[float, float]) -> Floats:
        """A rank's blocks, the cheapest of the inner ones, and its cuts."""
        inner = np.append(0, np.cumsum(np.sort(blocks[1:-1])))[self.counts]
        ends = blocks[0] * self.is_first + blocks[-1] * (self.is_last & (not self._lone))
        totals: Floats = (ends + self._cuts[0] * cut[0] + self._cuts[1] * cut[1])[:, :, None] + inner
        return totals

    def average(self, blocks: Floats, cut: tuple[float, float]) -> Floats:
        """Over the ranks, by interleaving."""
        average: Floats = (blocks.sum() + (self.ranks * self.chunks[:, 0] - 1) * sum(cut)) / self.ranks
        return average

    def overpriced(self, bounded: Bounded, floors: Floats, copies: float) -> Floats:
        """What to take off for the chunks that have fewer than `copies` microbatches in flight.

        A bound is concave in the price of memory, so at a lower price it is at least on the line down to its floor.
        """
        lacking = np.maximum(0, 1 - self.in_flight / copies)
        above = np.maximum(0, bounded.blocks - floors)
        most = above[1:-1].max(initial=0)
        longest = np.ceil((self.counts + 1) / self.chunks)[:, None, :]
        at_the_ends = lacking[:, :, 0] * self.is_first * above[0] + lacking.max(axis=2) * self.is_last * above[-1]
        by_chunk = longest * most + max(0, bounded.cut[0]) + max(0, bounded.cut[1])
        loss: Floats = lacking.sum(axis=2)[:, :, None] * by_chunk + at_the_ends[:, :, None]
        return loss

    def best(self, times: Floats) -> Floats:
        """By interleaving, the least that the slowest rank can take."""
        forced = np.take_along_axis(times, self.fewest[:, :, None], axis=2).max(axis=(1, 2))
        further = np.where(self.counts > self.fewest[:, :, None], times, np.inf).reshape(len(times), -1)
        spare = self.inner - self.fewest.sum(axis=1)
        ranked = np.sort(np.hstack([np.full((len(times), 1), -np.inf), further]), axis=1)
        reached = ranked[np.arange(len(times)), np.minimum(spare, ranked.shape[1] - 1)]
        if self.counts[-1] < self.inner:
            reached = np.minimum(reached, times[:, :, -1].min(axis=1))
        best: Floats = np.maximum(forced, reached)
        return best

    def best_counts(self, times: Floats, at: int) -> list[int]:
        """A sharing that reaches it, for one interleaving."""
        counts = self.fewest[at].copy()
        for _ in range(self.inner - counts.sum()):
            counts[times[at, np.arange(self.ranks), np.minimum(counts + 1, self.counts[-1])].argmin()] += 1
        return list(counts.tolist())
