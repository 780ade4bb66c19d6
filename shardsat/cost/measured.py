"""Prices in forms that were fitted to measurements of kernels and collectives."""

import functools
from typing import Any

import numpy as np

from shardsat.cost.hardware import Hardware, whole_nanoseconds
from shardsat.cost.links import Group, collective_seconds, group_along, message_bytes
from shardsat.cost.model import LOOSE, CostModel, Packing, Traffic, Work
from shardsat.rules.ops.definition import Scores
from shardsat.sharding.layout import Axes
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import Collective, on_a_ring

BUCKET_BYTES = 2**27
# Attention's backward pass has 2.5 times the forward pass's FLOPs, and takes about 3.1 times as long.
_BACKWARD_ATTENTION_RATE = 0.8
# A kernel loads while it computes, but not entirely. So small and narrow products are less efficient than large ones.
_OF_THE_SHORTER = 0.25


class MeasuredCosts(CostModel):
    merges_axes = has_buckets = True

    def __init__(self, cluster: Mesh, hardware: Hardware, pipeline: str | None = None) -> None:
        super().__init__(cluster, hardware, pipeline)
        self._group = functools.cache(lambda axes: group_along(axes, cluster, hardware.devices_per_node))
        self._rates = self._peaks * self._efficiencies
        self._memory_rate = hardware.memory_bandwidth * hardware.memory_efficiency

    def kernel_time(self, work: Work, scores: Scores | None = None) -> Any:
        """A launch, and then arithmetic or memory traffic, whichever is slower. Quantising comes on top."""
        hardware, (counted, launches, sharers, touched, arithmetic) = self.hardware, work
        latency, flops = hardware.kernel_latency, 1.0 * counted / sharers / hardware.flops_efficiency
        if scores:
            needed = _needed_share(scores)
            ramp = 1 + hardware.attention_ramp / (2 * needed * scores.keys)
            efficiency = hardware.attention_efficiency * (_BACKWARD_ATTENTION_RATE if scores.backward else 1)
            latency, flops = hardware.attention_latency, 1.0 * counted * needed * ramp / sharers / efficiency
        computing, moving = flops / self._rates[arithmetic], touched / self._memory_rate
        busy = np.maximum(computing, moving) + self._castings[arithmetic] * moving
        busy = busy if scores else busy + _OF_THE_SHORTER * np.minimum(computing, moving)
        seconds = launches * latency + busy / hardware.sustained_share
        return np.ceil(seconds * 1e9) if seconds.ndim else whole_nanoseconds(seconds)

    def placement(self, axes: Axes) -> Group:
        return self._group(axes)

    def memory_time(self, local_bytes: int) -> int:
        return whole_nanoseconds(local_bytes / self._memory_rate / self.hardware.sustained_share)

    def traffic(self, collective: Collective, axes: Axes, local_bytes: int, packing: Packing = LOOSE) -> Traffic:
        """A tensor that travels in a bucket takes its share of a full bucket's time."""
        group = self._group(axes)
        alike = max(1, BUCKET_BYTES // message_bytes(collective, group.devices, local_bytes)) if packing.bucketed else 1
        seconds = collective_seconds(collective, group, alike * local_bytes, self.hardware, packing) / alike
        return Traffic(whole_nanoseconds(seconds), on_a_ring(collective, group.devices, local_bytes).bytes_sent)


def _needed_share(scores: Scores) -> float:
    """Query number q sees q + 1 keys, up to its reach. Each device has early and late queries, so all do as much."""
    if not scores.causal:
        return 1.0
    reach = min(scores.keys, scores.window or scores.keys)
    rising = min(scores.queries, reach)
    return (rising * (rising + 1) / 2 + (scores.queries - rising) * reach) / (scores.queries * scores.keys)
