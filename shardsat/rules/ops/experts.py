"""A mixture of experts as one op: each token goes through the feed-forward blocks that its router chose.

A device applies the experts that it has, so splitting them leaves the result partial. No token is dropped, and shapes
do not depend on the routing. Only the time assumes something: that tokens spread evenly over the experts.
"""

from shardsat.base.errors import InputError, one_of
from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Indices, Outcome, Trait, backward_op, op
from shardsat.rules.ops.indexing import check_indices
from shardsat.sharding.tensor import TensorType, promote

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")

TOKENS, ROUTES, UP, DOWN = "... width", "... route", "expert half hidden width", "expert width hidden"
OPERANDS = f"{TOKENS}, {ROUTES}, {ROUTES}, {UP}, {DOWN}"
WHOLE = ("width", "route", "half")


def _forward_flops(choice: TensorType, up: TensorType, down: TensorType) -> int:
    return 2 * choice.elements * (up.elements + down.elements) // up.shape[0]


@op("experts", Trait.EXPERTS)
def experts(
    x: TensorType, choice: Indices, share: TensorType, up: TensorType, down: TensorType, *, activation: str = "silu"
) -> Outcome:
    """`up` has one half, or two: the gate's and then the one that it multiplies. `share` weighs each chosen expert."""
    one_of(activation, ACTIVATIONS, "activation")
    check_indices(choice, "choices")
    rule = bind(f"{OPERANDS} -> {TOKENS}", [each.shape for each in (x, choice, share, up, down)], whole=WHOLE)
    if up.shape[1] > 2 or not x.shape[:-1] == choice.shape[:-1] == share.shape[:-1]:
        raise InputError("give it one choice and one share for each token and route, and 1 or 2 halves in dim 1 of up.")
    return Outcome(rule, promote(x, up, down), _forward_flops(choice, up, down), index_range=up.shape[0])


@experts.differentiated_by
def _gradient(at: Backward) -> str:
    grads = at.emitter.emit_all("experts_grad", at.grad, *at.node.inputs, **at.node.attrs)
    return grads[max(0, at.position - 1)]


@backward_op("experts_grad", Trait.EXPERTS_GRADIENT)
def experts_grad(
    grad: TensorType,
    x: TensorType,
    choice: Indices,
    share: TensorType,
    up: TensorType,
    down: TensorType,
    *,
    activation: str,
) -> Outcome:
    shapes = [each.shape for each in (grad, x, choice, share, up, down)]
    rule = bind(f"{TOKENS}, {OPERANDS} -> {TOKENS}, {ROUTES}, {UP}, {DOWN}", shapes, whole=WHOLE, linear=[[0]])
    # The hidden values are computed again, not saved: how many of them a device has depends on the routing.
    again = 2 * choice.elements * up.elements // up.shape[0]
    flops = 2 * _forward_flops(choice, up, down) + again
    return Outcome(rule, (x.dtype, share.dtype, up.dtype, down.dtype), flops, index_range=up.shape[0])
