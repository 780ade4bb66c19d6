"""Ring collectives on a two-level network."""

from typing import NamedTuple

from shardsat.cost.hardware import Hardware, nanoseconds
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh


class Traffic(NamedTuple):
    """Per device."""

    nanoseconds: int
    bytes_sent: int


def inside_node(axes: Axes, mesh: Mesh, hardware: Hardware) -> bool:
    """The last mesh axes lie inside a node while their product fits in one."""
    outermost = min(mesh.names.index(axis) for axis in axes)
    return mesh.pieces(mesh.names[outermost:]) <= hardware.devices_per_node


def collective_traffic(kind: str, axes: Axes, local_bytes: int, mesh: Mesh, hardware: Hardware) -> Traffic:
    """`local_bytes` is what a device holds beforehand. A group runs at the speed of its slowest axis."""
    if kind == "slice":
        return Traffic(0, 0)
    group = mesh.pieces(axes)
    steps = {"all_reduce": 2 * (group - 1), "permute": 1}.get(kind, group - 1)
    chunks = 1 if kind in ("all_gather", "permute") else group
    bytes_sent = -(-local_bytes * steps // chunks)
    if not inside_node(axes, mesh, hardware):
        latency, bandwidth, on_the_wire = hardware.network_latency, hardware.network_bandwidth, bytes_sent
    else:
        # On a two-way ring blocks are passed along, and an all-to-all takes a quarter of an all-gather's time.
        relayed = local_bytes * steps // 4 if hardware.torus and kind == "all_to_all" else 0
        latency, bandwidth, on_the_wire = hardware.node_latency, hardware.node_bandwidth, max(bytes_sent, relayed)
    return Traffic(steps * round(latency * 1e9) + nanoseconds(on_the_wire, bandwidth), bytes_sent)
