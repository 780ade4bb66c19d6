"""A smaller network, in which equal layers share their nodes in a few groups.

The groups of a kind of layer halve in size, so that any choice can still be made by about any number of layers.
Costs are exact. Memory is looked at in the first and the last layer that has the same group and neighbours, since it
mostly grows or falls steadily between them. So a plan must be priced before it is known to fit.
"""

import functools

import numpy as np

from shardsat.base.arrays import NONE, borders_of, highest, ints, kinds_of, kinds_of_stretches, spans
from shardsat.base.jit import Flags, Ints
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder, Terms, check_total
from shardsat.space.timeline import HELD, Schedule

_MOST_GROUPS = 5


def with_shared_nodes(
    loose: Network, builder: NetworkBuilder, schedule: Schedule, ports: Ints, kinds: Ints
) -> tuple[Network, Ints]:
    """Given each node's first port, and a number that is equal for equal choices. Also returns its new number."""
    origin, (tensor, role, _) = schedule.port.origin[ports], schedule.port
    block = kinds_of(schedule.blocks_at(origin)).of
    count = int(block.max()) + 1
    # Layers with the same weights count as equal. The nodes in which they differ all the same are not shared.
    weighs = (role[ports] == HELD) & schedule.wiring.among(schedule.program.graph.parameters)[tensor[ports]]
    weights = borders_of(np.bincount(block[weighs], minlength=count)), schedule.wiring.types[1][tensor[ports[weighs]]]
    groups = _groups(kinds_of_stretches(*weights).of)
    # Places count from a layer's end, since what a cut of the pipeline adds comes first.
    place = highest(count, block, origin)[block] - origin
    leaders, nodes = kinds_of(groups[block], place, kinds, role[ports], _turns(kinds_of(origin, kinds, role[ports]).of))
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
    counts = np.bincount(kinds)[kinds]
    left = counts - _turns(kinds)
    return kinds_of(kinds, (left[:, None] <= counts[:, None] >> np.arange(1, _MOST_GROUPS)).sum(axis=1)).of


def _turns(kinds: Ints) -> Ints:
    """For each, how many of its kind come before it."""
    turns, counts = np.empty_like(kinds), np.bincount(kinds)
    turns[np.argsort(kinds, kind="stable")] = spans(0 * counts, counts)
    return turns


def _ends_of_runs(groups: Ints) -> Flags:
    firsts, contexts = kinds_of(np.append(NONE, groups[:-1]), groups, np.append(groups[1:], NONE))
    flags = np.zeros(len(groups), dtype=np.bool_)
    flags[firsts] = flags[highest(len(firsts), contexts, np.arange(len(groups)))] = True
    return flags


def _merged(terms: Terms, nodes: Ints, builder: NetworkBuilder, *times: Ints) -> tuple[Terms, list[Ints]]:
    """Terms that have become equal are one, with a multiple of the table."""

    @functools.cache
    def multiple(number: int, count: int, is_on_one_node: bool) -> int:
        table = builder.tables[number].diagonal()[:, None] if is_on_one_node else builder.tables[number]
        is_allowed = table < FORBIDDEN
        check_total(int(table.max(initial=0, where=is_allowed)) * count)
        return builder.add_table(np.where(is_allowed, table * is_allowed * count, FORBIDDEN))

    columns = nodes[terms.first], nodes[terms.second], terms.table, *times
    kinds = kinds_of(*columns)
    first, second, table, *kept = (each[kinds.firsts] for each in columns)
    table = ints(map(multiple, table.tolist(), kinds.counts.tolist(), (first == second).tolist()))
    return Terms(first, np.where(first == second, NO_NODE, second), table), kept
