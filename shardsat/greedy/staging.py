"""From the layouts that the ops chose to a whole plan: where each tensor waits in between, and the updates."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from shardsat.cost.routes import Cargo
from shardsat.greedy.local_costs import LocalCosts
from shardsat.sharding.layout import Layout
from shardsat.space.problem import Problem


class _Tree(NamedTuple):
    """A tensor's ports, each after the one that it is moved from."""

    cargo: Cargo
    ports: tuple[int, ...]
    parents: tuple[int, ...]
    """The place of each port's source, from the second port on."""
    form: int
    """Equal for trees of one type and shape."""


class Staged(NamedTuple):
    layouts: list[Layout]
    """By port."""
    costs: dict[str, int]
    """Of each tensor's moves."""


class Stager:
    """Every use that can share a move does, so that a baseline loses only where the merge does."""

    def __init__(self, problem: Problem, costs: LocalCosts) -> None:
        self._problem = problem
        self._costs = costs
        schedule = problem.schedule
        source_of = {move.target: move.source for move in schedule.moves if move.source < move.target}
        ports: dict[str, list[int]] = {}
        for port, (name, _, _) in enumerate(schedule.ports):
            ports.setdefault(name, []).append(port)
        forms: dict[Hashable, int] = {}
        self._trees = {}
        for name, own in ports.items():
            places = {port: place for place, port in enumerate(own)}
            form = (problem.cargo(name), tuple(places[source_of[port]] for port in own[1:]))
            self._trees[name] = _Tree(form[0], tuple(own), form[1], forms.setdefault(form, len(forms)))
        self._solved: dict[Hashable, tuple[tuple[Layout, ...], int]] = {}

    def stage(self, decided: Mapping[int, Layout]) -> Staged:
        return self.restage(decided, Staged([Layout(())] * len(self._problem.schedule.ports), {}), self._trees)

    def restage(self, decided: Mapping[int, Layout], earlier: Staged, names: Iterable[str]) -> Staged:
        """The cost of a tensor is IMPOSSIBLE or more if no moves connect its decided ports."""
        layouts, costs = list(earlier.layouts), dict(earlier.costs)
        for name in names:
            tree = self._trees[name]
            key = (tree.form, tuple(map(decided.get, tree.ports)))
            chosen, costs[name] = self._solved.get(key) or self._solved.setdefault(key, self._cheapest(tree, key[1]))
            for port, layout in zip(tree.ports, chosen, strict=True):
                layouts[port] = layout
        return Staged(layouts, costs)

    def _cheapest(self, tree: _Tree, decided: tuple[Layout | None, ...]) -> tuple[tuple[Layout, ...], int]:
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
