"""A step as the longest path through its passes.

A pass waits for the one before it on its rank, and for the one that makes its input. So any path is a lower bound on
the step, and the step never gets shorter when a pass gets longer.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints, kernel

FORWARD, BACKWARD, WEIGHT = range(3)
_NOTHING = -1


class Times(NamedTuple):
    """In any one unit."""

    passes: Floats
    """By chunk and phase, of one pass."""
    updates: Floats
    """By rank, of all that it does once a step. That follows its last pass."""


class Path(NamedTuple):
    """Passes that each wait for the one before, and then an update. A mean of several paths has fractions."""

    passes: Floats
    """How often it takes each of those in `Times`."""
    updates: Floats

    def length(self, times: Times) -> float:
        return float((self.passes * times.passes).sum() + self.updates @ times.updates)


class PassGraph(NamedTuple):
    """All passes of a step, each after those that it waits for."""

    actions: Ints
    """Rows of chunk, phase and microbatch."""
    ranks: Ints
    awaited: Ints
    """For each pass, the one before it on its rank, and the one that makes its input."""
    last: Ints
    """By rank."""

    @staticmethod
    def of(orders: list[Ints], chunks: int) -> "PassGraph":
        rows, starts = np.vstack(orders), np.cumsum([0, *map(len, orders)])
        shapes = (len(rows), 3), len(rows), (len(rows), 2), len(orders)
        graph = PassGraph(*(np.full(shape, _NOTHING) for shape in shapes))
        # Made out here, since a kernel that calls `max` makes numba import SciPy's linear algebra.
        places = np.full((chunks, 2, rows[:, 2].max() + 1), _NOTHING)
        if _sort_passes(rows, starts, places, *graph) < len(rows):
            raise RuntimeError(f"a schedule of {len(orders)} ranks and {chunks} chunks is stuck")
        return graph


class Simulation:
    def __init__(self, graph: PassGraph, times: Times) -> None:
        self.graph = graph
        self._times = times
        self._kinds = times.passes.shape[1] * graph.actions[:, 0] + graph.actions[:, 1]
        """For each pass, its place among the flattened times."""
        self.durations: Floats = times.passes.ravel().astype(np.float64)[self._kinds]
        self.ends = np.zeros(len(self.durations))
        """Of each pass of the graph."""
        self._causes = np.full(len(self.durations), _NOTHING)
        _run(graph.awaited, self.durations, self.ends, self._causes)
        self.finishes: Floats = self.ends[graph.last] + times.updates
        """By rank."""
        self.time = float(self.finishes.max())

    @cached_property
    def critical_path(self) -> Path:
        """One whose length is the step's time."""
        return self._paths_through(self.graph.last[[self.finishes.argmax()]])[0]

    def critical_passes(self) -> list[int]:
        """Those of that path, in order, as places in the graph."""
        passes = [self.graph.last.item(self.finishes.argmax())]
        while (cause := self._causes.item(passes[-1])) != _NOTHING:
            passes.append(cause)
        return passes[::-1]

    def long_paths(self) -> list[Path]:
        """The critical one, and for each chunk the longest through a pass at the start, the middle and the end."""
        microbatches = self.graph.actions[:, 2]
        picked = np.isin(microbatches, (0, microbatches.max() // 2, microbatches.max()))
        return [self.critical_path, *self._paths_through(np.flatnonzero(picked))]

    @cached_property
    def _sequels(self) -> Ints:
        """For each pass, the next one on its longest way to the end of the step."""
        tails, sequels = np.full(len(self.ends), -np.inf), np.full(len(self.ends), _NOTHING)
        tails[self.graph.last] = self._times.updates
        _run_back(self.graph.awaited, self.durations, tails, sequels)
        return sequels

    def _paths_through(self, passes: Ints) -> list[Path]:
        kinds = self._times.passes.size
        counts = np.zeros((len(passes), kinds + len(self.finishes)))
        _count(passes, self._causes, self._sequels, self._kinds, kinds + self.graph.ranks, counts)
        distinct = {row.tobytes(): row for row in counts}
        return [Path(row[:kinds].reshape(self._times.passes.shape), row[kinds:]) for row in distinct.values()]


@kernel
def _sort_passes(rows: Ints, starts: Ints, places: Ints, actions: Ints, ranks: Ints, awaited: Ints, last: Ints) -> int:
    """Fills the graph's arrays. Returns how many passes could be run.

    `places` gets, by chunk, direction and microbatch, the pass that sends its result on.
    """
    heads, done, earlier = starts[:-1].copy(), 0, -1
    while done > earlier:
        earlier = done
        for rank in range(len(heads)):
            while heads[rank] < starts[rank + 1]:
                chunk, phase, microbatch = rows[heads[rank], 0], rows[heads[rank], 1], rows[heads[rank], 2]
                side = min(phase, BACKWARD)
                source = chunk + 2 * side - 1
                has_source = 0 <= source < len(places) and phase != WEIGHT
                maker = places[source, side, microbatch] if has_source else _NOTHING
                if has_source and maker == _NOTHING:
                    break
                actions[done, 0], actions[done, 1], actions[done, 2] = chunk, phase, microbatch
                ranks[done], awaited[done, 0], awaited[done, 1] = rank, last[rank], maker
                last[rank] = done
                if rows[heads[rank], 3]:
                    places[chunk, side, microbatch] = done
                heads[rank] += 1
                done += 1
    return done


@kernel
def _run(awaited: Ints, durations: Floats, ends: Floats, causes: Ints) -> None:
    for at in range(len(durations)):
        start = 0.0
        for side in range(2):
            other = awaited[at, side]
            if other != _NOTHING and (causes[at] == _NOTHING or ends[other] > start):
                start, causes[at] = ends[other], other
        ends[at] = start + durations[at]


@kernel
def _run_back(awaited: Ints, durations: Floats, tails: Floats, sequels: Ints) -> None:
    for at in range(len(durations) - 1, -1, -1):
        for side in range(2):
            other = awaited[at, side]
            if other != _NOTHING and tails[at] + durations[at] > tails[other]:
                tails[other], sequels[other] = tails[at] + durations[at], at


@kernel
def _count(passes: Ints, causes: Ints, sequels: Ints, kinds: Ints, updates: Ints, counts: Floats) -> None:
    for row in range(len(passes)):
        at = passes[row]
        while at != _NOTHING:
            counts[row, kinds[at]] += 1
            at = causes[at]
        at = passes[row]
        while sequels[at] != _NOTHING:
            at = sequels[at]
            counts[row, kinds[at]] += 1
        counts[row, updates[at]] += 1
