"""How each ATen op lowers to ours. Parameters have ATen's names, since exported calls may use them.

A lowering covers the common forms of its op. For another form it raises Unsupported, or just fails to bind, and
torch's decomposition is tried.
"""

from shardsat.frontends.pytorch.aten import indexing, layers, pointwise, reductions, shapes  # noqa: F401
from shardsat.frontends.pytorch.aten.registry import LOWERINGS

__all__ = ["LOWERINGS"]
