"""What a kernel is told, and the registry of kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import Region
from shardsat.runtime.kernels.library import NUMPY, Array, Library
from shardsat.sharding.tensor import Shape


class Call(NamedTuple):
    """An op, and where this device's block of each operand and result lies in the whole tensor."""

    node: Node
    operands: Sequence[Region]
    results: Sequence[Region]
    library: Library = NUMPY
    draw: Any = 0
    """Selects the random masks. It is the same on every device, and changes from one step to the next."""
    counts: Mapping[str, Array] = {}
    """The divisors that were taken over the whole batch, by name."""

    @property
    def xp(self) -> Any:
        return self.library.xp

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.node.attrs

    @property
    def shape(self) -> Shape:
        """Of the first result's block."""
        return tuple(span.size for span in self.results[0])

    def promoted(self, x: Array) -> Array:
        """In the first result's dtype. The libraries' own rules of promotion differ."""
        return self.library.cast(x, self.node.signature.results[0].dtype)

    def positions(self, part: Region) -> list[Array]:
        """For each dim of a block, its indices in the whole tensor, shaped to broadcast against the block."""
        return [
            (start + self.library.arange(size)).reshape((size,) + (1,) * (len(part) - 1 - dim))
            for dim, (start, size) in enumerate(part)
        ]

    def or_zero(self, kept: Array, x: Array) -> Array:
        return self.xp.where(kept, x, self.library.full((), 0, x.dtype))


Kernel = Callable[..., Any]
"""Takes a Call and the operands' blocks. Returns the result's block, or a list of them."""

KERNELS: dict[str, Kernel] = {}


def kernel_of(*ops: str) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, kernel))
        return kernel

    return register


def in_wide_floats(kernel: Kernel) -> Kernel:
    return lambda call, *blocks: kernel(call, *map(call.library.widened, blocks))
