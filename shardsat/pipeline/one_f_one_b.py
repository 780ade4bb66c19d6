"""1F1B and interleaved 1F1B, as in Megatron-LM and PyTorch."""

import functools
from dataclasses import replace

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import BACKWARD, FORWARD, WEIGHT

# After this many rounds, a rank only repeats itself.
_DISTINCT_ROUNDS = 4
# With more, paths gain little from further places to change ranks, and take long to find.
_FEW_CHUNKS = 32


def can_interleave(ranks: int, microbatches: int) -> bool:
    return microbatches >= ranks and microbatches % (microbatches // ranks) == 0


class OneFOneB(PipelineSchedule):
    """Some forward passes fill the pipeline. Then come one forward and one backward in turn, and then the rest."""

    name = "1f1b"

    @property
    def fault(self) -> str | None:
        if self.interleave == 1 or can_interleave(self.ranks, self.microbatches):
            return None
        return f"interleaving needs a multiple of pp={self.ranks} microbatches, and there are {self.microbatches}"

    @functools.cached_property
    def owners(self) -> Ints:
        return np.arange(self.chunks) % self.ranks

    @property
    def round(self) -> int:
        """How many microbatches a rank takes through one chunk before it turns to the next."""
        return 1 if self.interleave == 1 else self.microbatches // (self.microbatches // self.ranks)

    def lags(self, rank: int) -> tuple[int, ...]:
        """By phase. Its pass number n comes right after the forward pass number n plus this."""
        later = self.ranks - 1 - rank
        return 0, later if self.interleave == 1 else (self.interleave - 1) * self.round + 2 * later

    @functools.cached_property
    def in_flight(self) -> Floats:
        """Without the order, since a deep model has many such schedules."""
        lags = np.array([self.lags(rank)[BACKWARD] for rank in range(self.ranks)])
        rounds, rest = np.divmod(
            np.minimum(lags + 1, self.microbatches * self.interleave), self.round * self.interleave
        )
        in_the_last = (rest - self.round * np.arange(self.interleave)[:, None]).clip(0, self.round)
        counts: Floats = (rounds * self.round + in_the_last).ravel().astype(np.float64)
        return counts

    def order(self, rank: int) -> Ints:
        numbers, lags = np.arange(self.microbatches * self.interleave), self.lags(rank)
        stretches, places = np.divmod(numbers, self.round)
        rounds, turns = np.divmod(stretches, self.interleave)
        rows = np.empty((len(lags), len(numbers), 4), dtype=np.int64)
        rows[FORWARD, :, 0] = turns * self.ranks + rank
        rows[BACKWARD:, :, 0] = (self.interleave - 1 - turns) * self.ranks + rank
        rows[..., 1], rows[..., 2] = np.arange(len(lags))[:, None], rounds * self.round + places
        rows[..., 3] = rows[..., 1] != WEIGHT
        ordered: Ints = rows.reshape(-1, 4)[np.argsort(np.add.outer(lags, numbers).ravel(), kind="stable")]
        return ordered

    @property
    def landmarks(self) -> frozenset[int]:
        """The first and the last of the first round, and of the last round. If those are one, also some between."""
        count, length = self.microbatches, self.round
        between = [1, count // 2, count - 2] * (length == count > 2 and self.chunks <= _FEW_CHUNKS)
        return frozenset([0, length - 1, count - length, count - 1, *between])

    def shortest_alike(self) -> "OneFOneB":
        enough = self.ranks + 1 if self.interleave == 1 else _DISTINCT_ROUNDS * self.round
        shorter = replace(self, microbatches=min(self.microbatches, enough))
        return shorter if shorter.round == self.round else self
