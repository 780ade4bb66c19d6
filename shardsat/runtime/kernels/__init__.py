"""One kernel for each op, on one device's blocks, written once for NumPy, torch and JAX."""

from collections.abc import Sequence

from shardsat.rules.rule import Term
from shardsat.runtime.blocks import Region, Span
from shardsat.runtime.kernels import (  # noqa: F401
    attention,
    experts,
    foreign,
    layers,
    linear_attention,
    pointwise,
    routing,
    scan,
    structural,
    windows,
)
from shardsat.runtime.kernels.call import KERNELS, Call
from shardsat.runtime.kernels.library import Array


def run_kernel(call: Call, blocks: Sequence[Array]) -> list[Array]:
    library, node = call.library, call.node
    if any(
        length != span.size
        for block, part in zip(blocks, call.operands, strict=True)
        for length, span in zip(block.shape, part, strict=False)
    ):
        call = _with_longer_queues(call, blocks)
    results = library.fused.get(node.op, KERNELS[node.op])(call, *blocks)
    listed = results if isinstance(results, list) else [results]
    return [library.cast(result, tensor.dtype) for result, tensor in zip(listed, node.signature.results, strict=True)]


def _with_longer_queues(call: Call, blocks: Sequence[Array]) -> Call:
    """The experts' queues can be longer than their types say. Each dim of the same factor is then too."""
    rule = call.node.signature.rule
    lengths = {
        dim: length
        for block, part, term in zip(blocks, call.operands, rule.operands, strict=True)
        for length, span, dim in zip(block.shape, part, term, strict=False)
        if length > span.size
    }

    def grown(parts: Sequence[Region], terms: Sequence[Term]) -> list[Region]:
        return [
            tuple(Span(span.start, lengths.get(dim, span.size)) for span, dim in zip(part, term, strict=True))
            for part, term in zip(parts, terms, strict=True)
        ]

    return call._replace(operands=grown(call.operands, rule.operands), results=grown(call.results, rule.results))
