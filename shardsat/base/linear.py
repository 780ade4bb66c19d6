"""Linear programs, written a block of rows at a time, for SciPy's HiGHS."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Floats, Ints

_OPTIMAL, _INFEASIBLE = 0, 2


class Optimum(NamedTuple):
    bound: float
    """Infinite if there is no solution, and 0 if the solver lost its way."""
    values: Floats | None = None
    duals: Floats | None = None
    """By row, what a unit more of its constant would add. There are none with whole numbers."""


class LinearProgram:
    """No variable is negative, and each row says that a sum is at least a constant."""

    def __init__(self) -> None:
        self._limits: list[Floats] = []
        self._constants: list[Floats] = []
        self._cells: list[list[Any]] = []
        self._columns = self._rows = 0

    def variables(self, *shape: int, low: ArrayLike = 0, high: ArrayLike = math.inf) -> Ints:
        numbers = self._columns + np.arange(math.prod(shape)).reshape(shape)
        self._limits.append(np.column_stack([np.broadcast_to(each, shape).ravel() for each in (low, high)]))
        self._columns += numbers.size
        return numbers

    def rows(self, constants: ArrayLike) -> Ints:
        given = np.asarray(constants, dtype=np.float64)
        self._constants.append(given.ravel())
        self._rows += given.size
        return self._rows - given.size + np.arange(given.size).reshape(given.shape)

    def add(self, rows: ArrayLike, variables: ArrayLike, factors: ArrayLike = 1) -> None:
        """Terms to those rows' sums. The three are broadcast together."""
        self._cells.append([each.ravel() for each in np.broadcast_arrays(rows, variables, factors)])

    def minimise(self, variable: Ints, deadline: Deadline, whole: Ints | None = None, nodes: int = 1) -> Optimum:
        """With `whole` variables, it branches on at most so many nodes."""
        from scipy import optimize  # It takes a third of a second to import, and most jobs have no pipeline to bound.

        deadline.check()
        rows, columns, factors = map(np.concatenate, zip(*self._cells, strict=True))
        matrix = sparse.csr_array((factors.astype(np.float64), (rows, columns)), shape=(self._rows, self._columns))
        costs, limits, constants = np.zeros(self._columns), np.vstack(self._limits), np.concatenate(self._constants)
        costs[variable], options = 1, {"time_limit": deadline.remaining}
        if whole is None:
            found = optimize.linprog(costs, -matrix, -constants, bounds=limits, options=options)
        else:
            found = optimize.milp(
                costs,
                integrality=np.isin(np.arange(self._columns), whole),
                bounds=optimize.Bounds(*limits.T),
                constraints=optimize.LinearConstraint(matrix, constants),
                options=options | {"node_limit": nodes, "mip_rel_gap": 1e-4},
            )
        if found.status == _INFEASIBLE:
            return Optimum(math.inf)
        if found.status != _OPTIMAL and not deadline.remaining:
            raise OutOfTime
        if whole is not None:
            return Optimum(found.get("mip_dual_bound") or 0.0, found.x)
        return Optimum(found.fun, found.x, -found.ineqlin.marginals) if found.status == _OPTIMAL else Optimum(0.0)
