"""A path through a pipeline's schedule, as weights on the times of ops and moves."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from shardsat.pipeline.schedule import PHASES, PipelineSchedule
from shardsat.pipeline.simulation import Path
from shardsat.step.program import Pass


class Stream(enum.Enum):
    EXPOSED = enum.auto()
    """Nothing hides it, and nothing hides behind it."""
    COMPUTE = enum.auto()
    TRAFFIC = enum.auto()
    """Of weights and gradients, for each microbatch."""
    ONCE = enum.auto()
    """The same, once a step. It runs beside the first forward or the last backward pass."""


class Part(NamedTuple):
    """Where in a step a time is spent."""

    chunk: int
    phase: Pass
    stream: Stream


class Lead(NamedTuple):
    """Whether traffic takes longer than compute in a rank's passes of one phase, and in the one at the step's end."""

    in_all: bool = False
    at_the_end: bool = False


class TimedPath(NamedTuple):
    """With a choice of the longer stream in each window. No plan's step is shorter than it, whatever the choices."""

    passes: tuple[tuple[int, ...], ...]
    """By chunk and phase."""
    updates: tuple[int, ...]
    """By chunk, 1 if the path ends with the update of its rank."""
    on_traffic: tuple[tuple[tuple[int, int], ...], ...]
    """By chunk and phase, how many of those passes go by their traffic, and how many with that of once a step too."""

    @staticmethod
    def of(path: Path, pipeline: PipelineSchedule, leads: Mapping[tuple[int, Pass], Lead]) -> "TimedPath":
        """A window spans all of its rank's chunks, so it counts only as often as the path takes every one of them."""
        counts = path.passes.astype(int)

        def on_traffic(rank: int, side: int) -> tuple[int, int]:
            whole, lead = int(counts[pipeline.owners == rank, side].min()), leads.get((rank, PHASES[side]), Lead())
            at_the_end = int(whole > 0 and path.updates[rank] > 0 and lead.at_the_end)
            return whole if lead.in_all else at_the_end, at_the_end

        by_rank = [(on_traffic(rank, 0), on_traffic(rank, 1)) for rank in range(pipeline.ranks)]
        updates = tuple(path.updates[pipeline.owners].astype(int).tolist())
        return TimedPath(tuple(map(tuple, counts.tolist())), updates, tuple(by_rank[rank] for rank in pipeline.owners))

    def weights(self, part: Part) -> tuple[int, int]:
        """Of the share of a time that is an ordinary cost, and of the share that can run beside another stream."""
        chunk, phase, stream = part
        if phase == "update":
            return self.updates[chunk], 0
        count, (traffic, once) = self.passes[chunk][phase == "backward"], self.on_traffic[chunk][phase == "backward"]
        if stream is Stream.ONCE:
            return self.updates[chunk], once
        return count, {Stream.COMPUTE: count - traffic, Stream.TRAFFIC: traffic, Stream.EXPOSED: 0}[stream]
