"""Every op, by name. Importing a module below registers its ops."""

from shardsat.graph.ops import (  # noqa: F401
    attention,
    constants,
    convolution,
    einsum,
    elementwise,
    experts,
    foreign,
    indexing,
    loss,
    norms,
    pieces,
    reductions,
    update,
    views,
)
from shardsat.graph.ops.definition import OPS

__all__ = ["OPS"]
