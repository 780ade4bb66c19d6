"""Choices that another beats in cost and in memory, whatever the neighbours choose."""

import functools

import numpy as np

from shardsat.deadline import Deadline
from shardsat.jit import Flags, Ints
from shardsat.solver.network import FORBIDDEN, Network

Side = tuple[int, bool]
"""A table, and whether the node is its second end."""

_CELLS_AT_ONCE = 2**22


def undominated_choices(network: Network, deadline: Deadline) -> list[Flags]:
    """Worked out once for all nodes that touch the same tables."""
    count = len(network.sizes)
    touching: list[tuple[list[Side], list[Side]]] = [([], []) for _ in range(count + 1)]
    for kind, terms in enumerate((network.costs, network.usages)):
        for first, second, table in terms.rows():
            touching[first][kind].append((table, False))
            touching[second][kind].append((table, True))

    def own_rows(side: Side) -> Ints:
        return network.tables[side[0]].T if side[1] else network.tables[side[0]]

    @functools.cache
    def probe(side: Side) -> Ints:
        """[i, j]: what j takes more than i, in the column that suits i best. It rules out most pairs cheaply."""
        table = own_rows(side)
        extra: Ints = table[:, table.argmin(axis=1)].T - table.min(axis=1)[:, None]
        return extra

    @functools.cache
    def survivors(size: int, costs: tuple[Side, ...], usages: tuple[Side, ...]) -> Flags:
        deadline.check()
        candidates = ~np.eye(size, dtype=np.bool_)
        for side in usages:
            candidates &= probe(side) <= 0
        candidates &= sum((probe(side) for side in costs), np.zeros((size, size))) <= 0
        beaten, beater = candidates.nonzero()
        for side in usages:
            holds = _worst_extra(own_rows(side), beaten, beater, deadline) <= 0
            beaten, beater = beaten[holds], beater[holds]
        extra = np.zeros(len(beaten), dtype=np.int64)
        for side in costs:
            extra = np.minimum(extra + _worst_extra(own_rows(side), beaten, beater, deadline), 2 * FORBIDDEN)
        alive = np.ones(size, dtype=np.bool_)
        # One at a time, so that of two equal choices one stays: the earlier.
        for loser, winner in zip(beaten[extra <= 0][::-1].tolist(), beater[extra <= 0][::-1].tolist(), strict=True):
            alive[loser] &= ~alive[winner]
        return alive

    sides = zip(network.sizes.tolist(), touching[:count], strict=True)
    return [survivors(size, tuple(costs), tuple(usages)) for size, (costs, usages) in sides]


def _worst_extra(table: Ints, beaten: Ints, beater: Ints, deadline: Deadline) -> Ints:
    """For each pair, the most that the beater takes beyond the beaten, over the columns that allow the beaten."""
    worst = np.zeros(len(beaten), dtype=np.int64)
    step = max(1, _CELLS_AT_ONCE // table.shape[1])
    for start in range(0, len(beaten), step):
        deadline.check()
        own, other = table[beaten[start : start + step]], table[beater[start : start + step]]
        extra = np.where(other < FORBIDDEN, other - own, 2 * FORBIDDEN)
        allowed = own < FORBIDDEN
        worst[start : start + step] = extra.max(axis=1, where=allowed, initial=-FORBIDDEN) * allowed.any(axis=1)
    return worst
