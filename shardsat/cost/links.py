"""How long a collective takes, by where its devices are. docs/costs.md explains the forms, and how well they fit."""

import functools
import itertools
import math
from typing import NamedTuple, assert_never

import numpy as np

from shardsat.cost.hardware import Hardware
from shardsat.cost.model import LOOSE, Packing
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective, on_a_ring

# A ring's protocol for small messages has quick steps, and this many times the usual time for each byte.
_SMALL_MESSAGE_COST = 4


class Group(NamedTuple):
    """The devices of one collective."""

    devices: int
    nodes: int
    per_node: int
    """In the node that has fewest of them."""
    slice_devices: int
    """All of the job's devices in a node. On a torus, that decides its shape."""


def group_along(axes: Axes, mesh: Mesh, devices_per_node: int) -> Group:
    """Devices are numbered row-major over the mesh, and cut into nodes. The group that lies worst sets the pace."""
    runs = itertools.groupby(mesh.splitting_axes, axes.__contains__)
    return _group(tuple((is_along, mesh.pieces(run)) for is_along, run in runs), devices_per_node)


@functools.lru_cache(maxsize=2**14)
def _group(runs: tuple[tuple[bool, int], ...], devices_per_node: int) -> Group:
    """Of a mesh with these sizes, each with whether the group runs along it."""
    sizes = [size for _, size in runs]
    devices, size = math.prod(sizes), math.prod(size for is_along, size in runs if is_along)
    if devices <= devices_per_node:
        return Group(size, 1, size, devices)
    order = sorted(range(len(runs)), key=lambda dim: runs[dim][0])
    nodes = (np.arange(devices) // devices_per_node).reshape(sizes).transpose(order).reshape(-1, size)
    enters_node = np.diff(nodes, prepend=-1) != 0
    stays = np.diff(np.flatnonzero(enters_node), append=nodes.size)
    return Group(size, int(enters_node.sum(axis=1).max()), int(stays.min()), devices_per_node)


def message_bytes(collective: Collective, devices: int, local_bytes: int) -> int:
    """The larger of a device's buffers, which is what nccl-tests calls the size."""
    return local_bytes * devices if collective is Collective.ALL_GATHER else local_bytes


def collective_seconds(
    collective: Collective, group: Group, local_bytes: int, hardware: Hardware, packing: Packing = LOOSE
) -> float:
    """`local_bytes` is what each device holds beforehand."""
    sent = on_a_ring(collective, group.devices, local_bytes).bytes_sent
    match collective:
        case Collective.SLICE:
            return 0.0
        case Collective.ALL_GATHER | Collective.REDUCE_SCATTER:
            return hardware.collective_latency + _ring_or_tree(group, 1, sent, hardware)
        case Collective.ALL_REDUCE:
            return hardware.collective_latency + _ring_or_tree(group, 2, sent, hardware)
        case Collective.ALL_TO_ALL:
            return hardware.collective_latency + _all_to_all(group, local_bytes, hardware, packing)
        case Collective.PERMUTE:
            if group.nodes == 1:
                return (
                    hardware.collective_latency
                    + hardware.node_latency
                    + _inside_node(sent, _to_one(hardware), hardware)
                )
            return hardware.collective_latency + hardware.network_latency + sent / _port_rate(hardware)
        case _:
            assert_never(collective)


def _ring_or_tree(group: Group, passes: int, sent: int, hardware: Hardware) -> float:
    """A tree has few steps, and about half a ring's rate. Across nodes, only an all-reduce can go by one."""
    if group.nodes == 1:
        transfer = _inside_node(sent, _links(group, hardware), hardware)
    else:  # A ring leaves each node through the ports of all the devices that it has there.
        most = hardware.pooled_efficiency * hardware.node_bandwidth * _links(group, hardware)
        transfer = sent / min(group.per_node * _port_rate(hardware), most)
    steps, by_tree = passes * _ring_latency(group, hardware), passes * _tree_latency(group, hardware) + 2 * transfer
    if group.nodes == 1 or hardware.torus:
        return min(steps + transfer, by_tree)
    # Some device crosses the network in every step, and all others keep its pace.
    at_full_rate = math.hypot(passes * (group.devices - 1) * hardware.step_latency, transfer)
    return min(at_full_rate, steps + _SMALL_MESSAGE_COST * transfer, by_tree if passes > 1 else math.inf)


def _all_to_all(group: Group, local_bytes: int, hardware: Hardware, packing: Packing) -> float:
    """Each device sends its own blocks through its own port, and all at once."""
    neighbours = group.devices // group.nodes
    near = local_bytes * packing.distinct(group.devices) * (neighbours - 1) / group.devices
    if hardware.torus:  # Blocks are passed along: on one closed ring, a quarter of what an all-gather sends.
        axes = _torus_axes(group, hardware)
        near = max(near, near * neighbours ** (1 / axes) / 4 * axes)
    inside = _inside_node(near, _links(group, hardware), hardware)
    across = local_bytes * packing.distinct(group.nodes) * (1 - 1 / group.nodes) / _port_rate(hardware)
    messages = (group.nodes - 1) * (1 if packing.routes else neighbours) * (not hardware.torus)
    return _tree_latency(group, hardware) + messages * hardware.peer_latency + max(inside, across)


def _ring_latency(group: Group, hardware: Hardware) -> float:
    """A ring pays the network's latency once a node. A group that is one node pays it never."""
    return (group.devices - group.nodes) * hardware.node_latency + (group.nodes - 1) * hardware.network_latency


def _tree_latency(group: Group, hardware: Hardware) -> float:
    inside = math.ceil(math.log2(group.devices / group.nodes))
    return inside * hardware.node_latency + math.ceil(math.log2(group.nodes)) * hardware.network_latency


def _inside_node(sent: float, links: float, hardware: Hardware) -> float:
    at_peak = sent / (links * hardware.node_bandwidth)
    return at_peak / hardware.node_efficiency + math.sqrt(hardware.node_ramp * at_peak)


def _port_rate(hardware: Hardware) -> float:
    return hardware.network_efficiency * hardware.network_bandwidth


def _torus_axes(group: Group, hardware: Hardware) -> int:
    """How many axes of the slice, taken to be a cube, a group of this size reaches into."""
    inside = group.devices // group.nodes
    return next(
        axes for axes in range(1, hardware.torus_axes + 1) if inside**hardware.torus_axes <= group.slice_devices**axes
    )


def _to_one(hardware: Hardware) -> float:
    """The share of `node_bandwidth` that reaches one neighbour."""
    return 1 / max(1, hardware.devices_per_node - 1) if hardware.full_mesh else 1


def _links(group: Group, hardware: Hardware) -> float:
    """How many times `node_bandwidth` a device sends at once. Through a switch, that is all that it has."""
    if hardware.full_mesh and (neighbours := group.devices // group.nodes - 1):
        return neighbours * _to_one(hardware)
    if not hardware.torus:
        return float(min(1, 2 * group.nodes / group.devices) ** hardware.crowding)
    directions = 2 if group.slice_devices >= hardware.torus_wraps_from else 1
    return directions * _torus_axes(group, hardware)
