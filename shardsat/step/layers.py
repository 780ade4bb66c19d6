"""Finding a model's layers from its structure alone: stretches of the forward pass that repeat."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.program import Program

# A shorter repeat is part of a layer, like the projections of keys and values.
_LEAST_SHARE = 0.1
# With no more than this many weights, what comes before or after the layers is one block.
_MOST_PRODUCTS_AT_AN_END = 4


class Stack(NamedTuple):
    """Equal layers in a row, each `length` forward steps long."""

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
    kinds = np.array([numbers.setdefault(likeness(node), len(numbers)) for node in nodes], dtype=np.int64)
    crossing, weights = _crossing(program, nodes), program.weight_like()
    uses_weights = np.cumsum([0, *(not weights.isdisjoint(node.inputs) for node in nodes)])
    stacks, stretches = [], [(0, len(nodes))]
    while stretches:
        first, last = stretches.pop()
        best = Stack(0, 0, 0)
        for length in _likely_periods(kinds[first:last].tolist()):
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


def layer_borders(program: Program) -> list[int]:
    return sorted({at for stack in layer_stacks(program) for at in range(stack.start, stack.end + 1, stack.length)})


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
    nodes, stacks = [step.node for step in program.steps], layer_stacks(program)
    crossing, weights = _crossing(program, nodes), program.weight_like()
    applying = [
        at
        for at, node in enumerate(nodes)
        if node.has(Trait.PRODUCT | Trait.EXPERTS) and node.outputs[0] not in weights and weights & set(node.inputs)
    ]
    starts = {0, *(at for stack in stacks for at in range(stack.start, stack.end + 1, stack.length))}
    for first, last in zip(
        [0, *(each.end for each in stacks)], [*(each.start for each in stacks), len(nodes)], strict=True
    ):
        inside = [at for at in applying if first <= at < last]
        if not stacks or len(inside) > _MOST_PRODUCTS_AT_AN_END:
            starts |= {min(range(after, at, -1), key=crossing.__getitem__) for at, after in itertools.pairwise(inside)}
    # The backward pass starts in the last chunk.
    loss = next((at for at, node in enumerate(nodes) if program.outputs[0] in node.outputs), 0)
    # The experts' queues have no fixed length, so none crosses a cut.
    queued = list(itertools.accumulate(((node.op == "dispatch") - (node.op == "collect") for node in nodes), initial=0))
    kept = sorted(at for at in starts if at <= loss and queued[at] <= 0)
    opens = bool(stacks) and kept[1:2] == [stacks[0].start]
    return Blocks(kept, opens, closes=bool(stacks) and kept[-1] == stacks[-1].end)


def _crossing(program: Program, nodes: Sequence[Node]) -> list[int]:
    """For each step, the bytes that were computed before it and are read by it or later."""
    last_read = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    changes = [0] * (len(nodes) + 2)
    for index, node in enumerate(nodes):
        for name in node.outputs:
            changes[index + 1] += program.types[name].nbytes
            changes[last_read.get(name, index) + 1] -= program.types[name].nbytes
    return list(itertools.accumulate(changes))


def _likely_periods(kinds: list[int]) -> list[int]:
    """The distances between an op and its next few likes."""
    seen: dict[int, list[int]] = defaultdict(list)
    periods: set[int] = set()
    for index, kind in enumerate(kinds):
        periods.update(index - earlier for earlier in seen[kind][-4:])
        seen[kind].append(index)
    return sorted(period for period in periods if 2 * period <= len(kinds))


def _longest_true_run(flags: np.ndarray) -> tuple[int, int]:
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    longest = int(np.diff(breaks).argmax())
    return int(breaks[longest]), int(breaks[longest + 1] - breaks[longest] - 1)
