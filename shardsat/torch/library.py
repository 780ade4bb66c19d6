"""The kernels' view of torch."""

import functools
from collections.abc import Sequence
from typing import Any

import array_api_compat.torch
import torch

from shardsat.rules.ops.definition import Node
from shardsat.runtime.kernels.library import LONG_NAMES, Array, Library
from shardsat.sharding.tensor import Shape
from shardsat.step.program import Program
from shardsat.torch.attention import attention, attention_grad
from shardsat.torch.fused import FUSED


class TorchLibrary(Library):
    xp = array_api_compat.torch

    def __init__(self, program: Program, device: Any, floats: str | None) -> None:
        super().__init__(floats)
        self.device = device
        self._dtypes = {name: super(TorchLibrary, self).dtype(name) for name in LONG_NAMES}
        graph = program.graph
        read = {name for node in graph.nodes for name in node.inputs} | set(graph.outputs)
        needs = any(_needs_log_sum(node, read) for node in graph.nodes if node.op == "flash_attention")
        attending = {"flash_attention": attention, "attention_grad": attention_grad}
        self.fused = FUSED | {name: functools.partial(kernel, needs) for name, kernel in attending.items()}

    def dtype(self, name: str) -> Any:
        return self._dtypes[name]

    def cast(self, x: Array, dtype: str) -> Array:
        return torch.as_tensor(x, dtype=self._dtypes[dtype], device=self.device)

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
        if len(index) == 1 and index[0].ndim == 1:
            return values.new_zeros(shape).index_add_(0, index[0], values)
        return values.new_zeros(shape).index_put_(tuple(index), values, accumulate=True)


def _needs_log_sum(node: Node, read: set[str]) -> bool:
    return bool(node.outputs[1] in read or node.attrs["has_sinks"])
