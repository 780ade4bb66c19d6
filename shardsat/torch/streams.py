"""A pass in which weights and gradients travel in buckets, beside the compute.

While one bucket of weights is used, the next is fetched. While one bucket of gradients fills, the last is reduced.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from shardsat.runtime.instructions import Compute, Instruction, Transfer
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.sharding.moves import Collective
from shardsat.torch.cluster import Cluster
from shardsat.torch.collectives import Bucket, Journey, along
from shardsat.torch.rank import Rank

Item = TypeVar("Item")
Registers = dict[int, Array]
Onward = Callable[[str, Array], Journey]
"""What becomes of a parameter's gradient, once it lies as the plan holds it."""


class Pass:
    def __init__(self, script: Script, rank: Rank, instructions: Sequence[Instruction]) -> None:
        weights = {update.gradient.register: name for name, update in script.updates.items()}
        self._rank = rank
        self._instructions = instructions = rank.as_kernels(instructions)
        self._fetches = _fetches(instructions, set(script.program.graph.parameters))
        self._gradients = {each: weights[each.writes[0]] for each in instructions if each.writes[0] in weights}
        self._read = {register for each in instructions for register in each.reads}

    def run(self, registers: Registers, onward: Onward | None = None) -> dict[str, Array]:
        """Returns what `onward` makes of each gradient."""
        rank = self._rank
        fetches = [
            (along(move.hops, registers[source]), _largest(rank, move)) for move, source in self._fetches.items()
        ]
        fetched, reduced = in_buckets(rank.cluster, fetches), Conveyor(rank.cluster)
        del fetches
        for each in self._instructions:
            if isinstance(each, Compute):
                registers.update(
                    zip(each.writes, rank.compute(each, [registers[at] for at in each.reads]), strict=True)
                )
            elif onward and each in self._gradients:
                block, hops = registers[each.reads[0]], each.hops
                size = block.nbytes
                if each.writes[0] in self._read:  # A later op cannot wait for the bucket.
                    registers[each.writes[0]] = block = rank.transfer(each, block)
                    hops = []
                reduced.add(_then(along(hops, block), onward, self._gradients[each]), size)
                del block
            elif not each.hops or len(each.reads) > 1:
                registers[each.writes[0]] = registers[each.reads[-1]]
            elif each in self._fetches:
                registers[each.writes[0]] = next(fetched)
            else:
                registers[each.writes[0]] = rank.transfer(each, registers[each.reads[0]])
            for register in each.frees:
                registers.pop(register, None)
        return dict(zip(self._gradients.values(), reduced.finish(), strict=False))


def _then(journey: Journey, onward: Onward, name: str) -> Journey:
    return (yield from onward(name, (yield from journey)))


def _largest(rank: Rank, move: Transfer) -> int:
    layouts = (move.hops[0].before, move.hops[-1].after)
    return move.tensor.nbytes // min(rank.cluster.mesh.pieces(layout.split_axes) for layout in layouts)


def _fetches(instructions: Sequence[Instruction], parameters: set[str]) -> dict[Transfer, int]:
    """The moves of weights that can start as early as the pass does, each with the register that then holds it."""
    made: dict[int, int | None] = {}
    """For each register that the pass writes, the earlier one that has the same block, if any."""
    found = {}
    for each in instructions:
        same = None
        if isinstance(each, Transfer) and each.name in parameters:
            source = made.get(each.reads[-1], each.reads[-1])
            if not each.hops or len(each.reads) > 1:
                same = source
            elif source is not None and any(hop.collective is not Collective.SLICE for hop in each.hops):
                found[each] = source
        made.update(dict.fromkeys(each.writes, same))
    return found


def batched(cluster: Cluster, items: Iterable[tuple[Item, int]]) -> deque[list[Item]]:
    """As many at a time as a bucket holds. Each comes with its bytes."""
    found: deque[list[Item]] = deque()
    room = 0
    for item, size in items:
        if size > room or not found:
            found.append([])
            room = cluster.bucket_bytes
        found[-1].append(item)
        room -= size
    return found


def in_buckets(cluster: Cluster, journeys: Iterable[tuple[Journey, int]]) -> Iterator[Array]:
    """The journeys' results, in order. Each comes with its bytes. One bucket is always under way."""
    waiting = batched(cluster, journeys)
    bucket = Bucket(cluster, waiting.popleft() if waiting else [])
    while results := deque(bucket.finish()):
        bucket = Bucket(cluster, waiting.popleft() if waiting else [])
        while results:
            yield results.popleft()


class Conveyor:
    """Takes journeys one by one, and sends each bucket off when it is full."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._filling: list[Journey] = []
        self._bytes = 0
        self._under_way = Bucket(cluster, [])
        self._results: list[Array] = []

    def add(self, journey: Journey, size: int) -> None:
        self._filling.append(journey)
        self._bytes += size
        if self._bytes >= self._cluster.bucket_bytes:
            self._send()

    def _send(self) -> None:
        self._results += self._under_way.finish()
        self._under_way, self._filling, self._bytes = Bucket(self._cluster, self._filling), [], 0

    def finish(self) -> list[Array]:
        self._send()
        return self._results + self._under_way.finish()
