"""Ports that must lie alike: in a pipeline, and in plans that treat all layers alike."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from shardsat.base.arrays import NONE
from shardsat.base.jit import Flags
from shardsat.rules.ops.definition import Trait
from shardsat.space.timeline import Schedule
from shardsat.step.layers import layer_stacks, likeness


def layer_ties(schedule: Schedule) -> list[tuple[int, int]]:
    """Pairs of ports that play the same part in two layers of one stack."""
    place_of: dict[int, Hashable] = {
        origin: (stack.start, (origin - stack.start) % stack.length)
        for stack in layer_stacks(schedule.program)
        for origin in range(stack.start, stack.end)
    }
    latest: dict[Hashable, int] = {}
    ties = []
    for port, key in parts_of(schedule, place_of, np.ones(len(schedule.points), dtype=np.bool_)).items():
        if key in latest:
            ties.append((latest[key], port))
        latest[key] = port
    return ties


def parts_of(schedule: Schedule, place_of: dict[int, Hashable], steps: Flags) -> dict[int, Hashable]:
    """The part that these steps' ports play in their layers. `place_of` gives forward steps' places in theirs."""
    program = schedule.program
    parts: dict[int, Hashable] = {}
    tensor_parts: dict[str, Hashable] = {}
    earlier: Counter[Hashable] = Counter()
    parameters = set(program.graph.parameters)
    # Fusion remakes other tensors in the first and last layers, and those ops must not be taken for gradients' ops.
    again = {*program.remade, *program.optional} if program.unwritten or program.optional else set()
    for (node, phase, origin), slot in schedule.steps_at(steps):
        if origin in place_of:
            kind = (phase, likeness(node), node.outputs[0] in again)
            part = (place_of[origin], kind, earlier[origin, kind])
            earlier[origin, kind] += 1
            for position, (name, port) in enumerate(zip(node.inputs + node.outputs, slot.ports, strict=True)):
                parts[port] = (part, position)
                if name in parameters or position >= len(node.inputs):
                    tensor_parts.setdefault(name, parts[port])
    free = schedule.free[:, schedule.wiring.tensors(tensor_parts)]
    for port in np.sort(free[free != NONE]).tolist():
        parts[port] = (tensor_parts[schedule.names[port]], schedule.port.role.item(port))
    return parts


def copy_ties(schedule: Schedule) -> list[tuple[int, int]]:
    """A weight's copies on other stages lie as it does, and so do their optimizer states."""
    ties = []
    for copy, name in schedule.program.copies.items():
        if name in schedule.program.graph.parameters:
            ties.append((schedule.held(name), schedule.held(copy)))
        if name in schedule.state_ports and copy in schedule.state_ports:
            ties.append((schedule.state_ports[name], schedule.state_ports[copy]))
    return ties


def cut_ties(schedule: Schedule) -> list[tuple[int, int]]:
    """A gradient comes back over a cut of the pipeline split as its activation went."""
    sends: dict[int, list[int]] = {}
    for step, slot in schedule.steps_at(schedule.wiring.having(Trait.SENDS)):
        sends.setdefault(step.origin, []).append(slot.operands[0])
    return [(ports[0], ports[1]) for ports in sends.values() if len(ports) == 2]
