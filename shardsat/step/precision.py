"""Running a step's products in another format than their tensors have. Only their prices change."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from shardsat.base.errors import InputError
from shardsat.cost.precision import NARROW, Precision
from shardsat.rules.ops.definition import LINEAR, Arithmetic, Signature, Trait
from shardsat.step.layers import layer_spans
from shardsat.step.program import Program
from shardsat.step.weights import routing


def weights_to_narrow(forward: Program, precision: Precision | None) -> set[str]:
    """Those of the linear layers inside the model's layers, but for the routers'."""
    if precision not in NARROW:
        if precision == "bf16" and not any(forward.types[name].dtype == "bf16" for name in forward.graph.parameters):
            raise InputError("--precision bf16 needs a model in that dtype. Use --dtype bf16.")
        return set()
    routers, inside = routing(forward), {at for span in layer_spans(forward) for at in span}
    found = {
        weight
        for at, weights in _products_with(forward, forward.graph.parameters).items()
        for node in [forward.steps[at].node]
        if at in inside and not node.has(Trait.CONVOLVES) and node.outputs[0] not in routers
        for weight in weights
    }
    if not found:
        raise InputError(
            f"--precision {precision} is for the linear layers inside a model's repeated layers, and this model has "
            "none. Leave it out."
        )
    return found


def set_precision(program: Program, precision: Precision | None, weights: set[str]) -> None:
    """A narrow format is for the products with these weights, and for their gradients. TF32 is for all 32-bit ones."""
    if precision in (None, "bf16"):
        return
    arithmetic = Arithmetic[str(precision).upper().replace("-", "_")]
    origins = {program.steps[at].origin for at in _products_with(program, weights)}
    for index, step in enumerate(program.steps):
        node, _, origin = step
        is_wide = node.signature.arithmetic is Arithmetic.F32 and node.signature.results[0].dtype == "f32"
        if is_wide if precision == "tf32" else origin in origins and node.has(LINEAR):
            program.steps[index] = step._replace(node=node._replace(signature=_in(node.signature, arithmetic)))
    program.narrowed = weights


def _products_with(program: Program, weights: Iterable[str]) -> dict[int, list[str]]:
    """By forward step, those of the weights that it multiplies by, also through a view, a cast or a piece of one."""
    sources, found = {name: name for name in weights}, {}
    for at, (node, phase, _) in enumerate(program.steps):
        read = [sources[name] for name in node.inputs if name in sources]
        if read and node.inputs[0] in sources and (node.signature.is_view or node.has(Trait.REARRANGES)):
            sources |= dict.fromkeys(node.outputs, read[0])
        elif read and phase == "forward" and node.has(LINEAR):
            found[at] = read
    return found


@functools.lru_cache(maxsize=4096)
def _in(signature: Signature, arithmetic: Arithmetic) -> Signature:
    """Quantising is one more kernel."""
    return replace(signature, arithmetic=arithmetic, launches=signature.launches + (arithmetic is not Arithmetic.TF32))
