"""The optimizer's step for one parameter."""

from shardsat.base.errors import one_of
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Outcome, Workspace, backward_op
from shardsat.sharding.tensor import TensorType

_FLOPS_PER_ELEMENT = {"adam": 12, "adam8bit": 12, "adafactor": 12, "muon": 4, "sgd": 2, "none": 0}
OPTIMIZERS = tuple(_FLOPS_PER_ELEMENT)
# Neither has a fused kernel. Adafactor makes 32-bit copies of the gradient, the weight, the scales and the change.
_WORKSPACES = {"adafactor": Workspace(16), "muon": Workspace(12, whole_dims=2)}
_NEWTON_SCHULZ_STEPS = 5


@backward_op("update")
def update(grad: TensorType, *, optimizer: str, dtype: str, copies: int = 1, state: int = 0) -> Outcome:
    """From the gradient to the change of a weight of this dtype, in the state's layout. With `none` it just passes.

    If several stages of a pipeline hold `copies` of the weight, they first add up their gradients. `state` is in
    bytes for each element.
    """
    flops = _FLOPS_PER_ELEMENT[one_of(optimizer, OPTIMIZERS, "optimizer")] * grad.elements
    if optimizer == "muon" and grad.rank > 1:  # Each step has two products of the matrix's size, and a square one.
        short, long = sorted(grad.shape[-2:])
        flops += _NEWTON_SCHULZ_STEPS * grad.elements // long * (4 * short * long + 2 * short**2)
    weight, workspace = TensorType.checked(grad.shape, dtype), _WORKSPACES.get(optimizer)
    read = grad.item_bytes + 2 * (state + (workspace.item_bytes if workspace else 0))
    traffic = (read, weight.item_bytes) if flops else (0, 0)
    rule = bind("... -> ...", [grad.shape])
    return Outcome(rule, weight.dtype, flops, traffic=traffic, peers=copies - 1, workspace=workspace)
