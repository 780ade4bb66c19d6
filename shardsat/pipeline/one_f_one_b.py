"""1F1B and interleaved 1F1B, as in Megatron-LM and PyTorch."""

from dataclasses import replace

import numpy as np

from shardsat.base.errors import InputError
from shardsat.base.jit import Ints
from shardsat.pipeline.schedule import PipelineSchedule

# After this many rounds, a rank only repeats itself.
_DISTINCT_ROUNDS = 4
# With more, paths gain little from further places to change ranks, and take long to find.
_FEW_CHUNKS = 32


def can_interleave(ranks: int, microbatches: int) -> bool:
    return microbatches >= ranks and microbatches % (microbatches // ranks) == 0


def check_microbatches(ranks: int, interleave: int, microbatches: int) -> None:
    if interleave > 1 and not can_interleave(ranks, microbatches):
        raise InputError(
            f"{ranks} ranks cannot interleave {microbatches} microbatches. Use a multiple of {ranks}, "
            "or one chunk a rank."
        )


class OneFOneB(PipelineSchedule):
    """Some forward passes fill the pipeline. Then come one forward and one backward in turn, and then the rest."""

    name = "1f1b"

    def owner(self, chunk: int) -> int:
        return chunk % self.ranks

    @property
    def round(self) -> int:
        """How many microbatches a rank takes through one chunk before it turns to the next."""
        return 1 if self.interleave == 1 else self.microbatches // (self.microbatches // self.ranks)

    def order(self, rank: int) -> Ints:
        later, numbers = self.ranks - 1 - rank, np.arange(self.microbatches * self.interleave)
        warm_up = later if self.interleave == 1 else (self.interleave - 1) * self.round + 2 * later
        stretches, places = np.divmod(numbers, self.round)
        rounds, turns = np.divmod(stretches, self.interleave)
        microbatches = rounds * self.round + places
        forward = np.column_stack([turns * self.ranks + rank, 0 * numbers, microbatches])
        backward = np.column_stack([(self.interleave - 1 - turns) * self.ranks + rank, 0 * numbers + 1, microbatches])
        # Backward pass n comes right after forward pass n + warm_up.
        rows: Ints = np.vstack([forward, backward])[np.argsort(np.append(numbers, numbers + warm_up), kind="stable")]
        return rows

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
