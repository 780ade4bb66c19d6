"""Users' own kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardsat.base.errors import InputError
from shardsat.rules.ops.definition import Node
from shardsat.runtime.kernels.call import Call, kernel_of
from shardsat.runtime.kernels.library import Array


class UserKernels(NamedTuple):
    forward: Callable[..., Any]
    gradient: Callable[..., Any] | None


USER_KERNELS: dict[str, UserKernels] = {}


def register_kernel(name: str, kernel: Callable[..., Any], gradient: Callable[..., Any] | None = None) -> None:
    """Let `run`, `verify` and the back ends of this process compute the op `name`, which is not one of shardsat's.

    `kernel(*operands)` returns the result, or a tuple of them. `gradient(*result_grads, *operands)` returns one
    gradient for each operand. Both get one device's blocks, as arrays of whichever library runs them.
    """
    if not callable(kernel) or not (gradient is None or callable(gradient)):
        raise InputError(f"the kernels of {name!r} must be functions, not {kernel!r} and {gradient!r}. Pass functions.")
    USER_KERNELS[name] = UserKernels(kernel, gradient)


def lacks_kernel(node: Node) -> bool:
    if node.op not in ("custom", "custom_grad"):
        return False
    kernels = USER_KERNELS.get(node.attrs["function"])
    return kernels is None or (node.op == "custom_grad" and kernels.gradient is None)


@kernel_of("custom", "custom_grad")
def _users(call: Call, *blocks: Array) -> list[Array]:
    name, backward = call.attrs["function"], call.node.op == "custom_grad"
    kernel = USER_KERNELS[name][backward] if name in USER_KERNELS else None
    if kernel is None:
        raise InputError(f"{name!r} has no {'gradient ' * backward}kernel here. Give it one with register_kernel.")
    found = kernel(*blocks)
    results = list(found) if isinstance(found, tuple | list) else [found]
    if len(results) != (wanted := len(blocks) - call.attrs["results"] if backward else len(call.results)):
        raise InputError(f"the kernel of {name!r} returned {len(results)} arrays. Make it return {wanted}.")
    return [results[call.attrs["position"]]] if backward else results
