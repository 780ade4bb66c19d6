"""Filling a relaxation's pools for a mesh. All times come from the cost model."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardsat.base.jit import Floats, Ints
from shardsat.cost.model import LOOSE, CostModel, Packing
from shardsat.relaxation import kernels
from shardsat.relaxation.networks import RUNS, Held, Networks, Table
from shardsat.relaxation.op_times import SHAVED, OpTimes
from shardsat.relaxation.scaling import Sizes
from shardsat.relaxation.states import COLLECTIVES, digits, hops, mask_of
from shardsat.sharding.layout import Axes
from shardsat.sharding.moves import Collective

_PERMUTE = COLLECTIVES.index(Collective.PERMUTE)


def subset_sizes(sizes: ArrayLike) -> NDArray[Any]:
    """By mesh and mask, the devices along those axes."""
    array = np.asarray(sizes)
    products = np.ones((len(array), 1 << array.shape[1]), dtype=array.dtype if array.size else np.int64)
    for axis, size in enumerate(array.T):
        products[:, 1 << axis : 2 << axis] = products[:, : 1 << axis] * size[:, None]
    return products


@functools.lru_cache(maxsize=4096)
def pieces_by_mask(sizes: tuple[int, ...]) -> Ints:
    """The same for one mesh."""
    pieces: Ints = subset_sizes([sizes])[0]
    return pieces


def whole_bytes(size: float) -> int:
    """Rounded down, but not for an error in the last digits."""
    return int(size / SHAVED)


@functools.lru_cache(maxsize=256)
def groups_of(names: Axes) -> list[Axes]:
    """By mask, from 1 on."""
    return [tuple(axis for at, axis in enumerate(names) if mask >> at & 1) for mask in range(1, 1 << len(names))]


def _shares(classes: int, axes: int, pieces: Ints) -> Floats:
    shares: Floats = 1 / pieces[mask_of(digits(classes, axes) >= kernels.FIRST_CLASS)]
    shares[-1] = 0
    return shares


class HopPrices:
    """The times of collectives, remembered from one mesh to the next."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        """For each number of bytes that a device holds beforehand, its row in every array."""
        self._known: dict[tuple[Hashable, Packing], Floats] = defaultdict(lambda: np.zeros((0, len(COLLECTIVES))))

    def of(self, costs: CostModel, groups: Sequence[Axes], sizes: Ints, packing: Packing) -> Floats:
        """By group of axes, by the bytes that a device holds beforehand, and by collective."""
        distinct, places = np.unique(sizes, return_inverse=True)
        rows = np.array([self._rows.setdefault(size, len(self._rows)) for size in distinct.tolist()], dtype=np.int64)
        found = np.zeros((len(groups), len(rows), len(COLLECTIVES)))
        for number, axes in enumerate(groups):
            known = self._known[key := (costs.placement(axes), packing)]
            if len(known) < len(self._rows):
                known = self._known[key] = np.vstack([known, np.full((len(self._rows), len(COLLECTIVES)), np.nan)])
            for at in np.flatnonzero(np.isnan(known[rows, 0])):
                size = int(distinct[at])
                known[rows[at]] = [
                    costs.traffic(each, axes, size, packing).nanoseconds if size and each is not Collective.SLICE else 0
                    for each in COLLECTIVES
                ]
            found[number] = known[rows]
        return found[:, places.reshape(sizes.shape)]

    def on_axes(self, costs: CostModel, names: Axes, nbytes: Sequence[int], packing: Packing) -> Floats:
        """By tensor, collective, the axes that it runs over, and the axes that split the tensor beforehand."""
        masks, pieces = np.arange(1 << len(names)), pieces_by_mask(tuple(map(costs.mesh.size, names)))
        prices = np.zeros((len(masks), len(nbytes), len(masks), len(COLLECTIVES)))
        sizes = np.array(nbytes, dtype=np.int64)[:, None] // pieces
        prices[1:] = self.of(costs, groups_of(names), sizes, packing)
        # A permute also runs over the axes whose order alone changes.
        for bit in (1 << axis for axis in range(len(names))):
            prices[..., _PERMUTE] = np.minimum(prices[..., _PERMUTE], prices[masks | bit, ..., _PERMUTE])
        return np.ascontiguousarray(prices.transpose(1, 3, 0, 2))

    def half_sends(self, costs: CostModel, sizes: Ints) -> Floats:
        """What sending so many bytes to the next rank of the pipeline takes at either end."""
        return self.of(costs, [(str(costs.pipeline),)], sizes, LOOSE)[0, ..., _PERMUTE] / 2


def fill_moves(classes: int, sizes: Ints, prices: Floats, out: Floats) -> None:
    """With the table of the shortest moves between states, and then its transpose. `prices` is one tensor's."""
    kernels.shortest_moves(hops(classes, len(sizes)), digits(classes, len(sizes)), sizes, prices, _PERMUTE, out)


class Tables:
    """The nodes' values and the edges' tables, on one mesh and at some sizes."""

    def __init__(
        self,
        networks: Networks,
        ops: OpTimes,
        costs: CostModel,
        sizes: Sizes,
        known: HopPrices,
        pool: Floats | None = None,
    ) -> None:
        """It overwrites the `pool` of earlier ones, since fresh memory is slow to fill."""
        self._networks = networks
        self._ratios = sizes.ratios
        self._costs = costs
        self._known = known
        names = costs.mesh.splitting_axes
        self._sizes = np.array([costs.mesh.size(axis) for axis in names], dtype=np.int64)
        self._pieces = pieces_by_mask(tuple(self._sizes.tolist()))
        cells = max((place.stop for place in networks.tables.values()), default=0) + kernels.STRIP
        self.pool = np.zeros(cells) if pool is None else pool
        self.values = np.zeros(max((place.stop for place in networks.values.values()), default=0))
        ops.fill(self.values, costs, self._pieces, sizes)
        shares = functools.cache(lambda classes: _shares(classes, networks.axes, self._pieces))
        for held, place in networks.values.items():
            if isinstance(held, Held):
                self.values[place] = shares(held.classes) * sizes.ratios[held.growth]
            elif held == RUNS:
                self.values[place] = 1, 0
        for table, place in networks.tables.items():
            if table.item_bytes:
                kernels.copy_sizes(table.nbytes * sizes.ratios[table.growth] * shares(table.classes), self.pool[place])
        of_moves = [each for each in networks.tables if not (each.item_bytes or each.closes)]
        for packing in {each.packing for each in of_moves}:
            own = [each for each in of_moves if each.packing == packing]
            for table, prices in zip(
                own, known.on_axes(costs, names, list(map(self._bytes, own)), packing), strict=True
            ):
                fill_moves(table.classes, self._sizes, prices * table.exposed, self.pool[networks.tables[table]])
        self.has_cuts = costs.pipeline is not None
        self.sending = functools.cache(self._sending)

    def _bytes(self, table: Table) -> int:
        return whole_bytes(table.nbytes * self._ratios[table.growth])

    def moves(self, table: Table) -> Floats:
        """By source and target, and then by target and source."""
        cells = self.pool[self._networks.tables[table]]
        return cells.reshape(2, side := math.isqrt(len(cells) // 2), side)

    def _sending(self, table: Table, leaves: bool) -> Floats:
        """For each present state at a border, what a cut adds there: half of a send, and the move to or from it."""
        halves = self._known.half_sends(self._costs, self._bytes(table) // self._pieces)
        sends = (
            self._networks.skeleton.exposed_sends
            * halves[mask_of(digits(table.classes, self._networks.axes) >= kernels.FIRST_CLASS)]
        )
        sends[-1] = np.inf
        least: Floats = (self.moves(table)[int(not leaves)] + sends)[:-1].min(axis=1)
        return least

    def open_ring(self, table: Table, resource: int, toll: float, toll_at_a_cut: float) -> None:
        """Fill the edge that closes a ring: the tensor moves, or it changes its state for a toll."""
        closing, passing = self.moves(table._replace(closes=resource)), toll
        if self.has_cuts:
            leaving, entering = (self.sending(table, leaves) for leaves in (True, False))
            passing = np.minimum(toll, (leaving - leaving.min())[:, None] + (entering - entering.min() + toll_at_a_cut))
        closing[0] = self.moves(table)[0]
        np.minimum(closing[0, :-1, :-1], passing, out=closing[0, :-1, :-1])
        closing[1] = closing[0].T
