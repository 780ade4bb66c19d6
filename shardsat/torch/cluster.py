"""Where this process lies among a plan's devices, and the process groups that it belongs to."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardsat.base.errors import InputError
from shardsat.cost.measured import BUCKET_BYTES
from shardsat.runtime import blocks
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh

# The memory formula leaves out buckets, of which a few are alive at a time. So each is a small share of its peak.
_BUCKETS_IN_PEAK = 512
_LEAST_BUCKET_BYTES = 2**17


class Cluster:
    """`mesh` and `device_mesh` are those of this process's stage. `whole` has all stages."""

    def __init__(self, script: Script, device_mesh: Any, peak_bytes: int | None = None) -> None:
        _check_mesh(script.cluster, device_mesh)
        share = BUCKET_BYTES if peak_bytes is None else peak_bytes // _BUCKETS_IN_PEAK
        self.bucket_bytes = min(BUCKET_BYTES, max(_LEAST_BUCKET_BYTES, share))
        self.whole = self.device_mesh = device_mesh
        self.mesh = script.mesh
        self.device = torch.device(device_mesh.device_type)
        self.stage = 0
        self.across_stages: Any = None
        self._stages: list[list[int]] = [device_mesh.mesh.flatten().tolist()]
        """The global ranks of each stage, in the order of its mesh."""
        if script.pipeline:
            dim = script.cluster.names.index(script.pipeline)
            grid = device_mesh.mesh.movedim(dim, 0).unsqueeze(dim + 1)
            staged = DeviceMesh(device_mesh.device_type, grid, mesh_dim_names=("all stages", *script.mesh.names))
            self.device_mesh, self.across_stages = staged[script.mesh.names], staged.get_group(0)
            self.stage, self._stages = staged.get_coordinate()[0], grid.flatten(1).tolist()
            if distributed.get_rank(self.across_stages) != self.stage:
                raise InputError(f"the device mesh's ranks must rise along {script.pipeline!r}. Use init_device_mesh.")
        self.place = dict(zip(self.mesh.names, self.device_mesh.get_coordinate(), strict=True))
        self._groups: dict[frozenset[int], Any] = {}
        self._along: dict[Axes, tuple[Any, list[int]]] = {}
        self._placements: dict[Layout, tuple[Any, ...]] = {}
        self._specs: dict[Hashable, Any] = {}
        self.ranks: list[int] = device_mesh.mesh.flatten().tolist()
        """The global ranks, in the order of the mesh."""
        self.everyone = self._own_among([self.ranks])
        self.is_first = distributed.get_rank() == self.ranks[0]
        self._under_way: dict[Any, Any] = {}
        """The collectives that have been started and not waited for, each with its group."""

    def _own_among(self, groups: list[list[int]]) -> Any:
        """The group that has this rank, if any. All ranks make all groups, in one order, as NCCL needs."""
        world, own = distributed.get_world_size(), None
        for ranks in groups:
            is_own, key = distributed.get_rank() in ranks, frozenset(ranks)
            if len(ranks) == world:
                self._groups[key] = distributed.group.WORLD
            elif key not in self._groups:
                # Ranks outside the mesh never come here, so a smaller mesh cannot wait for them.
                self._groups[key] = distributed.new_group(ranks, use_local_synchronization=len(self.ranks) < world)
            own = self._groups[key] if is_own else own
        return own

    def across(self, stages: Iterable[int]) -> Any:
        """The group of this rank and its peers in those stages, or None. Every rank must ask, in one order."""
        members = [self._stages[stage] for stage in sorted(set(stages))]
        return self._own_among(list(map(list, zip(*members, strict=True)))) if len(members) > 1 else None

    def along(self, axes: Axes) -> tuple[Any, list[int]]:
        """The process group, and the number that it gives the holder of each block. It sorts them by global rank.

        The ranks of all stages must first ask for it in one order.
        """
        if axes not in self._along:
            places = blocks.groups(axes, self.mesh)
            groups = [[stage[device] for device in devices] for stage in self._stages for devices in places]
            members = next(each for each in groups if distributed.get_rank() in each)
            is_a_dim = len(axes) == 1
            group = self.device_mesh.get_group(self.mesh.names.index(axes[0])) if is_a_dim else self._own_among(groups)
            self._along[axes] = group, [distributed.get_group_rank(group, member) for member in members]
        return self._along[axes]

    def start(self, collective: Callable[..., Any], group: Any, *args: Any) -> Any:
        """Returns its work. NCCL may hang if two groups have collectives under way, so the others' are waited for."""
        for work in [work for work, other in self._under_way.items() if other is not group]:
            self.wait(work)
        self._under_way[work := collective(*args, group=group, async_op=True)] = group
        return work

    def wait(self, work: Any) -> None:
        if self._under_way.pop(work, None) is not None:
            work.wait()

    def from_first_rank(self, tensor: Array) -> Array:
        copy = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
        distributed.broadcast(as_bytes(copy), self.ranks[0], self.everyone)
        return copy

    def from_stage(self, stage: int, tensor: Array) -> Array:
        distributed.broadcast(tensor, group=self.across_stages, group_src=stage)
        return tensor

    def placements(self, layout: Layout) -> tuple[Any, ...]:
        if layout not in self._placements:
            self._placements[layout] = tuple(_placement(layout, axis, self.mesh) for axis in self.mesh.names)
        return self._placements[layout]

    def lies_as(self, tensor: Array, layout: Layout) -> bool:
        if not isinstance(tensor, DTensor):
            return False
        return bool(tensor._spec.placements == self.placements(layout) and tensor._spec.mesh == self.device_mesh)

    def block_of(self, tensor: Array, layout: Layout) -> Array:
        """Of a whole tensor, or of any DTensor."""
        if self.lies_as(tensor, layout):
            return local(tensor)
        tensor = whole(tensor.detach())
        block = tensor[blocks.as_index(blocks.region(tuple(tensor.shape), layout, self.mesh, self.place))]
        return torch.zeros_like(block) if blocks.holds_zeros(layout, self.mesh, self.place) else alone(block)

    def as_dtensor(self, block: Array, terminal: Terminal) -> Any:
        """Outside autograd. All DTensors of one type and layout share their description, which is slow to make."""
        if (key := (terminal.tensor.shape, terminal.layout, block.dtype)) not in self._specs:
            shape = torch.Size(terminal.tensor.shape)
            stride, placed = torch._prims_common.make_contiguous_strides_for(shape), self.placements(terminal.layout)
            self._specs[key] = DTensor.from_local(block, self.device_mesh, placed, shape=shape, stride=stride)._spec
        return DTensor(block.detach().contiguous(), self._specs[key], requires_grad=False)


def _placement(layout: Layout, axis: str, mesh: Mesh) -> Any:
    for dim, axes in enumerate(layout.dims):
        if axis in axes:
            stride = blocks.stride_of(axis, layout, mesh)
            return Shard(dim) if stride == 1 else _StridedShard(dim, split_factor=stride)
    return Partial(layout.reduction) if axis in layout.partial else Replicate()


def _check_mesh(mesh: Mesh, device_mesh: Any) -> None:
    remedy = f"Make it with init_device_mesh(device_type, {mesh.sizes}, mesh_dim_names={mesh.names})."
    if not isinstance(device_mesh, DeviceMesh):
        raise InputError(f"a torch DeviceMesh is needed, not {device_mesh!r}. {remedy}")
    names = device_mesh.mesh_dim_names or ()
    misplaced = any(name in mesh.names and mesh.names.index(name) != dim for dim, name in enumerate(names))
    if tuple(device_mesh.shape) != mesh.sizes or misplaced:
        raise InputError(f"the plan's mesh is {mesh}, and the device mesh {tuple(device_mesh.shape)} {names}. {remedy}")


def local(tensor: Array) -> Array:
    """This process's block, outside autograd. It shares the tensor's memory."""
    block = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return (block.wait() if hasattr(block, "wait") else block).detach()


def whole(tensor: Array) -> Array:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def alone(block: Array) -> Array:
    """A part of a larger tensor would keep all of it alive."""
    return block.clone() if block.untyped_storage().nbytes() > block.nbytes else block


def as_bytes(tensor: Array) -> Array:
    """Back ends know only some dtypes, and moving needs none."""
    return tensor.view(-1).view(torch.uint8)
