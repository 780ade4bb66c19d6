"""What a cost model is asked. It alone turns work into time; all else looks its answers up."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardsat.cost.hardware import Hardware
from shardsat.cost.precision import formats_of
from shardsat.rules.ops.definition import Node, Scores, Signature, Trait
from shardsat.sharding.layout import Axes, Layouts, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective

REVISION = 7
"""Of all that goes into a plan's figures. It goes up with every change to any plan's price."""

ERROR_BETWEEN_RUNS = 0.07
"""By how much the ratio of two steps is off at the median, where their jobs differ in one setting. docs/fidelity.md"""

PLAIN = "plain"
"""The variant that every op has."""


class Traffic(NamedTuple):
    """Per device."""

    nanoseconds: int
    bytes_sent: int


class Packing(NamedTuple):
    """How a tensor travels."""

    bucketed: bool = False
    """Weights and their gradients travel many to a call."""
    routes: int = 0
    experts: int = 0
    """Given for queues whose dispatcher sends a token once, however many of its experts are at the other end."""

    def distinct(self, places: int) -> float:
        """Of so many that share the experts, how many a token goes to on average, for each of its routes."""
        elsewhere = self.experts * (1 - 1 / places)
        missed = math.prod(max(0, elsewhere - drawn) / (self.experts - drawn) for drawn in range(self.routes))
        return min(1, places * (1 - missed) / self.routes) if self.routes else 1


LOOSE = Packing()


class Strategy(NamedTuple):
    """One way to run an op, and what it takes on each device."""

    variant: str
    """Tells apart the ways to run an op on the same layouts."""
    layouts: Layouts
    nanoseconds: int
    scratch_bytes: int
    """Held while the op runs, beside its operands and results."""


class Work(NamedTuple):
    """All that an op's time depends on. Each is a whole number, or an array of floats with one for each case."""

    flops: Any
    launches: Any
    sharers: Any
    """How many devices share its FLOPs."""
    touched: Any
    """The bytes that each reads and writes."""
    arithmetic: Any

    def only(self, cases: Any) -> "Work":
        """Those that these indices pick along the last axis."""
        return Work(*(each[..., cases] for each in self))


class CostModel(ABC):
    """The prices of some hardware, arranged as a mesh."""

    merges_axes: ClassVar[bool]
    """Whether a gather or a scatter over several mesh axes is one collective."""
    has_buckets: ClassVar[bool]
    """Whether `traffic` heeds them."""

    def __init__(self, cluster: Mesh, hardware: Hardware, pipeline: str | None = None) -> None:
        self.cluster = cluster
        self.pipeline = pipeline
        self.mesh = cluster.without(pipeline)
        """One stage's devices. Where they are, and so what their links are, depends on the whole cluster."""
        self.hardware = hardware
        self._peaks, self._efficiencies, self._castings = np.transpose(formats_of(hardware))
        """By arithmetic."""
        # Equal layers ask the same questions over and over.
        self._remembered = functools.cache(self.strategies)

    def strategies(self, signature: Signature, layouts: Layouts) -> tuple[Strategy, ...]:
        """One for each variant of the op that can run on these layouts. The plain one comes first."""
        is_run = not layouts[-1].is_absent
        time = int(self.kernel_time(self._work(signature, layouts), signature.scores)) if is_run else 0
        if signature.workspace is None:
            return (Strategy(PLAIN, layouts, time, scratch_bytes=0),)
        (item_bytes, whole_dims), tensor, layout = signature.workspace, signature.operands[0], layouts[0]
        split = {axis for axes in layout.dims[::-1][:whole_dims] for axis in axes}
        local, axes = local_elements(tensor, layout, self.mesh), tuple(filter(split.__contains__, self.mesh.names))
        if axes:  # There and back.
            there = self.traffic(Collective.ALL_TO_ALL, axes, local * tensor.item_bytes, Packing(self.has_buckets))
            time += 2 * there.nanoseconds
        return (Strategy(PLAIN, layouts, time, local * self.mesh.pieces(axes) * item_bytes),)

    @abstractmethod
    def kernel_time(self, work: Work, scores: Scores | None = None) -> Any:
        """In whole nanoseconds. It never falls as the bytes grow."""

    def even_time(self, signature: Signature, devices: int) -> int:
        """No strategy is quicker: the op is split over all devices."""
        tensors = zip(signature.operands + signature.results, signature.traffic, strict=True)
        touched = sum(tensor.elements // devices * size for tensor, size in tensors)
        work = Work(signature.flops, signature.launches, devices, touched, signature.arithmetic)
        return int(self.kernel_time(work, signature.scores))

    def between_stages(self, node: Node, local_bytes: int) -> Traffic:
        """What an op's exchange with other stages takes, on each side that has a part in it.

        A send keeps both of its ends busy for half of its time. A gradient comes back for each activation that went,
        so a rank pays for about as much as it sends.
        """
        if not (peers := node.signature.peers) or self.pipeline is None:
            return Traffic(0, 0)
        time, sent = self.traffic(Collective.PERMUTE, (self.pipeline,), local_bytes)
        return Traffic(-(-time // 2), sent) if node.has(Trait.SENDS) else Traffic(time * peers, sent * peers)

    @abstractmethod
    def traffic(self, collective: Collective, axes: Axes, local_bytes: int, packing: Packing = LOOSE) -> Traffic:
        """Of one hop among the devices along `axes`, which each hold `local_bytes` beforehand."""

    @abstractmethod
    def placement(self, axes: Axes) -> Hashable:
        """All that `traffic` knows of the devices along `axes`. It means the same on every mesh."""

    @abstractmethod
    def memory_time(self, local_bytes: int) -> int:
        """Nanoseconds to read or write that much."""

    def _work(self, signature: Signature, layouts: Layouts) -> Work:
        touched = sum(
            local_elements(tensor, layout, self.mesh) * traffic
            for tensor, layout, traffic in zip(
                signature.operands + signature.results, layouts, signature.traffic, strict=True
            )
        )
        sharers = self.mesh.pieces({axis for layout in layouts for axis in layout.split_axes})
        return Work(signature.flops, signature.launches, sharers, touched, signature.arithmetic)

    def strategy(self, signature: Signature, layouts: Layouts, variant: str = PLAIN) -> Strategy:
        (found,) = (each for each in self._remembered(signature, layouts) if each.variant == variant)
        return found
