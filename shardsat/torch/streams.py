"""A pass in which weights and gradients travel in buckets, beside the compute.

While one bucket of weights is used, the next is fetched. While one bucket of gradients fills, the last is reduced.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardsat.cost.measured import BUCKET_BYTES
from shardsat.runtime.instructions import Compute, Instruction, Transfer
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script
from shardsat.sharding.moves import Collective
from shardsat.torch.cluster import Cluster
from shardsat.torch.collectives import Bucket, Journey, along
from shardsat.torch.rank import Rank

Registers = dict[int, Array]
Onward = Callable[[str, Array], Journey]
"""What becomes of a parameter's gradient, once it lies as the plan holds it."""


class Pass:
    def __init__(self, script: Script, instructions: Sequence[Instruction]) -> None:
        weights = {update.gradient.register: name for name, update in script.updates.items()}
        self._instructions = instructions = _without_idle_moves(instructions, set(weights))
        self._fetches = _fetches(instructions, set(script.program.graph.parameters))
        self._gradients = {each: weights[each.writes[0]] for each in instructions if each.writes[0] in weights}
        self._read = {register for each in instructions for register in each.reads}

    def run(self, rank: Rank, registers: Registers, onward: Onward | None = None) -> dict[str, Array]:
        """Returns what `onward` makes of each gradient."""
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
            elif not each.hops or len(each.reads) > 1:
                registers[each.writes[0]] = registers[each.reads[-1]]
            elif each in self._fetches:
                registers[each.writes[0]] = next(fetched)
            else:
                registers[each.writes[0]] = rank.transfer(each, registers[each.reads[0]])
            for register in each.frees:
                registers.pop(register, None)
        return dict(zip(self._gradients.values(), reduced.finish(), strict=False))


def _without_idle_moves(instructions: Sequence[Instruction], kept: set[int]) -> list[Instruction]:
    """Most moves leave their tensor where it is. What reads such a move's target reads its source instead."""
    freed = {register for each in instructions for register in each.frees}
    same: dict[int, int] = {}
    found: list[Instruction] = []
    for each in instructions:
        reads = tuple(same.get(register, register) for register in each.reads)
        is_idle = isinstance(each, Transfer) and (not each.hops or len(reads) > 1)
        if is_idle and each.writes[0] in freed and each.writes[0] not in kept:
            same[each.writes[0]] = reads[-1]
        else:
            found.append(dataclasses.replace(each, reads=reads))
    freed -= same.keys()
    for each in reversed(found):
        each.frees = tuple(freed.intersection(each.reads + each.writes))
        freed.difference_update(each.frees)
    return found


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


def in_buckets(cluster: Cluster, journeys: Iterable[tuple[Journey, int]]) -> Iterator[Array]:
    """The journeys' results, in order. Each comes with its bytes. One bucket is always under way."""
    waiting: deque[list[Journey]] = deque()
    room = 0
    for journey, size in journeys:
        if size > room or not waiting:
            waiting.append([])
            room = BUCKET_BYTES
        waiting[-1].append(journey)
        room -= size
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
        if self._bytes >= BUCKET_BYTES:
            self._send()

    def _send(self) -> None:
        self._results += self._under_way.finish()
        self._under_way, self._filling, self._bytes = Bucket(self._cluster, self._filling), [], 0

    def finish(self) -> list[Array]:
        self._send()
        return self._results + self._under_way.finish()
