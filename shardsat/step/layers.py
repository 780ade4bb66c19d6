"""Finding a model's layers: the stretches of its forward pass that repeat, or that its weights' names number.

Repeats need no names, but miss a layer that is the only one of its kind, and take a pattern of kinds for one layer.
"""

import bisect
import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.experts import queue_sources
from shardsat.step.program import Program

# A shorter repeat is part of a layer, like the projections of keys and values.
_LEAST_SHARE = 0.1
# With no more than this many weights, what comes before or after the layers is one block.
_MOST_PRODUCTS_AT_AN_END = 4
# As in `model.layers.3.mlp` or `blocks_3/mlp`. A numbered part with one product is a link in a chain, and no layer.
_NUMBERED = re.compile(r".*?[^\W\d][._/\[]\d+[._/\]]")
_LEAST_PRODUCTS_IN_A_LAYER = 2


class Stack(NamedTuple):
    """Equal stretches in a row, each `length` forward steps long."""

    start: int
    length: int
    layers: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.layers


def likeness(node: Node) -> Hashable:
    """Equal for ops that differ at most in their tensors' names and their random masks."""
    return node.op, node.signature.operands, node.signature.results, node.signature.rule


def layer_stacks(program: Program) -> list[Stack]:
    nodes = [step.node for step in program.steps if step.phase == "forward"]
    numbers: dict[Hashable, int] = {}
    forms = {node.signature: node for node in nodes}
    kind_of = {signature: numbers.setdefault(likeness(node), len(numbers)) for signature, node in forms.items()}
    kinds = np.array([kind_of[node.signature] for node in nodes], dtype=np.int64)
    crossing, weights = _crossing(program, nodes), program.weight_like()
    uses_weights = np.cumsum([0, *(not weights.isdisjoint(node.inputs) for node in nodes)])
    stacks, stretches = [], [(0, len(nodes))]
    while stretches:
        first, last = stretches.pop()
        best = Stack(0, 0, 0)
        for length in _likely_periods(kinds[first:last]):
            start, matched = _longest_true_run(kinds[first : last - length] == kinds[first + length : last])
            count, start = matched // length + 1, first + start
            if (
                count > 1
                and count * length > best.layers * best.length
                and uses_weights[start + length] > uses_weights[start]
            ):
                # Any slack lets the layers start a little later. They start where least is handed on.
                shifts = range(matched % length + 1)
                best = Stack(start + min(shifts, key=lambda shift: crossing[start + length + shift]), length, count)
        if best.layers and best.layers * best.length >= _LEAST_SHARE * len(nodes):
            stacks.append(best)
            stretches += [(first, best.start), (best.end, last)]
    return sorted(stacks)


def layer_spans(program: Program) -> list[range]:
    """Each layer's forward steps."""
    if layers := program.graph.layers:
        after: dict[str | None, int] = {
            name: at + 1 for at, step in enumerate(program.steps) for name in step.node.outputs
        }
        return [range(after.get(before, 0), after[last]) for before, last in layers]
    repeated = [
        range(at, at + stack.length)
        for stack in layer_stacks(program)
        for at in range(stack.start, stack.end, stack.length)
    ]
    named = _weights_by_layer(program) if program.graph.names_number_layers else []
    return _spans_around(program, named) if named and len(named) != len(repeated) else repeated


def layer_borders(program: Program) -> list[int]:
    return sorted({at for span in layer_spans(program) for at in (span.start, span.stop)})


def _weights_by_layer(program: Program) -> list[range]:
    """For each numbered layer, the steps from its first use of a weight to its last. None if any two overlap."""
    owners = {name: found and found[0] for name in program.graph.parameters for found in [_NUMBERED.match(name)]}
    weights, uses, products = program.weight_like(), defaultdict[str, list[int]](list), Counter[str]()
    for at, (node, phase, _) in enumerate(program.steps):
        own = {owner for name in node.inputs if phase == "forward" and (owner := owners.get(name))}
        if node.outputs[0] in weights:
            owners |= dict.fromkeys(node.outputs, min(own, default=None))
        for owner in own:
            uses[owner].append(at)
            products[owner] += node.has(Trait.PRODUCT | Trait.EXPERTS)
    found = [range(at[0], at[-1] + 1) for owner, at in uses.items() if products[owner] >= _LEAST_PRODUCTS_IN_A_LAYER]
    return found if all(one.stop <= other.start for one, other in itertools.pairwise(found)) else []


def _spans_around(program: Program, cores: list[range]) -> list[range]:
    """Each layer reaches out to where least is handed on. What depends on no weight is made anew instead."""
    nodes, weights = [step.node for step in program.steps if step.phase == "forward"], program.weight_like()
    crossing = _crossing(program, nodes, program.locally_made())
    using = [-1, *(at for at, node in enumerate(nodes) if not weights.isdisjoint(node.inputs)), len(nodes)]
    ends = {core.stop - 1 for core in cores}

    def start_of(core: range) -> int:
        """Right after another layer, as early as can be. Otherwise as late, to leave out what prepares its input."""
        places = range((before := using[bisect.bisect_left(using, core.start) - 1]) + 1, core.start + 1)
        return min(places if before in ends else reversed(places), key=crossing.__getitem__)

    starts = list(map(start_of, cores))
    # A loss hands on less than any layer, so a layer ends as soon as it hands on no more than it was given.
    stops = [
        min(range(core.stop, using[bisect.bisect_left(using, core.stop)] + 1), key=lambda at: max(crossing[at], given))
        for core, given in zip(cores, map(crossing.__getitem__, starts), strict=True)
    ]
    for at, (core, following) in enumerate(itertools.pairwise(cores)):
        if using[bisect.bisect_left(using, core.stop)] == following.start:
            stops[at] = starts[at + 1]
    return list(map(range, starts, stops))


def block_starts(program: Program) -> list[int]:
    """The forward steps at which a block starts: each layer, and what lies before, between and after them."""
    if program.has_stages:
        return program.borders
    nodes = [step.node for step in program.steps if step.phase == "forward"]
    starts = {0, *(program.borders or layer_borders(program))}
    if len(starts) == 1:  # With no layers, about the root of the number of steps is best for memory.
        stride, crossing = math.isqrt(len(nodes)) + 1, _crossing(program, nodes)
        starts |= {
            min(range(at, at + stride), key=crossing.__getitem__) for at in range(1, len(nodes) - stride, stride)
        }
    return sorted(starts - {len(nodes)})


class Blocks(NamedTuple):
    """Where a pipeline may cut a forward pass."""

    starts: list[int]
    opens: bool
    closes: bool
    """Whether the first and the last block are no layers, as an embedding and a loss are not. All others count."""

    @property
    def layers(self) -> int:
        return len(self.starts) - self.opens - self.closes


def pipeline_blocks(program: Program) -> Blocks:
    """Each layer is a block. Ops that are in none are cut between their weights, where least is handed on."""
    nodes, spans = [step.node for step in program.steps], layer_spans(program)
    crossing, weights = _crossing(program, nodes), program.weight_like()
    applying = [
        at
        for at, node in enumerate(nodes)
        if node.has(Trait.PRODUCT | Trait.EXPERTS) and node.outputs[0] not in weights and weights & set(node.inputs)
    ]
    starts = {0, *(at for span in spans for at in (span.start, span.stop))}
    for first, last in zip(
        [0, *(each.stop for each in spans)], [*(each.start for each in spans), len(nodes)], strict=True
    ):
        inside = applying[bisect.bisect_left(applying, first) : bisect.bisect_left(applying, last)]
        if not spans or len(inside) > _MOST_PRODUCTS_AT_AN_END:
            starts |= {min(range(after, at, -1), key=crossing.__getitem__) for at, after in itertools.pairwise(inside)}
    # The backward pass starts in the last chunk.
    loss = next((at for at, node in enumerate(nodes) if program.outputs[0] in node.outputs), 0)
    # The experts' queues have no fixed length, so none crosses a cut.
    queued = _crossing(program, nodes, program.types.keys() - queue_sources(program.graph).keys())
    kept = sorted(at for at in starts if at <= loss and not queued[at])
    opens = bool(spans) and kept[1:2] == [spans[0].start]
    return Blocks(kept, opens, closes=bool(spans) and kept[-1] == spans[-1].stop)


def _crossing(program: Program, nodes: Sequence[Node], left_out: Container[str] = ()) -> list[int]:
    """For each step, the bytes that were computed before it and are read by it or later."""
    last_read = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    changes, nbytes = [0] * (len(nodes) + 2), functools.cache(lambda tensor: tensor.nbytes)
    for index, node in enumerate(nodes):
        for name in node.outputs:
            if name in last_read and name not in left_out:
                changes[index + 1] += (size := nbytes(program.types[name]))
                changes[last_read[name] + 1] -= size
    return list(itertools.accumulate(changes))


def _likely_periods(kinds: np.ndarray) -> list[int]:
    """The distances between an op and its next few likes."""
    order = np.argsort(kinds, kind="stable")
    distances = [
        (order[apart:] - order[:-apart])[kinds[order[apart:]] == kinds[order[:-apart]]] for apart in range(1, 5)
    ]
    return [period for period in np.unique(np.concatenate(distances)).tolist() if 2 * period <= len(kinds)]


def _longest_true_run(flags: np.ndarray) -> tuple[int, int]:
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    longest = int(np.diff(breaks).argmax())
    return int(breaks[longest]), int(breaks[longest + 1] - breaks[longest] - 1)
