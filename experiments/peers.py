"""Other solvers on one of our networks. Only their solve is timed, not building their model.

Each watches memory only at the given points, which spares it the thousands that do not matter.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from measuring import GAP, Measured

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.cpsat import minimise
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network
from shardsat.solver.settings import Settings

# The fastest settings that were tried on the two-layer model; toulbar2's were chosen on the full one.
HIGHS_OPTIONS = {"presolve": "off", "mip_detect_symmetry": False, "mip_heuristic_run_feasibility_jump": False}
TOULBAR2_OPTIONS = {"trwsAccuracy": 1e-5, "VAClin": True}


class Task(NamedTuple):
    network: Network
    points: list[int]
    known_cost: int
    """Only for turning the gap into an absolute one. No peer gets it as a bound or a start."""


class PairProgram(NamedTuple):
    """Alpa's ILP: a variable for each choice and each allowed pair. Variable 0 is the constant 1."""

    costs: Ints
    choice_count: int
    sums: list[tuple[Ints, int]]
    """Variables that add up to one other."""
    loads: list[Ints]
    """For each point, the bytes of each variable."""


def pair_program(network: Network, points: list[int]) -> PairProgram:
    sizes = [*network.sizes.tolist(), 1]
    allowed = {(node, NO_NODE): np.ones((size, 1), dtype=np.bool_) for node, size in enumerate(sizes[:-1])}
    for first, second, table in network.costs.rows() + _live_usages(network, *points):
        allowed[first, second] = allowed.get((first, second), True) & (network.tables[table] < FORBIDDEN)
    allowed.pop((NO_NODE, NO_NODE), None)
    variables, count, choice_count = {(NO_NODE, NO_NODE): np.zeros((1, 1), dtype=np.int64)}, 1, 1
    sums = []
    for (first, second), cells in allowed.items():
        numbers = variables[first, second] = np.where(cells, count + cells.cumsum().reshape(cells.shape) - 1, -1)
        count += int(cells.sum())
        if second == NO_NODE:
            sums.append((numbers[cells], 0))
            choice_count = count
            continue
        for node, lines in ((first, numbers), (second, numbers.T)):
            choices = variables[node, NO_NODE].ravel().tolist()
            sums += [(line[line >= 0], choice) for line, choice in zip(lines, choices, strict=True)]

    def weights(terms: list[tuple[int, int, int]]) -> Ints:
        total = np.zeros(count, dtype=np.int64)
        for first, second, table in terms:
            numbers = variables[first, second]
            total[numbers[numbers >= 0]] += network.tables[table][numbers >= 0]
        return total

    loads = [weights(_live_usages(network, point)) for point in points]
    return PairProgram(weights(network.costs.rows()), choice_count, sums, loads)


def run_highs(task: Task, cutoff: float) -> Measured:
    import highspy

    network, points, _ = task
    program, solver = pair_program(network, points), highspy.Highs()
    settings = {"output_flag": False, "mip_rel_gap": GAP, "time_limit": float(cutoff)}
    for option, value in (settings | HIGHS_OPTIONS).items():
        solver.setOptionValue(option, value)
    count = len(program.costs)
    solver.addVars(count, (np.arange(count) == 0).astype(float), np.ones(count))
    # In microseconds and MiB, to keep the coefficients in the range that an LP solver likes.
    solver.changeColsCost(count, np.arange(count), program.costs / 1e3)
    choices = np.arange(program.choice_count)
    solver.changeColsIntegrality(len(choices), choices, np.ones(len(choices), dtype=np.uint8))
    rows = [np.append(parts, total) if total >= 0 else parts for parts, total in program.sums]
    ends = np.cumsum([len(row) for row in rows])
    values = np.ones(ends[-1])
    values[ends[[total >= 0 for _, total in program.sums]] - 1] = -1
    zeros = np.zeros(len(rows))
    solver.addRows(len(rows), zeros, zeros, len(values), np.append(0, ends[:-1]), np.concatenate(rows), values)
    for load in program.loads:
        (used,) = load.nonzero()
        solver.addRow(-math.inf, (network.limit or 0) / 2**20, len(used), used, load[used] / 2**20)
    stopwatch = _stopwatch()
    solver.run()
    seconds, info = stopwatch(), solver.getInfo()
    if not math.isfinite(info.objective_function_value):
        return Measured(seconds)
    return Measured(seconds, info.objective_function_value * 1e3, max(0.0, info.mip_dual_bound * 1e3))


def run_cpsat(task: Task, cutoff: float) -> Measured:
    """With the LP settings that shardsat itself uses. A second worker and presolve each made it slower."""
    from ortools.sat.python.cp_model import CpModel

    network, points, _ = task
    program, model = pair_program(network, points), CpModel()
    proto = model.proto
    for variable in range(len(program.costs)):
        proto.variables.add().domain.extend((int(variable == 0), 1))
    for parts, total in program.sums:
        proto.constraints.add().exactly_one.literals.extend([*parts.tolist(), -1 - total if total >= 0 else 0])
    for weights, target in [(program.costs, proto.objective), *((load, None) for load in program.loads)]:
        linear = target or proto.constraints.add().linear
        linear.vars.extend(weights.nonzero()[0].tolist())
        linear.coeffs.extend(weights[weights > 0].tolist())
        if target is None:
            linear.domain.extend((0, network.limit))
    stopwatch = _stopwatch()
    values, bound = minimise(model, Settings(GAP), Deadline(cutoff), presolve=False)
    return Measured(stopwatch()) if values is None else Measured(stopwatch(), program.costs @ values, bound)


def run_toulbar2(task: Task, cutoff: float) -> Measured:
    import pytoulbar2

    network, points, known_cost = task
    top, slack = network.ceiling + 1, int(GAP * known_cost)
    solver = pytoulbar2.CFN(top, vac=1)
    for option, value in ({"absgap": slack, "deltaUb": slack} | TOULBAR2_OPTIONS).items():
        setattr(solver.Option, option, value)
    for node, size in enumerate(network.sizes.tolist()):
        solver.AddVariable(f"n{node}", range(size))
    for first, second, table in network.costs.rows():
        scope = [end for end in (first, second) if end != NO_NODE]
        solver.AddFunction(scope, np.minimum(network.tables[table], top).ravel().tolist())
    names = (f"u{number}" for number in itertools.count())
    for point in points:
        loads: dict[int, Ints] = {}
        for variable, sizes in _usages_on_variables(solver, network, point, top, names):
            loads[variable] = loads.get(variable, 0) + sizes
        room = (network.limit or 0) - int(loads.pop(NO_NODE, np.zeros(1))[0])
        # A knapsack in toulbar2's own notation, which is a least total: so everything is negated.
        lines = (
            f"{len(sizes)} " + " ".join(f"{at} {-size}" for at, size in enumerate(sizes)) for sizes in loads.values()
        )
        solver.CFN.wcsp.postKnapsackConstraint(list(loads), f"{-room} {' '.join(lines)}", kp=True)
    stopwatch = _stopwatch()
    found = solver.Solve(timeLimit=math.ceil(cutoff))
    seconds = stopwatch()
    return (
        Measured(seconds)
        if found is None
        else Measured(seconds, found[1], min(solver.GetDDualBound(), found[1] - slack))
    )


def _usages_on_variables(
    solver: Any, network: Network, point: int, top: int, names: Iterator[str]
) -> Iterator[tuple[int, Ints]]:
    """A knapsack weighs single variables, so memory on an edge gets a variable for its size."""
    for first, second, table in _live_usages(network, point):
        sizes = network.tables[table]
        if second == NO_NODE:
            yield first, sizes.ravel()
            continue
        levels, variable = np.unique(sizes), solver.GetNbVars()
        solver.AddVariable(next(names), range(len(levels)))
        solver.AddFunction([first, second, variable], (top * (sizes[:, :, None] != levels)).ravel().tolist())
        yield variable, levels


def _live_usages(network: Network, *points: int) -> list[tuple[int, int, int]]:
    live = np.zeros(len(network.starts), dtype=np.bool_)
    for point in points:
        live |= (network.starts <= point) & (point < network.ends)
    return network.usages.only(np.flatnonzero(live)).rows()


def _stopwatch() -> Callable[[], float]:
    """The lesser of wall and CPU time, so that other load on the machine never counts against a peer."""
    wall, cpu = time.monotonic(), time.process_time()
    return lambda: min(time.monotonic() - wall, time.process_time() - cpu)
