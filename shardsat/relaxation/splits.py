"""Sets of ways to split a model's blocks into the chunks of a pipeline."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.pipeline.schedule import PipelineSchedule

Split = tuple[int, ...]
"""Each chunk's number of blocks."""

WHOLE = 1e-4
"""A number that is this close to a whole one counts as that."""


class Tally(NamedTuple):
    """A rank has at most so many of some blocks, or with a `sign` of 1, at least so many."""

    rank: int
    blocks: tuple[int, ...]
    number: int
    sign: int = -1


class Splits(NamedTuple):
    """All splits of so many blocks in which each chunk's number lies within its limits, and that keep the tallies."""

    blocks: int
    owners: tuple[int, ...]
    fewest: Split
    most: Split
    tallies: tuple[Tally, ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def every(blocks: int, schedule: PipelineSchedule) -> "Splits":
        chunks = schedule.chunks
        return Splits(blocks, tuple(schedule.owners.tolist()), (1,) * chunks, (blocks,) * chunks).limited(0, 1, blocks)

    def only(self, split: Split) -> "Splits":
        """It must hold that."""
        return Splits(self.blocks, self.owners, split, split)

    @property
    def is_empty(self) -> bool:
        """If not, its tallies may still leave none."""
        if self.is_single:
            return not self.holds(self.fewest)
        return any(map(int.__gt__, self.fewest, self.most)) or not sum(self.fewest) <= self.blocks <= sum(self.most)

    @property
    def is_single(self) -> bool:
        return self.fewest == self.most

    @property
    def cuts(self) -> tuple[Ints, Ints]:
        """The earliest and the latest block at which each chunk can start, and then the end."""
        low, high = (np.cumsum([0, *each]) for each in (self.fewest, self.most))
        return np.maximum(low, self.blocks - high[-1] + high), np.minimum(high, self.blocks - low[-1] + low)

    def holds(self, split: Split) -> bool:
        is_within = all(low <= own <= high for low, own, high in zip(self.fewest, split, self.most, strict=True))
        if not is_within or sum(split) != self.blocks:
            return False
        ranks = np.repeat(self.owners, split)
        return all(
            sign * ((ranks[list(blocks)] == rank).sum() - number) >= 0 for rank, blocks, number, sign in self.tallies
        )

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

    def halves_at(self, tally: Tally) -> list["Splits"]:
        """Those that keep it, and all others."""
        beyond = tally._replace(number=tally.number - tally.sign, sign=-tally.sign)
        return [self._replace(tallies=(*self.tallies, each)) for each in (tally, beyond)]

    def halves(self, counts: Floats) -> list["Splits"]:
        """On either side of the chunk's number that is furthest from a whole one. There are none if all are whole."""
        if (off := np.abs(counts - counts.round()))[chunk := int(off.argmax())] < WHOLE:
            return []
        return [self.limited(chunk, 1, int(counts[chunk])), self.limited(chunk, int(counts[chunk]) + 1, self.blocks)]

    def nearest(self, counts: Floats) -> Split:
        """Within the chunks' limits. The ranks' sums are kept as near as can be, and then the chunks' own counts."""
        owners = list(self.owners)
        split = np.clip(np.floor(counts + WHOLE).astype(np.int64), self.fewest, self.most)
        while step := int(np.sign(self.blocks - split.sum())):
            lacking = (counts - split) * step
            movable = np.less(split, self.most) if step > 0 else np.greater(split, self.fewest)
            split[np.lexsort((lacking, np.bincount(owners, lacking).round(3)[owners], movable))[-1]] += step
        return tuple(split.tolist())
