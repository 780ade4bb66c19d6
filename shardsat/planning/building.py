"""From a graph and checked options to the problem that the encodings read."""

import warnings

from shardsat.base.errors import Notice
from shardsat.cost.hardware import Hardware
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Router
from shardsat.graph.graph import Graph
from shardsat.sharding.mesh import Mesh
from shardsat.space.memory import memory_terms
from shardsat.space.options import Options
from shardsat.space.pins import parse_pins, resolve_pins
from shardsat.space.problem import Problem
from shardsat.space.timeline import build_schedule
from shardsat.step.program import forward_program
from shardsat.step.training import training_program


def build_problem(graph: Graph, mesh: Mesh, hardware: Hardware, options: Options) -> Problem:
    if options.train:
        program = training_program(
            graph, options.optimizer, options.recompute, options.microbatches, options.reduce_dtype
        )
    else:
        program = forward_program(graph)
    schedule = build_schedule(program)
    fixed = resolve_pins(parse_pins(options.pins), schedule, mesh)
    needing = next((each.pin for each in fixed.values() if each.layout.is_co_sharded), None)
    if needing and not options.co_shard:
        warnings.warn(f"co-sharding is on, because pin '{needing}' needs it.", Notice, stacklevel=3)
    costs = PeakCosts(mesh, hardware)
    return Problem(
        schedule=schedule,
        holdings=memory_terms(schedule),
        costs=costs,
        router=Router(costs, by_bytes=options.objective == "bytes"),
        fixed=fixed,
        co_shard=options.co_shard or needing is not None,
        objective=options.objective,
        memory_limit=options.memory,
        overlap=options.overlap,
        tie_layers=options.tie_layers,
    )
