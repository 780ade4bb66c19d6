"""From a graph and checked options to the problem that the encodings read."""

import functools
import warnings
from dataclasses import replace

from shardsat.base.deadline import NEVER, Deadline
from shardsat.base.errors import InputError, Notice, suggest
from shardsat.cost.hardware import Hardware
from shardsat.cost.measured import MeasuredCosts
from shardsat.cost.model import CostModel
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Router
from shardsat.cost.software import SOFTWARE
from shardsat.graph.graph import Graph
from shardsat.pipeline.names import PLAIN
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.sharding.mesh import Mesh
from shardsat.space.buffers import buffer_terms
from shardsat.space.memory import Holdings, memory_terms
from shardsat.space.offload import placed
from shardsat.space.options import Costs, Options
from shardsat.space.overlap import Streams
from shardsat.space.pins import parse_pins, resolve_pins, saved_by
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule, build_schedule
from shardsat.step.cutting import cut
from shardsat.step.deferring import split_backward, weight_gradients
from shardsat.step.experts import with_queues
from shardsat.step.fine_tuning import with_lora, with_quantised_base
from shardsat.step.fusion import Kernels, fuse
from shardsat.step.layers import layer_borders, pipeline_blocks
from shardsat.step.padding import padded
from shardsat.step.partition import even_stages, of_first_layers
from shardsat.step.precision import set_precision, weights_to_narrow
from shardsat.step.program import Program, forward_program
from shardsat.step.software import as_the_software_runs_it
from shardsat.step.spelling import spelled_out
from shardsat.step.structure import ModelStructure
from shardsat.step.throughput import tokens
from shardsat.step.training import training_program

COST_MODELS: dict[Costs, type[CostModel]] = {"measured": MeasuredCosts, "peak": PeakCosts}


class Steps:
    """Builds the steps of one graph, and keeps the latest. Meshes of as many devices mostly have the same one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._latest: tuple[object, Schedule] | None = None

    def on(self, mesh: Mesh, options: Options, deadline: Deadline) -> Schedule:
        axis = pipeline_axis(mesh, options)
        graph, paddings = padded(self._graph, mesh.without(axis)) if options.pad else (self._graph, {})
        ranks = mesh.size(axis) if axis else 1
        key = graph.types, paddings, mesh.devices, ranks, options
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # Steps are large.
            program = build_program(graph, mesh.devices, options, ranks, deadline=deadline)
            program.padded = paddings
            self._latest = key, build_schedule(program)
        return self._latest[1]


def build_problem(
    model: Graph | Steps,
    mesh: Mesh,
    hardware: Hardware,
    options: Options,
    router: Router | None = None,
    deadline: Deadline = NEVER,
) -> Problem:
    """Nothing in the options is `auto` but recomputation. Problems on one mesh may share a router, and all it knows."""
    schedule = (model if isinstance(model, Steps) else Steps(model)).on(mesh, options, deadline)
    deadline.check()
    problem = problem_on(schedule, router or router_for(mesh, hardware, options), options, mesh.devices)
    note_changes(problem)
    return problem


def router_for(mesh: Mesh, hardware: Hardware, options: Options) -> Router:
    costs = COST_MODELS[options.costs](mesh, hardware, pipeline_axis(mesh, options))
    return Router(costs, by_bytes=options.objective == "bytes")


def problem_on(schedule: Schedule, router: Router, options: Options, devices: int) -> Problem:
    """The job's `devices` share the hosts."""
    fixed = resolve_pins(parse_pins(options.pins), schedule, router.costs.mesh, options.pipeline)
    needing = next((each.pin for each in fixed.values() if each.layout.is_co_sharded), None)
    if needing and not options.co_shard:
        warnings.warn(f"co-sharding is on, because pin '{needing}' needs it.", Notice, stacklevel=4)
    terms = placed(schedule, memory_terms(schedule), tuple(options.offload), router.costs.hardware, devices)
    return Problem(
        schedule=schedule,
        holdings=Holdings.joined([terms.on_device, buffer_terms(schedule, terms, options)]),
        placed=terms,
        costs=router.costs,
        router=router,
        fixed=fixed,
        co_shard=options.co_shard or needing is not None,
        objective=options.objective,
        memory_limit=options.memory,
        overlap=options.overlap,
        streams=Streams.of(options, router.costs.hardware, schedule.program),
        tie_layers=options.tie_layers,
    )


def pipeline_axis(mesh: Mesh, options: Options) -> str | None:
    """None also if the axis has one device."""
    axis = None if str(options.pipeline).lower() == "none" and options.pipeline not in mesh.names else options.pipeline
    if axis is not None and axis not in mesh.names:
        raise InputError(f"the pipeline's axis, {axis!r}, is not in the mesh {mesh}. {suggest(axis, mesh.names)}")
    if axis is None or mesh.size(axis) == 1:
        given = {
            f"--schedule {options.schedule}": options.schedule not in (PLAIN, "auto"),
            "--stages": len(options.stages or ()) > 1,
            "--interleave": options.interleave not in (1, "auto"),
        }
        for flag in filter(given.get, given):
            raise InputError(f"{flag} needs a pipeline of two or more ranks. Name its mesh axis with --pipeline.")
        return None
    if options.tie_layers:
        raise InputError("--tie-layers cannot be used with a pipeline, whose ranks differ in memory. Leave it out.")
    return axis


def as_asked(graph: Graph, options: Options) -> Graph:
    """With the adapters and the quantised weights that the options ask for."""
    software = SOFTWARE[options.software]
    if options.lora:
        is_wide = options.master_weights and not software.narrows_adapters
        graph = with_lora(graph, options.lora, options.lora_targets, "f32" if is_wide else None)
    if options.base_dtype:
        graph = with_quantised_base(graph, options.base_dtype, options.train, with_experts=not software.runs_modules)
    if options.tokens and not tokens(graph):
        raise InputError("--tokens counts the ids that a model looks up, and this one has none. Leave it out.")
    return graph


def forward_pass(graph: Graph, devices: int, options: Options, ranks: int = 1) -> Program:
    software = SOFTWARE[options.software]._replace(master_weights=options.master_weights)
    software = software._replace(copies_layers=False) if devices == 1 else software
    graph = spelled_out(graph) if software.runs_modules else graph
    sharers = options.queue_devices or devices // ranks
    graph = with_queues(graph, sharers, options.expert_load, options.experts == "all-to-all", options.position_groups)
    return replace(forward_program(graph), software=software)


def structure_of(graph: Graph, devices: int, options: Options) -> ModelStructure:
    return ModelStructure(graph, functools.partial(forward_pass, devices=devices, options=options))


def checked_schedule(name: str, ranks: int, interleave: int, microbatches: int) -> PipelineSchedule:
    schedule = SCHEDULES[name](ranks, interleave, microbatches)
    if schedule.fault:
        raise InputError(f"{schedule.fault}. Change --microbatches, --interleave or --schedule.")
    return schedule


def build_program(
    graph: Graph, devices: int, options: Options, ranks: int, uncut: bool = False, deadline: Deadline = NEVER
) -> Program:
    """With `uncut`, a pipeline's blocks are kept apart, but they all stay on one rank, in their usual order."""
    fused, microbatches = options.kernels == "fused", int(options.microbatches)
    pipeline = checked_schedule(
        PLAIN if uncut or ranks == 1 else options.schedule, ranks, int(options.interleave), microbatches
    )
    narrowed = set[str]()

    def forward(one_microbatch: Graph) -> Program:
        deadline.check()
        program = forward_pass(one_microbatch, devices, options, 1 if uncut else ranks)
        deadline.check()
        narrowed.update(weights_to_narrow(program, options.precision))
        if count := options.recompute_layers:
            program.recomputable = of_first_layers(program, pipeline, options.stages, count)
        if ranks == 1:
            return replace(program, borders=layer_borders(program) if fused else [])
        blocks = pipeline_blocks(program)
        if uncut:
            return replace(program, borders=blocks.starts, has_stages=True)
        return cut(program, blocks, pipeline, options.stages or even_stages(blocks, pipeline))

    def unwritten(program: Program) -> set[str]:
        """A pin that can only mean tensors inside fused kernels asks for them to be saved after all."""
        inside = Kernels(program).unwritten if fused else set()
        named = saved_by(parse_pins(options.pins), program.types)
        return inside.difference(*(names for names in named if names <= inside))

    if options.train:
        program = training_program(
            graph,
            options.optimizer,
            options.recompute,
            microbatches,
            options.reduce_dtype,
            unwritten,
            forward,
            deadline,
        )
    else:
        program = forward(graph)
    deadline.check()
    set_precision(program, options.precision, narrowed)
    if fused:
        fuse(program)
    if options.train:
        as_the_software_runs_it(program, options.loss, options.buffers)
    if pipeline.splits_backward:
        split_backward(program)
    elif program.has_stages and uncut and options.schedule != PLAIN:
        program.deferred = weight_gradients(program)
    return program


def note_changes(problem: Problem) -> None:
    """Where the step is not quite the model's own, or the space not the usual one."""
    program = problem.schedule.program
    for name, _, pin in problem.widening_pins()[:1]:
        warnings.warn(
            f"pin '{pin}' widens the space: without it, {name!r} is never left partial. "
            "The plan may cost less than the best one with no pin, since it leaves a reduction undone.",
            Notice,
            stacklevel=4,
        )
    if program.own_statistics:
        message = f"{program.own_statistics[0]!r} depends on statistics of the batch. Each microbatch will use its own."
        warnings.warn(message, Notice, stacklevel=4)
    if program.padded:
        name, count = max(program.padded, key=lambda each: program.types[each].elements), len(program.padded)
        others = f" and {count - 1} other tensors are" if count > 1 else " is"
        message = f"{name!r}{others} padded to divide on the mesh, the first to {list(program.types[name].shape)}."
        warnings.warn(message, Notice, stacklevel=4)


def hardware_for(hardware: Hardware, costs: Costs) -> Hardware:
    """As that cost model sees it. Says so if the model leans on rates that nobody measured."""
    if costs == "peak":
        return hardware.nominal()
    if not hardware.measured:
        message = f"the rates of {hardware.name!r} were not measured: its efficiencies are taken from other hardware."
        warnings.warn(message, Notice, stacklevel=3)
    return hardware
