"""From a graph and checked options to the problem that the encodings read."""

import warnings

from shardsat.base.errors import Notice
from shardsat.cost.hardware import Hardware
from shardsat.cost.measured import MeasuredCosts
from shardsat.cost.model import CostModel
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Router
from shardsat.graph.graph import Graph
from shardsat.sharding.mesh import Mesh
from shardsat.space.memory import memory_terms
from shardsat.space.options import Costs, Options
from shardsat.space.pins import parse_pins, resolve_pins, saved_by
from shardsat.space.problem import Problem
from shardsat.space.timeline import build_schedule
from shardsat.step.fusion import Kernels, fuse
from shardsat.step.padding import Paddings, padded
from shardsat.step.program import Program, forward_program
from shardsat.step.training import training_program

COST_MODELS: dict[Costs, type[CostModel]] = {"measured": MeasuredCosts, "peak": PeakCosts}


def build_problem(graph: Graph, mesh: Mesh, hardware: Hardware, options: Options) -> Problem:
    schedule = build_schedule(_program(graph, mesh, options))
    fixed = resolve_pins(parse_pins(options.pins), schedule, mesh)
    needing = next((each.pin for each in fixed.values() if each.layout.is_co_sharded), None)
    if needing and not options.co_shard:
        warnings.warn(f"co-sharding is on, because pin '{needing}' needs it.", Notice, stacklevel=3)
    costs = COST_MODELS[options.costs](mesh, hardware)
    return Problem(
        schedule=schedule,
        holdings=memory_terms(schedule, overlapped=options.overlap == "auto"),
        costs=costs,
        router=Router(costs, by_bytes=options.objective == "bytes"),
        fixed=fixed,
        co_shard=options.co_shard or needing is not None,
        objective=options.objective,
        memory_limit=options.memory,
        overlap=options.overlap,
        tie_layers=options.tie_layers,
    )


def _program(graph: Graph, mesh: Mesh, options: Options) -> Program:
    graph, paddings = padded(graph, mesh) if options.pad else (graph, {})
    if paddings:
        warnings.warn(_padding_note(graph, paddings), Notice, stacklevel=4)
    fused = options.kernels == "fused"

    def unwritten(forward: Program) -> set[str]:
        """A pin that can only mean tensors inside fused kernels asks for them to be saved after all."""
        inside = Kernels(forward).unwritten if fused else set()
        named = (saved_by(pin, forward.types) for pin in parse_pins(options.pins))
        return inside.difference(*(names for names in named if names <= inside))

    if options.train:
        program = training_program(
            graph, options.optimizer, options.recompute, options.microbatches, options.reduce_dtype, unwritten
        )
    else:
        program = forward_program(graph)
    if fused:
        fuse(program)
    program.padded = paddings
    return program


def _padding_note(graph: Graph, paddings: Paddings) -> str:
    name = max(paddings, key=lambda each: graph.types[each].elements)
    others = f" and {len(paddings) - 1} other tensors are" if len(paddings) > 1 else " is"
    return f"{name!r}{others} padded to divide on the mesh, the first to {list(graph.types[name].shape)}."


def hardware_for(hardware: Hardware, costs: Costs) -> Hardware:
    """As that cost model sees it. Says so if the model leans on rates that nobody measured."""
    if costs == "peak":
        return hardware.nominal()
    if not hardware.measured:
        message = f"the rates of {hardware.name!r} were not measured: its efficiencies are taken from other hardware."
        warnings.warn(message, Notice, stacklevel=3)
    return hardware
