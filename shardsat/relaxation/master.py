"""The best mixture of the solutions seen so far for one rank. Its duals are the next multipliers."""

import math
from typing import NamedTuple

from ortools.linear_solver import pywraplp

from shardsat.base.jit import Floats
from shardsat.relaxation import resources
from shardsat.relaxation.resources import WINDOWS, Multipliers
from shardsat.space.options import Overlap
from shardsat.space.overlap import WINDOWED_SHARE


class Mixture(NamedTuple):
    time: float
    """With the penalty."""
    multipliers: Multipliers
    weights: list[float]
    overflows: bool


def best_mixture(
    usages: list[Floats], passes: float, overlap: Overlap, copies: float, limit: int | None, penalty: float
) -> Mixture | None:
    """Memory over the limit costs `penalty` a byte. None in case of numerical trouble."""
    prices = resources.time_prices(passes, overlap, Multipliers())
    unit = max(1.0, min(float(prices @ usage) for usage in usages))
    lp = pywraplp.Solver.CreateSolver("GLOP")
    weights = [lp.NumVar(0, math.inf, "") for _ in usages]
    whole = lp.Constraint(1, 1)
    for weight, usage in zip(weights, usages, strict=True):
        whole.SetCoefficient(weight, 1)
        lp.Objective().SetCoefficient(weight, float(prices @ usage) / unit)

    def row(loads: list[float], room: float, price: float) -> tuple[pywraplp.Constraint, pywraplp.Variable]:
        constraint, excess = lp.Constraint(-math.inf, room), lp.NumVar(0, math.inf, "")
        for weight, load in zip(weights, loads, strict=True):
            constraint.SetCoefficient(weight, float(load))
        constraint.SetCoefficient(excess, -1)
        lp.Objective().SetCoefficient(excess, price)
        return constraint, excess

    held = [(each[resources.RESIDENT] + copies * each[resources.STASH]) / limit if limit else 0 for each in usages]
    memory, excess = row(held, 1, penalty * (limit or 0) / unit)
    share = WINDOWED_SHARE * (overlap == "auto")
    ends, middles = (
        [
            row([(each[traffic] - each[compute] + each[once] * is_end) * times / unit for each in usages], 0, share)[0]
            for compute, traffic, once in WINDOWS
        ]
        for is_end, times in ((True, 1), (False, passes - 1))
    )
    if lp.Solve() != lp.OPTIMAL:
        return None

    def weights_of(rows: list[pywraplp.Constraint]) -> tuple[float, ...]:
        return tuple(min(1.0, max(0.0, -each.dual_value() / WINDOWED_SHARE)) for each in rows)

    at = Multipliers(
        max(0.0, -memory.dual_value()) * unit / (limit or 1),
        weights_of(ends),
        weights_of(middles) if passes > 1 else (0.0, 0.0),
    )
    shares = [weight.solution_value() for weight in weights]
    return Mixture(lp.Objective().Value() * unit, at, shares, excess.solution_value() > 1e-7)
