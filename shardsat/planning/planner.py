"""The main job."""

import contextlib
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec

from shardsat.cost.hardware import Hardware
from shardsat.cost.routes import Router
from shardsat.deadline import Deadline, OutOfTime
from shardsat.encodings.table import TableEncoding
from shardsat.errors import InputError, Notice
from shardsat.files import FilePath, check_writable, write_whole
from shardsat.graph.graph import Graph
from shardsat.graph.program import forward_program
from shardsat.graph.training import training_program
from shardsat.mesh import Mesh
from shardsat.planning.conflict import explain_infeasible
from shardsat.planning.options import Options, checked_options
from shardsat.planning.result import Plan
from shardsat.planning.solving import best_baseline, break_ties, solve_direct, solve_table
from shardsat.planning.summary import in_units, with_layouts
from shardsat.solver.contest import contest_json
from shardsat.solver.settings import Settings
from shardsat.space.memory import memory_terms
from shardsat.space.pins import GivenPins, Pin, parse_pins, resolve_pins
from shardsat.space.problem import Problem
from shardsat.space.schedule import build_schedule


def plan(
    graph: Graph,
    mesh: Mesh | str | Mapping[str, int] | Sequence[int],
    *,
    train: bool = False,
    optimizer: str = "adam",
    hardware: Hardware | FilePath = "h100",
    memory: int | str | None = "hardware",
    objective: str = "time",
    pins: GivenPins = (),
    co_shard: bool = False,
    time_limit: float | None = 60.0,
    gap: float = 0.001,
    encoding: str = "auto",
    threads: int | None = None,
    seed: int = 0,
    dump_network: FilePath | None = None,
    progress: Callable[[float | None, float], None] | None = None,
) -> Plan:
    """Find the best way to shard `graph` over `mesh`. The arguments are the command line's options.

    `memory=None` lifts the limit. `progress` is called with the cost and the bound whenever one improves.
    Bad input raises InputError. Infeasibility and running out of time are statuses of the plan, and Ctrl-C
    ends the search as the time limit does.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"plan needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    mesh, hardware, parsed_pins = Mesh(mesh), Hardware.load(hardware), parse_pins(pins)
    options = checked_options(
        hardware,
        parsed_pins,
        train=train,
        optimizer=optimizer,
        memory=memory,
        objective=objective,
        co_shard=co_shard,
        time_limit=time_limit,
        gap=gap,
        encoding=encoding,
        threads=threads,
        seed=seed,
    )
    deadline = Deadline(math.inf if options.time_limit is None else options.time_limit)
    settings = Settings(options.gap, options.threads, options.seed)
    if progress:
        unit = functools.partial(in_units, objective=options.objective)
        settings = settings._replace(report=lambda now: progress(now.cost and unit(now.cost), unit(now.bound)))
    with deadline.ending_on_interrupt(), _collecting_rarely():
        problem = build_problem(graph, mesh, hardware, options, parsed_pins)
        options = msgspec.structs.replace(options, co_shard=problem.co_shard)
        if dump_network is not None:
            _dump(problem, dump_network, deadline)
        result = _search(problem, Plan(graph, mesh, hardware, options, "unknown", 0.0), settings, deadline)
    return replace(result, search_seconds=deadline.elapsed, interrupted=deadline.interrupted)


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Building makes many small objects that all stay, and looking for cycles among them shows in the profile."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def build_problem(graph: Graph, mesh: Mesh, hardware: Hardware, options: Options, pins: list[Pin]) -> Problem:
    schedule = build_schedule(training_program(graph, options.optimizer) if options.train else forward_program(graph))
    fixed = resolve_pins(pins, schedule, mesh)
    needing = next((each.pin for each in fixed.values() if each.layout.is_co_sharded), None)
    if needing and not options.co_shard:
        warnings.warn(f"co-sharding is on, because pin '{needing}' needs it.", Notice, stacklevel=3)
    return Problem(
        schedule=schedule,
        holdings=memory_terms(schedule),
        mesh=mesh,
        hardware=hardware,
        router=Router(mesh, hardware, by_bytes=options.objective == "bytes"),
        fixed=fixed,
        co_shard=options.co_shard or needing is not None,
        objective=options.objective,
        memory_limit=options.memory,
    )


def _search(problem: Problem, blank: Plan, settings: Settings, deadline: Deadline) -> Plan:
    direct = blank.options.encoding == "direct"
    baseline = best_baseline(problem, deadline)
    searched, bound, infeasible = (solve_direct if direct else solve_table)(problem, settings, deadline, baseline)
    if infeasible and baseline:
        raise RuntimeError("the solver calls the problem infeasible, but a baseline fits")
    if infeasible:
        return replace(blank, status="infeasible", reason=explain_infeasible(problem, settings, deadline))
    found = min(filter(None, (searched, baseline)), key=lambda each: each.rank(problem), default=None)
    if found is None:
        return replace(blank, lower_bound=in_units(bound, problem.objective))
    if direct or problem.objective != "time":  # The table search breaks ties in time as it goes.
        found = break_ties(problem, found, settings, deadline)
    return with_layouts(blank, problem, found, bound)


def _dump(problem: Problem, path: FilePath, deadline: Deadline) -> None:
    if problem.objective == "memory":
        raise InputError("the contest's format has no memory objective. Dump the network for time or bytes.")
    check_writable(path)
    with contextlib.suppress(OutOfTime):
        write_whole(path, contest_json(TableEncoding(problem, deadline).network, problem.schedule.program.graph.name))
        return
    warnings.warn(f"time ran out before the network was built, so {path} was not written.", Notice, stacklevel=3)
