"""What the backward pass makes again instead of saving: views, what no kernel wrote, and what is asked for.

Under `auto` every op that `block` would run again gets a twin, and the backward pass reads `either` the twin's result
or the saved tensor. The twins, and what only they read, may all be absent.
"""

import bisect
from collections.abc import Container, Sequence
from typing import Any, assert_never

from shardsat.cost.software import Recompute
from shardsat.rules.ops.definition import Trait
from shardsat.step.experts import queue_sources
from shardsat.step.layers import block_starts
from shardsat.step.program import Program, Writer

_Copy = tuple[str, str | None]
"""A forward tensor in the backward pass, and the kernel that it is for.

A kernel that runs again computes its unwritten values for itself, so it costs the same whatever else runs again.
"""


class Remaker:
    """Only the tensor under a view is saved: its memory then counts once, and in the layout that it really has."""

    def __init__(self, program: Program, recompute: Recompute, unwritten: set[str]) -> None:
        self._program = program
        self._views = program.views()
        self._chooses = recompute == "auto"
        # Like an unwritten tensor, an expanded weight is never saved, and each kernel that needs it makes its own.
        self._asked, self._unwritten = made_again(program, recompute, unwritten | program.expanded())
        wanted = self._asked | self._unwritten
        self._makers = self._views | {
            name: step for step in program.steps for name in step.node.outputs if name in wanted
        }
        self._bases: dict[str, str] = {}
        for name, step in self._views.items():
            self._bases[name] = self._bases.get(step.node.inputs[0], step.node.inputs[0])
        self._remade: dict[_Copy, str] = {}

    def readable(self, names: tuple[str, ...], reader: Writer) -> Sequence[str]:
        """Each tensor, or its second making."""
        makers, remade = self._makers, self._remade
        pending: list[_Copy] = [(name, None) for name in reversed(names) if name in makers]
        if not pending:
            return names
        while pending:
            if pending[-1] in remade:
                pending.pop()
                continue
            inputs = self._inputs(*pending[-1])
            if missing := [each for each in inputs if each[0] in makers and each not in remade]:
                pending += missing[::-1]
            else:
                self._remake(*pending.pop(), [remade.get(each, each[0]) for each in inputs], reader)
        # Making one result of an op again makes them all, so each is looked up only now.
        return [remade.get((name, None), name) for name in names]

    def _inputs(self, name: str, kernel: str | None) -> list[_Copy]:
        node = self._makers[name].node
        kernel = node.outputs[0] if name in self._asked else kernel
        return [(each, kernel if self._bases.get(each, each) in self._unwritten else None) for each in node.inputs]

    def _remake(self, name: str, kernel: str | None, inputs: list[str], reader: Writer) -> None:
        program, (node, _, origin) = self._program, self._makers[name]
        base = self._bases.get(name, name)
        is_remade = base in self._makers
        if node.signature.is_view and (not is_remade or (self._chooses and base in self._asked)):
            program.saved_views.add(name)
        writer = Writer(program, "backward", origin, f"{node.outputs[0]}:again") if is_remade else reader
        again = Writer.emit_all(writer, node.op, *inputs, **node.attrs)
        if is_remade:
            program.remade.update(zip(again, node.outputs, strict=True))
        if name in self._asked:
            program.rewritten.update(again)
        if self._chooses:
            program.optional.update(again)
            if name in self._asked:
                again = tuple(writer.emit("either", *pair) for pair in zip(node.outputs, again, strict=True))
                program.optional.update(again)
                program.remade.update(zip(again, node.outputs, strict=True))
        for own, new in zip(node.outputs, again, strict=True):
            self._remade[own, kernel] = new


class BackwardWriter(Writer):
    def __init__(self, program: Program, origin: int, stem: str, remaker: Remaker) -> None:
        super().__init__(program, "backward", origin, stem)
        self._remaker = remaker

    def emit_all(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> tuple[str, ...]:
        return super().emit_all(op, *self._remaker.readable(inputs, self), name=name, **attrs)


def made_again(program: Program, recompute: Recompute, unwritten: set[str]) -> tuple[set[str], set[str]]:
    """The tensors that are made again although they were written, and the unwritten ones that are."""
    if recompute == "none":
        return set(), unwritten
    # What a block hands on is always saved, or making one block again would need all those before it.
    inside, handed_on = _blocks(program)
    unwritten = unwritten - handed_on
    inside = inside if program.recomputable is None else inside & program.recomputable
    match recompute:
        case "block" | "auto":
            return _results_of_whole_kernels(program, inside, unwritten) - handed_on, unwritten
        case "cheap" | "selective":
            cheap = inside & cheap_results(program, with_attention=recompute == "selective")
            if program.software.recomputes_modules:
                cheap &= queue_sources(program.graph).keys() | (_scores(program) if recompute == "selective" else set())
            return _results_of_whole_kernels(program, cheap, unwritten) - handed_on, unwritten
        case _:
            assert_never(recompute)


def _results_of_whole_kernels(program: Program, among: set[str], unwritten: set[str]) -> set[str]:
    return {
        name
        for node, phase, _ in program.steps
        if phase == "forward" and not node.signature.is_view and not node.has(Trait.SENDS)
        if unwritten.isdisjoint(node.outputs)
        for name in among.intersection(node.outputs)
    }


def cheap_results(program: Program, with_attention: bool) -> set[str]:
    """Where attention is spelled out, its core is the products that have no weight."""
    weights = program.weight_like()
    return {
        name
        for node, _, _ in program.steps
        for is_attention in [node.has(Trait.ATTENTION) or (node.has(Trait.PRODUCT) and weights.isdisjoint(node.inputs))]
        if node.has(Trait.FUSES) or (with_attention and is_attention)
        for name in node.outputs
    }


def _scores(program: Program) -> set[str]:
    """Where attention is spelled out: all that lies between its two products."""
    activations, found = program.needing_gradients() - program.weight_like(), set[str]()
    for node, _, _ in program.steps:
        follows = not found.isdisjoint(node.inputs)
        if (activations.issuperset(node.inputs) and not follows) if node.has(Trait.PRODUCT) else follows:
            found.update(node.outputs)
    return found


def _blocks(program: Program) -> tuple[set[str], set[str]]:
    """The tensors of all blocks but the last, whose backward pass comes at once; and those that a later block reads."""
    starts, steps = block_starts(program), program.steps
    block_of = {name: bisect.bisect(starts, index) for index, step in enumerate(steps) for name in step.node.outputs}
    kept = set(program.outputs)
    for step in reversed(steps):
        outputs, inputs = step.node.outputs, step.node.inputs
        is_kept_view = step.node.signature.is_view and outputs[0] in kept
        kept.update(name for name in inputs if is_kept_view or block_of.get(name) != block_of[outputs[0]])
    return {name for name, block in block_of.items() if block < len(starts)}, kept


def unrun_steps(program: Program, remade: Container[str]) -> set[int]:
    """The steps that need not run if, of the tensors that may be made again, just these are."""
    unrun, read = set(), set[str]()
    for index, (node, _, _) in reversed(list(enumerate(program.steps))):
        if node.outputs[0] in program.optional and read.isdisjoint(node.outputs):
            unrun.add(index)
        else:
            read.update([node.inputs[node.inputs[0] in remade]] if node.has(Trait.CHOOSES) else node.inputs)
    return unrun
