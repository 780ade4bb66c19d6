"""A smaller network, in which equal layers share their nodes in a few groups.

The groups of a kind of layer halve in size, so that any choice can still be made by about any number of layers.
Costs are exact. Memory is looked at in the first and the last layer that has the same group and neighbours, since it
mostly grows or falls steadily between them. So a plan must be priced before it is known to fit.
"""

import functools

import numpy as np

from shardsat.base.arrays import NONE, borders_of, highest, ints, kinds_of, kinds_of_stretches
from shardsat.base.jit import Flags, Ints
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder, Terms, check_total

_MOST_GROUPS = 5


def with_shared_nodes(loose: Network, builder: NetworkBuilder, blocks: Ints, kinds: Ints) -> tuple[Network, Ints]:
    """Given each node's block, in order, and its kind. Also returns each node's new number."""
    block = kinds_of(blocks).of
    borders = borders_of(np.bincount(block))
    groups = _groups(kinds_of_stretches(borders, kinds).of)
    leaders, nodes = kinds_of(groups[block], np.arange(len(block)) - borders[block])
    if len(leaders) == len(nodes):
        return loose, nodes
    is_watched = _ends_of_runs(groups)[block][loose.usages.first] & (loose.starts < loose.horizon)
    # Memory peaks where some term starts.
    points = np.union1d(loose.starts[is_watched], [0])
    left_out = loose.horizon - len(points)
    starts, ends = (
        np.where(at < loose.horizon, np.searchsorted(points, at), at - left_out) for at in (loose.starts, loose.ends)
    )
    live, shared = np.flatnonzero(starts < ends), np.append(nodes, NO_NODE)
    costs, _ = _merged(loose.costs, shared, builder)
    usages, (starts, ends) = _merged(loose.usages.only(live), shared, builder, starts[live], ends[live])
    maxima = tuple(range(max(0, each.start - left_out), each.stop - left_out) for each in loose.maxima)
    smaller = Network(loose.sizes[leaders], [], costs, usages, starts, ends, len(points), loose.limit, maxima)
    return smaller, nodes


def _groups(kinds: Ints) -> Ints:
    """By block. The small groups come last, where what is saved is kept for the shortest time."""
    turns = np.zeros_like(kinds)
    for kind in np.flatnonzero(np.bincount(kinds) > 1):
        left = np.flatnonzero(kinds == kind)
        for turn in range(1, _MOST_GROUPS):
            left = left[(len(left) + 1) // 2 :]
            turns[left] = turn
    return kinds_of(kinds, turns).of


def _ends_of_runs(groups: Ints) -> Flags:
    firsts, contexts = kinds_of(np.append(NONE, groups[:-1]), groups, np.append(groups[1:], NONE))
    flags = np.zeros(len(groups), dtype=np.bool_)
    flags[firsts] = flags[highest(len(firsts), contexts, np.arange(len(groups)))] = True
    return flags


def _merged(terms: Terms, nodes: Ints, builder: NetworkBuilder, *spans: Ints) -> tuple[Terms, list[Ints]]:
    """Terms that have become equal are one, with a multiple of the table."""

    @functools.cache
    def multiple(number: int, count: int, is_on_one_node: bool) -> int:
        table = builder.tables[number].diagonal()[:, None] if is_on_one_node else builder.tables[number]
        is_allowed = table < FORBIDDEN
        check_total(int(table.max(initial=0, where=is_allowed)) * count)
        return builder.add_table(np.where(is_allowed, table * is_allowed * count, FORBIDDEN))

    columns = nodes[terms.first], nodes[terms.second], terms.table, *spans
    kinds = kinds_of(*columns)
    first, second, table, *kept = (each[kinds.firsts] for each in columns)
    table = ints(map(multiple, table.tolist(), kinds.counts.tolist(), (first == second).tolist()))
    return Terms(first, np.where(first == second, NO_NODE, second), table), kept
