"""Running CP-SAT under our deadline, with the settings that suit these models."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from ortools.sat.python import cp_model

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError
from shardsat.solver.settings import Progress, Settings

MOST_WEIGHT = 2**61
"""CP-SAT refuses a sum whose coefficients add up to much more."""
_POLL_SECONDS = 0.02


class Answer(NamedTuple):
    values: list[int] | None
    """Every variable's value in the best solution found, by index."""
    bound: float
    """On the objective, exactly. Infinite if the model is infeasible."""


class _Listener(cp_model.CpSolverSolutionCallback):
    def __init__(self, receive: Callable[["_Listener"], None]) -> None:
        super().__init__()
        self._receive = receive

    def on_solution_callback(self) -> None:
        self._receive(self)


def _plain_solver() -> cp_model.CpSolver:
    """For the small model of one op."""
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 0
    solver.parameters.cp_model_presolve = False
    solver.parameters.symmetry_level = 0
    solver.parameters.catch_sigint_signal = False
    return solver


def has_solution(model: cp_model.CpModel) -> bool:
    """For one in which next to nothing is left to choose. That is solved sooner than a thread starts."""
    return bool(_plain_solver().solve(model) == cp_model.OPTIMAL)


def all_solutions(model: cp_model.CpModel, deadline: Deadline) -> list[list[int]]:
    solver = _plain_solver()
    solver.parameters.enumerate_all_solutions = True
    solutions: list[list[int]] = []
    listener = _Listener(lambda found: solutions.append(list(found.response_proto.solution)))
    if _run(solver, model, deadline, listener) not in (cp_model.OPTIMAL, cp_model.INFEASIBLE):
        raise OutOfTime
    return solutions


def unsatisfiable_core(
    model: cp_model.CpModel, assumptions: list[cp_model.IntVar], deadline: Deadline, effort: float
) -> set[int] | None:
    """The indices of assumptions that cannot all hold, if that is proved within `effort`."""
    model.proto.clear_objective()  # With one, CP-SAT blames every assumption.
    model.add_assumptions(assumptions)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_deterministic_time = effort
    solver.parameters.cp_model_presolve = False  # It can tighten wide bounds step by step, far past any time limit.
    if _run(solver, model, deadline) != cp_model.INFEASIBLE:
        return None
    return set(solver.sufficient_assumptions_for_infeasibility())


def minimise(
    model: cp_model.CpModel,
    settings: Settings,
    deadline: Deadline,
    effort: float = math.inf,
    report: Callable[[Progress], None] | None = None,
    presolve: bool = True,
) -> Answer:
    """The objective must have no constant term. `effort` is in CP-SAT's deterministic seconds."""
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    # The LP of these models is nearly tight, so solve all of it at the root and spend nothing on probing.
    # With its default settings CP-SAT ends thousands of times above the optimum.
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    parameters.root_lp_iterations = 200_000
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.cp_model_presolve = presolve
    parameters.max_presolve_iterations = 1
    # In OR-Tools 9.15 this part of presolve can call a feasible model infeasible, given coefficients near 2^31.
    parameters.presolve_inclusion_work_limit = 0
    parameters.num_workers = settings.threads
    parameters.subsolvers.append("max_lp")  # With several workers, the usual first one would lower the level again.
    parameters.random_seed = settings.seed
    parameters.relative_gap_limit = settings.gap
    parameters.absolute_gap_limit = 0  # It compares floats, which cannot tell huge objectives apart.
    parameters.max_deterministic_time = effort
    listener = report and _Listener(
        lambda found: report(Progress(round(found.objective_value), int(found.best_objective_bound)))
    )
    status = _run(solver, model, deadline, listener)
    if status == cp_model.INFEASIBLE:
        return Answer(None, math.inf)
    if status == cp_model.UNKNOWN:  # The response's figures mean nothing then.
        return Answer(None, -math.inf)
    return Answer(list(solver.response_proto.solution), solver.response_proto.inner_objective_lower_bound)


def _run(
    solver: cp_model.CpSolver, model: cp_model.CpModel, deadline: Deadline, listener: _Listener | None = None
) -> Any:
    """In a thread of its own: Python handles Ctrl-C only while the main thread is running Python."""
    deadline.check()
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_time_in_seconds = deadline.remaining
    with ThreadPoolExecutor(max_workers=1) as pool:
        running = pool.submit(solver.solve, model, listener)
        try:
            while not wait([running], _POLL_SECONDS).done:
                if deadline.remaining <= 0:
                    solver.stop_search()
        finally:
            solver.stop_search()
    if running.result() == cp_model.MODEL_INVALID:
        cause = model.validate().partition(":")[0]
        raise InputError(f"the costs are too large for CP-SAT ({cause}). Check the shapes and the hardware's rates.")
    return running.result()
