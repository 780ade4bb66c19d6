"""A smaller network, in which equal layers share their nodes in a few groups. Costs and memory stay exact.

The groups of a kind of layer halve in size, so that any choice can still be made by about any number of layers.
"""

import functools
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import borders_of, highest, ints, kinds_of, kinds_of_stretches, spans
from shardsat.base.jit import Flags, Ints
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, NetworkBuilder, Terms, check_total
from shardsat.space.timeline import HELD, Schedule

# For each kind of layer on a rank. Its chunks differ in what is in flight, so no group spans two.
_GROUPS = 5


class Sharing(NamedTuple):
    nodes: Ints
    """By node, its number in the smaller network."""
    is_near_peak: Flags
    """By node, whether its layer is likely to hold the most memory of its group."""


def sharing_of(schedule: Schedule, ports: Ints, kinds: Ints) -> Sharing:
    """Given each node's first port, in order, and a number that is equal for nodes with the same choices."""
    program, (tensor, role, origin) = schedule.program, (each[ports] for each in schedule.port)
    starts, block = kinds_of(schedule.blocks_at(origin))
    # Layers with the same weights count as equal. The nodes in which they differ all the same are not shared.
    is_weight = (role == HELD) & schedule.wiring.among(program.graph.parameters)[tensor]
    borders = borders_of(np.bincount(block[is_weight], minlength=len(starts)))
    weights = kinds_of_stretches(borders, schedule.wiring.types[1][tensor[is_weight]]).of
    chunks = np.searchsorted(program.chunk_starts, origin[starts], side="right")
    groups = _halving(kinds_of(weights, chunks).of, -(-_GROUPS // program.pipeline.interleave))
    # Places count from a layer's end, since what a cut of the pipeline adds comes first.
    place = highest(len(starts), block, origin)[block] - origin
    nodes = kinds_of(groups[block], place, kinds, role, _turns(kinds_of(origin, kinds, role).of)).of
    # Memory grows with what is saved. With one microbatch it may grow on the way back too, with the gradients.
    turns = _turns(groups)
    is_near_peak = (turns == np.bincount(groups)[groups] - 1) | ((turns == 0) & (program.microbatches == 1))
    return Sharing(nodes, is_near_peak[block])


def _halving(kinds: Ints, count: int) -> Ints:
    """So many groups of each kind. The small ones come last, where what is saved is kept for the shortest time."""
    sizes = np.bincount(kinds)[kinds]
    in_the_smallest = np.round(sizes[:, None] * (2 ** np.arange(1, count) - 1) / (2**count - 1))
    is_among = (sizes - _turns(kinds))[:, None] <= np.maximum(in_the_smallest, np.arange(1, count))
    return kinds_of(kinds, is_among.sum(axis=1)).of


def _turns(kinds: Ints) -> Ints:
    """For each, how many of its kind come before it."""
    turns, counts = np.empty_like(kinds), np.bincount(kinds)
    turns[np.argsort(kinds, kind="stable")] = spans(0 * counts, counts)
    return turns


def with_shared_nodes(loose: Network, builder: NetworkBuilder, nodes: Ints, is_watched: Flags) -> Network:
    """Memory can peak only where some term starts. It is limited where those of the watched nodes do."""
    points = np.union1d(loose.starts[is_watched[loose.usages.first] & (loose.starts < loose.horizon)], [0])
    left_out = loose.horizon - len(points)
    starts, ends = (
        np.where(at < loose.horizon, np.searchsorted(points, at), at - left_out) for at in (loose.starts, loose.ends)
    )
    live, shared = np.flatnonzero(starts < ends), np.append(nodes, NO_NODE)
    costs, _ = _merged(loose.costs, shared, builder)
    usages, (starts, ends) = _merged(loose.usages.only(live), shared, builder, starts[live], ends[live])
    maxima = tuple(range(max(0, each.start - left_out), each.stop - left_out) for each in loose.maxima)
    return Network(
        loose.sizes[kinds_of(nodes).firsts], [], costs, usages, starts, ends, len(points), loose.limit, maxima
    )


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
