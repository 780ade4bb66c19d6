"""A copy of a large core with only its likeliest choices, on which a relaxation takes a small share of the time.

What is least among those is no bound. It shows where to spend a relaxation of the whole core, which adds to the list.
"""

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import Core
from shardsat.solver.dual.passing import Passing
from shardsat.solver.dual.simd import LANES
from shardsat.solver.network import distinct_rows
from shardsat.solver.settings import Tolerance

_LIKELIEST = 12
_SWEEPS = 4


class Shortlist:
    """The copies of a node have one list, so they still share their tables."""

    def __init__(self, whole: Passing, deadline: Deadline, without: frozenset[str]) -> None:
        self._whole = whole
        self._deadline = deadline
        self._without = without
        self._starts = whole.core.nodes[:, kernels.OWN_START]
        self._listed: Flags = np.zeros(whole.core.nodes[:, kernels.CHOICES].sum(), dtype=np.bool_)
        self._copy: _Copy | None = None

    def add(self, choices: Ints) -> None:
        """Those of a solution, by position."""
        self._add(self._starts + choices)

    def add_likeliest(self) -> None:
        """By the messages that the whole core has now."""
        core, fold = self._whole.core, self._whole.fold
        beliefs = np.zeros(len(core.own))
        kernels.gather_beliefs(beliefs, core.own, fold.nodes, core.links, core.messages)
        ranges = fold.nodes[:, [kernels.OWN_START, kernels.CHOICES]].tolist()
        ranked = (start + beliefs[start : start + size].argsort(kind="stable") for start, size in ranges)
        self._add(np.concatenate([places[:_LIKELIEST] for places in ranked]))

    def solve(self, preferred: Ints, constant: float, allowed: Tolerance) -> tuple[float, Ints]:
        """As the whole core's, under the tables that it has now."""
        self.add(preferred)
        if self._copy is None or self._copy.fold is not self._whole.fold:
            self._share_among_copies()
            self._copy = _Copy(self._whole, self._listed, self._deadline, self._without)
        return self._copy.solve(preferred, constant, allowed)

    def _add(self, places: Ints) -> None:
        if not self._listed[places].all():
            self._listed[places], self._copy = True, None

    def _share_among_copies(self) -> None:
        fold, sizes = self._whole.fold, self._whole.core.nodes[:, kernels.CHOICES]
        at_chosen = spans(self._starts[fold.chosen[fold.colours]], sizes)
        self._listed[at_chosen[self._listed]] = True
        self._listed = self._listed[at_chosen]


class _Copy:
    def __init__(self, whole: Passing, listed: Flags, deadline: Deadline, without: frozenset[str]) -> None:
        self.fold = whole.fold
        self._whole = full = whole.core
        self._places = np.flatnonzero(listed)
        """For each choice of the copy, its place among those of the whole core."""
        starts, neighbours = full.nodes[:, kernels.OWN_START], full.links[:, kernels.NEIGHBOUR]
        self._firsts = np.searchsorted(self._places, starts)
        sizes, colours = np.diff(np.append(self._firsts, len(self._places))), whole.fold.colours
        kept = [self._places[self._firsts[at] :][: sizes[at]] - starts[at] for at in whole.fold.chosen.tolist()]
        cuts: dict[bytes, int] = {}
        cut_of = np.array([cuts.setdefault(each.tobytes(), len(cuts)) for each in kept])[colours]

        nodes, node_kinds = distinct_rows(full.own_places, cut_of)
        parts = [full.own_places[at] + kept[colours[at]] for at in nodes.tolist()]
        tables, widths = full.links[:, kernels.TABLE], full.links[:, kernels.WIDTH]
        links, link_kinds = distinct_rows(tables, cut_of[full.owners], cut_of[neighbours])
        for at in links.tolist():
            rows, columns = kept[colours[full.owners[at]]], kept[colours[neighbours[at]]]
            parts.append((tables[at] + rows[:, None] * widths[at] + columns).ravel())
        self._cells = np.concatenate([*parts, np.zeros(LANES, dtype=np.int64)])
        places = np.cumsum([0, *map(len, parts)])

        core = Core(sizes, full.owners, neighbours)
        core.follow(np.zeros(len(self._cells)), places[len(nodes) + link_kinds], places[node_kinds])
        self._passing = Passing(core, deadline, without)
        self._passing.refold()

    def solve(self, preferred: Ints, constant: float, allowed: Tolerance) -> tuple[float, Ints]:
        starts = self._whole.nodes[:, kernels.OWN_START]
        self._whole.pool.take(self._cells, out=self._passing.core.pool)
        listed = np.searchsorted(self._places, starts + preferred) - self._firsts
        least, choices = self._passing.solve(
            listed, constant, allowed._replace(work=_SWEEPS * self._passing.core.cells)
        )
        return least, self._places[self._firsts + choices] - starts
