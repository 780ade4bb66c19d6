"""ZB-V, of arXiv 2401.10241, in PyTorch's order."""

from shardsat.pipeline.v_shape import Chunk, Passes, VShaped


class ZbV(VShaped):
    """A rank fills up with as many passes as there are chunks. It then takes its two chunks in turn."""

    name = "zb-v"
    usual_bubble = 0.4

    def stretches(self, rank: int, down: Chunk, up: Chunk) -> list[tuple[Passes, int]]:
        rest, steady = self.ranks - rank, max(self.microbatches, self.chunks - 1) - self.ranks
        going, returning = (each.forward + each.inputs + each.weights for each in (down, up))
        return [
            (down.forward, 2 * rest - 1),
            (up.forward + down.forward, rank),
            (returning, rest),
            (going + returning, steady),
            (down.inputs + up.inputs, rank),
            (down.inputs + down.weights, rest),
            (up.weights, rank),
            (down.weights, rank),
        ]
