"""What the backward pass makes again instead of saving: views, what no kernel wrote, and what is asked for."""

import bisect
from typing import Any, assert_never

from shardsat.rules.ops.definition import Trait
from shardsat.step.layers import block_starts
from shardsat.step.program import Program, Recompute, Step, Writer


class Remaker:
    """Only the tensor under a view is saved: its memory then counts once, and in the layout that it really has."""

    def __init__(self, program: Program, recompute: Recompute, unwritten: set[str]) -> None:
        self._program = program
        self._views = program.views()
        wanted = _made_again(program, recompute, unwritten, self._views)
        self._makers = self._views | {
            name: step for step in program.steps for name in step.node.outputs if name in wanted
        }
        self._remade: dict[str, str] = {}

    def readable(self, name: str, reader: Writer) -> str:
        """The tensor, or its second making."""
        pending = [name]
        while pending:
            if (step := self._makers.get(pending[-1])) is None or pending[-1] in self._remade:
                pending.pop()
            elif missing := [each for each in step.node.inputs if each in self._makers and each not in self._remade]:
                pending += missing[::-1]
            else:
                self._remake(step, reader)
        return self._remade.get(name, name)

    def _remake(self, step: Step, reader: Writer) -> None:
        node, base = step.node, step.node.outputs[0]
        while base in self._views:
            base = self._views[base].node.inputs[0]
        if base not in self._makers:
            self._program.saved_views.add(node.outputs[0])
        writer = (
            reader
            if base not in self._makers
            else Writer(self._program, "backward", step.origin, f"{node.outputs[0]}:again")
        )
        inputs = [self._remade.get(name, name) for name in node.inputs]
        again = Writer.emit_all(writer, node.op, *inputs, **node.attrs)
        self._remade.update(zip(node.outputs, again, strict=True))
        if base in self._makers:
            self._program.remade.update(zip(node.outputs, again, strict=True))


class BackwardWriter(Writer):
    def __init__(self, program: Program, origin: int, stem: str, remaker: Remaker) -> None:
        super().__init__(program, "backward", origin, stem)
        self._remaker = remaker

    def emit_all(self, op: str, *inputs: str, name: str | None = None, **attrs: Any) -> tuple[str, ...]:
        return super().emit_all(op, *(self._remaker.readable(each, self) for each in inputs), name=name, **attrs)


def _made_again(program: Program, recompute: Recompute, unwritten: set[str], views: dict[str, Step]) -> set[str]:
    if recompute == "none":
        return unwritten
    # What a block hands on is always saved, or making one block again would need all those before it.
    inside, handed_on = _blocks(program, views)
    match recompute:
        case "block":
            return (unwritten | inside) - handed_on
        case "selective":
            return (unwritten | (inside & _attention_and_cheap_results(program))) - handed_on
        case _:
            assert_never(recompute)


def _attention_and_cheap_results(program: Program) -> set[str]:
    """Where attention is spelled out, its core is the products that have no weight."""
    weights = program.weight_like()
    return {
        name
        for node, _, _ in program.steps
        if node.has(Trait.FUSES | Trait.ATTENTION) or (node.has(Trait.PRODUCT) and weights.isdisjoint(node.inputs))
        for name in node.outputs
    }


def _blocks(program: Program, views: dict[str, Step]) -> tuple[set[str], set[str]]:
    """The tensors of all blocks but the last, whose backward pass comes at once; and those that a later block reads."""
    starts, steps = block_starts(program), program.steps
    block_of = {name: bisect.bisect(starts, index) for index, step in enumerate(steps) for name in step.node.outputs}
    kept = set(program.outputs)
    for step in reversed(steps):
        outputs, inputs = step.node.outputs, step.node.inputs
        is_kept_view = outputs[0] in views and outputs[0] in kept
        kept.update(name for name in inputs if is_kept_view or block_of.get(name) != block_of[outputs[0]])
    return {name for name, block in block_of.items() if block < len(starts)}, kept
