"""The kernels' view of torch, and the ops for which torch has fused kernels of its own."""

from collections.abc import Sequence
from typing import Any

import array_api_compat.torch
import torch
from torch.nn import functional

from shardsat.runtime.kernels.attention import causal_mask
from shardsat.runtime.kernels.call import KERNELS, Call
from shardsat.runtime.kernels.library import Array, Library
from shardsat.runtime.kernels.windows import local_groups
from shardsat.sharding.tensor import Shape
from shardsat.step.program import Program


class TorchLibrary(Library):
    xp = array_api_compat.torch

    def __init__(self, program: Program, device: Any, floats: str | None) -> None:
        super().__init__(floats)
        self.device = device
        graph = program.graph
        self._read = {name for node in graph.nodes for name in node.inputs} | set(graph.outputs)
        self.fused = {"flash_attention": self._attention, "attention_grad": _attention_grad, **_CONVOLUTIONS}

    def cast(self, x: Array, dtype: str) -> Array:
        return torch.as_tensor(x, device=self.device).to(self.dtype(dtype))

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
            value *= float("inf")  # Torch would refuse to round it.
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, size: int) -> Array:
        return torch.arange(size, device=self.device)

    def einsum(self, equation: str, *operands: Array) -> Array:
        return torch.einsum(equation, *operands)

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def add_at(self, shape: Shape, index: Sequence[Array], values: Array) -> Array:
        return values.new_zeros(shape).index_put_(tuple(index), values, accumulate=True)

    def _attention(self, call: Call, *operands: Array) -> Any:
        """Torch's public kernel keeps its log-sum-exp to itself, and its dropout would depend on the layout."""
        if call.attrs["dropout"] or call.node.outputs[1] in self._read:
            return KERNELS[call.node.op](call, *operands)
        return [_fused_attention(call, *operands), operands[0].new_zeros([span.size for span in call.results[1]])]


def _fused_attention(call: Call, query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    query, key, value = (call.promoted(each).transpose(1, 2) for each in (query, key, value))
    causal = call.attrs["causal"]
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        mask = mask if mask.dtype == torch.bool else call.promoted(mask)
    # The flag would count from this block's first query.
    if causal and (mask is not None or call.results[0][1].start or call.attrs["window"]):
        visible, causal = causal_mask(call, key.shape[2]), False
        if mask is None or mask.dtype == torch.bool:
            mask = visible if mask is None else mask & visible
        else:
            mask = torch.where(visible, mask, -torch.inf)
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=call.attrs["scale"], enable_gqa=query.shape[1] > key.shape[1]
    ).transpose(1, 2)


def _attention_grad(call: Call, grad: Array, *operands: Array) -> Any:
    """The fused backward kernel is reached only through autograd, so the forward one runs again."""
    if call.attrs["dropout"]:
        return KERNELS[call.node.op](call, grad, *operands)
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in operands[2 : 2 + len(call.results)]]
        output = _fused_attention(call, *leaves, *operands[2 + len(leaves) :])
        return list(torch.autograd.grad(output, leaves, grad.to(output.dtype)))


def _window(call: Call) -> dict[str, Any]:
    steps = {name: call.attrs[f"{name}s"] for name in ("stride", "padding", "dilation")}
    return {**steps, "groups": local_groups(call)}


_CONVOLUTIONS = {
    "conv2d": lambda call, *operands: functional.conv2d(*map(call.promoted, operands), **_window(call)),
    "conv2d_image_grad": lambda call, grad, weights: torch.nn.grad.conv2d_input(
        call.shape, call.promoted(weights), call.promoted(grad), **_window(call)
    ),
    "conv2d_filter_grad": lambda call, grad, image: torch.nn.grad.conv2d_weight(
        call.promoted(image), call.shape, call.promoted(grad), **_window(call)
    ),
}
