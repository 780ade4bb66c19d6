"""A model with most of its layers left out. What holds for a layer that is kept holds for all that it stands for.

A block is a layer, or what lies before, between or after the layers. Its kind is its ops and their wiring, and its
context is its kind and its neighbours' kinds. The short model has a block of every context, in that very context.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Signature
from shardsat.step.layers import layer_spans, likeness
from shardsat.step.program import Program, forward_program


class Shortened(NamedTuple):
    graph: Graph
    blocks: Sequence[int] = ()
    """For each block of the whole model, the short one's that stands for it. Empty if nothing is left out."""
    has_one_kind: bool = False
    """Whether layers are left out, and all layers are of one kind."""

    def stand_ins(self, program: Program, starts: list[int]) -> list[int]:
        """For each block of the whole model, the block that stands for it in a step of the shortened one."""
        if not self.blocks:
            return list(range(len(starts)))
        borders = sorted({0, *(at for span in layer_spans(program) for at in (span.start, span.stop))})
        inside = defaultdict[int, list[int]](list)
        for block, start in enumerate(starts):
            inside[bisect.bisect(borders, start) - 1].append(block)
        return [block for each in self.blocks for block in inside[each]]


def shortened(graph: Graph) -> Shortened:
    program = forward_program(graph)
    nodes, spans = [step.node for step in program.steps], layer_spans(program)
    borders = sorted({0, len(nodes), *(at for span in spans for at in (span.start, span.stop))})
    # The graph's own ops stay, and not their lowerings: how the software holds the logits goes by the loss's op.
    ends = {at: nodes[at - 1].outputs[0] if at else None for at in borders}
    if any(program.steps[at].origin != at or ends[at] not in graph.types for at in borders[1:-1]):
        return Shortened(graph)
    blocks = [nodes[start:stop] for start, stop in itertools.pairwise(borders)]
    kinds, contexts = kinds_and_contexts(program, blocks)
    kept = covering(kinds, contexts)
    if len(kept) == len(blocks):
        return Shortened(graph)
    short, starts = _with_blocks(graph, blocks, kept), {span.start for span in spans}
    last_made = [None, *(ends[borders[block + 1]] for block in kept)]
    short.layers = [(last_made[at], last_made[at + 1]) for at, block in enumerate(kept) if borders[block] in starts]
    place = {contexts[block]: at for at, block in enumerate(kept)}
    own_place = {block: at for at, block in enumerate(kept)}
    layer_kinds = {kind for kind, start in zip(kinds, borders, strict=False) if start in starts}
    return Shortened(short, [own_place.get(at, place[each]) for at, each in enumerate(contexts)], len(layer_kinds) == 1)


def kinds_and_contexts(program: Program, blocks: list[list[Node]]) -> tuple[list[int], list[int]]:
    """Numbers, by block. A tensor that goes further than to the next block is known by its name."""
    made = {name: at for at, nodes in enumerate(blocks) for node in nodes for name in node.outputs}
    reads = [dict.fromkeys(name for node in nodes for name in node.inputs) for nodes in blocks]
    readers = defaultdict[str, list[int]](list)
    for at, names in enumerate(reads):
        for name in (name for name in names if made.get(name) != at):
            readers[name].append(at)
    shared = {name for name, own in readers.items() if len(own) > 1 or own[0] != made.get(name, own[0] - 1) + 1}
    shared.update(program.outputs, program.graph.writes)
    local, weights, needing = program.locally_made(), program.weight_like(), program.needing_gradients()
    taken = [[name for name in names if made.get(name) != at and name not in shared] for at, names in enumerate(reads)]
    forms: dict[Signature, int] = {}
    numbers: dict[Hashable, int] = {}

    def form(node: Node) -> int:
        if node.signature not in forms:
            forms[node.signature] = numbers.setdefault(_form(node), len(numbers))
        return forms[node.signature]

    def kind(at: int) -> Hashable:
        own = [*taken[at], *(name for node in blocks[at] for name in node.outputs)]
        place = {name: number for number, name in enumerate(own) if name not in shared}
        following = taken[at + 1] if at + 1 < len(blocks) else ()
        return (
            tuple(map(form, blocks[at])),
            tuple(place.get(name, name) for node in blocks[at] for name in node.inputs + node.outputs),
            tuple((name in made, name in local, name in weights, name in needing) for name in taken[at]),
            tuple(place[name] for name in following if name in made),
        )

    kinds = _numbered(map(kind, range(len(blocks))))
    # A shared tensor's gradient starts at its last reader, and is finished at its first. Any block can make a mask.
    marks = defaultdict[int, list[Hashable]](list)
    for name in sorted(shared.intersection(readers) - (local - weights)):
        marks[readers[name][0]].append((name, "first"))
        marks[readers[name][-1]].append((name, "last"))
    around = [None, *kinds, None]
    return kinds, _numbered((*around[at : at + 3], *marks[at]) for at in range(len(blocks)))


def covering(kinds: list[int], contexts: list[int]) -> list[int]:
    """The blocks to keep. A stretch that ends between the same kinds as it starts can go, if it has nothing unique."""
    kept, left = list(range(len(kinds))), Counter(contexts)
    end = len(kept) - 1
    while end > 1:
        seam, erased, start = (kinds[kept[end - 1]], kinds[kept[end]]), Counter[int](), end
        for at in range(end - 1, 0, -1):
            erased[context := contexts[kept[at]]] += 1
            if erased[context] == left[context]:
                break
            if (kinds[kept[at - 1]], kinds[kept[at]]) == seam:
                start = at
        left.subtract(contexts[block] for block in kept[start:end])
        del kept[start:end]
        end = start - 1
    return kept


def _form(node: Node) -> Hashable:
    """A factor or a seed changes no cost, unless it switches something off."""
    attrs = (
        (value == 0, value == 1) if isinstance(value, float) else value
        for key, value in node.attrs.items()
        if key != "seed"
    )
    return likeness(node), node.signature.scores, *attrs


def _numbered(values: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _with_blocks(graph: Graph, blocks: list[list[Node]], kept: list[int]) -> Graph:
    renamed: dict[str, str] = {}
    for block, following in itertools.pairwise(kept):
        for own, left_out in zip(blocks[block], blocks[following - 1], strict=True):
            renamed.update(zip(left_out.outputs, own.outputs, strict=True))
    made = {name for block in kept for node in blocks[block] for name in node.outputs}
    short = graph.without_ops()
    short.nodes = [
        node._replace(inputs=tuple(renamed.get(name, name) for name in node.inputs))
        for node in graph.nodes
        if not made.isdisjoint(node.outputs)
    ]
    gone = {name for node in graph.nodes for name in node.inputs + node.outputs}
    gone -= {name for node in short.nodes for name in node.inputs + node.outputs}
    short.types = {name: tensor for name, tensor in graph.types.items() if name not in gone}
    short.inputs = [name for name in graph.inputs if name not in gone]
    short.parameters = [name for name in graph.parameters if name not in gone]
    short.requires_grad = graph.requires_grad - gone
    return short
