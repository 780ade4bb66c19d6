"""Sets of ways to split a model's blocks into the chunks of a pipeline."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.pipeline.schedule import PipelineSchedule

Split = tuple[int, ...]
"""Each chunk's number of blocks."""

_WHOLE = 1e-4


class Splits(NamedTuple):
    """All splits of so many blocks in which each chunk's number lies within its limits, and so does each rank's."""

    blocks: int
    owners: tuple[int, ...]
    fewest: Split
    most: Split
    ranks_fewest: tuple[int, ...]
    ranks_most: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def every(blocks: int, schedule: PipelineSchedule) -> "Splits":
        by_chunk, by_rank = (((1,) * count, (blocks,) * count) for count in (schedule.chunks, schedule.ranks))
        return Splits(blocks, tuple(schedule.owners.tolist()), *by_chunk, *by_rank).limited(0, 1, blocks)

    def only(self, split: Split) -> "Splits":
        return self._replace(fewest=split, most=split)

    @property
    def is_empty(self) -> bool:
        low, high = (np.bincount(self.owners, each) for each in (self.fewest, self.most))
        low, high = np.maximum(low, self.ranks_fewest), np.minimum(high, self.ranks_most)
        return (
            any(map(int.__gt__, self.fewest, self.most))
            or bool((low > high).any())
            or not int(low.sum()) <= self.blocks <= int(high.sum())
        )

    @property
    def is_single(self) -> bool:
        return self.fewest == self.most

    def holds(self, split: Split) -> bool:
        is_within = all(low <= own <= high for low, own, high in zip(self.fewest, split, self.most, strict=True))
        return is_within and not self.only(split).is_empty

    def limited(self, chunk: int, fewest: int, most: int) -> "Splits":
        """Those that give the chunk a number in this range. The other chunks' limits follow."""
        low, high = np.array(self.fewest), np.array(self.most)
        low[chunk], high[chunk] = max(low[chunk], fewest), min(high[chunk], most)
        low, high = np.maximum(low, self.blocks - high.sum() + high), np.minimum(high, self.blocks - low.sum() + low)
        return self._replace(fewest=tuple(low.tolist()), most=tuple(high.tolist()))

    def parted(self, split: Split, chunks: Iterable[int]) -> tuple["Splits", list["Splits"]]:
        """Those that agree with `split` on these chunks, and all others."""
        agreeing, others = self, []
        for chunk in chunks:
            own = split[chunk]
            others += [agreeing.limited(chunk, 1, own - 1), agreeing.limited(chunk, own + 1, self.blocks)]
            agreeing = agreeing.limited(chunk, own, own)
        return agreeing, [each for each in others if not each.is_empty]

    def halves_by_rank(self, counts: Floats) -> list["Splits"]:
        """On either side of the rank's number that is furthest from a whole one. There are none if all are whole."""
        sums = np.bincount(self.owners, counts)
        if (off := np.abs(sums - sums.round()))[rank := int(off.argmax())] < _WHOLE:
            return []
        low, high = list(self.ranks_fewest), list(self.ranks_most)
        low[rank], high[rank] = int(sums[rank]) + 1, int(sums[rank])
        return [self._replace(ranks_most=tuple(high)), self._replace(ranks_fewest=tuple(low))]

    def halves(self, counts: Floats) -> list["Splits"]:
        """The same by the chunks' numbers."""
        if (off := np.abs(counts - counts.round()))[chunk := int(off.argmax())] < _WHOLE:
            return []
        return [self.limited(chunk, 1, int(counts[chunk])), self.limited(chunk, int(counts[chunk]) + 1, self.blocks)]

    def nearest(self, counts: Floats) -> Split:
        """Within the chunks' limits. The ranks' sums are kept as near as can be, and then the chunks' own counts."""
        owners = list(self.owners)
        split = np.clip(np.floor(counts + _WHOLE).astype(np.int64), self.fewest, self.most)
        while step := int(np.sign(self.blocks - split.sum())):
            lacking = (counts - split) * step
            movable = np.less(split, self.most) if step > 0 else np.greater(split, self.fewest)
            split[np.lexsort((lacking, np.bincount(owners, lacking).round(3)[owners], movable))[-1]] += step
        return tuple(split.tolist())

    def least_sums(self, values: Floats) -> tuple[Floats, Floats]:
        """For each row of values by block, and by chunk, a slope and a constant. Its sum is not below that line.

        The usual block's slope suits a model with a few odd layers, and the mean suits one in which they recur. Each
        chunk gets the line that is higher at its likely number of blocks.
        """
        inner = values[:, 1:-1] if self.blocks > 2 else values
        slopes = np.array([np.median(inner, axis=1), inner.mean(axis=1)])[:, :, None]
        rest = np.cumsum(np.insert(values - slopes, 0, 0, axis=2), axis=2)[:, :, None, :]
        low, high = (np.cumsum([0, *each]) for each in (self.fewest, self.most))
        first, last = np.maximum(low, self.blocks - high[-1] + high), np.minimum(high, self.blocks - low[-1] + low)
        places = np.arange(self.blocks + 1)
        can_start = (first[:, None] <= places) & (places <= last[:, None])
        before = np.maximum.accumulate(np.where(can_start[:-1], rest, -np.inf), axis=3)[..., :-1]
        constants = np.where(can_start[1:, 1:], rest[..., 1:] - before, np.inf).min(axis=3)
        usual, mean = slopes * np.clip(self.blocks / len(self.owners), self.fewest, self.most) + constants
        return np.where(usual >= mean, *slopes), np.where(usual >= mean, *constants)
