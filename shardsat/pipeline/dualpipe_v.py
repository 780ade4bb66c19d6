"""DualPipeV, which halves the DualPipe of arXiv 2412.19437, in PyTorch's order."""

from shardsat.pipeline.v_shape import Chunk, Passes, VShaped


class DualPipeV(VShaped):
    """One chunk's forward pass is paired with the other's backward pass. That is split only near the step's ends."""

    name = "dualpipe-v"
    pairs_passes = True
    usual_bubble = 0.5

    @property
    def fault(self) -> str | None:
        if super().fault or self.microbatches >= self.chunks:
            return super().fault
        return f"{self.name} needs 2 x pp = {self.chunks} microbatches or more, and there are {self.microbatches}"

    def stretches(self, rank: int, down: Chunk, up: Chunk) -> list[tuple[Passes, int]]:
        later, draining = self.ranks - 1 - rank, [up, down] * (rank + 1)
        unsplit, split = draining[: rank + 1], draining[rank + 1 :]
        queue = split + [down] * later
        return [
            (down.forward, 2 * later),
            (down.forward + up.forward, rank + 1),
            (up.inputs + up.weights + up.forward, later),
            (down.forward + up.whole + up.forward + down.whole, self.microbatches - self.chunks + rank + 1),
            (up.whole + up.forward + down.whole, later),
            *((each.whole, 1) for each in unsplit),
            *((each.inputs, 1) for each in split),
            *((each.weights + down.inputs, 1) for each in queue[:later]),
            *((each.weights, 1) for each in queue[later:]),
        ]
