"""What the software changes in a training step: how it holds the logits, what it saves and fuses, and its buffers."""

import functools
from dataclasses import replace

from shardsat.cost.software import LOSS_CHUNKS, Loss, bucket_elements
from shardsat.graph.builder import make_node, unused_name
from shardsat.rules.ops.definition import Arithmetic, Signature, Trait
from shardsat.step.program import Logits, Program, Step

_ROUTE_BYTES = 40


def as_the_software_runs_it(program: Program, loss: Loss, buffer_bytes: int | None) -> None:
    software = program.software
    program.logits = _logits(program, is_chunked=loss == "chunked")
    if program.logits and program.logits.is_chunked:
        sizes = {name: program.types[name].item_bytes for name in program.logits.tensors}
        program.held_bytes |= {name: -(-size // LOSS_CHUNKS) for name, size in sizes.items()}
    if software.runs_modules:
        _as_modules_hold_them(program)
    if software.adds_up_in_products:
        _add_up_in_products(program)
    if software.weighs_inside_experts:
        program.saved_bytes |= {
            node.outputs[0]: 0 for node, phase, _ in program.steps if node.op == "collect" and phase == "forward"
        }
    if software.saves_narrow_inputs and program.narrowed:
        _save_narrow_inputs(program)
    if buffer_bytes is None and program.trained:
        gradients = [program.types[name] for name in program.trained]
        elements = bucket_elements(sum(each.elements for each in gradients))
        buffer_bytes = software.buckets * elements * max(each.item_bytes for each in gradients)
    if buffer_bytes:
        _set_aside(program, buffer_bytes)


def _add_up_in_products(program: Program) -> None:
    """The product's own kernel does it while it computes."""
    terms = set[str]()
    for index, step in enumerate(program.steps):
        node = step.node
        if node.has(Trait.PRODUCT) or (node.signature.is_view and node.inputs[0] in terms):
            terms.update(node.outputs)
        elif node.op == "accumulate" and node.inputs[0] in terms:
            program.steps[index] = step._replace(node=node._replace(signature=_for_free(node.signature)))


@functools.lru_cache(maxsize=4096)
def _for_free(signature: Signature) -> Signature:
    return replace(signature, flops=0, traffic=(0,) * len(signature.traffic), launches=0)


def _save_narrow_inputs(program: Program) -> None:
    """One byte an element, beside the tensor itself if something else reads that."""
    bases, narrow, wide = dict[str, str](), set[str](), set[str]()
    for node, phase, _ in program.steps:
        if phase == "backward" and node.signature.is_view:
            bases[node.outputs[0]] = bases.get(node.inputs[0], node.inputs[0])
        elif phase == "backward":
            (narrow if node.signature.arithmetic >= Arithmetic.FP8 else wide).update(
                bases.get(each, each) for each in node.inputs
            )
    for name in sorted(narrow - program.weight_like()):
        program.saved_bytes[name] = 1 + program.types[name].item_bytes * (name in wide)


def _as_modules_hold_them(program: Program) -> None:
    """A loss's gradient is broadcast by its strides. Experts keep their results twice, and the order of the routes."""
    views = program.views()
    for node, phase, _ in program.steps:
        result = node.outputs[0]
        if node.op == "expand" and program.logits and result in program.logits.tensors:
            program.unwritten.add(result)
        elif node.op == "collect" and (phase == "forward" or result in program.remade):
            program.held_bytes[result] = 2 * program.types[result].item_bytes
            choice = node.inputs[1]
            while choice in views:
                choice = views[choice].node.inputs[0]
            program.held_bytes[choice] = _ROUTE_BYTES


def _logits(program: Program, is_chunked: bool) -> Logits | None:
    """Of the last cross entropy, from the product that makes them on."""
    losses = [node for node in program.graph.nodes if node.op == "cross_entropy_with_softmax"]
    elements = losses and losses[-1].signature.operands[0].elements
    products = (step for step in reversed(program.steps) if step.phase == "forward" and step.node.has(Trait.PRODUCT))
    if (head := next(products, None)) is None or head.node.signature.results[0].elements != elements:
        return None
    after = [step for step in program.steps if step.origin >= head.origin and step.phase != "update"]
    made = {name for step in after if step.origin > head.origin for name in step.node.outputs} | {*head.node.outputs}
    tensors = {name for name in made - program.stored() if program.types[name].elements == elements}
    return Logits(tensors - set(program.outputs), head.origin, is_chunked)


def _set_aside(program: Program, size: int) -> None:
    """Memory goes with tensors, so the buffers get one of a single element, which no plan can split."""
    name = unused_name("buffers", program.types)
    node = make_node(program.types, "full", (), {"shape": (), "value": 0, "dtype": "f32"}, (name,))
    program.types[name], program.buffers[name] = node.signature.results[0], size
    program.steps.insert(sum(step.phase != "update" for step in program.steps), Step(node, "backward", 0))
