"""The ways to share out a model's layers among a pipeline's ranks, and the least that each can cost."""

import copy
import heapq
import itertools
import math

import numpy as np

from shardsat.base.jit import Floats
from shardsat.step.layers import Blocks
from shardsat.step.stages import fewest_layers

Staging = tuple[int, ...]
"""Each rank's number of layers."""


class Stagings:
    """A staging costs what its dearest rank does. What is learnt of a rank counts wherever it has the same layers."""

    def __init__(self, blocks: Blocks, interleave: int, bounds: Floats, liked: Staging, is_only: bool = False) -> None:
        """`bounds` is by rank, the layers before it, and its own. Ties go to stagings that are like `liked`."""
        self._layers = blocks.layers
        self._liked = liked
        counts = np.arange(bounds.shape[2])
        fewest = np.array(fewest_layers(blocks, len(liked), interleave))[:, None]
        allowed = counts == np.array(liked)[:, None] if is_only else counts >= fewest
        self._bounds = np.where(allowed[:, None, :], bounds, np.inf)
        self._whole: dict[Staging, float] = {}

    def copy(self) -> "Stagings":
        return copy.deepcopy(self)

    def of_ranks(self, staging: Staging) -> list[float]:
        before = itertools.accumulate(staging, initial=0)
        return [self._bounds[rank, used, own] for rank, (used, own) in enumerate(zip(before, staging, strict=False))]

    def raise_rank(self, staging: Staging, rank: int, bound: float, wherever_it_starts: bool) -> None:
        at = (rank, slice(None) if wherever_it_starts else sum(staging[:rank]), staging[rank])
        self._bounds[at] = np.maximum(self._bounds[at], bound)

    def raise_whole(self, staging: Staging, bound: float) -> None:
        self._whole[staging] = max(bound, self._whole.get(staging, 0))

    def cheapest(self) -> tuple[float, Staging]:
        """Best first. The bound is infinite if none is left."""
        ranks, rest, serials = len(self._liked), self._completions(), itertools.count()
        # Each with its bound, its ranks left, its distance from the liked one, and the bound of the ranks that it has.
        heap: list[tuple[float, int, int, int, float, Staging]] = [(rest[0, 0], ranks, 0, 0, 0.0, ())]
        while heap and heap[0][0] < math.inf:
            bound, left, _, _, reached, staging = heapq.heappop(heap)
            if not left:
                return bound, staging
            rank, used = len(staging), sum(staging)
            for count in range(min(self._layers - used + 1, self._bounds.shape[2])):
                own, longer = max(reached, self._bounds[rank, used, count]), (*staging, count)
                least = max(own, rest[rank + 1, used + count], self._whole.get(longer, 0))
                if least < math.inf:
                    distance = abs(used + count - sum(self._liked[: rank + 1]))
                    heapq.heappush(heap, (max(bound, least), left - 1, distance, next(serials), own, longer))
        return math.inf, self._liked

    def _completions(self) -> Floats:
        """By rank and the layers before it, the least that it and those after it can cost."""
        ranks, _, counts = self._bounds.shape
        rest = np.full((ranks + 1, self._layers + counts), np.inf)
        rest[ranks, self._layers] = 0
        after = np.arange(self._layers + 1)[:, None] + np.arange(counts)
        for rank in reversed(range(ranks)):
            rest[rank, : self._layers + 1] = np.maximum(self._bounds[rank], rest[rank + 1, after]).min(axis=1)
        return rest
