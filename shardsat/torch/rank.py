"""One process of a torch job, as a script sees it."""

from collections.abc import Sequence

import torch

from shardsat.rules.ops.definition import Trait
from shardsat.rules.ops.routing import QUEUE_DIMS
from shardsat.runtime.grouping import Group, grouped
from shardsat.runtime.instructions import Compute, Counted, Instruction, Transfer
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.step.program import Program
from shardsat.torch.balance import balanced, unbalanced_axes
from shardsat.torch.cluster import Cluster, alone
from shardsat.torch.collectives import Bucket, along
from shardsat.torch.compiled import GroupKernel
from shardsat.torch.library import TorchLibrary
from shardsat.torch.prepared import Prepared, prepared, takes_any_length


class Rank:
    def __init__(self, script: Script, cluster: Cluster, floats: str | None = None) -> None:
        self.cluster = cluster
        self.library = TorchLibrary(script.program, cluster.device, floats)
        self.draw = 0
        self.counts: Counted = {}
        self._script = script
        self._queues = _queued(script.program)
        self._varying = set(script.program.count_names()) | self._queues
        """The tensors that follow the data."""
        self._kernels: dict[Compute, Prepared] = {}
        # Groups are made now, in one order on every rank, rather than in the middle of a step.
        moves = [each.hops for each in script.instructions if isinstance(each, Transfer)]
        for hops in moves + [each.from_weight for each in script.updates.values()]:
            for hop in hops:
                if hop.axes:
                    cluster.along(hop.axes)
        for each in script.instructions:
            if isinstance(each, Compute) and (axes := unbalanced_axes(each, script.mesh)):
                cluster.along(axes)

    def as_kernels(self, instructions: Sequence[Instruction]) -> list[Instruction]:
        """One pass, with its cheap ops in groups if the plan counts on that."""
        gradients = {update.gradient.register for update in self._script.updates.values()}
        return grouped(instructions, gradients, self._fuses)

    def _fuses(self, op: Compute) -> bool:
        node = op.node
        varying = self._varying.intersection(node.inputs + node.outputs)
        if not self._script.is_fused or not (node.has(Trait.FUSES) or node.signature.is_view):
            return False
        return not varying or (varying <= self._queues and takes_any_length(node))

    def _call(self, op: Compute) -> Call:
        return op.call_at(self.cluster.mesh, self.cluster.place, self.library)

    def _kernel(self, op: Compute) -> Prepared:
        if isinstance(op, Group):
            calls = [self._call(each) for each in op.ops]
            return GroupKernel(op, calls, self._queues, lambda: self.library.full((), self.draw, torch.int64))
        if axes := unbalanced_axes(op, self.cluster.mesh):
            return balanced(self._call(op), axes, self.cluster, self._kernel_for)
        return self._kernel_for(self._call(op))

    def _kernel_for(self, call: Call) -> Prepared:
        node = call.node
        if "seed" not in node.attrs and self._varying.isdisjoint(node.inputs + node.outputs):
            return prepared(call)

        def run(*blocks: Array) -> list[Array]:
            results = run_kernel(call._replace(draw=self.draw, counts=self.counts), blocks)
            return results if node.signature.is_view else list(map(alone, results))

        return run

    def compute(self, op: Compute, operands: Sequence[Array]) -> list[Array]:
        if op not in self._kernels:
            self._kernels[op] = self._kernel(op)
        results = self._kernels[op](*operands)
        return results if isinstance(results, list) else [results]

    def transfer(self, move: Transfer, value: Array) -> Array:
        return Bucket(self.cluster, [along(move.hops, value)]).finish()[0] if move.hops else value

    def add(self, total: Array, term: Array) -> Array:
        return total + term

    def block_of(self, tensor: Array, terminal: Terminal) -> Array:
        """Of a whole tensor or any DTensor, in the plan's dtype."""
        block = self.cluster.block_of(tensor, terminal.layout)
        return block if block.is_meta else self.library.cast(block, terminal.tensor.dtype)


def _queued(program: Program) -> set[str]:
    """The tensors that are made of the experts' queues, in either pass."""
    found: set[str] = set()
    for node, _, _ in program.steps:
        queues = {program.types[name].shape[:QUEUE_DIMS] for name in found.intersection(node.inputs)}
        found.update(
            name for name in node.outputs if node.op == "dispatch" or program.types[name].shape[:QUEUE_DIMS] in queues
        )
    return found
