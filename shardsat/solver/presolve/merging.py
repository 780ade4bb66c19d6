"""Fewer terms and fewer points of the schedule. Every solution keeps its cost and its peaks."""

import functools
from dataclasses import replace

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder, Terms, distinct_rows


def keep_possible_peaks(network: Network) -> tuple[Network, Ints]:
    """Drop each point whose load can never be above that of some point which stays. Also returns their stand-ins."""
    least, most = network.smallest[network.usages.table], network.largest[network.usages.table]
    floor, varies = network.profile(least), least < most
    opens, closes = (
        np.bincount(points[varies], minlength=network.points + 1)[1:-1] > 0 for points in (network.starts, network.ends)
    )
    # A point is compared only with those of its own peak.
    borders = np.unique([0, network.horizon, *(each.stop for each in network.maxima)])
    opens[borders[1:-1] - 1] = closes[borders[1:-1] - 1] = True
    highest_floor = np.maximum.reduceat(floor, borders[:-1]).repeat(np.diff(borders))
    below_next = ~closes & (floor[:-1] <= floor[1:])
    below_previous = ~opens & (floor[1:] <= floor[:-1]) & ~below_next
    dropped = np.append(below_next, False) | np.append(False, below_previous) | (network.profile(most) < highest_floor)
    kept = np.flatnonzero(~dropped)
    renumbered = np.searchsorted(kept, np.arange(network.points + 1))
    starts, ends = renumbered[network.starts], renumbered[network.ends]
    live = np.flatnonzero(starts < ends)
    shorter = replace(
        network,
        usages=network.usages.only(live),
        starts=starts[live],
        ends=ends[live],
        horizon=int(renumbered[network.horizon]),
        maxima=tuple(range(renumbered[each.start], renumbered[each.stop]) for each in network.maxima),
    )
    return shorter, np.clip(renumbered[:-1] - np.append(False, below_previous), 0, len(kept) - 1)


def merge_terms(network: Network, deadline: Deadline) -> Network:
    """Add up parallel terms, and hand an edge's costs to its ends if they are a row's cost plus a column's."""
    builder = NetworkBuilder()
    builder.tables += network.tables

    @functools.cache
    def added(tables: tuple[int, ...]) -> int:
        deadline.check()
        total = builder.tables[tables[0]]
        for table in tables[1:]:
            total = np.minimum(total + builder.tables[table], FORBIDDEN)
        return builder.add_table(total)

    def merged(terms: Terms, *intervals: Ints) -> tuple[Terms, Ints]:
        examples, groups = distinct_rows(terms.first, terms.second, *intervals)
        result, counts = terms.only(examples), np.bincount(groups)
        in_order, ends = terms.table[np.lexsort((terms.table, groups))].tolist(), np.cumsum(counts).tolist()
        for group in np.flatnonzero(counts > 1).tolist():
            result.table[group] = added(tuple(in_order[ends[group] - counts[group] : ends[group]]))
        return result, examples

    costs, _ = merged(_separated(merged(network.costs)[0], builder))
    usages, examples = merged(network.usages, network.starts, network.ends)
    starts, ends = network.starts[examples], network.ends[examples]
    return builder.tidied(replace(network, costs=costs, usages=usages, starts=starts, ends=ends))


def _separated(costs: Terms, builder: NetworkBuilder) -> Terms:
    on_edge = costs.second != NO_NODE
    parts = np.full((len(builder.tables), 2), -1)
    for table in np.unique(costs.table[on_edge]).tolist():
        if found := _row_and_column_costs(builder.tables[table]):
            parts[table] = [builder.add_table(part[:, None]) for part in found]
    splits = on_edge & (parts[costs.table, 0] >= 0)
    whole, split = costs.only(np.flatnonzero(~splits)), costs.only(np.flatnonzero(splits))
    return Terms(
        np.concatenate([whole.first, split.first, split.second]),
        np.append(whole.second, np.full(2 * len(split.first), NO_NODE)),
        np.concatenate([whole.table, *parts[split.table].T]),
    )


def _row_and_column_costs(table: Ints) -> tuple[Ints, Ints] | None:
    rows = table.min(axis=1)
    columns = table[0] - rows[0]
    if not np.array_equal(table[-1], rows[-1] + columns):  # Most tables fail here, cheaply.
        return None
    return (rows, columns) if table.max() < FORBIDDEN and np.array_equal(table, rows[:, None] + columns) else None
