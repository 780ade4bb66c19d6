"""A pass as the kernels that its price assumes.

An op whose results are never written does nothing at its own place. Whatever reads them computes them for itself, so
its operands live until then, as the memory formula has it.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardsat.runtime.instructions import Compute, Instruction, Transfer

# A tensor this many times smaller than a kernel's largest costs next to nothing to hold until that kernel ends.
_SMALL = 8


@dataclass(eq=False)
class Group(Compute):
    """Ops that run as one kernel. `step`, `node` and `layouts` are those of the last."""

    ops: tuple[Compute, ...] = ()


def grouped(
    instructions: Sequence[Instruction], kept: Collection[int], fuses: Callable[[Compute], bool]
) -> list[Instruction]:
    """The ops that `fuses` accepts come in groups. The moves into the `kept` registers all stay."""
    freed = {register for each in instructions for register in each.frees}
    moving = _without_idle_moves(instructions, freed.difference(kept))
    found = _with_statistics(list(_at_their_readers(moving, freed, fuses)))
    dead = set(freed)
    for each in reversed(found):
        if isinstance(each, Group):
            each.writes = tuple(register for register in each.writes if register not in dead) or each.writes
        each.frees = tuple(dead.intersection(each.reads + each.writes))
        dead.difference_update(each.reads)
        dead.update(freed.intersection(each.writes))
    return found


def _without_idle_moves(instructions: Iterable[Instruction], passing: set[int]) -> Iterator[Instruction]:
    """Most moves leave their tensor where it is. What reads such a move's target reads its source instead."""
    same: dict[int, int] = {}
    for each in instructions:
        reads = tuple(same.get(register, register) for register in each.reads)
        if isinstance(each, Transfer) and (not each.hops or len(reads) > 1) and each.writes[0] in passing:
            same[each.writes[0]] = reads[-1]
        else:
            yield dataclasses.replace(each, reads=reads)


def _at_their_readers(
    instructions: Iterable[Instruction], freed: set[int], fuses: Callable[[Compute], bool]
) -> Iterator[Instruction]:
    waiting: dict[int, list[Compute]] = {}
    """For each unwritten register, the ops that make it from written ones."""
    for each in instructions:
        unwritten = [register for register in dict.fromkeys(each.reads) if register in waiting]
        makers = _in_order(op for register in unwritten for op in waiting[register])
        if isinstance(each, Compute) and fuses(each) and (makers or not each.node.signature.is_view):
            inside = [
                at for at, is_inside in zip(each.writes, each.unwritten, strict=True) if is_inside and at in freed
            ]
            waiting |= {register: [*makers, each] for register in inside}
            if written := [register for register in each.writes if register not in inside]:
                yield _group([*makers, each], written)
        else:
            if unwritten:  # To be moved, a tensor is written after all.
                yield _group(makers, unwritten)
            yield each


def _with_statistics(instructions: list[Instruction]) -> list[Instruction]:
    """A group takes in those just before it that make its statistics, such as a mean, to save their launches."""
    elements: dict[int, int] = {}
    for op in (op for each in instructions if isinstance(each, Group) for op in each.ops):
        tensors = op.node.signature.operands + op.node.signature.results
        elements.update(zip(op.reads + op.writes, (each.elements for each in tensors), strict=True))

    def serves(earlier: Group, group: Group) -> bool:
        largest = max(elements[register] for op in group.ops for register in op.reads + op.writes)
        held_longer = {*earlier.writes, *set(earlier.reads).difference(group.reads)}
        is_read = not set(earlier.writes).isdisjoint(at for op in group.ops for at in op.reads)
        return is_read and all(_SMALL * elements[register] <= largest for register in held_longer)

    found: list[Instruction] = []
    for each in instructions:
        while found and isinstance(each, Group) and isinstance(last := found[-1], Group) and serves(last, each):
            each = _group(_in_order(last.ops + each.ops), found.pop().writes + each.writes)
        found.append(each)
    return found


def _in_order(ops: Iterable[Compute]) -> list[Compute]:
    return sorted(set(ops), key=lambda op: op.step)


def _group(ops: Sequence[Compute], writes: Iterable[int]) -> Group:
    made, last = {register for op in ops for register in op.writes}, ops[-1]
    reads = dict.fromkeys(register for op in ops for register in op.reads if register not in made)
    return Group(last.step, last.node, last.layouts, tuple(reads), tuple(writes), ops=tuple(ops))
