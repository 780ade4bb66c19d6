"""Prices at the hardware's peak rates: a roofline for ops, and rings on a network of two levels."""

import math
from typing import Any

import numpy as np

from shardsat.cost.hardware import nanoseconds
from shardsat.cost.model import LOOSE, CostModel, Packing, Traffic, Work
from shardsat.rules.ops.definition import Scores
from shardsat.sharding.layout import Axes
from shardsat.sharding.moves import Collective, on_a_ring


class PeakCosts(CostModel):
    merges_axes = has_buckets = False

    def kernel_time(self, work: Work, scores: Scores | None = None) -> Any:
        """Arithmetic or memory traffic, whichever is slower."""
        hardware, (flops, _, sharers, touched, arithmetic) = self.hardware, work
        rate = self._peaks[arithmetic] * sharers
        if isinstance(touched, np.ndarray):
            seconds = np.maximum(flops / rate, touched / round(hardware.memory_bandwidth))
            return np.ceil(seconds * 1e9)
        return max(nanoseconds(flops, float(rate)), self.memory_time(touched))

    def placement(self, axes: Axes) -> tuple[int, bool]:
        return self.cluster.pieces(axes), all(map(self._is_inside_node, axes))

    def memory_time(self, local_bytes: int) -> int:
        return nanoseconds(local_bytes, self.hardware.memory_bandwidth)

    def traffic(self, collective: Collective, axes: Axes, local_bytes: int, packing: Packing = LOOSE) -> Traffic:
        """A group runs at the speed of its slowest axis."""
        hardware = self.hardware
        steps, bytes_sent = on_a_ring(collective, self.cluster.pieces(axes), local_bytes)
        latency, bandwidth, on_the_wire = hardware.network_latency, hardware.network_bandwidth, bytes_sent
        if collective is Collective.ALL_TO_ALL:
            on_the_wire = (
                math.ceil(bytes_sent * packing.distinct(self.cluster.pieces(axes))) if packing.routes else bytes_sent
            )
        if all(map(self._is_inside_node, axes)):
            latency, bandwidth = hardware.node_latency, hardware.node_bandwidth
            if hardware.torus and collective is Collective.ALL_TO_ALL:
                # On a two-way ring blocks are passed along, which takes a quarter of an all-gather's time.
                on_the_wire = max(bytes_sent, local_bytes * steps // 4)
        return Traffic(steps * round(latency * 1e9) + nanoseconds(on_the_wire, bandwidth), bytes_sent)

    def _is_inside_node(self, axis: str) -> bool:
        """The last mesh axes lie inside a node while their product fits in one."""
        names = self.cluster.names
        return self.cluster.pieces(names[names.index(axis) :]) <= self.hardware.devices_per_node
