"""What every device does, one op or move at a time. Values live in registers, one for each port."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from shardsat.cost.routes import Hop
from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import Place, region
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array, Library
from shardsat.sharding.layout import Layout
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import TensorType
from shardsat.step.program import Pass

Value = TypeVar("Value")
Counted = Mapping[str, Array]


@dataclass(eq=False)
class Compute:
    step: int
    node: Node
    layouts: tuple[Layout, ...]
    """Of the operands, and then of the results."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    into: tuple[str | None, ...] = ()
    """For each result, the lasting buffer that it is written straight into, if any."""
    unwritten: tuple[bool, ...] = ()
    """For each result, whether it lives only inside a fused kernel."""
    frees: tuple[int, ...] = ()

    def call_at(self, mesh: Mesh, place: Place, library: Library) -> Call:
        tensors, count = self.node.signature.operands + self.node.signature.results, len(self.node.inputs)
        regions = [region(each.shape, layout, mesh, place) for each, layout in zip(tensors, self.layouts, strict=True)]
        return Call(self.node, regions[:count], regions[count:], library)

    def on_device(
        self,
        blocks: Sequence[Array],
        mesh: Mesh,
        place: Place,
        library: Library,
        draw: Array,
        counts: Mapping[str, Array] = {},
    ) -> list[Array]:
        return run_kernel(self.call_at(mesh, place, library)._replace(draw=draw, counts=counts), blocks)


@dataclass(eq=False)
class Transfer:
    name: str
    tensor: TensorType
    hops: Sequence[Hop]
    phase: Pass = "forward"
    reads: tuple[int, ...] = ()
    """The source; and then, if the target is just a lasting buffer again, that buffer."""
    writes: tuple[int, ...] = ()
    into: str | None = None
    """The lasting buffer that the last hop writes into, if any."""
    adds: bool = False
    """Whether the value joins those of earlier microbatches, rather than replace them."""
    frees: tuple[int, ...] = ()


Instruction = Compute | Transfer


class Devices(Protocol[Value]):
    """Whatever runs a script. A value is a tensor as these devices hold it: one block, or all of them."""

    draw: Any
    counts: Counted

    def compute(self, op: Compute, operands: Sequence[Value]) -> list[Value]: ...

    def transfer(self, move: Transfer, value: Value) -> Value: ...

    def add(self, total: Value, term: Value) -> Value: ...


def execute(instructions: Iterable[Instruction], devices: Devices[Value], registers: dict[int, Value]) -> None:
    for each in instructions:
        if isinstance(each, Compute):
            registers.update(zip(each.writes, devices.compute(each, [registers[at] for at in each.reads]), strict=True))
        else:
            registers[each.writes[0]] = _arriving(each, devices, registers)
        for register in each.frees:
            del registers[register]


def _arriving(move: Transfer, devices: Devices[Value], registers: dict[int, Value]) -> Value:
    value = devices.transfer(move, registers[move.reads[0]])
    if move.adds and move.writes[0] in registers:
        return devices.add(registers[move.writes[0]], value)
    return registers[move.reads[1]] if len(move.reads) > 1 else value
