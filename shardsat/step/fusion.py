"""Running chains of cheap ops as one kernel, as a compiler does.

A cheap op whose results only other cheap ops read, soon after, joins their kernels, each of which computes it for
itself. Any other cheap op is the root of a kernel. A kernel reads each of its inputs once, and writes only what
something else needs. No kernel spans two layers, which compilers take one at a time.
"""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import NONE, borders_of, ints, kinds_of, kinds_of_stretches, pass_on, picked, spans
from shardsat.base.jit import Flags, Ints
from shardsat.rules.ops.definition import Node, Signature, Trait
from shardsat.step.program import Program, Step
from shardsat.step.wiring import Wiring

# A kernel's inputs stay alive until its root runs. So it reaches back over no more than this many costly ops.
_REACH = 2
# A result this many times smaller than its kernel's largest tensor is a statistic, and is cheaper to keep than to redo.
_STATISTIC = 8


class _CheapOp(NamedTuple):
    """Tensors go by their numbers, and a view by that of the tensor under it."""

    inputs: list[int]
    outputs: list[int]
    may_join: bool
    """Whether only cheap ops of its own block read its results in its pass."""
    costly_before: int


class Kernels:
    """Which ops share a kernel, and which tensors are therefore never written.

    Kernels stay within one block and pass, so those whose cheap ops are equal, and equally wired, are fused once.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._wiring = wiring = Wiring(program)
        self._is_view = wiring.where(lambda node: node.signature.is_view)
        self._base = self._bases()
        self._is_cheap = wiring.having(Trait.FUSES)
        self._part = kinds_of(np.searchsorted(program.borders, wiring.origin, side="right"), wiring.phase).of
        self._may_join, self._is_private = self._look_at_readers()
        types, type_of = wiring.types
        self._elements = ints(each.elements for each in types)[type_of]
        self._steps = steps = np.flatnonzero(self._is_cheap)[np.argsort(self._part[self._is_cheap], kind="stable")]
        """The cheap ones, part by part."""
        self._signatures, self._chosen, is_unwritten = self._fuse_parts()
        """The distinct ones, and that of each of those steps."""
        self._is_unwritten = np.zeros(len(wiring.names), dtype=np.bool_)
        self._is_unwritten[wiring.results.tensor[wiring.results.of(steps)]] = is_unwritten
        self.unwritten = set(picked(wiring.names, np.flatnonzero(self._is_unwritten)))

    def apply(self) -> None:
        """Give each cheap op of the program the traffic and the launches that it adds to its kernels."""
        steps = self._program.steps
        for index, signature in zip(self._steps.tolist(), picked(self._signatures, self._chosen), strict=True):
            (op, inputs, outputs, attrs, _), phase, origin = steps[index]
            steps[index] = Step(Node(op, inputs, outputs, attrs, signature), phase, origin)
        self._program.unwritten = set(picked(self._wiring.names, np.flatnonzero(self._is_unwritten[self._base])))

    def _bases(self) -> Ints:
        """By tensor: itself, or for a view the tensor under it."""
        under, views = (
            ends.tensor[ends.firsts[self._is_view]] for ends in (self._wiring.operands, self._wiring.results)
        )
        base = np.arange(len(self._wiring.names))
        base[views] = NONE
        pass_on(base, under, views)
        return base

    def _look_at_readers(self) -> tuple[Flags, Flags]:
        """By step, whether it may join its readers; and by tensor, whether it is needed in its own pass alone."""
        wiring, program = self._wiring, self._program
        reads = ~self._is_view[wiring.operands.step]
        read, reader = self._base[wiring.operands.tensor[reads]], wiring.operands.step[reads]
        is_made = wiring.maker[read] != NONE
        read, reader, maker = read[is_made], reader[is_made], wiring.maker[read[is_made]]
        in_pass = wiring.phase[reader] == wiring.phase[maker]
        may_join, is_private = np.zeros(len(wiring.phase), dtype=np.bool_), np.zeros(len(wiring.names), dtype=np.bool_)
        may_join[maker[in_pass]] = True
        may_join[maker[in_pass & ~(self._is_cheap[reader] & (self._part[reader] == self._part[maker]))]] = False
        is_private[read] = True
        is_private[read[~in_pass]] = is_private[self._base[wiring.tensors([*program.outputs, *program.trained])]] = (
            False
        )
        return may_join & ~wiring.making(program.rewritten), is_private

    def _fuse_parts(self) -> tuple[list[Signature], Ints, Flags]:
        """Also returns, for each result of the cheap steps, whether it is unwritten."""
        wiring, steps, (operands, results) = self._wiring, self._steps, (self._wiring.operands, self._wiring.results)
        part = kinds_of(self._part[steps]).of
        borders = borders_of(np.bincount(part))
        # Ops that run again do not count, so the gradients' kernels are the same whatever is recomputed.
        costly = np.cumsum(~(self._is_view | self._is_cheap | wiring.making(self._program.remade)), dtype=np.int64)[
            steps
        ]
        costly -= costly[borders[part]]
        counts = [np.diff(ends.borders)[steps] for ends in (operands, results)]
        read, made = (ends.tensor[ends.of(steps)] for ends in (operands, results))
        reading, making = map(borders_of, counts)
        # A tensor is known by where its part first touches it.
        owners = np.append(np.repeat(part, counts[0]), np.repeat(part, counts[1]))
        firsts, tensors = kinds_of(owners, self._base[np.append(read, made)])
        is_result = firsts[tensors] >= len(read)
        places = firsts[tensors] - np.where(is_result, len(read) + making[borders[owners]], reading[borders[owners]])
        ends = kinds_of(
            places, is_result, *(each[np.append(read, made)] for each in (self._elements, self._is_private))
        ).of
        examples, kinds = kinds_of(
            kinds_of_stretches(borders, kinds_of(wiring.form[steps], self._may_join[steps], costly).of).of,
            kinds_of_stretches(reading[borders], ends[: len(read)]).of,
            kinds_of_stretches(making[borders], ends[len(read) :]).of,
        )
        signatures, unwritten = list[Signature](), list[bool]()
        for example in examples.tolist():
            own = range(borders[example], borders[example + 1])
            self._fuse_part(steps[own].tolist(), costly[own].tolist(), signatures, unwritten)
        of_steps, of_results = (
            spans(borders_of(lengths[examples])[kinds], lengths)
            for lengths in (np.diff(borders), np.diff(making[borders]))
        )
        return signatures, of_steps, np.array(unwritten, dtype=np.bool_)[of_results]

    def _fuse_part(
        self, steps: list[int], costly: list[int], signatures: list[Signature], unwritten: list[bool]
    ) -> None:
        """Appends to the two lists, by step and by result."""
        nodes, numbers = [self._program.steps[step].node for step in steps], self._wiring.numbers
        ops = [
            _CheapOp(
                [self._base.item(numbers[name]) for name in node.inputs],
                [numbers[name] for name in node.outputs],
                self._may_join.item(step),
                count,
            )
            for node, step, count in zip(nodes, steps, costly, strict=True)
        ]
        roots, largest = _roots(ops), defaultdict[int, int](int)
        for node, own in zip(nodes, roots, strict=True):
            elements = max(self._elements.item(numbers[name]) for name in node.inputs + node.outputs)
            largest.update((root, max(largest[root], elements)) for root in own)
        inside, read_by = set[int](), defaultdict[int, set[int]](set)
        for index, (node, op, own) in enumerate(zip(nodes, ops, roots, strict=True)):
            times, most = [], max(largest[root] for root in own)
            for tensor in op.inputs:
                times.append(0 if tensor in inside else len(own - read_by[tensor]))
                read_by[tensor] |= own
            for tensor in op.outputs:
                if index not in own and self._is_private[tensor] and _STATISTIC * self._elements.item(tensor) > most:
                    inside.add(tensor)
                unwritten.append(tensor in inside)
                times.append(tensor not in inside)
                read_by[tensor] |= own
            signatures.append(_inside_kernels(node.signature, tuple(times), launches=int(index in own)))


def _roots(ops: list[_CheapOp]) -> list[set[int]]:
    """For each op, the roots of the kernels that compute it."""
    found, of_readers = list[set[int]](), defaultdict[int, set[int]](set)
    for index, op in reversed(list(enumerate(ops))):
        roots = set[int]().union(*(of_readers[tensor] for tensor in op.outputs))
        joins = op.may_join and ops[max(roots)].costly_before - op.costly_before <= _REACH
        found.append(roots if joins else {index})
        for tensor in op.inputs:
            of_readers[tensor] |= found[-1]
    return found[::-1]


def fuse(program: Program) -> None:
    Kernels(program).apply()


@functools.lru_cache(maxsize=4096)
def _inside_kernels(signature: Signature, times: tuple[int, ...], launches: int) -> Signature:
    traffic = tuple(size * count for size, count in zip(signature.traffic, times, strict=True))
    return replace(signature, traffic=traffic, launches=launches)
