"""A layout in Paddle's two spellings: a `dims_mapping` by tensor dim, and placements by mesh dim."""

import re
from collections.abc import Sequence
from typing import Any

from shardsat.base.errors import InputError, one_of
from shardsat.sharding.layout import REDUCTIONS, Layout
from shardsat.sharding.mesh import Mesh

_SHARD = re.compile(r"Shard\((?:dim=)?(\d{1,9})(?:,(?:co_)?shard_order=(\d{1,9}))?\)")
_PARTIAL = re.compile(r"Partial\((?:reduce_type=)?(\w*)\)")


def to_dims_mapping(layout: Layout, mesh: Mesh) -> dict[str, Any]:
    """The keys `dims_mapping` and `partial`, and `reduce` unless that is a sum."""
    _check_axes(layout, mesh)
    return {
        "dims_mapping": [[mesh.names.index(axis) for axis in axes] for axes in layout.dims],
        "partial": sorted(map(mesh.names.index, layout.partial)),
        **({} if layout.reduction == "sum" else {"reduce": layout.reduction}),
    }


def from_dims_mapping(
    dims_mapping: Sequence[int | Sequence[int]], mesh: Mesh, partial: Sequence[int] = (), reduce: str = "sum"
) -> Layout:
    """An entry lists a dim's mesh dims, major first; or it is one mesh dim, or -1 for none."""

    def named(numbers: Sequence[int]) -> tuple[str, ...]:
        for number in numbers:
            if not 0 <= number < len(mesh.names):
                raise InputError(f"the mesh {list(mesh.sizes)} has no dim {number}. Use 0 to {len(mesh.names) - 1}.")
            if numbers.count(number) > 1:
                raise InputError(f"mesh dim {number} appears twice in {list(numbers)}. Name it once.")
        return tuple(mesh.names[number] for number in numbers)

    entries = [entry if not isinstance(entry, int) else [] if entry == -1 else [entry] for entry in dims_mapping]
    return Layout.of(tuple(map(named, entries)), named(partial), one_of(reduce, REDUCTIONS, "reduction"))


def to_placements(layout: Layout, mesh: Mesh) -> list[str]:
    """One for each mesh axis, as Paddle prints them. `shard_order` counts from a co-sharded dim's major axis."""
    _check_axes(layout, mesh)
    placements = dict.fromkeys(mesh.names, "Replicate()")
    placements |= dict.fromkeys(layout.partial, f"Partial(reduce_type={layout.reduction.upper()})")
    for dim, axes in enumerate(layout.dims):
        for order, axis in enumerate(axes):
            placements[axis] = f"Shard(dim={dim}, shard_order={order})" if len(axes) > 1 else f"Shard(dim={dim})"
    return list(placements.values())


def from_placements(placements: Sequence[object], mesh: Mesh, rank: int) -> Layout:
    """Takes Paddle's own objects or their text. Axes on one dim with no `shard_order` keep the mesh's order."""
    if len(placements) != len(mesh.names):
        raise InputError(f"there are {len(placements)} placements for {len(mesh.names)} mesh dims. Give one for each.")
    ordered: list[list[tuple[int, str]]] = [[] for _ in range(rank)]
    partial = {}
    for axis, placement in zip(mesh.names, placements, strict=True):
        text = "".join(str(placement).split())
        if shard := _SHARD.fullmatch(text):
            if int(shard[1]) >= rank:
                raise InputError(f"{placement} does not fit a tensor of rank {rank}. Split a dim below {rank}.")
            ordered[int(shard[1])].append((int(shard[2] or 0), axis))
        elif reduced := _PARTIAL.fullmatch(text):
            partial[axis] = reduced[1] or "sum"
        elif text != "Replicate()":
            raise InputError(
                f"cannot read the placement {str(placement)!r}. "
                "Write Replicate(), Shard(0), Shard(0, shard_order=1) or Partial(sum)."
            )
    dims = [[axis for _, axis in sorted(axes, key=lambda pair: pair[0])] for axes in ordered]
    return Layout.parse({"dims": dims, "partial": partial})


def _check_axes(layout: Layout, mesh: Mesh) -> None:
    """Any split divides a dim as long as the mesh is large, so only unknown axes raise."""
    layout.check((mesh.devices,) * len(layout.dims), mesh)
