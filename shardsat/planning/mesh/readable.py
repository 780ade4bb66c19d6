"""Sorting a solution's layers, so that those which differ do so in few contiguous runs."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from shardsat.base.jit import Ints
from shardsat.encodings.table import TableEncoding
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.settings import Settings
from shardsat.space.ties import parts_of
from shardsat.space.timeline import Schedule
from shardsat.step.layers import layer_borders

# With fewer layers, any two kinds of them lie in few runs.
_LEAST_LAYERS = 4

Column = dict[int, int]
"""By layer, the node that plays one part."""


def in_runs(encoding: TableEncoding, schedule: Schedule, solution: Ints, most: int) -> tuple[Ints, int]:
    """A solution that fits too, and its objective, which is at most `most`. Choices that go together move together."""
    judge = Incumbent(encoding.network, Settings(), most_seen=2)
    best = judge.offer(solution)
    assert best is not None
    for group in _linked(encoding, [each for each in _columns(encoding, schedule) if _varies(each, solution)]):
        for changed in _sorted_ways(group, best.solution):
            if (found := judge.offer(changed)) and judge.fits(found) and found.objective <= most:
                best = found
                break
    return best.solution, best.objective


def _varies(column: Column, solution: Ints) -> bool:
    return len(column) >= _LEAST_LAYERS and len(set(solution[list(column.values())].tolist())) > 1


def _columns(encoding: TableEncoding, schedule: Schedule) -> list[Column]:
    """Places count from a layer's end, since what a cut of the pipeline adds comes first."""
    program = schedule.program
    borders = program.borders or layer_borders(program)
    place_of: dict[int, Hashable] = {
        origin: end - origin for start, end in itertools.pairwise(borders) for origin in range(start, end)
    }
    columns: dict[Hashable, Column] = defaultdict(dict)
    seen = set()
    for port, part in parts_of(schedule, place_of, encoding.leading_steps).items():
        if (at := encoding.node_at(port)) and at[0] not in seen:
            seen.add(at[0])
            columns[part, at[1]][bisect.bisect(borders, schedule.port.origin.item(port))] = at[0]
    return list(columns.values())


def _linked(encoding: TableEncoding, columns: list[Column]) -> list[list[Column]]:
    """The groups of columns that costs join."""
    network, leaders = encoding.network, list(range(len(columns)))

    def leader(column: int) -> int:
        while leaders[column] != column:
            leaders[column] = column = leaders[leaders[column]]
        return column

    column_of = np.full(len(network.sizes) + 1, -1)
    for number, column in enumerate(columns):
        column_of[list(column.values())] = number
    for one, other in set(zip(*(column_of[ends].tolist() for ends in network.costs[:2]), strict=True)):
        if min(one, other) >= 0:
            leaders[leader(one)] = leader(other)
    groups: dict[int, list[Column]] = defaultdict(list)
    for number, column in enumerate(columns):
        groups[leader(number)].append(column)
    return list(groups.values())


def _sorted_ways(group: list[Column], solution: Ints) -> Iterator[Ints]:
    """Equal layers side by side, near where most were or else the other way round. The ends may have to stay."""
    layers = sorted(set.intersection(*map(set, group)))
    for first, last in ((0, 0), (0, 1), (1, 0), (1, 1)):
        nodes = np.array(
            [[column[layer] for column in group] for layer in layers[first : len(layers) - last]], dtype=np.int64
        )
        if len(nodes) < 3:
            return
        rows = solution[nodes]
        kinds = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
        if np.count_nonzero(np.diff(kinds)) == kinds.max():
            return
        middles = np.bincount(kinds, np.arange(len(kinds))) / np.bincount(kinds)
        order = np.lexsort((kinds, middles[kinds]))
        for way in (order, order[::-1]):
            changed = solution.copy()
            changed[nodes] = rows[way]
            yield changed
