"""Causal attention whose queries are split. Late queries see more keys, so devices swap some to have equal work.

The device with piece d of n keeps the first half of it, and takes the second half of piece n - 1 - d.
"""

from collections.abc import Callable, Sequence

import torch
from torch import distributed

from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import Region, Span, index_along
from shardsat.runtime.instructions import Compute
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh
from shardsat.torch.cluster import Cluster, as_bytes
from shardsat.torch.prepared import Prepared


def unbalanced_axes(op: Compute, mesh: Mesh) -> Axes:
    """Those that split the queries, if that gives their devices unequal work."""
    if (scores := op.node.signature.scores) is None or not scores.causal:
        return ()
    axes = op.layouts[len(op.reads)].dims[1]
    own = scores.queries // mesh.pieces(axes)
    return axes if 1 < own < (scores.window or scores.keys) else ()


def balanced(call: Call, axes: Axes, cluster: Cluster, kernel_for: Callable[[Call], Prepared]) -> Prepared:
    (start, size), (group, order) = call.results[0][1], cluster.along(axes)
    partner, kept = len(order) - 1 - index_along(axes, cluster.mesh, cluster.place), size - size // 2
    of_operands, of_results = _query_dims(call.node)

    def on(queries: Span) -> Prepared:
        def regions(own: Sequence[Region], dims: list[int | None]) -> list[Region]:
            return [
                tuple(queries if at == dim else span for at, span in enumerate(each))
                for each, dim in zip(own, dims, strict=True)
            ]

        return kernel_for(
            call._replace(operands=regions(call.operands, of_operands), results=regions(call.results, of_results))
        )

    for_own, for_partner = on(Span(start, kept)), on(Span(partner * size + kept, size - kept))

    def swapped(block: Array) -> Array:
        sizes = [block.nbytes * (member == order[partner]) for member in range(len(order))]
        arriving = torch.empty_like(leaving := block.contiguous())
        cluster.wait(
            cluster.start(distributed.all_to_all_single, group, as_bytes(arriving), as_bytes(leaving), sizes, sizes)
        )
        return arriving

    def run(*blocks: Array) -> list[Array]:
        pairs = list(zip(blocks, of_operands, strict=True))
        theirs = for_partner(
            *(each if dim is None else swapped(each.narrow(dim, kept, size - kept)) for each, dim in pairs)
        )
        own = for_own(*(each if dim is None else each.narrow(dim, 0, kept) for each, dim in pairs))
        return [
            first + second if dim is None else torch.cat([first, swapped(second)], dim)
            for first, second, dim in zip(own, theirs, of_results, strict=True)
        ]

    return run


def _query_dims(node: Node) -> list[list[int | None]]:
    """Of each operand, and of each result. One that has none is a sum over the queries, or the same for all."""
    sides = node.signature.rule.operands, node.signature.rule.results
    return [[next((at for at, dim in enumerate(term) if "query" in dim), None) for term in side] for side in sides]
