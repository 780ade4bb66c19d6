"""What a tensor's moves are for. That decides whether they can run beside compute."""

import enum

import numpy as np

from shardsat.base.jit import Ints
from shardsat.rules.ops.definition import Trait
from shardsat.rules.ops.routing import QUEUE_DIMS
from shardsat.sharding.tensor import Shape
from shardsat.step.program import Program
from shardsat.step.wiring import Wiring


class Purpose(enum.IntEnum):
    TENSOR = 0
    """Any activation that is none of the others. Under a recipe, its moves are those of tensor parallelism."""
    EXPERTS = enum.auto()
    ATTENTION = enum.auto()
    WEIGHTS = enum.auto()


def routes_by_shape(wiring: Wiring) -> dict[Shape, int]:
    """For the queues that take tokens to their experts and back, to how many experts each token goes."""
    dispatches = (node.signature for node in wiring.forms if node.op == "dispatch")
    return {each.results[0].shape: each.operands[1].shape[-1] for each in dispatches}


def purposes(program: Program, wiring: Wiring, weights: set[str]) -> Ints:
    """By tensor. Attention has its operands and its results, with their views and their second makings."""
    (types, type_of), queues = wiring.types, {shape[:QUEUE_DIMS] for shape in routes_by_shape(wiring)}
    found = np.array([Purpose.EXPERTS * (each.shape[:QUEUE_DIMS] in queues) for each in types])[type_of]
    originals: dict[str, str] = {}
    for node, _, _ in program.steps:
        for name in node.outputs:
            same = node.inputs[0] if node.signature.is_view else program.remade.get(name, name)
            originals[name] = originals.get(same, same)
    attending = (node for node, _, _ in program.steps if node.has(Trait.ATTENTION))
    own = {originals.get(name, name) for node in attending for name in node.inputs + node.outputs}
    found[wiring.among(own | {name for name, original in originals.items() if original in own})] = Purpose.ATTENTION
    found[wiring.among(weights)] = Purpose.WEIGHTS
    return found
