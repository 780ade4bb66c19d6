"""Collectives that take many tensors in one call, and run while the caller computes."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, assert_never

import torch
from torch import distributed

from shardsat.cost.routes import Hop
from shardsat.runtime import blocks
from shardsat.runtime.kernels.library import Array
from shardsat.sharding.moves import Collective
from shardsat.torch.cluster import Cluster, as_bytes

_OPERATIONS = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN"}

Journey = Generator[tuple[Hop, Array], Array, Array]
"""It yields each hop with the block to send, is sent the block that arrives, and returns its result."""


def along(hops: Sequence[Hop], block: Array) -> Journey:
    for hop in hops:
        block = yield hop, block
    return block


class Bucket:
    """Journeys that travel together. Their first collectives start at once, and `finish` sees the rest through."""

    def __init__(self, cluster: Cluster, journeys: Iterable[Journey]) -> None:
        self._cluster = cluster
        self._journeys = list(journeys)
        self._results: list[Array] = [None] * len(self._journeys)
        self._flights = self._start(dict.fromkeys(range(len(self._journeys))))

    def finish(self) -> list[Array]:
        while self._flights:
            arrived = {at: block for places, land in self._flights for at, block in zip(places, land(), strict=True)}
            self._flights = self._start(arrived)
        results, self._results = self._results, []  # Or they would live as long as the bucket does.
        return results

    def _start(self, arrived: dict[int, Array]) -> list[tuple[Sequence[int], Callable[[], list[Array]]]]:
        alike: dict[Hashable, list[tuple[int, Hop, Array]]] = defaultdict(list)
        for at, block in arrived.items():
            try:
                hop, block = self._journeys[at].send(block)
                while hop.collective is Collective.SLICE:
                    hop, block = self._journeys[at].send(self._sliced(hop, block))
            except StopIteration as stop:
                self._results[at] = stop.value
                continue
            pairs = (hop.before, hop.after) if hop.collective is Collective.PERMUTE else None
            alike[hop.collective, hop.axes, hop.before.reduction, block.dtype, pairs].append((at, hop, block))
        columns = (tuple(zip(*each, strict=True)) for each in alike.values())
        return [(places, _Flight(self._cluster, hops, sent).land) for places, hops, sent in columns]

    def _sliced(self, hop: Hop, block: Array) -> Array:
        part = blocks.sliced_region(block.shape, hop.before, hop.after, self._cluster.mesh, self._cluster.place)
        return block[blocks.as_index(part)].clone()


class _Flight:
    """One call of the back end. A buffer has a row for each member, or just one, with the tensors side by side."""

    def __init__(self, cluster: Cluster, hops: Sequence[Hop], sent: Sequence[Array]) -> None:
        self._cluster, self._hops, self._dtype = cluster, hops, sent[0].dtype
        self._group, self._order = cluster.along(hops[0].axes)
        self._is_in_order = self._order == sorted(self._order)
        parts = [self._cut(hop, block) for hop, block in zip(hops, sent, strict=True)]
        self._shapes = [part.shape[1:] for part in parts]
        rows = [part.reshape(len(part), -1) for part in parts]
        writes_in_place = hops[0].collective is Collective.ALL_REDUCE
        outgoing = torch.cat(rows, 1) if len(rows) > 1 or writes_in_place else rows[0].contiguous()
        self._received, self._work = self._call(hops[0], outgoing)

    def _cut(self, hop: Hop, block: Array) -> Array:
        if (dim := blocks.changed_dims(hop.before, hop.after)[1]) < 0 or hop.collective is Collective.PERMUTE:
            return block[None]
        block = blocks.with_groups_in_a_row(block, hop.before, hop.after, self._cluster.mesh)
        pieces = block.unflatten(dim, (len(self._order), -1)).movedim(dim, 0)
        return pieces if self._is_in_order else pieces[[self._order.index(each) for each in range(len(pieces))]]

    def _call(self, hop: Hop, outgoing: Array) -> tuple[Array, Any]:
        start, group = self._cluster.start, self._group
        match hop.collective:
            case Collective.ALL_GATHER:
                received = outgoing.new_empty((len(self._order), outgoing.shape[1]))
                return received, start(distributed.all_gather_single, group, as_bytes(received), as_bytes(outgoing))
            case Collective.REDUCE_SCATTER:
                terms = _reducible(outgoing)
                total = terms.new_empty((1, terms.shape[1]))
                return total, start(distributed.reduce_scatter_single, group, total[0], terms.view(-1), _operation(hop))
            case Collective.ALL_REDUCE:
                total = _reducible(outgoing)
                return total, start(distributed.all_reduce, group, total, _operation(hop))
            case Collective.ALL_TO_ALL | Collective.PERMUTE:
                received = torch.empty_like(outgoing)
                sizes = self._pair(hop, outgoing.nbytes) if hop.collective is Collective.PERMUTE else ()
                return received, start(
                    distributed.all_to_all_single, group, as_bytes(received), as_bytes(outgoing), *sizes
                )
            case Collective.SLICE:
                raise ValueError("a slice sends nothing")
            case _:
                assert_never(hop.collective)

    def _pair(self, hop: Hop, size: int) -> tuple[list[int], list[int]]:
        """An all-to-all with one non-empty part: unlike a send, it is safe as a group's first call under NCCL."""
        mesh, order = self._cluster.mesh, self._order
        me = blocks.index_along(hop.axes, mesh, self._cluster.place)
        incoming, outgoing = [0] * len(order), [0] * len(order)
        for sender, receiver in blocks.permute_pairs(hop.before, hop.after, hop.axes, mesh):
            if sender == me:
                outgoing[order[receiver]] = size
            if receiver == me:
                incoming[order[sender]] = size
        return incoming, outgoing

    def land(self) -> list[Array]:
        self._cluster.wait(self._work)
        received, first = self._received, self._hops[0]
        if first.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
            received = (received / len(self._order) if first.before.reduction == "avg" else received).to(self._dtype)
        if len(received) > 1 and not self._is_in_order:
            received = received[self._order]
        found = []
        parts = received.split([shape.numel() for shape in self._shapes], 1)
        for hop, shape, part in zip(self._hops, self._shapes, parts, strict=True):
            pieces, dim = part.view(len(part), *shape), blocks.changed_dims(hop.before, hop.after)[0]
            if len(pieces) == 1:
                found.append(pieces[0])
                continue
            joined = pieces.movedim(0, dim).flatten(dim, dim + 1)
            found.append(blocks.with_groups_in_place(joined, hop.before, hop.after, self._cluster.mesh))
        return found


def _reducible(block: Array) -> Array:
    if block.dtype == torch.bool:
        return block.to(torch.uint8)
    return block.float() if block.is_floating_point() and block.element_size() == 1 else block


def _operation(hop: Hop) -> Any:
    return getattr(distributed.ReduceOp, _OPERATIONS[hop.before.reduction])
