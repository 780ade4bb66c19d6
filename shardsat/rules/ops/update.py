"""The optimizer's step for one parameter."""

from shardsat.base.errors import one_of
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Outcome, backward_op
from shardsat.sharding.tensor import TensorType

_FLOPS_PER_ELEMENT = {"adam": 12, "sgd": 2, "none": 0}
OPTIMIZERS = tuple(_FLOPS_PER_ELEMENT)


@backward_op("update")
def update(grad: TensorType, *, optimizer: str, dtype: str, copies: int = 1, state: int = 0) -> Outcome:
    """From the gradient to the change of a weight of this dtype, in the state's layout. With `none` it just passes.

    If several stages of a pipeline hold `copies` of the weight, they first add up their gradients. `state` is in
    bytes for each element.
    """
    flops = _FLOPS_PER_ELEMENT[one_of(optimizer, OPTIMIZERS, "optimizer")] * grad.elements
    weight = TensorType.checked(grad.shape, dtype)
    traffic = (grad.item_bytes + 2 * state, weight.item_bytes) if flops else (0, 0)
    return Outcome(bind("... -> ...", [grad.shape]), weight.dtype, flops, traffic=traffic, peers=copies - 1)
