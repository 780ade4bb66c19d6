"""The best mixture of the solutions seen so far for one rank. Its duals are the next multipliers."""

import math
from typing import NamedTuple

import numpy as np
from ortools.linear_solver import pywraplp

from shardsat.base.jit import Floats
from shardsat.relaxation import resources
from shardsat.relaxation.resources import Multipliers, Repeats
from shardsat.space.options import Overlap


class Mixture(NamedTuple):
    time: float
    """With the penalty."""
    multipliers: Multipliers
    weights: list[float]
    overflows: bool


def best_mixture(
    usages: list[Floats], repeats: Repeats, overlap: Overlap, held: Floats, limit: int | None, penalty: float
) -> Mixture | None:
    """`held` are the prices that give the memory, and what is over the limit costs `penalty` a byte.

    None if there are no usages, or in case of numerical trouble.
    """
    if not usages:
        return None
    prices = resources.time_prices(repeats, overlap)
    unit = max(1.0, min(float(prices @ usage) for usage in usages))
    lp = pywraplp.Solver.CreateSolver("GLOP")
    weights = [lp.NumVar(0, math.inf, "") for _ in usages]
    whole = lp.Constraint(1, 1)
    for weight, usage in zip(weights, usages, strict=True):
        whole.SetCoefficient(weight, 1)
        lp.Objective().SetCoefficient(weight, float(prices @ usage) / unit)

    def row(loads: Floats, room: float, excess: pywraplp.Variable) -> pywraplp.Constraint:
        constraint = lp.Constraint(-math.inf, room)
        for weight, load in zip(weights, loads.tolist(), strict=True):
            constraint.SetCoefficient(weight, load)
        constraint.SetCoefficient(excess, -1)
        return constraint

    def paid_for(price: float) -> pywraplp.Variable:
        lp.Objective().SetCoefficient(excess := lp.NumVar(0, math.inf, ""), price)
        return excess

    excess = paid_for(penalty * (limit or 0) / unit)
    memory = row(np.array(usages) @ held / (limit or math.inf), 1, excess)
    beyond = resources.excesses(overlap) @ np.transpose(usages) * repeats.by_window[:, None, None] / unit
    windows = [[row(each, 0, own) for each in rivals] for rivals in beyond for own in [paid_for(1)]]
    if lp.Solve() != lp.OPTIMAL:
        return None
    duals = np.array([[-each.dual_value() for each in rows] for rows in windows]).clip(0)
    duals /= duals.sum(axis=1, keepdims=True).clip(1)
    at = Multipliers(max(0.0, -memory.dual_value()) * unit / (limit or 1), tuple(duals.ravel().tolist()))
    shares = [weight.solution_value() for weight in weights]
    return Mixture(lp.Objective().Value() * unit, at, shares, excess.solution_value() > 1e-7)
