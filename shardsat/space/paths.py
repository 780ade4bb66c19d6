"""A path through a pipeline's schedule, as weights on the times of ops and moves."""

from collections.abc import Mapping
from typing import NamedTuple

from shardsat.base.arrays import picked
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
    """Whether traffic is the busiest stream in a rank's passes of one phase, and in the one at the step's end."""

    in_all: bool = False
    at_the_end: bool = False


class TimedPath(NamedTuple):
    """With a choice of the busiest stream in each window. No plan's step is shorter than it, whatever the choices."""

    passes: tuple[tuple[int, ...], ...]
    """By chunk and phase."""
    updates: tuple[int, ...]
    """By chunk, 1 if the path ends with the update of its rank."""
    on_traffic: tuple[tuple[tuple[int, int], ...], ...]
    """By chunk and side, how many of those passes go by their traffic, and how many with that of once a step too."""
    on_the_host: frozenset[Part]
    """The passes that otherwise go by the host's work, and not by compute."""

    @staticmethod
    def of(
        path: Path,
        pipeline: PipelineSchedule,
        leads: Mapping[tuple[int, Pass], Lead],
        on_the_host: frozenset[Part] = frozenset(),
    ) -> "TimedPath":
        """Traffic spans all of its rank's chunks, so it counts only as often as the path takes every one of them."""
        counts = path.passes.astype(int)

        def on_traffic(rank: int, side: int) -> tuple[int, int]:
            own, lead = counts[pipeline.owners == rank], leads.get((rank, SIDES[side]), Lead())
            whole = int((own[:, 1:] if side else own[:, 0]).min())
            at_the_end = int(whole > 0 and path.updates[rank] > 0 and lead.at_the_end)
            return whole if lead.in_all else at_the_end, at_the_end

        by_rank = [(on_traffic(rank, 0), on_traffic(rank, 1)) for rank in range(pipeline.ranks)]
        updates, by_chunk = path.updates[pipeline.owners].astype(int).tolist(), picked(by_rank, pipeline.owners)
        return TimedPath(tuple(map(tuple, counts.tolist())), tuple(updates), tuple(by_chunk), on_the_host)

    def weights(self, part: Part, stream: Stream) -> tuple[int, int]:
        """Of the share of a time that is an ordinary cost, and of the share that goes into the stream."""
        chunk, stretch = part
        if stretch == "update":
            return self.updates[chunk], 0
        count, (traffic, once) = self.passes[chunk][PHASES.index(stretch)], self.on_traffic[chunk][stretch != "forward"]
        if stream is Stream.ONCE:
            return self.updates[chunk], once
        otherwise = Stream.HOST if part in self.on_the_host else Stream.COMPUTE
        return count, {Stream.TRAFFIC: traffic, otherwise: count - traffic}.get(stream, 0)
