"""Searching a large graph under a user's CP-SAT constraints, which the table search cannot read.

A small model holds the constraints and the few layouts that they name. It proposes layouts, nearest to the free
optimum first, and the table search plans under each as pins. The free bound holds until the proposals run out.
"""

import functools
import math
from dataclasses import replace

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.encodings.choices import Constraints, add_constraints
from shardsat.planning.mesh.search import solve_again, solve_mesh
from shardsat.planning.mesh.solving import Found, Solved, best_of
from shardsat.sharding.layout import Layout
from shardsat.solver.cpsat import minimise
from shardsat.solver.settings import Settings
from shardsat.space.pins import Fixed, Pin
from shardsat.space.problem import Problem


def solve_constrained(problem: Problem, constraints: Constraints, settings: Settings, deadline: Deadline) -> Solved:
    model = CpModel()
    named: dict[int, dict[Layout, IntVar]] = {}

    @functools.cache
    def literals_at(port: int) -> dict[Layout, IntVar]:
        named[port] = {layout: model.new_bool_var("") for layout in problem.port_layouts(port, Deadline())}
        model.add_exactly_one(named[port].values())
        return named[port]

    add_constraints(constraints, model, problem, literals_at)
    settings = settings._replace(report=None)
    free = solve_mesh(problem, settings, deadline)
    if free.found is None:
        return free
    model.minimize(
        LinearExpr.sum(
            [literal for port in named for layout, literal in named[port].items() if layout != free.found.layouts[port]]
        )
    )
    best: Found | None = None
    least_tried = math.inf
    while best is None or best.price.cost(problem.objective) * (1 - settings.gap) > free.bound:
        try:
            values, bound = minimise(model, Settings(), deadline)
        except OutOfTime:
            break
        if values is None:
            if bound == math.inf:
                return Solved(
                    best, max(free.bound, int(least_tried)) if least_tried < math.inf else 0, least_tried == math.inf
                )
            break
        chosen = {port: next(each for each in named[port] if values[named[port][each].index]) for port in named}
        model.add_bool_or([~named[port][layout] for port, layout in chosen.items()])
        fixed = {port: Fixed("", layout, Pin("", layout)) for port, layout in chosen.items()}
        tried = solve_again(replace(problem, fixed=fixed | problem.fixed), settings, deadline)
        least_tried = least_tried if tried.infeasible else min(least_tried, tried.bound)
        best = best_of(problem, best, tried.found)
    return Solved(best, free.bound)
