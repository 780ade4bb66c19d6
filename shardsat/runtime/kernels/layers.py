"""Kernels of softmax, cross entropy and the norms."""

from collections.abc import Sequence

from shardsat.runtime.kernels.call import Call, in_wide_floats, kernel_of
from shardsat.runtime.kernels.library import Array


def log_sum_exp(call: Call, x: Array, axis: int) -> Array:
    xp = call.xp
    top = xp.max(x, axis=axis, keepdims=True)
    return top + xp.log(xp.sum(xp.exp(x - top), axis=axis, keepdims=True))


@kernel_of("softmax")
@in_wide_floats
def _softmax(call: Call, x: Array) -> Array:
    xp, axis = call.xp, call.attrs["axis"]
    # Not through the log-sum-exp, which a mask of the lowest float would swallow.
    weights = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return weights / xp.sum(weights, axis=axis, keepdims=True)


@kernel_of("softmax_grad")
@in_wide_floats
def _softmax_grad(call: Call, grad: Array, y: Array) -> Array:
    return y * (grad - call.xp.sum(grad * y, axis=call.attrs["axis"], keepdims=True))


@kernel_of("cross_entropy_with_softmax")
def _cross_entropy(call: Call, logits: Array, label: Array) -> list[Array]:
    axis, logits = call.attrs["axis"], call.library.widened(logits)
    surprise = log_sum_exp(call, logits, axis) - logits
    if not call.attrs["soft_label"]:
        label = (call.positions(call.operands[0])[axis] == label) & (label != call.attrs["ignore_index"])
    return [call.xp.exp(-surprise), call.xp.sum(surprise * label, axis=axis, keepdims=True)]


def _rows(x: Array, kept: int) -> Array:
    """With the normalised dims as one."""
    return x.reshape((*x.shape[:kept], -1))


def _normalised(call: Call, x: Array, statistics: Sequence[Array]) -> tuple[Array, Array]:
    """The rows before the scale, and what they were multiplied by."""
    rows = _rows(x, statistics[0].ndim)
    if len(statistics) == 1:
        return rows * statistics[0][..., None], statistics[0][..., None]
    inverse = (statistics[1][..., None] + call.attrs["epsilon"]) ** -0.5
    return (rows - statistics[0][..., None]) * inverse, inverse


@kernel_of("layer_norm", "rms_norm")
@in_wide_floats
def _norm(call: Call, x: Array, scale: Array = 1, bias: Array = 0) -> list[Array]:
    xp, rows = call.xp, _rows(x, len(call.results[1]))
    if call.node.op == "rms_norm":
        statistics = [(xp.mean(rows**2, axis=-1) + call.attrs["epsilon"]) ** -0.5]
    else:
        statistics = [xp.mean(rows, axis=-1), xp.var(rows, axis=-1)]
    return [(_normalised(call, x, statistics)[0] * scale + bias).reshape(x.shape), *statistics]


@kernel_of("norm_grad")
@in_wide_floats
def _norm_grad(call: Call, grad: Array, x: Array, *rest: Array) -> Array:
    xp, count = call.xp, 1 + call.attrs["centred"]
    unit, inverse = _normalised(call, x, rest[:count])
    rows = grad.reshape(unit.shape) * (rest[count] if len(rest) > count else 1)
    along = unit * xp.mean(rows * unit, axis=-1, keepdims=True)
    if call.attrs["centred"]:
        along = along + xp.mean(rows, axis=-1, keepdims=True)
    return ((rows - along) * inverse).reshape(x.shape)


@kernel_of("norm_scale_grad")
@in_wide_floats
def _norm_scale_grad(call: Call, grad: Array, x: Array, *statistics: Array) -> Array:
    unit = _normalised(call, x, statistics)[0]
    return call.xp.sum((grad.reshape(unit.shape) * unit).reshape((-1, unit.shape[-1])), axis=0)
