"""Filling a sketch's pools for a mesh. All times come from the cost model."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.cost.model import CostModel, Work
from shardsat.relaxation import kernels
from shardsat.relaxation.networks import Networks, Table
from shardsat.relaxation.resources import BACKWARD, FORWARD, RESIDENT
from shardsat.relaxation.skeleton import Kind, Op
from shardsat.relaxation.states import COLLECTIVES, FIRST_CLASS, digits, hops, mask_of
from shardsat.sharding.moves import Collective
from shardsat.solver.dual.simd import LANES

_PERMUTE = COLLECTIVES.index(Collective.PERMUTE)


def subset_sizes(sizes: Sequence[Sequence[int]]) -> Ints:
    """By mesh and mask, the devices along those axes."""
    array = np.array(sizes, dtype=np.int64)
    chosen = np.arange(1 << array.shape[1])[:, None] >> np.arange(array.shape[1]) & 1
    products: Ints = (array[:, None, :] ** chosen).prod(axis=-1)
    return products


def node_values(networks: Networks, costs: CostModel, pieces: Ints) -> Floats:
    """By mesh, the pool of values. `pieces` has the meshes' subset sizes."""
    parts = [
        _shares(key, networks.axes, pieces) if isinstance(key, int) else _op_times(networks, key, costs, pieces)
        for key in networks.values
    ]
    return np.hstack([np.zeros((len(pieces), 0)), *parts])


def _shares(classes: int, axes: int, pieces: Ints) -> Floats:
    shares: Floats = 1 / pieces[:, mask_of(digits(classes, axes) >= FIRST_CLASS)]
    shares[:, -1] = 0
    return shares


def _op_times(networks: Networks, op: Op, costs: CostModel, pieces: Ints) -> Floats:
    """Infinite where a factor does not divide."""
    (_, starts, factors, sizes, splits), signature = networks.ops[op][0], op.signature
    divides = ~(sizes[:, None] % pieces[:, factors]).any(axis=1)
    times = np.zeros(divides.shape)
    if signature.launches or signature.flops or any(signature.traffic):
        elements = np.array([form.tensor.elements for form in op.forms], dtype=np.int64)
        touched = (elements[:, None] // pieces[:, splits] * np.array(signature.traffic)[:, None]).sum(axis=1)
        work = Work(pieces[:, np.bitwise_or.reduce(splits)], touched)
        if scores := signature.scores:
            queries = signature.rule.operands[scores.query_operand][1]
            masks = factors[[name in queries for name, _ in signature.rule.factors]].sum(axis=0)
            work = work._replace(query_pieces=np.where(divides, pieces[:, masks], 1))
        times = costs.kernel_time(signature, work).astype(np.float64)
    least = np.minimum.reduceat(np.where(divides, times, np.inf), starts, axis=1)
    return np.hstack([least] * (1 + op.chooses) + [np.zeros((len(pieces), int(op.is_optional)))])


def even_time(kind: Kind, costs: CostModel, devices: int) -> int:
    """Of one microbatch, if the ops that must run are split over all devices. Attention is split by whole sequences."""
    total = 0
    for op, _, resource in kind.vertices:
        if op and not op.is_optional and resource in (FORWARD, BACKWARD) and not op.signature.is_view:
            touched = sum(
                form.tensor.elements // devices * size
                for form, size in zip(op.forms, op.signature.traffic, strict=True)
            )
            total += int(costs.kernel_time(op.signature, Work(devices, touched)))
    return total


def even_memory(kind: Kind, devices: int) -> float:
    """Of the weights, their gradients and the optimizer's state, if all devices share them."""
    held = (
        form.tensor.elements * size for _, form, size, resource in kind.held if form.is_weight and resource == RESIDENT
    )
    return sum(held) / devices


class HopPrices:
    """The times of collectives, remembered from one mesh to the next."""

    def __init__(self) -> None:
        self._known: dict[tuple[Hashable, bool], dict[int, list[int]]] = defaultdict(dict)

    def time(self, costs: CostModel, collective: Collective, axes: tuple[str, ...], size: int, bucketed: bool) -> int:
        known = self._known[costs.placement(axes), bucketed].get(size) or self.of(costs, axes, [size], bucketed)[0]
        return known[COLLECTIVES.index(collective)]

    def of(self, costs: CostModel, axes: tuple[str, ...], sizes: list[int], bucketed: bool) -> list[list[int]]:
        """By the bytes that a device holds beforehand, and by collective."""
        known = self._known[costs.placement(axes), bucketed]
        for size in set(sizes).difference(known):
            known[size] = [
                costs.traffic(each, axes, size, bucketed).nanoseconds if size and each is not Collective.SLICE else 0
                for each in COLLECTIVES
            ]
        return [known[size] for size in sizes]


class Tables:
    """The edges' tables on one mesh."""

    def __init__(self, networks: Networks, costs: CostModel, known: HopPrices) -> None:
        self._networks = networks
        self._costs = costs
        self._known = known
        names = costs.mesh.splitting_axes
        self._sizes = np.array([costs.mesh.size(axis) for axis in names], dtype=np.int64)
        self._pieces = subset_sizes([self._sizes.tolist()])
        self._groups = [
            tuple(axis for at, axis in enumerate(names) if mask >> at & 1) for mask in range(1 << len(names))
        ]
        self.pool = np.zeros(max((place.stop for place in networks.tables.values()), default=0) + LANES)
        for table, place in networks.tables.items():
            if not table.closes:
                (self._fill_memory if table.item_bytes else self._fill_moves)(table, self.pool[place])
        self.has_cuts = costs.pipeline is not None
        self.sending = functools.cache(self._sending)

    def _fill_memory(self, table: Table, out: Floats) -> None:
        kernels.copy_sizes(table.nbytes * _shares(table.classes, self._networks.axes, self._pieces)[0], out)

    def _fill_moves(self, table: Table, out: Floats) -> None:
        costs, axes, pieces = self._costs, self._networks.axes, self._pieces[0].tolist()
        bucketed = table.is_weight and costs.has_buckets
        prices, sizes = (
            np.zeros((len(pieces), len(pieces), len(COLLECTIVES))),
            [table.nbytes // each for each in pieces],
        )
        for group in range(1, len(pieces)):
            prices[group] = self._known.of(costs, self._groups[group], sizes, bucketed)
        # A permute also runs over the axes whose order alone changes.
        for bit in (1 << axis for axis in range(axes)):
            wider = prices[np.arange(len(pieces)) | bit, :, _PERMUTE]
            prices[:, :, _PERMUTE] = np.minimum(prices[:, :, _PERMUTE], wider)
        by_collective = np.ascontiguousarray(prices.transpose(2, 0, 1))
        states = digits(table.classes, axes)
        kernels.shortest_moves(hops(table.classes, axes), states, self._sizes, by_collective, _PERMUTE, out)

    def moves(self, table: Table) -> Floats:
        """By source and target, and then by target and source."""
        cells = self.pool[self._networks.tables[table]]
        return cells.reshape(2, side := math.isqrt(len(cells) // 2), side)

    def _sending(self, table: Table, leaves: bool) -> Floats:
        """For each present state at a border, what a cut adds there: half of a send, and the move to or from it."""
        sizes = (table.nbytes // self._pieces[0]).tolist()
        halves = [
            times[_PERMUTE] / 2 for times in self._known.of(self._costs, (str(self._costs.pipeline),), sizes, False)
        ]
        sends = np.array(halves)[mask_of(digits(table.classes, self._networks.axes) >= FIRST_CLASS)]
        sends[-1] = np.inf
        least: Floats = (self.moves(table)[int(not leaves)] + sends)[:-1].min(axis=1)
        return least

    def open_ring(self, table: Table, toll: float, toll_at_a_cut: float) -> None:
        """Fill the edge that closes a ring: the tensor moves, or it changes its state for a toll."""
        closing, passing = self.moves(table._replace(closes=True)), toll
        if self.has_cuts:
            leaving, entering = (self.sending(table, leaves) for leaves in (True, False))
            passing = np.minimum(toll, (leaving - leaving.min())[:, None] + (entering - entering.min() + toll_at_a_cut))
        closing[0] = self.moves(table)[0]
        np.minimum(closing[0, :-1, :-1], passing, out=closing[0, :-1, :-1])
        closing[1] = closing[0].T
