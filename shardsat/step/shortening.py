"""A model with most of its equal layers left out. What holds for a middle layer of it holds for all those."""

import bisect
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node
from shardsat.step.layers import Stack, layer_borders, layer_stacks, likeness
from shardsat.step.program import Program, forward_program

# The first and the last layer meet other ops than those between them do.
_KEPT = 3


class Shortened(NamedTuple):
    graph: Graph
    repeats: dict[frozenset[str], int]
    """For the tensors of each middle layer, or middle run of a pattern of layers, how many that one stands for."""

    def stand_ins(self, program: Program, starts: list[int]) -> list[int]:
        """For each block of the whole model, the block that stands for it in a step of the shortened one."""
        made = {name: origin for node, phase, origin in program.steps if phase == "forward" for name in node.outputs}
        blocks = list(range(len(starts)))
        for names, times in self.repeats.items():
            own = sorted({bisect.bisect(starts, made[name]) - 1 for name in names if name in made})
            blocks[blocks.index(own[0]) : blocks.index(own[-1]) + 1] = own * times
        return blocks


def shortened(graph: Graph) -> Shortened:
    """Layers are left out only where each is wired exactly as the one before it."""
    program = forward_program(graph)
    nodes, stacks = [step.node for step in program.steps], layer_stacks(program)
    borders = set(layer_borders(program))
    aligned = [_between(borders, stack) for stack in stacks]
    long = [stack for stack in aligned if stack.layers > _KEPT and _is_regular(graph, nodes, stack)]
    short, renamed, repeats = graph.without_ops(), dict[str, str](), dict[frozenset[str], int]()
    left_out = {at for start, length, layers in long for at in range(start + 2 * length, start + (layers - 1) * length)}
    for start, length, layers in long:
        middle, before_last = (nodes[start + layer * length :][:length] for layer in (1, layers - 2))
        for kept, dropped in zip(middle, before_last, strict=True):
            renamed.update(zip(dropped.outputs, kept.outputs, strict=True))
        repeats[frozenset(name for node in middle for name in node.outputs)] = layers - 2
    # The graph's own ops stay, and not their lowerings: how the software holds the logits goes by the loss's op.
    unmade = {name for at in left_out for name in nodes[at].outputs}
    short.nodes = [
        node._replace(inputs=tuple(renamed.get(name, name) for name in node.inputs))
        for node in graph.nodes
        if unmade.isdisjoint(node.outputs)
    ]
    gone = {name for node in graph.nodes for name in node.inputs + node.outputs}
    gone -= {name for node in short.nodes for name in node.inputs + node.outputs}
    short.types = {name: tensor for name, tensor in graph.types.items() if name not in gone}
    short.parameters = [name for name in graph.parameters if name not in gone]
    short.requires_grad = graph.requires_grad - gone
    expected = [
        (stack.length, stack.layers - (part.layers - _KEPT if part in long else 0))
        for stack, part in zip(stacks, aligned, strict=True)
    ]
    is_seen_alike = [stack[1:] for stack in layer_stacks(forward_program(short))] == expected
    return Shortened(short, repeats) if long and is_seen_alike else Shortened(graph, {})


def _between(borders: set[int], stack: Stack) -> Stack:
    """Its whole layers. It starts inside one if the first layer makes something for all, such as a mask."""
    start = min((each for each in borders if each >= stack.start), default=stack.end)
    part = Stack(start, stack.length, max(0, stack.end - start) // stack.length)
    return part if borders.issuperset(range(start, part.end + 1, part.length)) else part._replace(layers=0)


def _is_regular(graph: Graph, nodes: list[Node], stack: Stack) -> bool:
    start, length, layers = stack
    made_at = {name: (at, place) for at, node in enumerate(nodes) for place, name in enumerate(node.outputs)}
    reads = Counter(name for node in nodes for name in node.inputs) + Counter(graph.outputs)
    parameters = set(graph.parameters)

    def wiring(layer: int) -> list[Hashable]:
        first = start + layer * length
        own = nodes[first : first + length]
        own_reads = Counter(name for node in own for name in node.inputs)
        numbers = {name: number for number, name in enumerate(own_reads)}

        def source(name: str) -> Hashable:
            if name in made_at and made_at[name][0] >= first - length:
                return made_at[name][0] - first, made_at[name][1]
            is_private = name in parameters and own_reads[name] == reads[name]
            return ("own", numbers[name], name in graph.requires_grad) if is_private else name

        return [(likeness(node), node.signature.scores, *map(source, node.inputs)) for node in own]

    inner = Counter(name for node in nodes[start : stack.end] for name in node.inputs)
    handed_out = (name for node in nodes[start + length : stack.end - length] for name in node.outputs)
    second = wiring(1)
    return all(wiring(layer) == second for layer in range(2, layers)) and all(
        reads[each] == inner[each] for each in handed_out
    )
