"""One process of a torch job, as a script sees it."""

from collections.abc import Sequence

from shardsat.runtime.instructions import Compute, Counted, Transfer
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script, Terminal
from shardsat.torch.cluster import Cluster, alone
from shardsat.torch.collectives import Bucket, along
from shardsat.torch.library import TorchLibrary


class Rank:
    def __init__(self, script: Script, cluster: Cluster, floats: str | None = None) -> None:
        self.cluster = cluster
        self.library = TorchLibrary(script.program, cluster.device, floats)
        self.draw = 0
        self.counts: Counted = {}
        self._calls = {
            each: each.call_at(cluster.mesh, cluster.place, self.library)
            for each in script.instructions
            if isinstance(each, Compute)
        }
        # Groups are made now, in one order on every rank, rather than in the middle of a step.
        moves = [each.hops for each in script.instructions if isinstance(each, Transfer)]
        for hops in moves + [each.from_weight for each in script.updates.values()]:
            for hop in hops:
                if hop.axes:
                    cluster.along(hop.axes)

    def compute(self, op: Compute, operands: Sequence[Array]) -> list[Array]:
        call = self._calls[op]
        if self.counts or "seed" in op.node.attrs:
            call = call._replace(draw=self.draw, counts=self.counts)
        results = run_kernel(call, operands)
        return results if op.node.signature.is_view else [alone(result) for result in results]

    def transfer(self, move: Transfer, value: Array) -> Array:
        return Bucket(self.cluster, [along(move.hops, value)]).finish()[0] if move.hops else value

    def add(self, total: Array, term: Array) -> Array:
        return total + term

    def block_of(self, tensor: Array, terminal: Terminal) -> Array:
        """Of a whole tensor or any DTensor, in the plan's dtype."""
        block = self.cluster.block_of(tensor, terminal.layout)
        return block if block.is_meta else self.library.cast(block, terminal.tensor.dtype)
