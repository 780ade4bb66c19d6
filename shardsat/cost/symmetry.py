"""Mesh axes of one size on the same links. Swapping them all through a plan changes no price.

The layouts that such swaps lead between form an orbit, and one of them, the canonical one, stands for it.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.cost.model import CostModel
from shardsat.cost.routes import Cargo, MoveTable, Router
from shardsat.sharding.layout import Axes, Layout, Layouts

_IDLE, _PARTIAL = (-2, 0), (-1, 0)


class Symmetry:
    def __init__(self, groups: Sequence[Axes]) -> None:
        self.groups = [group for group in groups if len(group) > 1]
        self.order = math.prod(math.factorial(len(group)) for group in self.groups)
        """How many ways there are to swap."""
        self.canonical = functools.cache(self._canonical)
        self.orbit = functools.cache(self._orbit)

    @classmethod
    def of(cls, costs: CostModel, named: Collection[str] = ()) -> "Symmetry":
        """The `named` axes, such as those in pins, stay where they are."""
        axes = costs.mesh.splitting_axes

        def can_swap(one: str, other: str) -> bool:
            rest = [axis for axis in axes if axis not in (one, other)]
            return costs.mesh.size(one) == costs.mesh.size(other) and all(
                costs.placement((*beside, one)) == costs.placement((*beside, other))
                for count in range(len(rest) + 1)
                for beside in itertools.combinations(rest, count)
            )

        groups: dict[str, Axes] = {}
        for axis in (axis for axis in axes if axis not in named):
            leader = next((leader for leader in groups if can_swap(leader, axis)), axis)
            groups[leader] = (*groups.get(leader, ()), axis)
        return cls(list(groups.values()))

    def is_canonical(self, layouts: Layouts) -> bool:
        """Of all that swaps make of these layouts together, just one is."""
        for group in self.groups:
            uses = [[_use(layout, axis) for layout in layouts] for axis in group]
            if uses != sorted(uses):
                return False
        return True

    def table(
        self, router: Router, cargo: Cargo, sources: Sequence[Layout], targets: Sequence[Layout], deadline: Deadline
    ) -> MoveTable:
        """Each figure's least over the two orbits. A swap can make any source canonical, so only the targets vary."""
        rows, columns = ({layout: at for at, layout in enumerate(dict.fromkeys(side))} for side in (sources, targets))
        orbits = list(map(self.orbit, columns))
        possible, *figures = router.table(cargo, list(rows), list(itertools.chain(*orbits)), deadline)
        starts = np.cumsum([0, *map(len, orbits)])[:-1]
        cells = np.ix_([rows[each] for each in sources], [columns[each] for each in targets])
        reached = np.logical_or.reduceat(possible, starts, axis=1)
        least = (np.minimum.reduceat(np.where(possible, each, 2**62), starts, axis=1) * reached for each in figures)
        return MoveTable(reached[cells], *(each[cells] for each in least))

    def _canonical(self, layout: Layout) -> Layout:
        return _renamed(layout, self.groups, [sorted(group, key=lambda at: _use(layout, at)) for group in self.groups])

    def _orbit(self, layout: Layout) -> list[Layout]:
        orders = itertools.product(*map(itertools.permutations, self.groups))
        return list(dict.fromkeys(_renamed(layout, self.groups, each) for each in orders))


@functools.lru_cache(maxsize=2**16)
def _use(layout: Layout, axis: str) -> tuple[int, int]:
    places = ((dim, axes.index(axis)) for dim, axes in enumerate(layout.dims) if axis in axes)
    return next(places, _PARTIAL if axis in layout.partial else _IDLE)


def _renamed(layout: Layout, groups: Sequence[Axes], orders: Sequence[Sequence[str]]) -> Layout:
    """Each order's axes take the names of its group, in turn."""
    names = dict(zip(itertools.chain(*orders), itertools.chain(*groups), strict=True))
    dims = tuple(tuple(names.get(axis, axis) for axis in axes) for axes in layout.dims)
    return Layout(dims, tuple(sorted(names.get(axis, axis) for axis in layout.partial)), layout.reduction)
