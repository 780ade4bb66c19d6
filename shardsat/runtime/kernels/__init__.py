"""One kernel for each op, on one device's blocks, written once for NumPy, torch and JAX."""

from collections.abc import Sequence

from shardsat.runtime.kernels import attention, experts, foreign, layers, pointwise, structural, windows  # noqa: F401
from shardsat.runtime.kernels.call import KERNELS, Call
from shardsat.runtime.kernels.library import Array


def run_kernel(call: Call, blocks: Sequence[Array]) -> list[Array]:
    library, node = call.library, call.node
    results = library.fused.get(node.op, KERNELS[node.op])(call, *blocks)
    listed = results if isinstance(results, list) else [results]
    return [library.cast(result, tensor.dtype) for result, tensor in zip(listed, node.signature.results, strict=True)]
