"""Prices at the hardware's peak rates: a roofline for ops, and rings on a network of two levels."""

from shardsat.cost.hardware import nanoseconds
from shardsat.cost.model import PLAIN, CostModel, Strategy, Traffic
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Axes, Layouts, local_elements
from shardsat.sharding.moves import Collective, on_a_ring


class PeakCosts(CostModel):
    def strategies(self, signature: Signature, layouts: Layouts) -> tuple[Strategy, ...]:
        """Arithmetic or memory traffic, whichever is slower."""
        mesh, hardware, tensors = self.mesh, self.hardware, signature.operands + signature.results
        touched = sum(
            local_elements(tensor, layout, mesh) * traffic
            for tensor, layout, traffic in zip(tensors, layouts, signature.traffic, strict=True)
        )
        sharers = mesh.pieces({axis for layout in layouts for axis in layout.split_axes})
        time = max(
            nanoseconds(signature.flops, hardware.flops * sharers), nanoseconds(touched, hardware.memory_bandwidth)
        )
        return (Strategy(PLAIN, layouts, time, scratch_bytes=0),)

    def traffic(self, collective: Collective, axes: Axes, local_bytes: int) -> Traffic:
        """A group runs at the speed of its slowest axis."""
        hardware = self.hardware
        steps, bytes_sent = on_a_ring(collective, self.mesh.pieces(axes), local_bytes)
        latency, bandwidth, on_the_wire = hardware.network_latency, hardware.network_bandwidth, bytes_sent
        if all(map(self._is_inside_node, axes)):
            latency, bandwidth = hardware.node_latency, hardware.node_bandwidth
            if hardware.torus and collective is Collective.ALL_TO_ALL:
                # On a two-way ring blocks are passed along, which takes a quarter of an all-gather's time.
                on_the_wire = max(bytes_sent, local_bytes * steps // 4)
        return Traffic(steps * round(latency * 1e9) + nanoseconds(on_the_wire, bandwidth), bytes_sent)

    def _is_inside_node(self, axis: str) -> bool:
        """The last mesh axes lie inside a node while their product fits in one."""
        names = self.mesh.names
        return self.mesh.pieces(names[names.index(axis) :]) <= self.hardware.devices_per_node
