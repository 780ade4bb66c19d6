"""The main job."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice, whole_number
from shardsat.base.files import FilePath, check_writable, write_whole
from shardsat.base.garbage import collecting_rarely
from shardsat.base.units import format_seconds
from shardsat.cost.hardware import Hardware
from shardsat.encodings.choices import Constraints
from shardsat.encodings.table import TableEncoding
from shardsat.graph.graph import Graph
from shardsat.pipeline.names import PLAIN
from shardsat.planning.building import as_asked, build_problem, hardware_for
from shardsat.planning.fewest import on_fewest_devices
from shardsat.planning.job.candidates import PIPELINE_AXIS
from shardsat.planning.job.search import JobSearch, chooses_more_than_layouts
from shardsat.planning.mesh.conflict import explain_infeasible
from shardsat.planning.mesh.constrained import solve_constrained
from shardsat.planning.mesh.objectives import break_ties
from shardsat.planning.mesh.search import early_start, has_small_tables, solve_again, solve_mesh
from shardsat.planning.mesh.solving import (
    Found,
    Solved,
    best_baseline,
    best_of,
    has_direct_encoding,
    is_small,
    solve_direct,
)
from shardsat.planning.offloading import with_best_offloading
from shardsat.planning.summary import in_units, with_layouts
from shardsat.plans.plan import Plan
from shardsat.plans.records import Reason
from shardsat.relaxation.states import MOST_AXES
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import MAX_DEVICES, Mesh
from shardsat.solver.iopddl.writer import contest_json
from shardsat.solver.settings import Progress, Settings
from shardsat.space.options import KEYWORDS, Options
from shardsat.space.pins import GivenPins
from shardsat.space.problem import Problem

FEWEST: Final = "min"
Where = Mesh | int | Literal["min"]

_MAX_HISTORY = 200
# Who asks for the fewest devices wants the count, so its plan is improved only for this share of the time.
_WITH_NO_GAP_GIVEN = 1 / 6
# With this much time for so many ports, a quick search goes first. Its plan rules out most baselines, and a proof all.
_AMPLE_SECONDS, _FEW_PORTS = 8, 20_000
_MANY_PORTS, _MANY_BLOCKS = 2000, 128


def plan(
    graph: Graph,
    mesh: Mesh | str | Mapping[str, int] | Sequence[int] | None = None,
    *,
    devices: int | str | None = None,
    train: bool = False,
    optimizer: str = "adam",
    master_weights: bool | None = None,
    lora: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    base_dtype: str | None = None,
    offload: str | Sequence[str] = "none",
    recompute: str | None = None,
    microbatches: int | str | None = None,
    pipeline: str | int | None = None,
    interleave: int | str | None = None,
    schedule: str | None = None,
    stages: str | Sequence[int] | None = None,
    reduce_dtype: str | None = None,
    loss: str | None = None,
    precision: str | None = None,
    costs: str = "measured",
    overlap: float | str | None = None,
    tp_overlap: bool | None = None,
    ep_overlap: bool | None = None,
    dispatcher: str | None = None,
    cuda_graphs: bool = False,
    kernels: str | None = None,
    experts: str | None = None,
    expert_load: float = 1.0,
    pad: bool | None = None,
    target: str | None = None,
    software: str | None = None,
    buffers: int | str | None = None,
    hardware: Hardware | FilePath = "h100",
    memory: int | str | None = "hardware",
    tokens: int | str | None = None,
    price: float | str | None = None,
    objective: str = "time",
    pins: GivenPins = (),
    constraints: Constraints | None = None,
    tie_layers: bool = False,
    co_shard: bool = False,
    time_limit: float | None = 60.0,
    gap: float | None = None,
    encoding: str = "auto",
    without: Sequence[str] = (),
    threads: int | None = None,
    seed: int = 0,
    dump_network: FilePath | None = None,
    diagnose: bool = True,
    progress: Callable[[float | None, float], None] | None = None,
) -> Plan:
    """Find the best way to shard `graph` over `mesh`. The arguments are the command line's options.

    With `devices` in place of a mesh, the mesh is chosen too, and so are the pipeline, the microbatches and what is
    recomputed, unless they are given. `devices="min"` finds the fewest on which the job fits. With a `target`, only the
    recipes that this framework can run are searched.

    `memory=None` lifts the limit. `constraints(model, tensor)` adds CP-SAT constraints over `tensor(name)`.
    `progress` is called with the cost and the bound whenever one improves. Without `diagnose`, an infeasible plan
    has no reason. Bad input raises InputError. Infeasibility and running out of time are statuses of the plan, and
    Ctrl-C ends the search as the time limit does.
    """
    given = {name: value for name, value in locals().items() if name in KEYWORDS}
    if not isinstance(graph, Graph):
        raise InputError(f"plan needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    where, hardware = mesh_or_devices(mesh, devices), Hardware.load(hardware)
    options = Options.checked(
        hardware, not isinstance(where, Mesh) or bool(target), **given, constrained=constraints is not None
    )
    hardware, options = hardware_for(hardware, options.costs), with_named_pipeline(where, options)
    deadline, graph = Deadline(options.time_limit), as_asked(graph, options)
    history: list[tuple[float | None, float]] = []

    def report(now: Progress) -> None:
        history.append((now.cost and in_units(now.cost, options.objective), in_units(now.bound, options.objective)))
        if progress:
            progress(*history[-1])

    settings = Settings(options.gap, options.threads, options.seed, report=report, without=frozenset(options.without))
    question = _Question(graph, hardware, options, settings, constraints, dump_network)
    with deadline.ending_on_interrupt(), collecting_rarely():
        if where == FEWEST:
            seconds = deadline.seconds * (_WITH_NO_GAP_GIVEN if gap is None else 1)
            result = on_fewest_devices(graph, hardware, options, question.on, deadline, seconds)
        else:
            result = question.on(where, deadline)
        if result.status == "infeasible" and diagnose:
            result = replace(result, reason=question.reason())
    if (result.hidden_seconds or 0) > (result.compute_seconds or 0):
        hidden, compute = (format_seconds(each or 0) for each in (result.hidden_seconds, result.compute_seconds))
        warnings.warn(f"--overlap hides {hidden} of traffic behind only {compute} of compute.", Notice, stacklevel=2)
    thinned = history[:: len(history) // _MAX_HISTORY + 1]
    return replace(result, search_seconds=deadline.elapsed, interrupted=deadline.interrupted, history=thinned)


@dataclass
class _Question:
    graph: Graph
    hardware: Hardware
    options: Options
    settings: Settings
    constraints: Constraints | None
    dump_network: FilePath | None
    reason: Callable[[], Reason] = field(init=False)
    """Why the latest search has no plan. Under `--offload auto`, that is the one that offloads most."""

    def on(self, where: Mesh | int, deadline: Deadline, any_plan: bool = False) -> Plan:
        settings = self.settings._replace(gap=1, report=None) if any_plan else self.settings
        if self.options.offload == "auto":  # One search's bound says nothing of the others'.
            settings = settings._replace(report=None)

        @functools.cache
        def floor() -> float:
            options = replace(self.options, offload=())
            return JobSearch(self.graph, where, self.hardware, options, settings, deadline).even_bound()

        search = functools.partial(self._search, where, settings)
        return with_best_offloading(self.options, search, floor, deadline, any_plan)

    def _search(
        self, where: Mesh | int, settings: Settings, options: Options, deadline: Deadline, ceiling: float
    ) -> Plan:
        graph, hardware = self.graph, self.hardware
        if options.offload and (options.encoding == "direct" or self.dump_network is not None):
            raise InputError("--encoding direct and --dump-network know nothing of the host. Leave out --offload.")
        if isinstance(where, int) or options.target or chooses_more_than_layouts(where, options):
            if self.dump_network is not None:
                raise InputError(
                    "--dump-network writes one problem. Give one mesh with no pipeline, and a number of microbatches."
                )
            job = JobSearch(graph, where, hardware, options, settings, deadline, ceiling=ceiling)
            self.reason = job.reason
            return job.plan()
        problem = build_problem(graph, where, hardware, options := replace(options, interleave=1, schedule=PLAIN))
        blank = Plan(graph, where, hardware, replace(options, co_shard=problem.co_shard), "unknown", 0.0)
        if self.dump_network is not None:
            _dump(problem, self.dump_network, deadline)
        self.reason = functools.partial(_reason, problem, blank, settings, deadline)
        return _search(problem, blank, self.constraints, settings, deadline)


def with_named_pipeline(where: Where, options: Options) -> Options:
    """An axis called `pp` holds a pipeline, unless the options say otherwise."""
    if not (isinstance(where, Mesh) and PIPELINE_AXIS in where.splitting_axes) or options.pipeline or options.target:
        return options
    if not options.train:
        raise InputError(
            f"the axis {PIPELINE_AXIS!r} holds a pipeline, which is for training. Add --train, or rename it."
        )
    return replace(options, pipeline=PIPELINE_AXIS)


def mesh_or_devices(mesh: Mesh | str | Mapping[str, int] | Sequence[int] | None, devices: int | str | None) -> Where:
    if mesh is None and devices is None:
        raise InputError("say where to train: give --devices, like 64, or --mesh, like dp=8,tp=8.")
    if str(devices).strip().lower() == FEWEST:
        if mesh is not None:
            raise InputError("--devices min finds the count of devices, and --mesh fixes it. Leave one out.")
        return FEWEST
    count = None if devices is None else whole_number(devices, "devices", most=MAX_DEVICES)
    if mesh is None:
        return count or 1
    if count not in (None, (given := Mesh(mesh)).devices):
        raise InputError(f"the mesh {given} has {given.devices} devices, and --devices says {count}. Leave one out.")
    return given


def _search(
    problem: Problem, blank: Plan, constraints: Constraints | None, settings: Settings, deadline: Deadline
) -> Plan:
    encoding = blank.options.encoding
    if encoding == "direct" and not has_direct_encoding(problem):
        raise InputError(
            "--encoding direct cannot choose what is recomputed. Leave it out, or give --recompute another value."
        )
    if constraints is None:
        solved = _from_baseline(problem, blank, settings, deadline)
    elif encoding == "direct" or (encoding == "auto" and is_small(problem)):
        solved = solve_direct(problem, settings, deadline, constraints=constraints)
    else:
        solved = solve_constrained(problem, constraints, settings, deadline)
    found, bound, infeasible = solved
    if infeasible:
        return replace(blank, status="infeasible")
    if problem.tie_layers and found:  # The plan's own bound and gap are those of the untied problem.
        blank = replace(blank, tied_lower_bound=in_units(bound, problem.objective))
        untied = replace(problem, tie_layers=False)
        bound = solve_mesh(untied, settings._replace(report=None), deadline, Solved(found)).bound
    if found is None:
        return replace(blank, lower_bound=in_units(0 if problem.tie_layers else bound, problem.objective))
    return with_layouts(blank, problem, found, bound)


def _from_baseline(problem: Problem, blank: Plan, settings: Settings, deadline: Deadline) -> Solved:
    direct = blank.options.encoding == "direct"
    known = Solved(None) if direct else early_start(problem, settings, deadline)

    @functools.cache
    def baseline() -> Found | None:
        """Or the plan that is known by then, if that is better. Only the baselines that could beat it are priced."""
        return None if "baseline" in settings.without else best_baseline(problem, deadline, known.found)

    def on_demand() -> Iterator[list[Layout]]:
        if found := baseline():
            yield found.layouts

    has_time = deadline.remaining > _AMPLE_SECONDS * max(1, len(problem.schedule.names) / _FEW_PORTS)
    if direct:
        solved = solve_direct(problem, settings, deadline, baseline())
    elif not settings.without and _needs_warm_start(problem):
        options = replace(blank.options, encoding="auto", pipeline=None)
        known = JobSearch(
            blank.graph, blank.mesh, blank.hardware, options, settings._replace(report=None), deadline
        ).warm_start(problem, None if has_time else baseline())
        solved = solve_mesh(
            problem, settings, deadline, known._replace(found=best_of(problem, known.found, baseline()))
        )
    elif has_time and has_small_tables(problem):
        solved = solve_mesh(problem, settings, deadline, known, on_demand())
    else:
        solved = solve_mesh(problem, settings, deadline, known._replace(found=baseline()))
    known = solved
    if solved.infeasible and baseline():
        raise RuntimeError("the solver calls the problem infeasible, but a baseline fits")
    found = solved.found
    if found is None or solved.bound < found.price.weighed(problem) or baseline.cache_info().currsize:
        found = best_of(problem, found, baseline())
    if found and (direct or problem.objective != "time"):  # The table search breaks ties in time as it goes.
        found = break_ties(problem, found, settings, deadline)
    return solved._replace(found=found)


def _needs_warm_start(problem: Problem) -> bool:
    """Its whole tables take long to build, or its layers long to search. The relaxation knows no pins and no ties."""
    axes, schedule = len(problem.mesh.splitting_axes), problem.schedule
    is_large = axes == MOST_AXES and len(schedule.names) >= _MANY_PORTS
    is_deep = 1 < axes <= MOST_AXES and schedule.blocks.max(initial=0) >= _MANY_BLOCKS
    is_relaxed = problem.co_shard and problem.objective == "time" and not (problem.fixed or problem.tie_layers)
    return is_relaxed and (is_large or bool(is_deep))


def _reason(problem: Problem, blank: Plan, settings: Settings, deadline: Deadline) -> Reason:
    if blank.options.constrained and not solve_again(problem, Settings(gap=1), deadline).infeasible:
        limit = [] if problem.memory_limit is None else [f"memory={problem.memory_limit}"]
        return Reason(["constraints", *blank.options.pins, *limit], minimal=False)
    return explain_infeasible(blank, problem, settings, deadline)


def _dump(problem: Problem, path: FilePath, deadline: Deadline) -> None:
    if problem.objective == "memory":
        raise InputError("the contest's format has no memory objective. Dump the network for time or bytes.")
    check_writable(path)
    try:
        network = TableEncoding(problem, deadline).network
    except OutOfTime as error:
        cause = str(error) or "time ran out before the network was built"
        warnings.warn(f"{cause}, so {path} was not written.", Notice, stacklevel=3)
        return
    write_whole(path, contest_json(network.with_first_points_for_maxima(), problem.schedule.program.graph.name))
    if network.maxima:
        message = f"{path} is a relaxation in which compute hides all the traffic that it may, and the host's work."
        warnings.warn(
            f"{message} For the exact problem, give --overlap a fixed share, and --cuda-graphs.", Notice, stacklevel=3
        )
