"""The ports that equal layers have in common, for plans that treat all layers alike."""

from collections import Counter
from collections.abc import Hashable

from shardsat.space.timeline import Schedule
from shardsat.step.layers import layer_stacks, likeness


def layer_ties(schedule: Schedule) -> list[tuple[int, int]]:
    """Pairs of ports that play the same part in two layers of one stack."""
    program = schedule.program
    place_of = {
        origin: (stack.start, (origin - stack.start) % stack.length)
        for stack in layer_stacks(program)
        for origin in range(stack.start, stack.end)
    }
    parts: dict[int, Hashable] = {}
    tensor_parts: dict[str, Hashable] = {}
    earlier: Counter[Hashable] = Counter()
    parameters = set(program.graph.parameters)
    # Fusion remakes other tensors in the first and last layers, and those ops must not be taken for gradients' ops.
    again = set(program.remade.values()) if program.unwritten else set()
    for (node, phase, origin), slot in zip(program.steps, schedule.slots, strict=True):
        if origin in place_of:
            kind = (phase, likeness(node), node.outputs[0] in again)
            part = (place_of[origin], kind, earlier[origin, kind])
            earlier[origin, kind] += 1
            for position, (name, port) in enumerate(zip(node.inputs + node.outputs, slot.ports, strict=True)):
                parts[port] = (part, position)
                if name in parameters or position >= len(node.inputs):
                    tensor_parts.setdefault(name, parts[port])
    parts |= {
        port: (tensor_parts[name], role) for (name, role), port in schedule.stages.items() if name in tensor_parts
    }
    latest: dict[Hashable, int] = {}
    ties = []
    for port, key in parts.items():
        if key in latest:
            ties.append((latest[key], port))
        latest[key] = port
    return ties
