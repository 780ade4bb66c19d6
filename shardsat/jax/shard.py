"""One device as `shard_map` sees it: traced blocks, traced coordinates, and collectives over named axes."""

import functools
from collections.abc import Sequence
from typing import Any, assert_never

import jax
from jax import lax
from jax import numpy as jnp

from shardsat.cost.routes import Hop
from shardsat.runtime import blocks
from shardsat.runtime.instructions import Compute, Counted, Transfer
from shardsat.runtime.kernels.library import Array, Library
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective
from shardsat.sharding.tensor import Shape, TensorType

_ALL_REDUCE = {"sum": lax.psum, "avg": lax.pmean, "max": lax.pmax, "min": lax.pmin}


class JaxLibrary(Library):
    xp = jnp

    def dtype(self, name: str) -> Any:
        """Unless JAX is set to 64 bits, it has 32 at most."""
        return jax.dtypes.canonicalize_dtype(super().dtype(name))

    def cast(self, x: Array, dtype: str) -> Array:
        return jnp.asarray(x).astype(self.dtype(dtype))

    def at_least(self, flags: Array) -> Array:
        return jnp.arange(flags.shape[0])

    def length(self, needed: Array, most: int) -> int:
        return most

    def einsum(self, equation: str, *operands: Array) -> Array:
        return jnp.einsum(equation, *operands)

    def erf(self, x: Array) -> Array:
        return lax.erf(x)

    def add_at(self, shape: Shape, index: Sequence[Array], values: Array) -> Array:
        return jnp.zeros(shape, values.dtype).at[tuple(index)].add(values)


class Shard:
    """Must be made inside the mapped function."""

    def __init__(self, mesh: Mesh, library: Library, draw: Array) -> None:
        self._mesh = mesh
        self._library = library
        self.draw = draw
        self.counts: Counted = {}
        self._place = {axis: lax.axis_index(axis) for axis in mesh.names}

    def compute(self, op: Compute, operands: Sequence[Array]) -> list[Array]:
        return op.on_device(operands, self._mesh, self._place, self._library, self.draw, self.counts)

    def transfer(self, move: Transfer, value: Array) -> Array:
        return functools.reduce(self._hop, move.hops, value)

    def add(self, total: Array, term: Array) -> Array:
        return total + term

    def zeros(self, tensor: TensorType, layout: Layout) -> Array:
        part = blocks.region(tensor.shape, layout, self._mesh, self._place)
        return jnp.zeros([span.size for span in part], self._library.dtype(tensor.dtype))

    def made_partial(self, block: Array, layout: Layout) -> Array:
        if not layout.partial:
            return block
        return jnp.where(blocks.holds_zeros(layout, self._mesh, self._place), jnp.zeros_like(block), block)

    def reduced(self, block: Array, layout: Layout, axes: tuple[str, ...]) -> Array:
        if not axes:
            return block
        numbers = block.astype(jnp.uint8) if block.dtype == bool else block
        return _ALL_REDUCE[layout.reduction](numbers, axes).astype(block.dtype)

    def _hop(self, block: Array, hop: Hop) -> Array:
        collective, axes, before, after, _ = hop
        joined_dim, cut_dim = blocks.changed_dims(before, after)
        match collective:
            case Collective.SLICE:
                part = blocks.sliced_region(block.shape, before, after, self._mesh, self._place)
                return lax.dynamic_slice(block, [jnp.int32(span.start) for span in part], [span.size for span in part])
            case Collective.ALL_GATHER:
                return lax.all_gather(block, axes, axis=joined_dim, tiled=True)
            case Collective.REDUCE_SCATTER:
                return self._reduce_scatter(block, before, axes, cut_dim)
            case Collective.ALL_REDUCE:
                return self.reduced(block, before, axes)
            case Collective.ALL_TO_ALL:
                block = blocks.with_groups_in_a_row(block, before, after, self._mesh)
                block = lax.all_to_all(block, axes, cut_dim, joined_dim, tiled=True)
                return blocks.with_groups_in_place(block, before, after, self._mesh)
            case Collective.PERMUTE:
                return lax.ppermute(block, axes, blocks.permute_pairs(before, after, axes, self._mesh))
            case _:
                assert_never(collective)

    def _reduce_scatter(self, block: Array, before: Layout, axes: tuple[str, ...], cut_dim: int) -> Array:
        members = self._mesh.pieces(axes)
        if before.reduction in ("sum", "avg"):
            numbers = block.astype(jnp.uint8) if block.dtype == bool else block
            total = lax.psum_scatter(numbers, axes, scatter_dimension=cut_dim, tiled=True)
            return (total / members if before.reduction == "avg" else total).astype(block.dtype)
        # JAX scatters only sums. An all-to-all sends the same bytes, and leaves the terms to be reduced here.
        terms = lax.all_to_all(block[None], axes, cut_dim + 1, 0, tiled=True)
        return getattr(jnp, before.reduction)(terms, axis=0)
