"""The master LP of column generation: the best convex combination of the solutions seen so far.

Its duals are the next Lagrangian multipliers. With one row, that is a secant step.
"""

import math
from typing import NamedTuple

import numpy as np
from ortools.linear_solver import pywraplp

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.solver.dual.rows import Rows
from shardsat.solver.incumbent import Candidate
from shardsat.solver.network import Network, Peak

Combination = list[tuple[Candidate, float]]
"""Solutions with weights that sum to 1."""

_SLACK = 1e-7


class Master(NamedTuple):
    value: float
    multipliers: Floats
    combination: Combination
    excess: dict[Peak, float]
    """How far each peak is above its allowance."""

    @property
    def overflows(self) -> bool:
        """If so, the penalty held a multiplier down."""
        return any(not peak.in_objective and over > _SLACK * allowance(peak) for peak, over in self.excess.items())

    @property
    def expected(self) -> float:
        """The value, if there is one."""
        return self.value if self.combination else -math.inf

    def is_met(self, bound: float) -> bool:
        """Whether no multipliers can prove more than this."""
        return self.value <= bound and not self.overflows


def allowance(peak: Peak) -> int:
    """The load that is free. All of a maximum in the objective is paid for."""
    return 0 if peak.in_objective else peak.limit or 0


def solve_master(
    network: Network, rows: Rows, known: list[Candidate], penalty: float, scale: float, deadline: Deadline
) -> Master:
    """Adds rows until the combination violates none. `scale` is about the size of the optimum.

    Memory over the limit costs `penalty` a byte, so its multipliers sum to no more than that. A maximum in the
    objective costs 1 a unit, so its multipliers are weights that sum to 1 at most.
    """
    if not known:
        return Master(math.inf, np.zeros(len(rows)), [], {})
    while True:
        deadline.check()
        master = _solve_once(network, rows, known, penalty, scale)
        profile = np.zeros(network.points)
        for candidate, weight in master.combination:
            profile += weight * candidate.profile
        rooms = {peak: (allowance(peak) + excess) * (1 + _SLACK) for peak, excess in master.excess.items()}
        added = [rows.add_worst(peak, profile, room) for peak, room in rooms.items()]
        if not any(added):
            return master


def _solve_once(network: Network, rows: Rows, known: list[Candidate], penalty: float, scale: float) -> Master:
    cheapest = min(candidate.cost for candidate in known)
    cost_unit = max(scale, cheapest)
    units = {peak: max(1, allowance(peak) or min(peak.of(each.profile) for each in known)) for peak in network.peaks}
    row_units = [units[row.peak] for row in rows]
    lp = pywraplp.Solver.CreateSolver("GLOP")
    lp.SetSolverSpecificParametersAsString("use_preprocessing: false")
    excesses = {peak: lp.NumVar(0, math.inf, "") for peak in network.peaks}
    weights = [lp.NumVar(0, math.inf, "") for _ in known]
    whole = lp.Constraint(1, 1)
    constraints = [lp.Constraint(-math.inf, allowance(row.peak) / units[row.peak]) for row in rows]
    for peak, excess in excesses.items():
        lp.Objective().SetCoefficient(excess, (1 if peak.in_objective else penalty) * units[peak] / cost_unit)
    for row, constraint in zip(rows, constraints, strict=True):
        constraint.SetCoefficient(excesses[row.peak], -1)
    for weight, candidate, loads in zip(weights, known, rows.loads(known).tolist(), strict=True):
        whole.SetCoefficient(weight, 1)
        lp.Objective().SetCoefficient(weight, (candidate.cost - cheapest) / cost_unit)
        for load, unit, constraint in zip(loads, row_units, constraints, strict=True):
            constraint.SetCoefficient(weight, load / unit)
    if lp.Solve() != lp.OPTIMAL:  # Numerical trouble. Any multipliers give a valid bound, so carry on without.
        return Master(-math.inf, np.zeros(len(rows)), [], {})
    duals = np.array([max(0.0, -constraint.dual_value()) for constraint in constraints])
    shares = (weight.solution_value() for weight in weights)
    return Master(
        cheapest + lp.Objective().Value() * cost_unit,
        duals * cost_unit / np.array(row_units),
        [(candidate, share) for candidate, share in zip(known, shares, strict=True) if share > 1e-9],
        {peak: excess.solution_value() * units[peak] for peak, excess in excesses.items()},
    )
