"""A path through a pipeline's schedule, as weights on the times of ops and moves."""

from collections.abc import Mapping
from typing import NamedTuple

from shardsat.pipeline.schedule import PHASES, PipelineSchedule
from shardsat.pipeline.simulation import Path
from shardsat.space.overlap import Stream
from shardsat.step.program import Pass, Stretch

SIDES: tuple[Pass, Pass] = ("forward", "backward")


class Part(NamedTuple):
    """Where in a step a time is spent."""

    chunk: int
    stretch: Stretch

    @property
    def phase(self) -> Pass:
        return "backward" if self.stretch == "weight" else self.stretch


class Lead(NamedTuple):
    """The busiest stream in a rank's passes of one phase, and in the one at the step's end."""

    in_all: Stream = Stream.COMPUTE
    at_the_end: Stream = Stream.COMPUTE


class _Led(NamedTuple):
    """How many of a rank's windows of one phase a path takes whole, apart from the one at the step's end."""

    others: int
    at_the_end: int
    lead: Lead


class TimedPath(NamedTuple):
    """With a choice of the busiest stream in each window. No plan's step is shorter than it, whatever the choices."""

    passes: tuple[tuple[int, ...], ...]
    """By chunk and phase."""
    updates: tuple[int, ...]
    """By chunk, 1 if the path ends with the update of its rank."""
    windows: tuple[tuple[_Led, _Led], ...]
    """By chunk, those of its rank."""

    @staticmethod
    def of(path: Path, pipeline: PipelineSchedule, leads: Mapping[tuple[int, Pass], Lead]) -> "TimedPath":
        """A window spans all of its rank's chunks, so it counts only as often as the path takes every one of them."""
        counts = path.passes.astype(int)

        def led(rank: int, side: int) -> _Led:
            own, lead = counts[pipeline.owners == rank], leads.get((rank, SIDES[side]), Lead())
            whole = int((own[:, 1:] if side else own[:, 0]).min()) * (lead != Lead())
            at_the_end = int(whole > 0 and path.updates[rank] > 0)
            return _Led(whole - at_the_end, at_the_end, lead)

        by_rank = [(led(rank, 0), led(rank, 1)) for rank in range(pipeline.ranks)]
        updates = tuple(path.updates[pipeline.owners].astype(int).tolist())
        return TimedPath(tuple(map(tuple, counts.tolist())), updates, tuple(by_rank[rank] for rank in pipeline.owners))

    def weights(self, part: Part, stream: Stream) -> tuple[int, int]:
        """Of the share of a time that is an ordinary cost, and of the share that goes into the stream."""
        chunk, stretch = part
        if stretch == "update":
            return self.updates[chunk], 0
        others, at_the_end, lead = self.windows[chunk][stretch != "forward"]
        last = at_the_end * (lead.at_the_end is stream.in_windows)
        if stream is Stream.ONCE:
            return self.updates[chunk], last
        count = self.passes[chunk][PHASES.index(stretch)]
        return count, last + others * (lead.in_all is stream) + (count - others - at_the_end) * (
            stream is Stream.COMPUTE
        )
