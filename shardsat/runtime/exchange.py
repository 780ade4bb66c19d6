"""Collectives among simulated devices. A device gets another's data only through `Wires.send`."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, assert_never

import numpy as np

from shardsat.cost.routes import Hop
from shardsat.runtime.blocks import (
    as_index,
    changed_dims,
    groups,
    permute_pairs,
    places,
    sliced_region,
    with_groups_in_a_row,
    with_groups_in_place,
)
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective

_COMBINE: dict[str, Any] = {"sum": np.add, "avg": np.add, "max": np.maximum, "min": np.minimum}


class Wires:
    def __init__(self) -> None:
        self._sent: Counter[int] = Counter()

    def send(self, sender: int, data: Array) -> Array:
        if data.size:
            self._sent[sender] += data.size
        return data

    @property
    def elements_sent(self) -> Fraction:
        """The mean over the devices that send. Loads differ only where an all-reduce's elements do not divide."""
        return Fraction(self._sent.total(), len(self._sent) or 1)


def run_hop(hop: Hop, blocks: Sequence[Array], mesh: Mesh, wires: Wires) -> list[Array]:
    """Every device's block after the hop."""
    after = list(blocks)
    for devices in groups(hop.axes, mesh):
        group = _Group(hop, mesh, devices, wires)
        for device, block in zip(devices, group.run([blocks[at] for at in devices]), strict=True):
            after[device] = block
    return after


class _Group:
    def __init__(self, hop: Hop, mesh: Mesh, devices: list[int], wires: Wires) -> None:
        self._hop = hop
        self._mesh = mesh
        self._devices = devices
        self._wires = wires
        self._size = len(devices)
        self._joined_dim, self._cut_dim = changed_dims(hop.before, hop.after)

    def run(self, blocks: list[Array]) -> list[Array]:
        match self._hop.collective:
            case Collective.SLICE:
                return self._slice(blocks)
            case Collective.ALL_GATHER:
                return self._all_gather(blocks)
            case Collective.REDUCE_SCATTER:
                return self._reduce_scatter(blocks)
            case Collective.ALL_REDUCE:
                return self._all_reduce(blocks)
            case Collective.ALL_TO_ALL:
                return self._all_to_all(blocks)
            case Collective.PERMUTE:
                return self._permute(blocks)
            case _:
                assert_never(self._hop.collective)

    def _slice(self, blocks: list[Array]) -> list[Array]:
        """Its group is one device."""
        (block,), place = blocks, places(self._mesh)[self._devices[0]]
        return [
            block[as_index(sliced_region(block.shape, self._hop.before, self._hop.after, self._mesh, place))].copy()
        ]

    def _all_gather(self, blocks: list[Array]) -> list[Array]:
        return [np.concatenate(pieces, self._joined_dim) for pieces in self._pass_around(blocks)]

    def _reduce_scatter(self, blocks: list[Array]) -> list[Array]:
        return self._reduce_around([np.split(block, self._size, self._cut_dim) for block in blocks])

    def _all_reduce(self, blocks: list[Array]) -> list[Array]:
        reduced = self._reduce_around([np.array_split(block.reshape(-1), self._size) for block in blocks])
        return [np.concatenate(pieces).reshape(blocks[0].shape) for pieces in self._pass_around(reduced)]

    def _all_to_all(self, blocks: list[Array]) -> list[Array]:
        ends, members = (self._hop.before, self._hop.after, self._mesh), range(self._size)
        chunks = [np.split(with_groups_in_a_row(block, *ends), self._size, self._cut_dim) for block in blocks]
        received = ([self._send(sender, to, chunks[sender][to]) for sender in members] for to in members)
        return [with_groups_in_place(np.concatenate(each, self._joined_dim), *ends) for each in received]

    def _permute(self, blocks: list[Array]) -> list[Array]:
        pairs = permute_pairs(self._hop.before, self._hop.after, self._hop.axes, self._mesh)
        return [self._send(sender, to, blocks[sender]).copy() for sender, to in pairs]

    def _send(self, sender: int, to: int, data: Array) -> Array:
        return data if sender == to else self._wires.send(self._devices[sender], data)

    def _pass_around(self, pieces: list[Array]) -> list[list[Array]]:
        """Each member's piece travels once around the ring. Returns what each member has collected."""
        collected: list[list[Array]] = [[] for _ in pieces]
        for owner, piece in enumerate(pieces):
            collected[owner].append(piece)
            for sender in range(owner, owner + self._size - 1):
                to = (sender + 1) % self._size
                collected[to].append(self._send(sender % self._size, to, piece))
        return collected

    def _reduce_around(self, chunks: list[list[Array]]) -> list[Array]:
        """Chunk i starts at member i + 1 and ends at member i, and each member on its way adds its own term."""
        reduction, totals = self._hop.before.reduction, []
        for owner in range(self._size):
            total = chunks[(owner + 1) % self._size][owner]
            for sender in range(owner + 1, owner + self._size):
                to = (sender + 1) % self._size
                total = _COMBINE[reduction](self._send(sender % self._size, to, total), chunks[to][owner])
            totals.append((total / self._size).astype(total.dtype) if reduction == "avg" else total)
        return totals
