"""The optimizer's step for one parameter."""

from shardsat.errors import one_of
from shardsat.graph.ops.definition import Outcome, backward_op
from shardsat.rules.notation import bind
from shardsat.tensor import TensorType

_FLOPS_PER_ELEMENT = {"adam": 12, "sgd": 2, "none": 0}
OPTIMIZERS = tuple(_FLOPS_PER_ELEMENT)


def state_bytes(optimizer: str, parameter: TensorType) -> int:
    """Per element. Adam keeps two moments of 32 bits or more, and a 32-bit master copy of a narrower weight."""
    if optimizer != "adam":
        return 0
    return 12 if parameter.item_bytes < 4 else 2 * parameter.item_bytes


@backward_op("update")
def update(grad: TensorType, *, optimizer: str) -> Outcome:
    """From the gradient to the weight's change, in the state's layout. With `none` the gradient just passes."""
    flops = _FLOPS_PER_ELEMENT[one_of(optimizer, OPTIMIZERS, "optimizer")] * grad.elements
    read_and_written = 2 * state_bytes(optimizer, grad)
    traffic = (grad.item_bytes + read_and_written, grad.item_bytes) if flops else (0, 0)
    return Outcome(bind("... -> ...", [grad.shape]), grad.dtype, flops, traffic=traffic)
