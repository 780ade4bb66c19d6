"""One step that stands for those of all sizes of microbatch, since they differ in their sizes alone.

Its batch is a multiple of a prime that divides no other size, the marker. So a size tells whether it follows the batch.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Signature
from shardsat.rules.ops.routing import QUEUE_DIMS
from shardsat.sharding.mesh import divisors
from shardsat.sharding.tensor import Shape
from shardsat.step.experts import queue_dims
from shardsat.step.fusion import Kernels
from shardsat.step.program import Program
from shardsat.step.weights import EXPERTS_DIM

FIXED, BATCH, FIRST_QUEUE = range(3)
"""How a tensor grows with the microbatch. Each shape of the experts' queues has a number of its own."""

# A lowering is unlikely to make a size that so large a prime divides.
_LEAST_MARKER = 101


def marked_batch(graph: Graph, batch: int, devices: int) -> tuple[int, int]:
    """A marker, and a microbatch that has it and that every mesh axis can split which could split the batch."""
    sizes = {devices, *(size for tensor in graph.types.values() for size in tensor.shape)}
    marker = next(
        each for each in itertools.count(_LEAST_MARKER) if _is_prime(each) and all(size % each for size in sizes)
    )
    return marker, marker * math.prod(filter(_is_prime, divisors(math.gcd(batch, devices))))


def _is_prime(number: int) -> bool:
    return len(divisors(number)) == 2


class Scaling:
    """Of a step with microbatches of `batch` examples. With no `marker`, it stands for no other size."""

    def __init__(self, program: Program, batch: int, marker: int | None, load: float) -> None:
        self.batch, self._marker, self._load, self._program = batch, marker, load, program
        dispatches = (node.signature for node, _, _ in program.steps if node.op == "dispatch")
        self._choices = {each.results[0].shape[:QUEUE_DIMS]: each.operands[1].shape for each in dispatches}
        """For the leading dims of each kind of queue, the shape of its tokens' choices."""
        self._queues = {dims: number for number, dims in enumerate(self._choices, FIRST_QUEUE)}
        self.growths = FIRST_QUEUE + len(self._queues)
        self.at = functools.cache(self._at)
        self.common_shape = functools.cache(_common_shape)

    def follows_batch(self, size: int) -> bool:
        return self._marker is not None and size % self._marker == 0

    def size(self, own: int, batch: int) -> int:
        return own // self.batch * batch if self.follows_batch(own) else own

    def growth(self, shape: Shape) -> int:
        return self._queues.get(shape[:QUEUE_DIMS]) or int(any(map(self.follows_batch, shape)))

    def flops(self, signature: Signature) -> tuple[int, int]:
        """Those that are known to grow in one way, and that way."""
        growth = max(self.growth(each.shape) for each in signature.operands + signature.results)
        return signature.flops * (growth != BATCH or self.follows_batch(signature.flops)), growth

    def _at(self, batch: int, devices: int, position_groups: int = 1) -> "Scale":
        """For microbatches of so many examples, on a stage of so many devices."""
        unqueued = Scale(self, batch, ())
        queues = (
            (dims, queue_dims(unqueued.shape(choices), dims[EXPERTS_DIM], devices, self._load, position_groups))
            for dims, choices in self._choices.items()
        )
        return Scale(self, batch, tuple(queues))

    def fuses_alike(self, batches: Iterable[int], devices: int) -> bool:
        """Whether the same tensors stay inside kernels at these sizes. That goes by which of two is larger."""
        program, own = self._program, Kernels(self._program).unwritten
        for scale in (self.at(each, devices) for each in batches):
            scaled = {
                tensor: tensor._replace(shape=scale.shape(tensor.shape)) for tensor in set(program.types.values())
            }
            if (
                Kernels(replace(program, types={name: scaled[own] for name, own in program.types.items()})).unwritten
                != own
            ):
                return False
        return True


@dataclass(frozen=True, eq=False)
class Scale:
    scaling: Scaling
    batch: int
    queues: tuple[tuple[Shape, Shape], ...]
    """The leading dims of each kind, in the step and at this scale."""

    def shape(self, shape: Shape) -> Shape:
        leading = next((new for old, new in self.queues if old == shape[:QUEUE_DIMS]), ())
        return (*leading, *(self.scaling.size(each, self.batch) for each in shape[len(leading) :]))

    @functools.cached_property
    def ratios(self) -> Floats:
        """By growth, how many times as large a tensor is as in the step."""
        queues = (math.prod(new) / math.prod(old) for old, new in self.queues)
        return np.array([1, self.batch / self.scaling.batch, *queues])


def _common_shape(shape: Shape, scales: tuple[Scale, ...]) -> Shape:
    """What divides each dim at all of them."""
    return tuple(map(math.gcd, *(each.shape(shape) for each in scales)))


class Sizes(NamedTuple):
    """At which a step is bounded."""

    ratios: tuple[float, ...]
    """By growth."""
    batch: int
    """What a split of the batch has to divide."""

    @staticmethod
    def below(scales: Sequence[Scale]) -> "Sizes":
        """With the first one's microbatches, the largest, no step takes longer than with those of any."""
        ratios, batches = np.array([each.ratios for each in scales]), np.array([each.batch for each in scales])
        return Sizes(tuple((ratios * (batches[0] / batches)[:, None]).min(axis=0).tolist()), scales[0].batch)
