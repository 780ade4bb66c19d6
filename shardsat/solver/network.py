"""The search problem: nodes with choices, and tables of costs and of usage over one node or two.

Usages add up to a load at each of some points. The first points are the step's timeline, and their load is memory,
which may have a limit. The objective is the sum of the costs, plus the highest load in each of some ranges of points.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardsat.base.errors import InputError
from shardsat.base.jit import Floats, Ints

FORBIDDEN = 10**18
NO_NODE = -1
"""Stands in for a missing end, as a node with one choice. So every table has two dims."""


class Terms(NamedTuple):
    """Term k is `tables[table[k]][choice of first[k], choice of second[k]]`, with first > second or both NO_NODE."""

    first: Ints
    second: Ints
    table: Ints

    def rows(self) -> list[tuple[int, int, int]]:
        return list(zip(self.first.tolist(), self.second.tolist(), self.table.tolist(), strict=True))

    def only(self, kept: Ints) -> "Terms":
        return Terms(self.first[kept], self.second[kept], self.table[kept])


class Peak(NamedTuple):
    """The highest load over some points, which has a limit, or is part of the objective, or both."""

    points: range
    limit: int | None
    in_objective: bool

    def of(self, profile: Ints) -> int:
        return int(profile[self.points.start : self.points.stop].max())

    def point_of(self, profile: Ints) -> int:
        return self.points[profile[self.points.start : self.points.stop].argmax()]


@dataclass(frozen=True)
class Network:
    """No entry is negative. Usage term k adds to the load at points [starts[k], ends[k])."""

    sizes: Ints
    tables: list[Ints]
    costs: Terms
    usages: Terms
    starts: Ints
    ends: Ints
    horizon: int
    """The loads at the points before this one are memory."""
    limit: int | None
    maxima: tuple[range, ...] = ()
    """The objective has the highest load of each. One may be all of memory; the others follow it, end to end.

    In those, the first point should be the one that is likeliest to be highest.
    """

    @property
    def points(self) -> int:
        return max([self.horizon, *(each.stop for each in self.maxima)])

    @cached_property
    def memory(self) -> Peak:
        return Peak(range(self.horizon), self.limit, range(self.horizon) in self.maxima)

    @cached_property
    def peaks(self) -> list[Peak]:
        """Those that matter."""
        others = [Peak(points, None, True) for points in self.maxima if points != self.memory.points]
        return [self.memory, *others] if self.memory.in_objective or self.limit is not None else others

    @cached_property
    def cells(self) -> Ints:
        """All tables, end to end."""
        return np.concatenate([np.zeros(0, dtype=np.int64), *(table.ravel() for table in self.tables)])

    @cached_property
    def offsets(self) -> Ints:
        return np.cumsum([0, *(table.size for table in self.tables)], dtype=np.int64)

    @property
    def degrees(self) -> Ints:
        """How many cost terms join each node to another."""
        ends = np.append(self.costs.first, self.costs.second)
        return np.bincount(ends[np.tile(self.costs.second != NO_NODE, 2)], minlength=len(self.sizes))

    @cached_property
    def edges(self) -> tuple[Ints, Ints]:
        """The two ends of each pair of nodes that some term joins."""
        first, second = (np.concatenate(ends) for ends in zip(self.costs[:2], self.usages[:2], strict=True))
        first, second = first[second != NO_NODE], second[second != NO_NODE]
        examples = distinct_rows(first, second)[0]
        return first[examples], second[examples]

    @property
    def cost_cells(self) -> int:
        """How many there would be if no table were shared."""
        return int(np.diff(self.offsets)[self.costs.table].sum())

    @cached_property
    def largest(self) -> Ints:
        """For each table, its largest entry that is not forbidden."""
        return np.array([table.max(initial=0, where=table < FORBIDDEN) for table in self.tables], dtype=np.int64)

    @cached_property
    def smallest(self) -> Ints:
        return np.array([table.min() for table in self.tables], dtype=np.int64)

    @cached_property
    def ceiling(self) -> int:
        """No solution's objective is above this."""
        most = self.profile(self.largest[self.usages.table])
        highest = (
            peak.of(most) if peak.limit is None else min(peak.of(most), peak.limit)
            for peak in self.peaks
            if peak.in_objective
        )
        return int(self.largest[self.costs.table].sum()) + sum(highest)

    @cached_property
    def _sizes_with_no_node(self) -> Ints:
        return np.append(self.sizes, 1)

    def values(self, terms: Terms, solution: Ints, earlier: Ints | None = None) -> Ints:
        """If another solution is given as `earlier`, each term's second node follows that."""
        rows = np.append(solution, 0)[terms.first] * self._sizes_with_no_node[terms.second]
        columns = np.append(solution if earlier is None else earlier, 0)[terms.second]
        values: Ints = self.cells[self.offsets[terms.table] + rows + columns]
        return values

    def cost(self, solution: Ints) -> int:
        values = self.values(self.costs, solution)
        return FORBIDDEN if values.max(initial=0) >= FORBIDDEN else int(values.sum())

    def profile(self, usage_values: Ints) -> Ints:
        """The load at each point."""
        changes = np.zeros(self.points + 1, dtype=np.int64)
        np.add.at(changes, self.starts, usage_values)
        np.subtract.at(changes, self.ends, usage_values)
        return np.cumsum(changes[:-1])

    def term_multipliers(self, point_multipliers: Floats) -> Floats:
        """For each usage term, the sum of the multipliers of the points at which it counts."""
        running = np.cumsum(np.append(0, point_multipliers))
        multipliers: Floats = running[self.ends] - running[self.starts]
        return multipliers

    def with_first_points_for_maxima(self) -> "Network":
        """A relaxation with no maxima after memory: the load at the first point of each becomes a cost."""
        firsts = [each.start for each in self.maxima]
        terms = [self.usages.only(np.flatnonzero((self.starts <= at) & (at < self.ends))) for at in firsts]
        costs = Terms(*map(np.concatenate, zip(self.costs, *terms, strict=True)))
        held = np.flatnonzero(self.starts < self.horizon)
        return replace(
            self, costs=costs, usages=self.usages.only(held), starts=self.starts[held], ends=self.ends[held], maxima=()
        )

    def with_costs(self, terms: list[tuple[int, int, int]], new_tables: list[Ints]) -> "Network":
        """More cost terms, whose table numbers count from the start of `new_tables`."""
        first, second, table = np.array(terms, dtype=np.int64).reshape(-1, 3).T
        added = (first, second, table + len(self.tables))
        costs = Terms(*(np.concatenate(pair) for pair in zip(self.costs, added, strict=True)))
        return replace(self, tables=self.tables + new_tables, costs=costs)


class NetworkBuilder:
    def __init__(self) -> None:
        self._sizes: list[int] = []
        self.tables: list[Ints] = []
        self._numbers: dict[tuple[tuple[int, ...], bytes], int] = {}
        self._costs: list[tuple[int, int, int]] = []
        self._usages: list[tuple[int, int, int, int, int]] = []

    def add_node(self, size: int) -> int:
        self._sizes.append(size)
        return len(self._sizes) - 1

    def add_table(self, table: Ints) -> int:
        """Equal tables get one number, which is how the solver knows equal layers."""
        key = (table.shape, hashlib.sha256(table.tobytes()).digest())
        if key not in self._numbers:
            self._numbers[key] = len(self.tables)
            self.tables.append(table)
        return self._numbers[key]

    def add_cost(self, first: int, second: int, table: int) -> None:
        self._costs.append((first, second, table))

    def add_usage(self, first: int, second: int, table: int, start: int, end: int) -> None:
        self._usages.append((first, second, table, start, end))

    def build(self, horizon: int, limit: int | None, maxima: tuple[range, ...] = ()) -> Network:
        costs = np.array(self._costs, dtype=np.int64).reshape(-1, 3).T
        usages = np.array(self._usages, dtype=np.int64).reshape(-1, 5).T
        sizes = np.array(self._sizes, dtype=np.int64)
        loose = Network(sizes, [], Terms(*costs), Terms(*usages[:3]), usages[3], usages[4], horizon, limit, maxima)
        return self.tidied(loose)

    def tidied(self, loose: Network) -> Network:
        """`loose` with this builder's tables, the greater end of each term first, and no term that is always zero."""
        matters = np.array([table.any() for table in self.tables], dtype=np.bool_)
        live = np.flatnonzero(matters[loose.usages.table] & (loose.starts < loose.ends))
        costs = self._oriented(loose.costs.only(np.flatnonzero(matters[loose.costs.table])))
        usages = self._oriented(loose.usages.only(live))
        used = np.union1d(costs.table, usages.table)
        costs, usages = (terms._replace(table=np.searchsorted(used, terms.table)) for terms in (costs, usages))
        tables = [self.tables[number] for number in used]
        network = replace(
            loose, tables=tables, costs=costs, usages=usages, starts=loose.starts[live], ends=loose.ends[live]
        )
        for terms in (costs, usages):
            check_total(network.largest[terms.table].sum(dtype=np.float64))
        return network

    def _oriented(self, terms: Terms) -> Terms:
        flipped, table = terms.first < terms.second, terms.table.copy()
        distinct, positions = np.unique(table[flipped], return_inverse=True)
        transposes = [self.add_table(self.tables[number].T) for number in distinct.tolist()]
        table[flipped] = np.array(transposes, dtype=np.int64)[positions]
        return Terms(np.maximum(terms.first, terms.second), np.minimum(terms.first, terms.second), table)


def check_total(total: float) -> int:
    """Refuse a problem whose sums could overflow, or be taken for forbidden."""
    if total >= FORBIDDEN:
        raise InputError(
            f"the dearest choices add up to {total:.3g} nanoseconds or bytes, and the solver counts to "
            f"{FORBIDDEN:.0e}. Check the shapes and the hardware's rates."
        )
    return int(total)


def distinct_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """The first index of each distinct row of the columns, and for each index, which of those it equals."""
    order = np.lexsort(columns[::-1])
    opens = np.arange(len(order)) == 0
    for column in columns:
        opens[1:] |= np.diff(column[order]) != 0
    numbers = np.empty(len(order), dtype=np.int64)
    numbers[order] = np.cumsum(opens) - 1
    return order[opens], numbers
