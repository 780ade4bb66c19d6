"""The model's tensors, grouped for the page's tree. Layouts and types are listed once, and rows refer to them."""

import bisect
from typing import Any

from shardsat.graph.builder import ROLES
from shardsat.planning.building import structure_of
from shardsat.plans.plan import Plan
from shardsat.report.folding import fold
from shardsat.sharding.layout import Layout, local_elements
from shardsat.sharding.tensor import TensorType
from shardsat.space.problem import Problem


def model_tree(plan: Plan, problem: Problem) -> dict[str, Any]:
    """A row is a name, its folders, its type, the op that makes it, and its layouts: as held, then for each role."""
    program, graph = problem.schedule.program, plan.graph
    layouts: dict[Layout, int] = {}
    types: dict[TensorType, int] = {}

    recomputed = set(plan.recomputed or ())

    def row(name: str, folders: list[str], maker: str = "") -> list[Any]:
        maker += ", recomputed" * (name in recomputed)
        own = [plan.tensors.get(each) for each in (name, *(f"{name}:{role}" for role in ROLES))]
        numbers = [None if each is None else layouts.setdefault(each, len(layouts)) for each in own]
        return [name, folders, types.setdefault(program.types[name], len(types)), maker, numbers]

    rows = [row(name, ["parameters", *name.split(".")[:-1]]) for name in graph.parameters]
    rows += [row(name, ["inputs"]) for name in graph.inputs]
    places = _places(plan)
    for index, (node, phase, _) in enumerate(program.steps):
        for name in node.outputs if phase == "forward" else ():
            rank = [f"rank {program.pipeline.owner(bisect.bisect(program.chunk_starts, index) - 1)}"]
            inside = ["activations", *(rank if plan.pipeline else ()), places.get(name, "added by planning")]
            folders = ["outputs"] if name in graph.outputs else inside
            rows += [row(name, folders, node.op)] if name in plan.tensors else []
    return {
        "mesh": [(axis, size) for axis, size in problem.mesh.to_json().items() if axis != problem.costs.pipeline],
        "roles": ["held", "gradient", "optimizer", "saved"],
        "layouts": [{"text": str(each), "dims": each.dims, "partial": each.partial} for each in layouts],
        "types": [{"text": str(each), "shape": each.shape, "bytes": each.nbytes} for each in types],
        "rows": rows,
    }


def _places(plan: Plan) -> dict[str, str]:
    """For each computed tensor, its layer, counted as the model and `--stages` count them."""
    structure = structure_of(plan.graph, plan.mesh.devices, plan.options)
    program, blocks = structure.forward, structure.blocks
    labels = [f"layer {number}" for number in range(blocks.layers)]
    labels = ["before the layers"] * blocks.opens + labels + ["after the layers"] * blocks.closes
    return {
        name: labels[bisect.bisect(blocks.starts, index) - 1]
        for index, step in enumerate(program.steps)
        for name in step.node.outputs
    }


def recomputed_rows(plan: Plan, problem: Problem) -> list[tuple[str, str, int, int]]:
    """Folded over the layers, the largest first: the name, its op, the count, and the bytes that one device remakes."""
    program = problem.schedule.program
    makers = {name: step.node.op for step in program.steps for name in step.node.outputs}

    def described(name: str) -> tuple[str, int]:
        tensor, layout = program.types[name], plan.tensors.get(name) or Layout.replicated(program.types[name].rank)
        return makers.get(name, ""), local_elements(tensor, layout, problem.mesh) * tensor.item_bytes

    folded = fold((name, described(name)) for name in plan.recomputed or () if name not in program.unwritten)
    return sorted(((name, op, count, count * size) for name, (op, size), count in folded), key=lambda row: -row[3])
