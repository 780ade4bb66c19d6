"""What the schedules share whose chunks go down the ranks and back up, so that the first rank has both ends."""

import functools
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Ints
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.simulation import BACKWARD, FORWARD, WEIGHT

Passes = list[tuple[int, int, bool]]
"""Each with its chunk, its phase, and whether a send follows it. It takes the first microbatch that has not had it."""


class Chunk(NamedTuple):
    """Its passes, to be put together with + and *."""

    forward: Passes
    inputs: Passes
    weights: Passes
    whole: Passes
    """Both halves of the backward pass, and only then the send."""

    @staticmethod
    def numbered(chunk: int) -> "Chunk":
        whole = [(chunk, BACKWARD, False), (chunk, WEIGHT, True)]
        return Chunk([(chunk, FORWARD, True)], [(chunk, BACKWARD, True)], [(chunk, WEIGHT, False)], whole)


class VShaped(PipelineSchedule):
    splits_backward = True
    only_interleave = 2

    @abstractmethod
    def stretches(self, rank: int, down: Chunk, up: Chunk) -> list[tuple[Passes, int]]:
        """In their order, each with how often it is repeated. Passes beyond the last microbatch are dropped."""

    @property
    def fault(self) -> str | None:
        return None if self.interleave == 2 else f"{self.name} gives each rank 2 chunks, not {self.interleave}"

    @functools.cached_property
    def owners(self) -> Ints:
        return np.minimum(np.arange(self.chunks), np.arange(self.chunks)[::-1])

    def order(self, rank: int) -> Ints:
        stretches = self.stretches(rank, *map(Chunk.numbered, self.chunks_of(rank)))
        chunks, phases, sends = np.vstack([np.tile(each, (count, 1)) for each, count in stretches if each]).T
        kinds = 3 * (chunks > rank) + phases
        microbatches = np.cumsum(kinds[:, None] == np.arange(6), axis=0)[np.arange(len(kinds)), kinds] - 1
        rows: Ints = np.column_stack([chunks, phases, microbatches, sends])[microbatches < self.microbatches]
        return rows

    @property
    def landmarks(self) -> frozenset[int]:
        """Those with which the ranks fill up, and with which they drain."""
        count, ranks = self.microbatches, self.ranks
        places = (0, ranks - 1, 2 * ranks - 2, count - 2 * ranks, count - ranks, count - 1)
        return frozenset(each for each in places if 0 <= each < count)

    def shortest_alike(self) -> "VShaped":
        return replace(self, microbatches=min(self.microbatches, self.chunks + 2))
