"""Solutions that follow one solution in their first layers, and others in the rest.

The master LP may combine solutions that differ in every layer, and so leave no region to swap. A real solution can
mix them too, but pays for each seam. Sums along the nodes show where the seams should be. A search of the nodes near
them, with all others held, then finds the cheapest way across.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual.master_lp import allowance
from shardsat.solver.dual.multipliers import DualPoint
from shardsat.solver.dual.rows import Rows
from shardsat.solver.incumbent import Candidate, Incumbent, Search
from shardsat.solver.network import FORBIDDEN, Terms
from shardsat.solver.presolve.projection import project

_MOST_SOLUTIONS = 4
_STRETCHES = 128
# How many nodes on either side of a seam are searched: a layer or two, but a small share of all.
_REACH = 300
_MOST_REACH = 1 / 12
# Memory over the limit costs this many times its multiplier, since swaps must then save it at a worse rate.
_PRICE_OF_OVERFLOW = 2


class _Splice(NamedTuple):
    parts: tuple[Candidate, ...]
    seams: tuple[int, ...]
    """The first node of each part but the first."""


class _Seams(NamedTuple):
    """Where one solution can hand over to another: the cheapest place in each stretch of the nodes."""

    places: Ints
    changes: Floats
    """For each place, what following the first up to there adds to the second's cost, and then to each row's load."""


class Splicer:
    def __init__(self, incumbent: Incumbent, rows: Rows, search: Search, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._network = incumbent.network
        self._rows = rows
        self._search = search
        self._deadline = deadline
        self._reach = min(_REACH, int(_MOST_REACH * len(incumbent.network.sizes)))
        self._tried: set[_Splice] = set()

    def splice(self, point: DualPoint) -> None:
        """The solutions of its combination, in the way that promises most of those not yet tried."""
        incumbent = self._incumbent
        heaviest = [each for each, _ in sorted(point.combination, key=lambda part: -part[1])[:_MOST_SOLUTIONS]]
        if len(heaviest) < 2 or not self._reach:
            return
        untried = (each for each in self._splices(heaviest, point.multipliers) if each[1] not in self._tried)
        estimate, best = min(untried, key=lambda each: each[0], default=(0.0, None))
        # The search may find cheaper seams than the estimate has, but hardly by more than the whole gap.
        if best and estimate - incumbent.to_beat < incumbent.to_beat - incumbent.bound:
            self._tried.add(best)
            self._search_near_seams(best)

    def _splices(self, solutions: list[Candidate], multipliers: Floats) -> Iterator[tuple[float, _Splice]]:
        """For each order of two or three of them, the best seams, after about what the objective would be."""
        seams = {pair: self._seams(*pair, multipliers) for pair in itertools.permutations(solutions, 2)}
        for parts in (*seams, *itertools.permutations(solutions, 3)):
            self._deadline.check()
            joints = [seams[pair] for pair in itertools.pairwise(parts)]
            stretches = np.indices([len(each.places) for each in joints]).reshape(len(joints), -1)
            stretches = stretches[:, (np.diff(stretches, axis=0) > 0).all(axis=0)]
            last = np.append(parts[-1].cost, self._rows.loads([parts[-1]]))
            totals = last[:, None] + sum(each.changes[:, at] for each, at in zip(joints, stretches, strict=True))
            estimates = totals[0]
            for peak in self._network.peaks:
                own = [number for number, row in enumerate(self._rows) if row.peak == peak]
                price = 1 if peak.in_objective else _PRICE_OF_OVERFLOW * multipliers[own].sum()
                estimates = estimates + price * (totals[1:][own] - allowance(peak)).max(axis=0, initial=0)
            best = zip(joints, stretches[:, estimates.argmin()], strict=True)
            yield estimates.min(), _Splice(parts, tuple(int(each.places[at]) for each, at in best))

    def _seams(self, before: Candidate, after: Candidate, multipliers: Floats) -> _Seams:
        self._deadline.check()
        network, count = self._network, len(self._network.sizes)
        # A pair that is forbidden is mended by the search, at a price that is not known yet.
        mending = (self._incumbent.to_beat - self._incumbent.bound) // 2

        def changes(terms: Terms, weights: list[Floats]) -> list[Floats]:
            """A term's earlier node follows `before` once the seam is past it, and then its later one does."""
            untouched, passed = network.values(terms, after.solution), network.values(terms, before.solution)
            crossed = network.values(terms, after.solution, before.solution)
            crossed = np.where(crossed < FORBIDDEN, crossed, untouched + mending)
            places, steps = np.append(terms.second, terms.first) + 1, np.append(crossed - untouched, passed - crossed)
            return [np.bincount(places, steps * np.tile(each, 2), count + 1).cumsum() for each in weights]

        costs = changes(network.costs, [np.ones(len(network.costs.table))])
        table = np.array([*costs, *changes(network.usages, [row.shares for row in self._rows])])
        priced = np.append(1, multipliers) @ table
        stretches = np.array_split(np.arange(1, count), min(_STRETCHES, count - 1))
        places = np.array([nodes[priced[nodes].argmin()] for nodes in stretches])
        return _Seams(places, table[:, places])

    def _search_near_seams(self, splice: _Splice) -> None:
        """Among the choices that any solution so far has made."""
        incumbent, network, reach = self._incumbent, self._network, self._reach
        nodes = np.arange(len(network.sizes))
        solution = np.choose(np.searchsorted(splice.seams, nodes, "right"), [each.solution for each in splice.parts])
        incumbent.offer(solution)
        broken = network.costs.only(np.flatnonzero(network.values(network.costs, solution) >= FORBIDDEN))
        is_free = np.zeros(len(nodes), dtype=np.bool_)
        for node in (*splice.seams, *broken.first, *broken.second):
            is_free[max(0, node - reach) : node + reach] = True
        if incumbent.done or is_free.mean() > 0.5:  # That search splices too, so it must be smaller.
            return
        known = np.array([each.solution for each in (*splice.parts, *incumbent.seen)])
        options = [np.unique(known[:, at]) if free else solution[at : at + 1] for at, free in enumerate(is_free)]
        region = project(network, options, self._deadline)
        settings = incumbent.settings._replace(
            gap=incumbent.settings.gap / 2,
            threads=1,
            rounds=0,
            report=None,
            cutoff=incumbent.to_beat,
            without=incumbent.settings.without | {"exploring", "wildcards"},
        )
        found = self._search(region.network, settings, self._deadline, region.nearest(solution)).solution
        if found is not None:
            incumbent.offer(region.lift(found))
