"""Sets of ways to split a model's blocks into the chunks of a pipeline."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints

Split = tuple[int, ...]
"""Each chunk's number of blocks."""

# With this share of equal blocks, they set the slope, and the others are exceptions.
_MOST = 0.6


class Splits(NamedTuple):
    """All splits of so many blocks in which each chunk's number lies within its limits."""

    blocks: int
    fewest: Split
    most: Split

    @staticmethod
    def every(blocks: int, chunks: int) -> "Splits":
        return Splits(blocks, (1,) * chunks, (blocks - chunks + 1,) * chunks).limited(0, 1, blocks)

    @staticmethod
    def only(split: Split) -> "Splits":
        return Splits(sum(split), split, split)

    @property
    def is_empty(self) -> bool:
        return any(map(int.__gt__, self.fewest, self.most))

    @property
    def is_single(self) -> bool:
        return self.fewest == self.most

    def holds(self, split: Split) -> bool:
        return all(low <= own <= high for low, own, high in zip(self.fewest, split, self.most, strict=True))

    def limited(self, chunk: int, fewest: int, most: int) -> "Splits":
        """Those that give the chunk a number in this range. The other chunks' limits follow."""
        low, high = np.array(self.fewest), np.array(self.most)
        low[chunk], high[chunk] = max(low[chunk], fewest), min(high[chunk], most)
        low, high = np.maximum(low, self.blocks - high.sum() + high), np.minimum(high, self.blocks - low.sum() + low)
        return Splits(self.blocks, tuple(low.tolist()), tuple(high.tolist()))

    def parted(self, split: Split, chunks: Iterable[int]) -> tuple["Splits", list["Splits"]]:
        """Those that agree with `split` on these chunks, and all others."""
        agreeing, others = self, []
        for chunk in chunks:
            own = split[chunk]
            others += [agreeing.limited(chunk, 1, own - 1), agreeing.limited(chunk, own + 1, self.blocks)]
            agreeing = agreeing.limited(chunk, own, own)
        return agreeing, [each for each in others if not each.is_empty]

    def halves(self, counts: Floats) -> Iterator["Splits"]:
        """On either side of the count that is furthest from a whole number."""
        chunk = int(np.where(np.less(self.fewest, self.most), np.abs(counts - counts.round()), -1).argmax())
        below = min(max(int(counts[chunk]), self.fewest[chunk]), self.most[chunk] - 1)
        return (self.limited(chunk, *ends) for ends in ((1, below), (below + 1, self.blocks)))

    def nearest(self, counts: Floats, owners: Ints) -> Split:
        """One of them. The ranks' sums are kept as near as can be, and then the chunks' own counts."""
        split = np.clip(np.floor(counts + 1e-6).astype(np.int64), self.fewest, self.most)
        while step := int(np.sign(self.blocks - split.sum())):
            lacking = (counts - split) * step
            movable = np.less(split, self.most) if step > 0 else np.greater(split, self.fewest)
            split[np.lexsort((lacking, np.bincount(owners, lacking).round(3)[owners], movable))[-1]] += step
        return tuple(split.tolist())

    def least_sums(self, values: Floats) -> tuple[Floats, Floats]:
        """For each row of values by block, a slope; and by chunk, a constant. A chunk's sum is not below that line."""
        inner = values[:, 1:-1] if self.blocks > 2 else values
        median = np.median(inner, axis=1)
        slopes = np.where((inner == median[:, None]).mean(axis=1) >= _MOST, median, inner.mean(axis=1))
        rest = np.cumsum(np.hstack([np.zeros((len(values), 1)), values - slopes[:, None]]), axis=1)[:, None, :]
        low, high = (np.cumsum([0, *each]) for each in (self.fewest, self.most))
        first, last = np.maximum(low, self.blocks - high[-1] + high), np.minimum(high, self.blocks - low[-1] + low)
        places = np.arange(self.blocks + 1)
        can_start = (first[:, None] <= places) & (places <= last[:, None])
        before = np.maximum.accumulate(np.where(can_start[:-1], rest, -np.inf), axis=2)[:, :, :-1]
        return slopes, np.where(can_start[1:, 1:], rest[:, :, 1:] - before, np.inf).min(axis=2)
