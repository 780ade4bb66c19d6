"""A mesh of NumPy devices in one process, which measures what it sends and what it holds.

Floats are 64 bits wide, so that faults stand out from rounding. Bytes are counted at each tensor's own width.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardsat.base.errors import InputError
from shardsat.cost.routes import Hop
from shardsat.runtime.blocks import assemble, block_of, places, region
from shardsat.runtime.exchange import Wires, run_hop
from shardsat.runtime.instructions import Compute, Counted, Transfer
from shardsat.runtime.kernels.library import NUMPY, Array
from shardsat.runtime.script import Script, Terminal, Update
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective

MAX_DEVICES = 2**16


class Buffer:
    """Memory on each device. It is free again once no value refers to it."""

    def __init__(self, sources: Sequence["Buffer"] = ()) -> None:
        self._sources = sources
        """A fused kernel holds no results of its own on the way, but needs its inputs until it ends."""


class Sharded(NamedTuple):
    blocks: list[Array]
    buffer: Buffer


class Sent(NamedTuple):
    move: Transfer
    hop: Hop
    bytes: Fraction


Watcher = Callable[[Compute, int, list[list[Array]]], None]
"""Is shown each op's draw and its results, by result and device."""


class Simulator:
    def __init__(self, mesh: Mesh, watch: Watcher | None = None) -> None:
        if mesh.devices > MAX_DEVICES:
            raise InputError(f"the simulator runs at most {MAX_DEVICES} devices, not {mesh.devices}. Use fewer.")
        self._mesh = mesh
        self.draw = 0
        self.counts: Counted = {}
        self._watch = watch
        self._lasting: dict[str, Buffer] = {}
        self._live_bytes = 0
        self.peak_bytes = 0
        self.sent: list[Sent] = []
        self.bytes_to_other_stages = 0

    @property
    def bytes_sent(self) -> int:
        return sum(math.ceil(each.bytes) for each in self.sent) + self.bytes_to_other_stages

    def run(self, script: Script, arrays: Mapping[str, Array], draw: int = 0) -> dict[str, Array]:
        """A step with no pipeline. `arrays` has the sources, and the seed if there is one."""
        self.reserve(script.updates)
        return script.run(self, arrays, draw, self.load, self.fetch)

    def reserve(self, updates: Mapping[str, Update]) -> None:
        """Room for the gradients and the optimizer's state."""
        for name, update in updates.items():
            self._reserve(f"{name}:grad", update.gradient, update.gradient.tensor.item_bytes)
            self._reserve(f"{name}:optimizer", update.state, update.step.node.attrs["state"])

    def add(self, total: Sharded, term: Sharded) -> Sharded:
        return Sharded(
            [np.asarray(own + new) for own, new in zip(total.blocks, term.blocks, strict=True)], total.buffer
        )

    def compute(self, op: Compute, operands: Sequence[Sharded]) -> list[Sharded]:
        by_device = [
            op.on_device([each.blocks[device] for each in operands], self._mesh, place, NUMPY, self.draw, self.counts)
            for device, place in enumerate(places(self._mesh))
        ]
        results = [list(blocks) for blocks in zip(*by_device, strict=True)]
        if self._watch:
            self._watch(op, self.draw, results)
        if op.node.signature.is_view:
            return [Sharded(results[0], operands[0].buffer)]
        unwritten, inputs = op.unwritten or [False] * len(results), Buffer([operand.buffer for operand in operands])
        return [
            Sharded(blocks, inputs) if is_unwritten else self.hold(blocks, tensor.item_bytes, into)
            for blocks, tensor, into, is_unwritten in zip(
                results, op.node.signature.results, op.into, unwritten, strict=True
            )
        ]

    def transfer(self, move: Transfer, value: Sharded) -> Sharded:
        for hop in move.hops:
            wires = Wires()
            blocks = run_hop(hop, value.blocks, self._mesh, wires)
            value = self.hold(
                blocks, move.tensor.item_bytes, move.into if hop is move.hops[-1] and not move.adds else None
            )
            if hop.collective is not Collective.SLICE:
                self.sent.append(Sent(move, hop, wires.elements_sent * move.tensor.item_bytes))
        return Sharded(value.blocks, self._lasting[move.into]) if move.into else value

    def hold(self, blocks: list[Array], item_bytes: int, into: str | None = None) -> Sharded:
        if into in self._lasting:
            return Sharded(blocks, self._lasting[into])
        return Sharded(blocks, self._allocate(max(block.size for block in blocks) * item_bytes))

    def load(self, name: str | None, terminal: Terminal, array: Array) -> Sharded:
        """With a name, its memory lasts."""
        _, tensor, layout = terminal
        whole = NUMPY.cast(array, tensor.dtype)
        blocks = [block_of(whole, layout, self._mesh, place) for place in places(self._mesh)]
        value = self.hold(blocks, tensor.item_bytes, name)
        if name is not None:
            self._lasting[name] = value.buffer
        return value

    def fetch(self, value: Sharded, terminal: Terminal) -> Array:
        return assemble(value.blocks, terminal.tensor.shape, terminal.layout, self._mesh)

    def _reserve(self, name: str, terminal: Terminal, item_bytes: int) -> None:
        part = region(terminal.tensor.shape, terminal.layout, self._mesh, places(self._mesh)[0])
        self._lasting[name] = self._allocate(math.prod(span.size for span in part) * item_bytes)

    def _allocate(self, size: int) -> Buffer:
        buffer = Buffer()
        weakref.finalize(buffer, _release, weakref.ref(self), size)
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return buffer


def _release(owner: "weakref.ref[Simulator]", size: int) -> None:
    if simulator := owner():
        simulator._live_bytes -= size
