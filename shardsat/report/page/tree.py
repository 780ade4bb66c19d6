"""The step's tensors, grouped for the page's tree. What rows share is listed once, and they refer to it by number."""

import bisect
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from shardsat.graph.builder import ROLES
from shardsat.planning.reopen import Reopened
from shardsat.plans.plan import Plan
from shardsat.step.structure import ModelStructure

_UNPINNED = "the rest of the step"


def model_tree(plan: Plan, structure: ModelStructure, reopened: Reopened) -> dict[str, Any]:
    """A row is a name, its folders, its type, the op that makes it, its rank, and its layouts by role."""
    (problem, layouts), graph = reopened, plan.graph
    schedule, program = problem.schedule, problem.schedule.program
    ports, places, recomputed = _ports(reopened), _places(structure), set(plan.recomputed or ())
    lists: dict[str, dict[Any, int]] = defaultdict(dict)
    rows, listed = [], set[str]()

    def number(kind: str, value: Hashable) -> int:
        return lists[kind].setdefault(value, len(lists[kind]))

    def add(name: str, *folders: str, maker: str = "", by_rank: bool = False) -> None:
        if name in listed or name not in ports:
            return
        rank, roles = (
            program.pipeline.owner(schedule.chunks[ports[name]]),
            [name, *(f"{name}:{each}" for each in ROLES)],
        )
        listed.update(roles)
        own = [plan.tensors.get(each) or (layouts[ports[each]] if each in ports else None) for each in roles]
        path = (folders[0], *[f"rank {rank}"] * bool(by_rank and plan.pipeline), *folders[1:])
        maker += ", recomputed" * (name in recomputed)
        row = [name, number("folders", path), number("types", program.types[name]), maker, rank]
        rows.append([*row, [None if each is None else number("layouts", each) for each in own]])

    for name in [*graph.parameters, *program.graph.parameters]:
        add(name, "parameters", *name.split(".")[:-1])
    for name in [*graph.inputs, *program.graph.inputs]:
        add(name, "inputs")
    for node, phase, origin in program.steps:
        place = places.get(program.steps[origin].node.outputs[0], "added by planning")
        for name in node.outputs:
            if name in graph.outputs:
                add(name, "outputs", maker=node.op)
            else:
                folder = "activations" if phase == "forward" and name in plan.tensors else _UNPINNED
                add(name, folder, place, maker=node.op, by_rank=True)
    for name in program.types:
        add(name, _UNPINNED)
    return {
        "mesh": list(plan.mesh.to_json().items()),
        "pipeline": plan.pipeline and plan.pipeline.axis,
        "roles": ["held", "gradient", "optimizer", "saved"],
        "suffixes": ["", *(f":{role}" for role in ROLES)],
        "unpinned": _UNPINNED,
        "folders": list(lists["folders"]),
        "layouts": [{"text": str(each), "dims": each.dims, "partial": each.partial} for each in lists["layouts"]],
        "types": [{"text": str(each), "shape": each.shape, "bytes": each.nbytes} for each in lists["types"]],
        "rows": rows,
    }


def _ports(reopened: Reopened) -> dict[str, int]:
    """For each name that has a layout in the plan, with or without a role, the port that says how it is held."""
    schedule = reopened.problem.schedule
    named = [(name, port) for port, name in enumerate(schedule.names)][::-1]
    named += [(name, port) for (name, role), port in schedule.stages.items() if role == "held"]
    named += [(f"{name}:saved", port) for (name, role), port in schedule.stages.items() if role == "saved"]
    named += [(f"{name}:optimizer", port) for name, port in schedule.state_ports.items()]
    return {name: port for name, port in named if not reopened.layouts[port].is_absent}


def _places(structure: ModelStructure) -> dict[str, str]:
    """For each computed tensor, its layer, counted as the model and `--stages` count them."""
    program, blocks = structure.forward, structure.blocks
    labels = [f"layer {number}" for number in range(blocks.layers)]
    labels = ["before the layers"] * blocks.opens + labels + ["after the layers"] * blocks.closes
    return {
        name: labels[bisect.bisect(blocks.starts, index) - 1]
        for index, step in enumerate(program.steps)
        for name in step.node.outputs
    }
