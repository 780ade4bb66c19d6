"""What every schedule has: who owns a chunk, each rank's actions in order, and what is then in flight."""

import functools
import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.pipeline.simulation import BACKWARD, FORWARD, WEIGHT, PassGraph, Path, Simulation, Times

Phase = Literal["forward", "backward", "weight"]
"""Where the backward pass is split, `backward` is the half that makes the input's gradient."""
PHASES: tuple[Phase, ...] = get_args(Phase)

_USUAL_PASSES, _USUAL_HALVES, _A_LITTLE = (1, 2), (1, 1.15, 0.85), 0.05
_FEW_TURNS = 4


class Action(NamedTuple):
    """One pass: a microbatch through a chunk."""

    chunk: int
    phase: Phase
    microbatch: int


class Moment(NamedTuple):
    """A pass. By its rank's chunks, how many other microbatches await their backward pass, or its second half."""

    chunk: int
    phase: Phase
    saved: tuple[int, ...]
    pending: tuple[int, ...]


class Crowd(NamedTuple):
    """The same counts by chunk, at one moment for each rank."""

    saved: Floats
    pending: Floats


@dataclass(frozen=True)
class PipelineSchedule(ABC):
    """With one rank, it is plain accumulation of gradients."""

    name: ClassVar[str]
    splits_backward: ClassVar[bool] = False
    pairs_passes: ClassVar[bool] = False
    """Whether its order already has each forward pass before the backward one that it can run beside."""
    only_interleave: ClassVar[int | None] = None
    usual_bubble: ClassVar[float] = 1
    """As a share of that of 1F1B with as many chunks. It is a guess."""

    ranks: int
    interleave: int
    """How many chunks each rank has."""
    microbatches: int

    @property
    def chunks(self) -> int:
        return self.ranks * self.interleave

    @property
    def phases(self) -> tuple[Phase, ...]:
        return PHASES[: 2 + self.splits_backward]

    @property
    @abstractmethod
    def fault(self) -> str | None:
        """Why it cannot be run with these numbers."""

    @property
    @abstractmethod
    def owners(self) -> Ints:
        """By chunk, its rank."""

    @abstractmethod
    def order(self, rank: int) -> Ints:
        """A row for each of the rank's passes: its chunk, its phase, its microbatch, and 1 if a send follows it."""

    @abstractmethod
    def shortest_alike(self) -> "PipelineSchedule":
        """One with few microbatches, in which a rank gets to have the same numbers in flight."""

    @property
    @abstractmethod
    def landmarks(self) -> frozenset[int]:
        """The few microbatches with which the longest paths tend to change ranks."""

    def owner(self, chunk: int) -> int:
        return self.owners.item(chunk)

    @property
    def last_rank(self) -> int:
        """The one with the last chunk."""
        return self.owner(self.chunks - 1)

    def chunks_of(self, rank: int) -> list[int]:
        return list(np.flatnonzero(self.owners == rank).tolist())

    def in_running_order(self) -> list[Action]:
        """All ranks' passes, as they would usually start. Each comes after those that it waits for."""
        run = self.simulate(Times(np.tile(self._usual_times, (self.chunks, 1)), np.zeros(self.ranks)))
        rows = run.graph.actions[np.argsort(run.ends - run.durations, kind="stable")]
        return [Action(chunk, PHASES[phase], microbatch) for chunk, phase, microbatch in rows.tolist()]

    def simulate(self, times: Times) -> Simulation:
        """Each pass starts as soon as its rank is free and its input is there."""
        return Simulation(_graph(self), times)

    @functools.cached_property
    def in_flight(self) -> Floats:
        """By chunk, the forward passes that come before its rank's first backward pass."""
        return _in_flight(self.shortest_alike())

    @functools.cached_property
    def crowds(self) -> list[Crowd]:
        """Moments at which memory may peak. Each has one of every rank, and the first is its first backward pass."""
        return [Crowd(self.in_flight, 0 * self.in_flight), *_later_crowds(self.shortest_alike())]

    @functools.cached_property
    def own_work(self) -> list[Path]:
        """For each rank, the path that goes down the pipeline to it, and takes all its work and its update."""
        paths = []
        for rank, update in enumerate(np.eye(self.ranks)):
            passes = np.outer(self.owners == rank, [self.microbatches] * len(self.phases)).astype(np.float64)
            passes[: self.chunks_of(rank)[0], FORWARD] = 1
            paths.append(Path(passes, update))
        return paths

    @property
    def _usual_times(self) -> tuple[float, ...]:
        return _USUAL_HALVES if self.splits_backward else _USUAL_PASSES

    @functools.cached_property
    def usual_paths(self) -> list[Path]:
        """For each rank, the critical one if that rank is a little slower than the others."""
        slower = (np.outer(1 + _A_LITTLE * (self.owners == rank), self._usual_times) for rank in range(self.ranks))
        return [self.simulate(Times(each, np.zeros(self.ranks))).critical_path for each in slower]

    def moments(self, rank: int, in_pairs: bool = False) -> list[Moment]:
        """The passes during which the rank's memory can peak, whatever each chunk saves. They are in their order.

        `in_pairs`, each backward pass has the next forward one beside it.
        """
        return _moments(self.shortest_alike(), rank, in_pairs and not self.pairs_passes)


@functools.lru_cache(maxsize=4)
def _graph(schedule: PipelineSchedule) -> PassGraph:
    return PassGraph.of([schedule.order(rank) for rank in range(schedule.ranks)], schedule.chunks)


@functools.lru_cache(maxsize=4096)
def _in_flight(schedule: PipelineSchedule) -> Floats:
    counts = np.zeros(schedule.chunks)
    for chunks, phases, _, _ in (schedule.order(rank).T for rank in range(schedule.ranks)):
        counts += np.bincount(chunks[: (phases != FORWARD).argmax()], minlength=schedule.chunks)
    return counts


def _counts_before(schedule: PipelineSchedule, rank: int) -> tuple[Ints, Ints, Ints]:
    """Its order. And before each pass, by its own chunks, how many microbatches are saved and how many pending."""
    rows = schedule.order(rank)
    is_own = rows[:, :1] == schedule.chunks_of(rank)
    forward, backward, weight = (
        np.cumsum(done := is_own & (rows[:, 1:2] == phase), axis=0) - done for phase in (FORWARD, BACKWARD, WEIGHT)
    )
    return rows, forward - backward, (backward - weight) * schedule.splits_backward


@functools.lru_cache(maxsize=256)
def _later_crowds(schedule: PipelineSchedule) -> list[Crowd]:
    if schedule.interleave > _FEW_TURNS and not schedule.splits_backward:
        return []
    by_rank = [_counts_at_backward_passes(schedule, rank) for rank in range(schedule.ranks)]
    found = [Crowd(*np.zeros((2, schedule.chunks))) for _ in range(max(map(len, by_rank)))]
    for rank, own in enumerate(by_rank):
        for crowd, counts in zip(found, itertools.cycle(own)):
            crowd.saved[schedule.owners == rank], crowd.pending[schedule.owners == rank] = np.reshape(counts, (2, -1))
    return found


def _counts_at_backward_passes(schedule: PipelineSchedule, rank: int) -> list[tuple[int, ...]]:
    """Of saved and then of pending microbatches. They are taken before a pass, or after its first half.

    On the last rank they are taken before a pass of the last chunk, whose loss takes room too. With many chunks, they
    are only those with most in flight and with most pending.
    """
    (rows, saved, pending), is_last = _counts_before(schedule, rank), rank == schedule.last_rank
    if rank == 0:  # The first chunk does all its work in the second half.
        saved[:, 0], pending[:, 0] = saved[:, 0] + pending[:, 0], 0
    first = schedule.chunks - 1 if is_last else int(schedule.interleave > 1)  # The very first may have no layer.
    places = np.flatnonzero((rows[:, 1] == BACKWARD) & (rows[:, 0] >= first)) + (schedule.splits_backward > is_last)
    saved, pending = saved[places], pending[places]
    counts = list(map(tuple, np.hstack([saved, pending]).tolist()))
    if schedule.interleave <= _FEW_TURNS:
        return sorted(_extreme(list(dict.fromkeys(counts))))
    keys = pending.sum(axis=1), (saved + pending).sum(axis=1)
    return sorted({counts[np.lexsort(each)[-1]] for each in (keys, keys[::-1])})


@functools.lru_cache(maxsize=1024)
def _moments(schedule: PipelineSchedule, rank: int, in_pairs: bool) -> list[Moment]:
    rows, saved, pending = _counts_before(schedule, rank)
    is_own = rows[:, :1] == schedule.chunks_of(rank)
    saved, pending = saved - is_own * (rows[:, 1:2] == BACKWARD), pending - is_own * (rows[:, 1:2] == WEIGHT)
    if in_pairs:
        forward = np.flatnonzero(rows[:, 1] == FORWARD)
        paired = np.flatnonzero(rows[: forward[-1], 1] != FORWARD)
        saved[paired] += is_own[forward[np.searchsorted(forward, paired)]]
    seen = dict.fromkeys(map(tuple, np.hstack([rows[:, :2], saved, pending]).tolist()))
    by_pass: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for row in seen:
        by_pass.setdefault(row[:2], []).append(row)
    extreme, middle = set().union(*map(_extreme, by_pass.values())), 2 + schedule.interleave
    return [Moment(row[0], PHASES[row[1]], row[2:middle], row[middle:]) for row in seen if row in extreme]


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
