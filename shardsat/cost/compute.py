"""The time of one op on one device."""

from collections.abc import Sequence

from shardsat.cost.hardware import Hardware, nanoseconds
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType


def local_elements(tensor: TensorType, layout: Layout, mesh: Mesh) -> int:
    return tensor.elements // mesh.pieces(layout.split_axes)


def roofline(flops: int, pieces: int, local_bytes: int, hardware: Hardware) -> int:
    """Nanoseconds for one of `pieces` equal shares of the work: arithmetic or memory traffic, whichever is slower."""
    return max(nanoseconds(flops, hardware.flops * pieces), nanoseconds(local_bytes, hardware.memory_bandwidth))


def compute_time(signature: Signature, layouts: Sequence[Layout], mesh: Mesh, hardware: Hardware) -> int:
    """`layouts` has the operands' and then the results'."""
    tensors = signature.operands + signature.results
    local_bytes = sum(
        local_elements(tensor, layout, mesh) * traffic
        for tensor, layout, traffic in zip(tensors, layouts, signature.traffic, strict=True)
    )
    pieces = mesh.pieces({axis for layout in layouts for axis in layout.split_axes})
    return roofline(signature.flops, pieces, local_bytes, hardware)
