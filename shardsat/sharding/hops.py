"""All layouts of a shape, and the hops between them. Five axes give millions of hops, so they are made as arrays.

A layout is a row with one code for each mesh axis, and its key has those codes as its bytes.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardsat.base.errors import InputError
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import MAX_AXES, Mesh
from shardsat.sharding.moves import Collective
from shardsat.sharding.tensor import Shape

Ints = NDArray[np.int64]

MAX_LAYOUTS = 50_000
_LEAST_QUEUE_RANK = 5
_MAX_PERMUTES = 10_000_000
# An axis that splits has the code _FIRST_DIM + MAX_AXES x its dim + its position there, major first.
_IDLE, _PARTIAL, _FIRST_DIM = 0, 1, MAX_AXES
_COLLECTIVES = tuple(Collective)


class HopKind(NamedTuple):
    """All that a hop's price depends on, besides the tensor's size."""

    collective: Collective
    axes: Axes
    pieces_before: int


class _Hops(NamedTuple):
    collective: Collective
    sources: Ints
    targets: Ints
    """-1 where the split would not be even."""
    masks: Ints
    """A bit for each axis that it runs over."""


class LayoutList:
    """Every even layout, co-sharded ones too. The replicated one is first. Sums stand for all reductions."""

    def __init__(self, shape: Shape, mesh: Mesh) -> None:
        self.shape = shape
        self.mesh = mesh
        self.axes = mesh.splitting_axes
        self.codes = np.zeros((1, 0), dtype=np.int64)
        self.dim_pieces = np.ones((1, len(shape)), dtype=np.int64)
        self.lengths = np.zeros_like(self.dim_pieces)
        """By layout and dim, how many axes split it."""
        for axis in self.axes:
            self._add_axis(mesh.size(axis))
            self.refuse_above(MAX_LAYOUTS, len(self), "layouts")
        self.pieces = self.dim_pieces.prod(axis=1)
        self.weights = 256 ** np.arange(len(self.axes))
        self.keys = self.codes @ self.weights
        self._by_key = self.keys.argsort()
        self._sorted_keys = self.keys[self._by_key]
        self.layout = functools.cache(self._decoded)
        self.number = functools.cache(self._encoded)

    def __len__(self) -> int:
        return len(self.codes)

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        return list(map(self.layout, range(len(self))))

    def numbers(self, keys: Ints) -> Ints:
        found = self._by_key[self._sorted_keys.searchsorted(keys) % len(self)]
        return np.where(self.keys[found] == keys, found, -1)

    def refuse_above(self, most: int, count: int, what: str) -> None:
        if count > most:
            raise InputError(
                f"a tensor of rank {len(self.shape)} has more than {most} {what} on the {len(self.axes)} axes of "
                f"mesh {self.mesh}, too many to search. Merge some mesh axes."
            )

    def _add_axis(self, size: int) -> None:
        """It is idle, or takes any position on a dim that it divides, or is partial."""
        rank, positions = len(self.shape), range(self.codes.shape[1], -1, -1)
        dims, places = np.array([(rank, 0), *itertools.product(range(rank), positions), (rank, 0)]).T
        options = np.array([_IDLE, *_code(dims, places)[1:-1], _PARTIAL])
        divides = np.array(self.shape, dtype=np.int64) % (self.dim_pieces * size) == 0
        room = np.column_stack([(self.lengths + 1) * divides, np.ones(len(self), dtype=np.int64)])
        rows, chosen = np.nonzero(places < room[:, dims])
        codes, new, joined = self.codes[rows], options[chosen, None], dims[chosen, None] == np.arange(rank)
        is_pushed = (_dim(codes) == dims[chosen, None]) & (codes >= new)
        self.codes = np.hstack([codes + is_pushed, new])
        self.dim_pieces, self.lengths = self.dim_pieces[rows] * size**joined, self.lengths[rows] + joined

    def _decoded(self, number: int) -> Layout:
        dims: list[Axes] = [()] * len(self.shape)
        partial: Axes = ()
        for code, axis in sorted(zip(self.codes[number].tolist(), self.axes, strict=True)):
            if code >= _FIRST_DIM:
                dims[code // MAX_AXES - 1] += (axis,)
            elif code == _PARTIAL:
                partial += (axis,)
        return Layout(tuple(dims), partial)

    def _encoded(self, layout: Layout) -> int:
        """An absent tensor is on no path, so any number will do for it."""
        if layout.is_absent:
            return 0
        codes = dict.fromkeys(layout.partial, _PARTIAL)
        for dim, axes in enumerate(layout.dims):
            codes.update(zip(axes, itertools.count(_FIRST_DIM + MAX_AXES * dim)))
        key = bytes([codes.get(axis, _IDLE) for axis in self.axes]).ljust(MAX_AXES, b"\0")
        return self._numbers[int.from_bytes(key, "little", signed=True)]

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        return dict(zip(self.keys.tolist(), itertools.count()))


class HopGraph:
    """Hops in compressed rows, by source. With `merges_axes`, one gather or scatter may run over several axes of a dim.

    Blocks stay contiguous only if axes leave and join a dim at its minor end.
    """

    def __init__(self, listed: LayoutList, merges_axes: bool = False) -> None:
        self.listed = listed
        self._most_axes = len(listed.axes) if merges_axes else 1
        self._bits = 1 << np.arange(len(listed.axes))
        self._partial_masks = (listed.codes == _PARTIAL) @ self._bits
        self._next_codes = _code(np.arange(len(listed.shape)), listed.lengths)
        """By layout and dim, the code of an axis that joins it."""
        parts = [
            self._permutes(),
            *self._leaving_dims(),
            *self._regroupings(),
            *self._scatters(),
            self._all_reduces(),
            self._slices(),
        ]
        levels, level_of = np.unique(listed.pieces, return_inverse=True)
        sizes = (len(_COLLECTIVES), 1 << len(listed.axes), len(levels))
        columns = []
        for collective, sources, targets, masks in parts:
            kinds = (_COLLECTIVES.index(collective) * sizes[1] + masks) * sizes[2] + level_of[sources]
            # Narrow integers save memory, and NumPy sorts them by radix.
            columns.append([each.astype(np.uint16)[targets >= 0] for each in (sources, targets)])
            columns[-1].append(kinds.astype(np.int32)[targets >= 0])
        sources, targets, kinds = map(np.concatenate, zip(*columns, strict=True))
        order, is_used = sources.argsort(kind="stable"), np.bincount(kinds) > 0
        self.sources, self.targets = sources[order], targets[order]
        self.kind_of = (is_used.cumsum() - 1).astype(np.int32)[kinds[order]]
        self.row_starts = np.append(0, np.bincount(sources, minlength=len(listed)).cumsum())
        self.kinds = [
            HopKind(_COLLECTIVES[number], tuple(itertools.compress(listed.axes, mask & self._bits)), int(levels[level]))
            for number, mask, level in zip(*np.unravel_index(np.flatnonzero(is_used), sizes), strict=True)
        ]

    def axes_of(self, hop: int) -> Axes:
        """In the order that they have on their dim, where the hop has one."""
        collective, axes, _ = self.kinds[int(self.kind_of[hop])]
        if collective is Collective.PERMUTE:
            return axes
        end = self.targets if collective is Collective.REDUCE_SCATTER else self.sources
        layout = self.listed.layout(int(end[hop]))
        return tuple(axis for axis in (*layout.split_axes, *layout.partial) if axis in axes)

    def _leaving_dims(self) -> Iterator[_Hops]:
        listed = self.listed
        for count in range(1, len(listed.axes) + 1):
            sources, dims = np.nonzero(listed.lengths >= count)
            codes, first = listed.codes[sources], self._next_codes[sources, dims, None] - count
            leaves = (first <= codes) & (codes < first + count)
            emptied, masks = (codes * ~leaves) @ listed.weights, leaves @ self._bits
            if count <= self._most_axes:
                yield _Hops(Collective.ALL_GATHER, sources, listed.numbers(emptied), masks)
            rows, others = np.nonzero(dims[:, None] != np.arange(len(listed.shape)))
            arrived = (codes[rows] - first[rows] + self._next_codes[sources[rows], others, None]) * leaves[rows]
            targets = listed.numbers(emptied[rows] + arrived @ listed.weights)
            yield _Hops(Collective.ALL_TO_ALL, sources[rows], targets, masks[rows])

    def _regroupings(self) -> Iterator[_Hops]:
        """The experts' queues have two dims of groups. One all-to-all moves axes of both to the experts, or back."""
        listed = self.listed
        counts = range(1, len(listed.axes) if len(listed.shape) >= _LEAST_QUEUE_RANK else 0)
        for outer, inner in itertools.product(counts, counts):
            sources = np.flatnonzero((listed.lengths[:, :2] >= (outer, inner)).all(axis=1))
            codes, (ends, arrival) = listed.codes[sources], np.split(self._next_codes[sources, :3], [2], axis=1)
            moved = codes
            for first, count, place in ((ends[:, :1] - outer, outer, 0), (ends[:, 1:] - inner, inner, outer)):
                moved = np.where((first <= codes) & (codes < first + count), codes - first + arrival + place, moved)
            targets, masks = listed.numbers(moved @ listed.weights), (moved != codes) @ self._bits
            yield _Hops(Collective.ALL_TO_ALL, sources, targets, masks)
            yield _Hops(Collective.ALL_TO_ALL, targets[targets >= 0], sources[targets >= 0], masks[targets >= 0])

    def _scatters(self) -> Iterator[_Hops]:
        """Those over one more axis extend those over fewer."""
        listed = self.listed
        sources, dims = np.nonzero(np.ones_like(listed.lengths))
        reached, masks = sources, np.zeros_like(sources)
        for _ in range(self._most_axes):
            rows, axes = np.nonzero((listed.codes[reached] == _PARTIAL) & (reached >= 0)[:, None])
            sources, dims, before, masks = sources[rows], dims[rows], reached[rows], masks[rows] | 1 << axes
            change = (self._next_codes[before, dims] - _PARTIAL) * listed.weights[axes]
            reached = listed.numbers(listed.keys[before] + change)
            yield _Hops(Collective.REDUCE_SCATTER, sources, reached, masks)

    def _all_reduces(self) -> _Hops:
        listed, groups = self.listed, np.arange(1 << len(self._bits))
        sources, masks = np.nonzero((groups & ~self._partial_masks[:, None] == 0) & (groups > 0))
        reduced = (groups[:, None] & self._bits > 0) @ listed.weights * _PARTIAL
        return _Hops(Collective.ALL_REDUCE, sources, listed.numbers(listed.keys[sources] - reduced[masks]), masks)

    def _slices(self) -> _Hops:
        """One slice may add minor axes to any number of dims. They are found from their targets."""
        listed = self.listed
        targets = sources = np.arange(len(listed))
        for dim in range(len(listed.shape)):
            rows, kept = np.nonzero(np.arange(len(listed.axes)) < listed.lengths[sources, dim, None])
            codes = listed.codes[sources[rows]]
            added = (_dim(codes) == dim) & (codes >= _code(dim, kept[:, None]))
            sources = np.append(sources, listed.numbers((codes * ~added) @ listed.weights))
            targets = np.append(targets, targets[rows])
        return _Hops(Collective.SLICE, sources[len(listed) :], targets[len(listed) :], 0 * sources[len(listed) :])

    def _permutes(self) -> _Hops:
        """Between layouts with equal blocks, over the axes whose dim or stride changes."""
        listed = self.listed
        blocks = np.column_stack([listed.dim_pieces, self._partial_masks])
        order = np.lexsort(blocks.T)
        starts = np.flatnonzero(np.append(True, np.diff(blocks[order], axis=0).any(axis=1)))
        sizes = np.diff(starts, append=len(order))
        listed.refuse_above(_MAX_PERMUTES, sizes @ (sizes - 1), "permutes between its layouts")
        own, other = listed.codes[:, :, None], listed.codes[:, None, :]
        is_minor = (_dim(own) == _dim(other)) & (other > own)
        strides = (np.array([listed.mesh.size(axis) for axis in listed.axes], dtype=np.int64) ** is_minor).prod(axis=2)
        places = (strides * len(listed.shape) + _dim(listed.codes)) * (listed.codes >= _FIRST_DIM)
        parts = [np.zeros((3, 0), dtype=np.int32)]
        for size in set(sizes.tolist()) - {1}:
            members = order[starts[sizes == size, None] + np.arange(size)]
            masks = np.zeros((len(members), size, size), dtype=np.uint8)
            for axis, place in enumerate(np.moveaxis(places[members], 2, 0)):
                masks |= (place[:, :, None] != place[:, None, :]).view(np.uint8) << axis
            ends = np.broadcast_arrays(members[:, :, None], members[:, None, :])
            parts.append(np.array([each[masks > 0] for each in (*ends, masks)], dtype=np.int32))
        return _Hops(Collective.PERMUTE, *np.hstack(parts))


def _code(dim: Ints | int, position: Ints) -> Ints:
    return _FIRST_DIM + MAX_AXES * dim + position


def _dim(codes: Ints) -> Ints:
    """-1 for an axis that splits nothing."""
    return codes // MAX_AXES - 1
