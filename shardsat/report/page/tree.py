"""The model's tensors, grouped for the page's tree. Layouts and types are listed once, and rows refer to them."""

import bisect
from typing import Any

from shardsat.graph.builder import ROLES
from shardsat.planning.result import Plan
from shardsat.sharding.layout import Layout
from shardsat.sharding.tensor import TensorType
from shardsat.space.problem import Problem
from shardsat.step.layers import block_starts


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
    starts = block_starts(program)
    for index, (node, phase, _) in enumerate(program.steps):
        for name in node.outputs if phase == "forward" else ():
            rank = [f"rank {(bisect.bisect(program.chunk_starts, index) - 1) % program.pipeline.ranks}"]
            inside = ["activations", *(rank if plan.pipeline else ()), f"block {bisect.bisect(starts, index) - 1}"]
            folders = ["outputs"] if name in graph.outputs else inside
            rows += [row(name, folders, node.op)] if name in plan.tensors else []
    return {
        "mesh": [(axis, size) for axis, size in problem.mesh.to_json().items() if axis != problem.costs.pipeline],
        "roles": ["held", "gradient", "optimizer", "saved"],
        "layouts": [{"text": str(each), "dims": each.dims, "partial": each.partial} for each in layouts],
        "types": [{"text": str(each), "shape": each.shape, "bytes": each.nbytes} for each in types],
        "rows": rows,
    }
