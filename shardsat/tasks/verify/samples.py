"""Random data to check with, and the comparison of blocks with the whole tensor that they should make up."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import as_index, block_of, groups, index_along, places, reduced_blocks, region
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType

_RELATIVE_ERROR = 1e-7
_NOISE = 1e-10


class Mismatch(Exception):
    """A check failed."""


def index_range(nodes: Iterable[Node]) -> int:
    """How large integers should be, so that lookups meet all the blocks of what they look up."""
    return min(filter(None, (node.signature.index_range for node in nodes)), default=2)


def sample(tensor: TensorType, rng: np.random.Generator, indices: int, positive: bool, scale: float = 1) -> Array:
    if tensor.dtype == "bool":
        return np.asarray(rng.integers(2, size=tensor.shape), dtype=bool)
    if not tensor.is_float:
        return np.asarray(rng.integers(positive, max(indices, 1 + positive), size=tensor.shape))
    signs = 1 if positive else rng.choice([-1, 1], size=tensor.shape)
    return np.asarray(signs * rng.uniform(0.25, 1.75, size=tensor.shape) * scale)


def weight_scale(tensor: TensorType) -> float:
    """Keeps activations from growing layer by layer."""
    return math.pow(max(tensor.shape), -0.5) if tensor.rank > 1 else 1


def scattered(array: Array, layout: Layout, mesh: Mesh, rng: np.random.Generator) -> list[Array]:
    """Every device's block. The terms of a partial tensor are random: with zeros, a nonlinear op could look right."""
    count = mesh.pieces(layout.partial)
    terms = np.repeat(array[None], count, axis=0)
    if count > 1 and array.dtype != bool:
        noise = rng.integers(1, 4, size=terms.shape)
        if layout.reduction in ("max", "min"):
            noise *= np.arange(count).reshape(-1, *[1] * array.ndim) != rng.integers(count, size=array.shape)
            terms += noise if layout.reduction == "min" else -noise
        else:
            terms[1:] *= layout.reduction == "avg"
            terms += noise - np.roll(noise, 1, axis=0)
    split = Layout(layout.dims)
    return [block_of(terms[index_along(layout.partial, mesh, at), ...], split, mesh, at) for at in places(mesh)]


def compare_blocks(blocks: Sequence[Array], whole: Array, layout: Layout, mesh: Mesh, what: str) -> None:
    """Raises Mismatch, with the first device whose block is not the one that it should have."""
    everywhere = places(mesh)

    def wanted_at(device: int) -> Array:
        return whole[as_index(region(whole.shape, layout, mesh, everywhere[device]))]

    def fail(device: int, fault: str) -> Mismatch:
        coordinates = ", ".join(f"{axis}={at}" for axis, at in everywhere[device].items())
        return Mismatch(f"{what}: on device ({coordinates}), as {layout}, {fault}.")

    for device, *_ in groups(layout.partial, mesh):
        if blocks[device].shape != wanted_at(device).shape:
            raise fail(device, f"the block is {list(blocks[device].shape)}, not {list(wanted_at(device).shape)}")
    tolerance = 0.0
    if whole.dtype.kind == "f":
        # The median, so that a mask's huge entries do not excuse errors in the others.
        typical = np.abs(whole[np.isfinite(whole)])
        tolerance = _NOISE + _RELATIVE_ERROR * (float(np.median(typical)) if typical.size else 0)
    for device, block in reduced_blocks(blocks, layout, mesh):
        wanted = wanted_at(device)
        found = np.asarray(block, dtype=wanted.dtype)
        right = np.isclose(found, wanted, _RELATIVE_ERROR, tolerance, equal_nan=True) if tolerance else found == wanted
        if not right.all():
            at = np.unravel_index(np.argmin(right), right.shape)
            raise fail(device, f"element {[int(each) for each in at]} is {found[at]:.9g}, not {wanted[at]:.9g}")
