"""Splitting the backward pass in two halves, so that a schedule can put off the weights' gradients."""

from collections import defaultdict

from shardsat.rules.ops.definition import Trait
from shardsat.step.program import Program
from shardsat.step.wiring import BACKWARD, Wiring


def weight_gradients(program: Program) -> set[str]:
    """The products that make nothing else, what becomes of their results, and the views that only they read.

    The gradients of norms and biases are cheap, and share kernels with the input's. So they are not among them.
    """
    nodes, gradients = [node for node, phase, _ in program.steps if phase == "backward"], program.gradient_like()
    readers, can_wait, found = defaultdict[str, set[str]](set), set[str](), set[str]()
    for node in reversed(nodes):
        if all(name in gradients and readers[name] <= can_wait for name in node.outputs):
            can_wait.update(node.outputs)
        for name in node.inputs:
            readers[name].add(node.outputs[0])
    for node in nodes:
        if node.outputs[0] in can_wait and (
            node.has(Trait.PRODUCT | Trait.CONVOLVES) or found.intersection(node.inputs)
        ):
            found.update(node.outputs)
    for node in reversed(nodes):
        is_plain_view = (
            node.signature.is_view and not node.has(Trait.CHOOSES) and node.outputs[0] not in program.outputs
        )
        if is_plain_view and (own := readers[node.outputs[0]]) and own <= found:
            found.update(node.outputs)
    return found


def split_backward(program: Program) -> None:
    """The second halves go to the end of the backward pass. The first chunk sends nothing back, so all of it waits."""
    wiring = Wiring(program)
    in_the_first = (wiring.origin < program.chunk_starts[1]) & (wiring.phase == BACKWARD)
    waits = in_the_first | wiring.making(weight_gradients(program))
    program.deferred = {
        name for step, own in zip(program.steps, waits, strict=True) if own for name in step.node.outputs
    }
    program.steps = [program.steps[at] for at in (2 * wiring.phase + waits).argsort(kind="stable").tolist()]
