"""What a kernel is told, and the registry of kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardsat.graph.ops.definition import Node
from shardsat.tensor import Shape

Array = NDArray[Any]
Region = tuple[slice, ...]


class Call(NamedTuple):
    """An op, and where this device's block of each operand and result lies in the whole tensor."""

    node: Node
    operands: Sequence[Region]
    results: Sequence[Region]

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.node.attrs

    @property
    def shape(self) -> Shape:
        """Of the first result's block."""
        return tuple(part.stop - part.start for part in self.results[0])


Kernel = Callable[..., Any]
"""Takes a Call and the operands' blocks. Returns the result's block, or a list of them."""

KERNELS: dict[str, Kernel] = {}


def kernel_of(*ops: str) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, kernel))
        return kernel

    return register
