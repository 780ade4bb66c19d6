"""One process of a torch job: its place on the mesh, its blocks, and the collectives that it takes part in."""

import functools
from collections.abc import Sequence
from typing import Any, assert_never

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardsat.base.errors import InputError
from shardsat.cost.routes import Hop
from shardsat.runtime import blocks
from shardsat.runtime.instructions import Compute, Transfer
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective
from shardsat.torch.library import TorchLibrary

_OPERATIONS = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN"}


class Rank:
    def __init__(self, script: Script, device_mesh: Any, floats: str | None = None) -> None:
        check_mesh(script.mesh, device_mesh)
        self.mesh = script.mesh
        self.device_mesh = device_mesh
        self.place = dict(zip(self.mesh.names, device_mesh.get_coordinate(), strict=True))
        self.library = TorchLibrary(script.program, torch.device(device_mesh.device_type), floats)
        self.draw = 0
        self._groups: dict[frozenset[str], Any] = {}
        # Groups are made now, in one order on every rank, rather than in the middle of a step.
        for each in script.instructions:
            for hop in each.hops if isinstance(each, Transfer) else ():
                if hop.axes and frozenset(hop.axes) not in self._groups:
                    self._groups[frozenset(hop.axes)] = self._new_group(hop.axes)

    def compute(self, op: Compute, operands: Sequence[Array]) -> list[Array]:
        results = op.on_device(operands, self.mesh, self.place, self.library, self.draw)
        return results if op.node.signature.is_view else [_alone(result) for result in results]

    def transfer(self, move: Transfer, value: Array) -> Array:
        return functools.reduce(self._hop, move.hops, value)

    def add(self, total: Array, term: Array) -> Array:
        return total + term

    def block_of(self, whole: Array, terminal: Terminal) -> Array:
        block = whole[blocks.as_index(blocks.region(terminal.tensor.shape, terminal.layout, self.mesh, self.place))]
        if not block.is_meta:
            block = self.library.cast(block, terminal.tensor.dtype)
        return torch.zeros_like(block) if blocks.holds_zeros(terminal.layout, self.mesh, self.place) else _alone(block)

    def as_dtensor(self, block: Array, terminal: Terminal) -> Any:
        shape = torch.Size(terminal.tensor.shape)
        stride = torch.empty(shape, device="meta").stride()
        placed = placements(terminal.layout, self.mesh)
        return DTensor.from_local(block.contiguous(), self.device_mesh, placed, shape=shape, stride=stride)

    def from_first_rank(self, tensor: Array) -> Array:
        copy = tensor.detach().to(self.library.device, memory_format=torch.contiguous_format, copy=True)
        for dim in range(len(self.mesh.names)):
            first = self._members((self.mesh.names[dim],))[0]
            distributed.broadcast(copy, first, self.device_mesh.get_group(dim))
        return copy

    def _members(self, axes: Axes) -> list[int]:
        """The global ranks of this process's group, in the order of their blocks."""
        me = blocks.index_along(self.mesh.names, self.mesh, self.place)
        group = next(group for group in blocks.groups(axes, self.mesh) if me in group)
        members: list[int] = self.device_mesh.mesh.flatten()[group].tolist()
        return members

    def _new_group(self, axes: Axes) -> Any:
        if len(axes) == 1:
            return self.device_mesh.get_group(self.mesh.names.index(axes[0]))
        return distributed.new_group(self._members(axes), use_local_synchronization=True)

    def _group(self, hop: Hop) -> tuple[Any, list[int]]:
        """The process group, and the number that it gives each member. It sorts them by global rank."""
        group = self._groups[frozenset(hop.axes)]
        return group, [distributed.get_group_rank(group, member) for member in self._members(hop.axes)]

    def _outgoing(self, hop: Hop, block: Array, order: list[int]) -> Array:
        chunks = block.chunk(len(order), blocks.changed_dims(hop.before, hop.after)[1])
        return torch.stack([chunks[order.index(number)] for number in range(len(order))])

    def _joined(self, hop: Hop, received: Array, order: list[int]) -> Array:
        return torch.cat([received[number] for number in order], blocks.changed_dims(hop.before, hop.after)[0])

    def _hop(self, block: Array, hop: Hop) -> Array:
        match hop.collective:
            case Collective.SLICE:
                part = blocks.sliced_region(block.shape, hop.before, hop.after, self.mesh, self.place)
                return block[blocks.as_index(part)].clone()
            case Collective.ALL_GATHER:
                return self._all_gather(hop, block.contiguous())
            case Collective.REDUCE_SCATTER:
                return self._reduce_scatter(hop, block.contiguous())
            case Collective.ALL_REDUCE:
                return self._all_reduce(hop, block.contiguous())
            case Collective.ALL_TO_ALL:
                return self._all_to_all(hop, block.contiguous())
            case Collective.PERMUTE:
                return self._permute(hop, block.contiguous())
            case _:
                assert_never(hop.collective)

    def _all_gather(self, hop: Hop, block: Array) -> Array:
        group, order = self._group(hop)
        received = block.new_empty((len(order), *block.shape))
        distributed.all_gather_single(_as_bytes(received), _as_bytes(block), group)
        return self._joined(hop, received, order)

    def _all_to_all(self, hop: Hop, block: Array) -> Array:
        group, order = self._group(hop)
        outgoing = self._outgoing(hop, block, order)
        received = torch.empty_like(outgoing)
        distributed.all_to_all_single(_as_bytes(received), _as_bytes(outgoing), group=group)
        return self._joined(hop, received, order)

    def _permute(self, hop: Hop, block: Array) -> Array:
        """As an all-to-all with one non-empty part: unlike a send, it is safe as a group's first call under NCCL."""
        group, order = self._group(hop)
        me = blocks.index_along(hop.axes, self.mesh, self.place)
        incoming, outgoing = [0] * len(order), [0] * len(order)
        for sender, receiver in blocks.permute_pairs(hop.before, hop.after, hop.axes, self.mesh):
            if sender == me:
                outgoing[order[receiver]] = block.nbytes
            if receiver == me:
                incoming[order[sender]] = block.nbytes
        received = torch.empty_like(block)
        distributed.all_to_all_single(_as_bytes(received), _as_bytes(block), incoming, outgoing, group)
        return received

    def _reduce_scatter(self, hop: Hop, block: Array) -> Array:
        group, order = self._group(hop)
        outgoing = self._outgoing(hop, _reducible(block), order)
        total = outgoing.new_empty(outgoing.shape[1:])
        distributed.reduce_scatter_single(total.view(-1), outgoing.view(-1), _operation(hop), group)
        return _finished(hop, total, len(order), block.dtype)

    def _all_reduce(self, hop: Hop, block: Array) -> Array:
        group, order = self._group(hop)
        total = _reducible(block).clone()
        distributed.all_reduce(total, _operation(hop), group)
        return _finished(hop, total, len(order), block.dtype)


def placements(layout: Layout, mesh: Mesh) -> list[Any]:
    def on(axis: str) -> Any:
        for dim, axes in enumerate(layout.dims):
            if axis in axes:
                stride = blocks.stride_of(axis, layout, mesh)
                return Shard(dim) if stride == 1 else _StridedShard(dim, split_factor=stride)
        return Partial(layout.reduction) if axis in layout.partial else Replicate()

    return [on(axis) for axis in mesh.names]


def check_mesh(mesh: Mesh, device_mesh: Any) -> None:
    remedy = f"Make it with init_device_mesh(device_type, {mesh.sizes}, mesh_dim_names={mesh.names})."
    if not isinstance(device_mesh, distributed.device_mesh.DeviceMesh):
        raise InputError(f"a torch DeviceMesh is needed, not {device_mesh!r}. {remedy}")
    names = device_mesh.mesh_dim_names or ()
    misplaced = any(name in mesh.names and mesh.names.index(name) != dim for dim, name in enumerate(names))
    if tuple(device_mesh.shape) != mesh.sizes or misplaced:
        raise InputError(f"the plan's mesh is {mesh}, and the device mesh {tuple(device_mesh.shape)} {names}. {remedy}")


def _alone(block: Array) -> Array:
    """A part of a larger tensor would keep all of it alive."""
    return block.clone() if block.untyped_storage().nbytes() > block.nbytes else block


def _as_bytes(tensor: Array) -> Array:
    """Back ends know only some dtypes, and moving needs none."""
    return tensor.view(-1).view(torch.uint8)


def _reducible(block: Array) -> Array:
    if block.dtype == torch.bool:
        return block.to(torch.uint8)
    return block.float() if block.is_floating_point() and block.element_size() == 1 else block


def _operation(hop: Hop) -> Any:
    return getattr(distributed.ReduceOp, _OPERATIONS[hop.before.reduction])


def _finished(hop: Hop, total: Array, members: int, dtype: Any) -> Array:
    return (total / members if hop.before.reduction == "avg" else total).to(dtype)
