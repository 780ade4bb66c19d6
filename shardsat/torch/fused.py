"""The ops for which torch has kernels of its own, with their backward passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from shardsat.runtime.kernels.call import KERNELS, Call, Kernel
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.kernels.windows import local_groups
from shardsat.torch.linear_attention import LINEAR_ATTENTION

_ATEN = torch.ops.aten
# Each takes the gradient, and the tensor that the op's own gradient hands it.
_SLOPES: dict[str, Callable[[Array, Array], Array]] = {
    "exp": torch.mul,
    "tanh": _ATEN.tanh_backward,
    "sigmoid": _ATEN.sigmoid_backward,
    "silu": _ATEN.silu_backward,
    "gelu": _ATEN.gelu_backward,
    "gelu_tanh": lambda grad, x: _ATEN.gelu_backward(grad, x, approximate="tanh"),
    "relu": lambda grad, y: _ATEN.threshold_backward(grad, y, 0),
}


def _chain_rule(call: Call, grad: Array, point: Array) -> Any:
    if (backward := _SLOPES.get(call.attrs["function"])) and grad.dtype == point.dtype:
        return backward(grad, point)
    return KERNELS["chain_rule"](call, grad, point)


def _layer_norm(call: Call, x: Array, *weights: Array) -> list[Array]:
    kept, epsilon = len(call.results[1]), call.attrs["epsilon"]
    rows = call.promoted(x).flatten(kept)
    scale, bias = [*map(call.promoted, weights), None, None][:2]
    if rows.is_cpu and rows.element_size() < 4:  # The CPU's kernel would round its statistics to the same dtype.
        rows, scale, bias = (each if each is None else each.float() for each in (rows, scale, bias))
    output, mean, inverse = torch.native_layer_norm(rows, rows.shape[-1:], scale, bias, epsilon)
    return [output.view(x.shape), mean[..., 0], inverse[..., 0] ** -2 - epsilon]


def _norm_grad(call: Call, grad: Array, x: Array, *rest: Array) -> Any:
    if not call.attrs["centred"] or grad.dtype != x.dtype or (x.is_cpu and x.element_size() < 4):
        return KERNELS["norm_grad"](call, grad, x, *rest)
    mean, variance, *scale = (each.contiguous() for each in rest)
    rows, inverse = x.flatten(mean.ndim), (variance + call.attrs["epsilon"]).rsqrt()
    return _ATEN.native_layer_norm_backward(
        grad.flatten(mean.ndim), rows, rows.shape[-1:], mean[..., None], inverse[..., None],
        scale[0].to(x.dtype) if scale else None, None, [True, False, False],
    )[0].view(x.shape)  # fmt: skip


def _window(call: Call) -> dict[str, Any]:
    steps = {name: call.attrs[f"{name}s"] for name in ("stride", "padding", "dilation")}
    return {**steps, "groups": local_groups(call)}


def _unary(function: Callable[[Array], Array]) -> Kernel:
    return lambda call, x: function(call.promoted(x))


FUSED: dict[str, Kernel] = {
    **{name: _unary(getattr(torch, name)) for name in ("sigmoid", "rsqrt", "erf")},
    **LINEAR_ATTENTION,
    "softplus": _unary(functional.softplus),
    "silu": _unary(functional.silu),
    "gelu": lambda call, x: functional.gelu(
        call.promoted(x), approximate="tanh" if call.attrs["approximate"] else "none"
    ),
    "chain_rule": _chain_rule,
    "softmax": lambda call, x: torch.softmax(call.promoted(x), call.attrs["axis"]),
    "softmax_grad": lambda call, grad, y: _ATEN._softmax_backward_data(
        grad, y.to(grad.dtype), call.attrs["axis"], grad.dtype
    ),
    "layer_norm": _layer_norm,
    "norm_grad": _norm_grad,
    "conv2d": lambda call, *operands: functional.conv2d(*map(call.promoted, operands), **_window(call)),
    "conv2d_image_grad": lambda call, grad, weights: torch.nn.grad.conv2d_input(
        call.shape, call.promoted(weights), call.promoted(grad), **_window(call)
    ),
    "conv2d_filter_grad": lambda call, grad, image: torch.nn.grad.conv2d_weight(
        call.promoted(image), call.shape, call.promoted(grad), **_window(call)
    ),
}
