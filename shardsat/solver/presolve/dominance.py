"""Choices that another beats in cost and in memory, whatever the neighbours choose."""

import itertools

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints, kernel
from shardsat.solver.network import FORBIDDEN, Network

# The columns of a side, which is a table as one of its ends sees it.
_START, _OWN_STRIDE, _OTHER_STRIDE, _WIDTH, _IS_USAGE = range(5)


def undominated_choices(network: Network, deadline: Deadline) -> list[Flags]:
    """Worked out once for all nodes that touch the same tables."""
    sizes = np.append(network.sizes, 1)
    first, second, table = (np.concatenate(pair) for pair in zip(network.usages, network.costs, strict=True))
    start, ones, is_usage = network.offsets[table], np.ones_like(table), np.arange(len(table)) < len(network.starts)
    as_first = (start, sizes[second], ones, sizes[second], is_usage)
    as_second = (start, ones, sizes[second], sizes[first], is_usage)
    nodes, sides = np.append(first, second), np.hstack([as_first, as_second]).T
    order = np.lexsort((-sides[:, _IS_USAGE], nodes))
    sides, bounds = sides[order], np.searchsorted(nodes[order], np.arange(len(sizes)))
    known: dict[tuple[int, bytes], Flags] = {}
    masks = []
    for size, (begin, end) in zip(network.sizes.tolist(), itertools.pairwise(bounds.tolist()), strict=True):
        key = (size, sides[begin:end].tobytes())
        if key not in known:
            deadline.check()
            known[key] = np.ones(size, dtype=np.bool_)
            _strike_beaten(network.cells, sides[begin:end], known[key], np.empty(end - begin, dtype=np.int64))
        masks.append(known[key])
    return masks


@kernel
def _strike_beaten(cells: Ints, sides: Ints, alive: Flags, best_columns: Ints) -> None:
    """The last choice is tried first, so that of two equal ones the earlier stays."""
    for beaten in range(len(alive) - 1, -1, -1):
        for side in range(len(sides)):
            row, stride, best = sides[side, _START] + beaten * sides[side, _OWN_STRIDE], sides[side, _OTHER_STRIDE], 0
            for column in range(sides[side, _WIDTH]):
                if cells[row + column * stride] < cells[row + best * stride]:
                    best = column
            best_columns[side] = best
        for beater in range(len(alive)):
            if beater == beaten or not alive[beater]:
                continue
            # A first look, at the columns that suit the beaten choice best, clears it of most rivals cheaply.
            extra, every_column = 0, False
            while extra <= 0 and alive[beaten]:
                extra = 0
                for side in range(len(sides)):
                    start, own_stride = sides[side, _START], sides[side, _OWN_STRIDE]
                    first_column = 0 if every_column else best_columns[side]
                    worst = -FORBIDDEN
                    for column in range(first_column, sides[side, _WIDTH] if every_column else first_column + 1):
                        top = start + column * sides[side, _OTHER_STRIDE]
                        own, other = cells[top + beaten * own_stride], cells[top + beater * own_stride]
                        if own < FORBIDDEN and worst < FORBIDDEN:
                            worst = max(worst, other - own) if other < FORBIDDEN else FORBIDDEN
                    if worst == FORBIDDEN or (worst > 0 and sides[side, _IS_USAGE]):
                        extra = 1
                        break
                    if worst > -FORBIDDEN and not sides[side, _IS_USAGE]:
                        extra += worst
                alive[beaten] = extra > 0 or not every_column
                every_column = True
            if not alive[beaten]:
                break
