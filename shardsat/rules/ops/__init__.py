"""Every op, by name. Importing a module below registers its ops."""

from shardsat.rules.ops import (  # noqa: F401
    attention,
    constants,
    convolution,
    einsum,
    elementwise,
    experts,
    foreign,
    indexing,
    linear_attention,
    loss,
    norms,
    pieces,
    quantised,
    reductions,
    routing,
    scan,
    scheduling,
    update,
    views,
)
from shardsat.rules.ops.definition import OPS

__all__ = ["OPS"]
