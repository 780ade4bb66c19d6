"""Finding a model's layers from its structure alone: stretches of the forward pass that repeat."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.rules.ops.definition import Node
from shardsat.step.program import Program

# A shorter repeat is part of a layer, like the projections of keys and values.
_LEAST_SHARE = 0.1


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


def block_starts(program: Program) -> list[int]:
    """The forward steps at which a block starts: each layer, and what lies before, between and after them."""
    nodes = [step.node for step in program.steps if step.phase == "forward"]
    stacks, crossing = layer_stacks(program), _crossing(program, nodes)
    starts = {0, *(at for stack in stacks for at in range(stack.start, stack.end + 1, stack.length))}
    if not stacks:  # With no layers, about the root of the number of steps is best for memory.
        stride = math.isqrt(len(nodes)) + 1
        starts |= {
            min(range(at, at + stride), key=crossing.__getitem__) for at in range(1, len(nodes) - stride, stride)
        }
    return sorted(starts - {len(nodes)})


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
