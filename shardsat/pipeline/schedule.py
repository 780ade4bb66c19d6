"""What every schedule has: who owns a chunk, each rank's actions in order, and what is then in flight."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.pipeline.simulation import PassGraph, Path, Simulation, Times

Phase = Literal["forward", "backward"]
PHASES: tuple[Phase, ...] = ("forward", "backward")

_USUAL_PASSES, _A_LITTLE = (1, 2), 0.05


class Action(NamedTuple):
    """One pass: a microbatch through a chunk."""

    chunk: int
    phase: Phase
    microbatch: int


class Moment(NamedTuple):
    """A pass, and for each of its rank's chunks, how many other microbatches are then between their two passes."""

    chunk: int
    phase: Phase
    others: tuple[int, ...]


@dataclass(frozen=True)
class PipelineSchedule(ABC):
    """With one rank, it is plain accumulation of gradients."""

    name: ClassVar[str]

    ranks: int
    interleave: int
    """How many chunks each rank has."""
    microbatches: int

    @property
    def chunks(self) -> int:
        return self.ranks * self.interleave

    @abstractmethod
    def owner(self, chunk: int) -> int: ...

    @abstractmethod
    def order(self, rank: int) -> Ints:
        """A row for each of the rank's passes: its chunk, 1 if it is a backward one, and its microbatch."""

    @abstractmethod
    def shortest_alike(self) -> "PipelineSchedule":
        """One with few microbatches, in which a rank gets to have the same numbers in flight."""

    @property
    @abstractmethod
    def landmarks(self) -> frozenset[int]:
        """The few microbatches with which the longest paths tend to change ranks."""

    @functools.cached_property
    def owners(self) -> Ints:
        return np.array([self.owner(chunk) for chunk in range(self.chunks)])

    def chunks_of(self, rank: int) -> list[int]:
        return list(np.flatnonzero(self.owners == rank).tolist())

    def actions(self, rank: int) -> list[Action]:
        return _as_actions(self.order(rank))

    def in_running_order(self) -> list[Action]:
        """All ranks' passes, each after those that it waits for."""
        return _as_actions(_graph(self).actions)

    def simulate(self, times: Times) -> Simulation:
        """Each pass starts as soon as its rank is free and its input is there."""
        return Simulation(_graph(self), times)

    @functools.cached_property
    def in_flight(self) -> Floats:
        """By chunk, the forward passes that come before its rank's first backward pass."""
        counts, short = np.zeros(self.chunks), self.shortest_alike()
        for chunks, is_backward, _ in (short.order(rank).T for rank in range(self.ranks)):
            counts += np.bincount(chunks[: is_backward.argmax()], minlength=self.chunks)
        return counts

    @functools.cached_property
    def own_work(self) -> list[Path]:
        """For each rank, the path that goes down the pipeline to it, and takes all its work and its update."""
        paths = []
        for rank, update in enumerate(np.eye(self.ranks)):
            passes = np.outer(self.owners == rank, [self.microbatches] * 2).astype(np.float64)
            passes[: self.chunks_of(rank)[0], 0] = 1
            paths.append(Path(passes, update))
        return paths

    @functools.cached_property
    def usual_paths(self) -> list[Path]:
        """For each rank, the critical one if that rank is a little slower than the others."""
        slower = (np.outer(1 + _A_LITTLE * (self.owners == rank), _USUAL_PASSES) for rank in range(self.ranks))
        return [self.simulate(Times(each, np.zeros(self.ranks))).critical_path for each in slower]

    def moments(self, rank: int) -> list[Moment]:
        """The passes during which the rank's memory can peak, whatever each chunk saves. They are in their order."""
        return _moments(self.shortest_alike(), rank)


def _as_actions(rows: Ints) -> list[Action]:
    return [Action(chunk, PHASES[is_backward], microbatch) for chunk, is_backward, microbatch in rows.tolist()]


@functools.lru_cache(maxsize=4)
def _graph(schedule: PipelineSchedule) -> PassGraph:
    return PassGraph.of([schedule.order(rank) for rank in range(schedule.ranks)], schedule.chunks)


@functools.lru_cache(maxsize=1024)
def _moments(schedule: PipelineSchedule, rank: int) -> list[Moment]:
    in_flight, seen = dict.fromkeys(schedule.chunks_of(rank), 0), dict[Moment, None]()
    for chunk, phase, _ in schedule.actions(rank):
        in_flight[chunk] -= phase == "backward"
        seen[Moment(chunk, phase, tuple(in_flight.values()))] = None
        in_flight[chunk] += phase == "forward"
    by_pass: dict[tuple[int, Phase], list[tuple[int, ...]]] = {}
    for chunk, phase, others in seen:
        by_pass.setdefault((chunk, phase), []).append(others)
    extreme = {key: _extreme(counts) for key, counts in by_pass.items()}
    return [each for each in seen if each.others in extreme[each.chunk, each.phase]]


def _extreme(counts: list[tuple[int, ...]]) -> set[tuple[int, ...]]:
    """Without those that another exceeds throughout, or that lie halfway between their neighbours."""
    highest: list[tuple[int, ...]] = []
    for own in sorted(counts, key=sum, reverse=True):
        if not any(all(map(int.__ge__, other, own)) for other in highest):
            highest.append(own)
    kept = [each for each in counts if each in highest]
    halfway = {
        own
        for before, own, after in zip(kept, kept[1:], kept[2:], strict=False)
        if all(first + last == 2 * middle for first, middle, last in zip(before, own, after, strict=True))
    }
    return set(kept) - halfway
