"""One device's speeds, and a network of two levels."""

import math
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

from shardsat.base.errors import InputError, located, one_of, suggest, whole_number
from shardsat.base.files import FilePath, convert, read_json
from shardsat.base.units import parse_bytes

# About 400 days. Sums of such costs are checked again where they are formed.
MAX_NANOSECONDS = 2**55


@dataclass(frozen=True)
class Hardware:
    """Rates are per second, device and direction. Latencies are seconds per step of a collective."""

    name: str
    flops: float
    memory_bytes: int
    memory_bandwidth: float
    devices_per_node: int
    node_bandwidth: float
    node_latency: float
    network_bandwidth: float
    network_latency: float
    torus: bool = False
    """Whether a node's devices are wired in rings rather than through a switch, which slows an all-to-all."""

    def __post_init__(self) -> None:
        for key in ("memory_bytes", "devices_per_node"):
            object.__setattr__(self, key, whole_number(getattr(self, key), key))
        for key in ("flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth"):
            if not 1 <= getattr(self, key) < math.inf:
                raise InputError(f"{key} is {getattr(self, key)}. Give a finite rate per second of 1 or more.")
        for key in ("node_latency", "network_latency"):
            if not 0 <= getattr(self, key) <= 1:
                raise InputError(f"{key} is {getattr(self, key)}. Give seconds from 0 to 1, like 2e-6.")

    @staticmethod
    def load(source: "FilePath | Hardware") -> "Hardware":
        """A preset by name, or a hardware file."""
        if isinstance(source, Hardware):
            return source
        word = str(source).strip().lower()
        if word in PRESETS:
            return PRESETS[word]
        if not os.path.exists(source):
            raise InputError(f"hardware {str(source)!r} is neither a preset nor a file. {suggest(word, PRESETS)}")
        with located(str(source)):
            return Hardware.from_json(read_json(source))

    @staticmethod
    def from_json(data: object) -> "Hardware":
        """With `"base": PRESET`, the other keys override that preset's."""
        given = dict(convert(data, dict[str, Any]))
        base = PRESETS[one_of(given.pop("base"), PRESETS, "preset")].to_json() if "base" in given else {}
        keys = [field.name for field in fields(Hardware)]
        for key in given:
            if key not in keys:
                raise InputError(f"unknown key {key!r}. {suggest(key, ['base', *keys])}")
        if "memory_bytes" in given:
            with located("memory_bytes"):
                given["memory_bytes"] = parse_bytes(given["memory_bytes"])
        return convert({**base, "name": "custom", **given}, Hardware)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


_GB = 10**9
PRESETS = {
    hardware.name: hardware
    for hardware in (
        Hardware("a100", 312e12, 80 * _GB, 2.0e12, 8, 300e9, 1e-6, 25e9, 5e-6),
        Hardware("h100", 989e12, 80 * _GB, 3.35e12, 8, 450e9, 1e-6, 50e9, 5e-6),
        Hardware("h200", 989e12, 141 * _GB, 4.8e12, 8, 450e9, 1e-6, 50e9, 5e-6),
        # A TPU "node" is a whole slice. Between slices, the chips of a host share its 25 GB/s.
        Hardware("tpu-v4", 275e12, 32 * _GB, 1.2e12, 4096, 45e9, 1e-6, 25e9 / 4, 5e-6, torus=True),
        Hardware("tpu-v5e", 197e12, 16 * _GB, 0.82e12, 256, 45e9, 1e-6, 25e9 / 8, 5e-6, torus=True),
        Hardware("tpu-v5p", 459e12, 95 * _GB, 2.76e12, 8960, 90e9, 1e-6, 25e9 / 4, 5e-6, torus=True),
    )
}


def nanoseconds(amount: int, per_second: float) -> int:
    """The time for `amount` at a rate, rounded up."""
    time = -(-amount * 10**9 // round(per_second))
    if time > MAX_NANOSECONDS:
        raise InputError(
            f"one step would take {time / 1e9:.3g} s ({amount} at {per_second:g} a second), which is past the "
            f"{MAX_NANOSECONDS / 1e9:.3g} s that can be priced. Check the shapes and the hardware's rates."
        )
    return time
