"""What a cost model is asked. It alone turns work into time; all else looks its answers up."""

import functools
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from shardsat.cost.hardware import Hardware
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Axes, Layouts, local_elements
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective

PLAIN = "plain"
"""The variant that every op has."""


class Strategy(NamedTuple):
    """One way to run an op, and what it takes on each device."""

    variant: str
    """Tells apart the ways to run an op on the same layouts."""
    layouts: Layouts
    nanoseconds: int
    scratch_bytes: int
    """Held while the op runs, beside its operands and results."""


class Traffic(NamedTuple):
    """Per device."""

    nanoseconds: int
    bytes_sent: int


class CostModel(ABC):
    """The prices of some hardware, arranged as a mesh."""

    merges_axes: ClassVar[bool]
    """Whether a gather or a scatter over several mesh axes is one collective."""
    has_buckets: ClassVar[bool]
    """Whether `traffic` heeds `bucketed`."""

    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh = mesh
        self.hardware = hardware
        # Equal layers ask the same questions over and over.
        self._remembered = functools.cache(self.strategies)

    @abstractmethod
    def strategies(self, signature: Signature, layouts: Layouts) -> tuple[Strategy, ...]:
        """One for each variant of the op that can run on these layouts. The plain one comes first."""

    @abstractmethod
    def traffic(self, collective: Collective, axes: Axes, local_bytes: int, bucketed: bool = False) -> Traffic:
        """Of one hop among the devices along `axes`, which each hold `local_bytes` beforehand.

        Weights and their gradients are `bucketed`: many travel in one call.
        """

    @abstractmethod
    def memory_time(self, local_bytes: int) -> int:
        """Nanoseconds to read or write that much."""

    def _work(self, signature: Signature, layouts: Layouts) -> tuple[int, int]:
        """How many devices share the op's FLOPs, and the bytes that each reads and writes."""
        touched = sum(
            local_elements(tensor, layout, self.mesh) * traffic
            for tensor, layout, traffic in zip(
                signature.operands + signature.results, layouts, signature.traffic, strict=True
            )
        )
        return self.mesh.pieces({axis for layout in layouts for axis in layout.split_axes}), touched

    def strategy(self, signature: Signature, layouts: Layouts, variant: str = PLAIN) -> Strategy:
        (found,) = (each for each in self._remembered(signature, layouts) if each.variant == variant)
        return found
