"""From the layouts that the ops chose to a whole plan: where each tensor waits in between, and the updates."""

from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import NONE, borders_of, kinds_of, kinds_of_stretches, spans
from shardsat.base.jit import Flags, Ints
from shardsat.cost.routes import Cargo
from shardsat.greedy.local_costs import LocalCosts, Palette
from shardsat.sharding.layout import Layout
from shardsat.space.problem import Problem


class _Tree(NamedTuple):
    """A tensor's ports, each after the one that it is moved from."""

    cargo: Cargo
    parents: tuple[int, ...]
    """The place of each port's source, from the second port on."""


class Staged(NamedTuple):
    layouts: list[Layout]
    """By port."""
    kinds: Ints
    """By tensor, equal for those that move alike."""
    costs: list[int]
    """Of each kind's moves."""

    def cost(self, tensors: Flags | slice = slice(None)) -> int:
        """It is IMPOSSIBLE or more if no moves connect the decided ports of one of them."""
        return sum(
            cost * count for cost, count in zip(self.costs, np.bincount(self.kinds[tensors]).tolist(), strict=False)
        )


class Stager:
    """Every use that can share a move does, so that a baseline loses only where the merge does."""

    def __init__(self, problem: Problem, costs: LocalCosts, palette: Palette) -> None:
        self._costs = costs
        self._palette = palette
        schedule, tensor, (source, target, _, _) = problem.schedule, problem.schedule.port.tensor, problem.schedule.move
        self._ports, self._counts = (
            np.argsort(tensor, kind="stable"),
            np.bincount(tensor, minlength=len(schedule.wiring.names)),
        )
        """Those of one tensor after the other's."""
        self._borders, places, parents = borders_of(self._counts), np.empty_like(tensor), np.full_like(tensor, NONE)
        places[self._ports] = spans(0 * self._counts, self._counts)
        parents[target[source < target]] = places[source[source < target]]
        parents = parents[self._ports]
        firsts, self._forms = kinds_of(problem.cargo_kinds, kinds_of_stretches(self._borders, parents).of)
        self._trees = [
            _Tree(
                problem.cargo(schedule.wiring.names[at]),
                tuple(parents[self._borders[at] : self._borders[at + 1]][1:].tolist()),
            )
            for at in firsts.tolist()
        ]
        self._solved: dict[tuple[int, bytes], tuple[Ints, int]] = {}

    def stage(self, decided: Ints) -> Staged:
        """From the ports' layouts on the palette."""
        decided, borders = decided[self._ports], self._borders
        firsts, kinds = kinds_of(self._forms, kinds_of_stretches(borders, decided).of)
        rows = zip(*(each[firsts].tolist() for each in (self._forms, borders[:-1], borders[1:])), strict=True)
        chosen, costs = zip(*(self._solve(form, decided[start:stop]) for form, start, stop in rows), strict=True)
        layouts = np.empty_like(decided)
        layouts[self._ports] = np.concatenate(chosen)[spans(borders_of(self._counts[firsts])[kinds], self._counts)]
        return Staged(self._palette.at(layouts), kinds, list(costs))

    def _solve(self, form: int, decided: Ints) -> tuple[Ints, int]:
        if (key := (form, decided.tobytes())) not in self._solved:
            chosen, cost = self._cheapest(self._trees[form], self._palette.at(decided)) if len(decided) else ((), 0)
            self._solved[key] = self._palette.numbers(chosen), cost
        return self._solved[key]

    def _cheapest(self, tree: _Tree, decided: list[Layout | None]) -> tuple[tuple[Layout, ...], int]:
        """Each free port takes a layout that a decided one has: the one that moves least, and then the smallest."""
        move, tensor = self._costs.move, tree.cargo.tensor
        offered = dict.fromkeys([*filter(None, decided), Layout.replicated(tensor.rank)])
        candidates = sorted(offered, key=lambda layout: self._costs.elements(tensor, layout))
        below = [dict.fromkeys([layout] if layout else candidates, 0) for layout in decided]
        if decided[0] is None:  # Nothing starts out partial.
            below[0] = {layout: 0 for layout in candidates if not (layout.partial or layout.is_absent)}

        def best(source: Layout, place: int) -> tuple[int, Layout]:
            options = ((move(tree.cargo, source, layout) + cost, layout) for layout, cost in below[place].items())
            return min(options, key=lambda option: option[0])

        for place, parent in reversed(list(enumerate(tree.parents, 1))):
            for source in below[parent]:
                below[parent][source] += best(source, place)[0]
        chosen = [min(below[0], key=below[0].__getitem__)]
        for place, parent in enumerate(tree.parents, 1):
            chosen.append(best(chosen[parent], place)[1])
        return tuple(chosen), below[0][chosen[0]]
