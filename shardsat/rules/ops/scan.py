"""The selective scan of state-space layers, as one kernel that never stores its states."""

from shardsat.rules.notation import bind
from shardsat.rules.ops.definition import Backward, Outcome, backward_op, op
from shardsat.sharding.tensor import TensorType, floating, promote

_TOKENS = "batch time channel"
_OPERANDS = f"{_TOKENS}, {_TOKENS}, channel state, batch time state, batch time state"
# For each state and step: the decay's product and exponential, two products and a sum to update, and two to read out.
_FLOPS = 7


@op("selective_scan")
def selective_scan(x: TensorType, step: TensorType, rate: TensorType, write: TensorType, read: TensorType) -> Outcome:
    """h[t] = exp(step[t] rate) h[t - 1] + step[t] x[t] write[t], and the result at t is h[t] . read[t]."""
    operands = (x, step, rate, write, read)
    rule = bind(f"{_OPERANDS} -> {_TOKENS}", [each.shape for each in operands], whole=["time"], linear=[[0], [3], [4]])
    return Outcome(rule, floating(promote(x, step)), _FLOPS * rule.volume)


@selective_scan.differentiated_by
def _of_scan(at: Backward) -> str:
    return at.emitter.emit_all("selective_scan_grad", at.grad, *at.node.inputs)[at.position]


@backward_op("selective_scan_grad")
def selective_scan_grad(grad: TensorType, *operands: TensorType) -> Outcome:
    """It computes the states again, and scans back through them."""
    shapes = [each.shape for each in (grad, *operands)]
    rule = bind(f"{_TOKENS}, {_OPERANDS} -> {_OPERANDS}", shapes, whole=["time"], linear=[[0]])
    return Outcome(rule, tuple(floating(each.dtype) for each in operands), 3 * _FLOPS * rule.volume)
