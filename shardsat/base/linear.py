"""Linear programs, written a block of rows at a time, for GLOP."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from ortools.linear_solver.python import model_builder_helper
from scipy import sparse

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints

solvers: Any = model_builder_helper
"""Its own annotations take no array of floats."""

# The simplex method can go round in circles.
_ITERATIONS_A_ROW, _ITERATIONS_ANYWAY = 5, 1000
# Far below the solver's tolerance. Such factors upset its scaling.
_NEGLIGIBLE = 1e-12


class Optimum(NamedTuple):
    bound: float
    """Infinite if there is no solution, and 0 if the solver lost its way."""
    values: Floats | None = None
    duals: Floats | None = None
    """By row, what a unit more of its constant would add."""


class LinearProgram:
    """No variable is negative, and each row says that a sum is at least a constant."""

    def __init__(self) -> None:
        self._limits: list[Floats] = []
        self._constants: list[Floats] = []
        self._cells: list[Floats] = []
        self._columns = self._rows = 0

    def variables(self, *shape: int, low: ArrayLike = 0, high: ArrayLike = math.inf) -> Ints:
        numbers, limits = self._columns + np.arange(math.prod(shape)).reshape(shape), np.empty((2, *shape))
        limits[0], limits[1] = low, high
        self._limits.append(limits.reshape(2, -1))
        self._columns += numbers.size
        return numbers

    def rows(self, constants: ArrayLike) -> Ints:
        given = np.asarray(constants, dtype=np.float64)
        self._constants.append(given.ravel())
        self._rows += given.size
        return self._rows - given.size + np.arange(given.size).reshape(given.shape)

    def add(self, rows: ArrayLike, variables: ArrayLike, factors: ArrayLike = 1) -> None:
        """Terms to those rows' sums. The three are broadcast together."""
        given: tuple[Any, ...] = rows, variables, factors
        cells = np.empty((3, *np.broadcast(*given).shape))
        cells[0], cells[1], cells[2] = given
        self._cells.append(cells.reshape(3, -1))

    def minimise(self, variables: ArrayLike, deadline: Deadline) -> Optimum:
        """Their sum."""
        deadline.check()
        cells = np.hstack(self._cells)
        matrix = sparse.csr_matrix((cells[2], cells[:2].astype(np.int32)), shape=(self._rows, self._columns))
        matrix.data[np.abs(matrix.data) < _NEGLIGIBLE] = 0
        matrix.eliminate_zeros()
        low, high = np.hstack(self._limits)
        costs, model = np.zeros(self._columns), solvers.ModelBuilderHelper()
        costs[np.asarray(variables)] = 1
        model.fill_model_from_sparse_data(
            low, high, costs, np.concatenate(self._constants), np.full(self._rows, math.inf), matrix
        )
        found = self._solve(model, deadline, presolves=True)
        # The presolver can take a badly scaled program for one with no solution.
        return self._solve(model, deadline, presolves=False) if found.bound == math.inf else found

    def _solve(self, model: Any, deadline: Deadline, presolves: bool) -> Optimum:
        solver, most = solvers.ModelSolverHelper("glop"), _ITERATIONS_A_ROW * self._rows + _ITERATIONS_ANYWAY
        # Our programs have more rows than variables, so their duals are quicker.
        solver.set_solver_specific_parameters(
            f"max_number_of_iterations: {most} use_preprocessing: {int(presolves)} "
            "solve_dual_problem: ALWAYS_DO initial_basis: NONE"
        )
        if deadline.remaining < math.inf:
            solver.set_time_limit_in_seconds(deadline.remaining)
        solver.solve(model)
        if solver.status() == solvers.SolveStatus.OPTIMAL:
            return Optimum(solver.objective_value(), solver.variable_values(), solver.dual_values())
        deadline.check()
        return Optimum(math.inf if solver.status() == solvers.SolveStatus.INFEASIBLE else 0.0)
