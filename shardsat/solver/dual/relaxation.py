"""The Lagrangian relaxation at given multipliers: a lower bound and a solution, by TRW-S on the core."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.dual.core import Core, sweep_magnitude
from shardsat.solver.dual.elimination import CONSTANT, Elimination, Restriction, TablePlan
from shardsat.solver.dual.passing import Passing
from shardsat.solver.dual.shortlist import Shortlist
from shardsat.solver.network import NO_NODE, Network, distinct_rows
from shardsat.solver.settings import Tolerance

ROUNDOFF = 2.0**-52
# With this many cells in its mean table, a core is worth a shortlist.
_WIDE_TABLES = 2500


class Relaxation:
    tables: TablePlan
    """Those of the latest multipliers."""

    def __init__(self, network: Network, deadline: Deadline, without: frozenset[str] = frozenset()) -> None:
        self._deadline = deadline
        self.elimination = elimination = Elimination(network)
        deadline.check()
        self.ids = np.array(list(elimination.core), dtype=np.int64)
        """The network's node at each position of the core."""
        owners = np.arange(len(self.ids)).repeat([len(around) for around in elimination.core.values()])
        neighbours = np.searchsorted(self.ids, [*itertools.chain(*elimination.core.values())])
        self.core = core = Core(network.sizes[self.ids], owners, neighbours)
        self._passing = Passing(core, deadline, without)
        is_wide = core.cells > _WIDE_TABLES * len(core.links) and "shortlist" not in without
        self.shortlist = Shortlist(self._passing, deadline, without) if is_wide else None
        # Each point of a maximum is sure to get a multiplier of its own.
        self._points = np.where(network.starts < network.horizon, 0, network.starts)

    def solve(
        self,
        multipliers: Floats,
        restrictions: tuple[Restriction, ...],
        preferred: Ints,
        tolerance: Tolerance,
        cells: int = 0,
    ) -> tuple[float, Ints]:
        """A valid bound on cost + multipliers x usage, and a solution. Ties go to `preferred`.

        Stops once the two are within `tolerance`, or the bound stalls. Then, given `cells` for each exact
        elimination, it goes on with a coarse copy of the core. An infinite bound proves infeasibility.
        """
        in_core = partial(self._passing.solve, allowed=tolerance, cells=cells)
        bound, solution = self._solve(multipliers, restrictions, preferred, in_core)
        if bound == math.inf:
            return bound, preferred
        if self.shortlist:
            self.shortlist.add_likeliest()
        return bound - self.rounding_error(bound), solution

    def enlist(self, solutions: Iterable[Ints]) -> None:
        """Put their choices on the shortlist."""
        assert self.shortlist
        for solution in solutions:
            self.shortlist.add(solution[self.ids])

    def estimate(
        self, multipliers: Floats, restrictions: tuple[Restriction, ...], preferred: Ints, tolerance: Tolerance
    ) -> Ints:
        """A solution as from `solve`, but among the shortlist's choices, and so with no bound."""
        assert self.shortlist
        return self._solve(multipliers, restrictions, preferred, partial(self.shortlist.solve, allowed=tolerance))[1]

    def _solve(
        self,
        multipliers: Floats,
        restrictions: tuple[Restriction, ...],
        preferred: Ints,
        in_core: Callable[[Ints, float], tuple[float, Ints]],
    ) -> tuple[float, Ints]:
        tables = self._tables_for(multipliers, restrictions)
        tables.compute(multipliers, restrictions, self._deadline)
        total, solution = float(tables.table(*CONSTANT)[0, 0]), np.append(preferred, 0)
        if len(self.ids) and total < math.inf:
            least, solution[self.ids] = in_core(preferred[self.ids], total)
            total += least
        if total < math.inf:
            kernels.restore(tables.pool, tables.steps, self.elimination.steps, solution, tables.scratch)
        return total, solution[:-1]

    def rounding_error(self, total: float) -> float:
        """More than floating point can have added to a bound of this size.

        Tables are sums of terms that are not negative, so their error is relative, as is that of the final sum.
        """
        roundings = self.tables.depth + len(self.core.links) + 4
        return ROUNDOFF * (roundings * abs(total) + sweep_magnitude(*self.core.arrays()[1:]))

    def _tables_for(self, multipliers: Floats, restrictions: tuple[Restriction, ...]) -> TablePlan:
        """The plan of the tables stays while the terms that it treats alike still are."""
        marks = multipliers.copy()
        for term, _, _ in restrictions:
            marks[term] = -1.0 - term
        if not hasattr(self, "tables") or (marks != marks[self.tables.examples][self.tables.classes]).any():
            self._deadline.check()
            classes = distinct_rows(np.unique(marks, return_inverse=True)[1], self._points)[1]
            ends = self.ids[self.core.owners], self.ids[self.core.links[:, kernels.NEIGHBOUR]]
            self.tables = tables = TablePlan(self.elimination, classes, *ends)
            self.core.follow(tables.pool, tables.link_places, tables.places(self.ids, NO_NODE))
            self._passing.refold()
        return self.tables
