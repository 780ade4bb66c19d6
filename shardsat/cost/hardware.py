"""One device's speeds, and a network of two levels."""

import math
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from shardsat.base.errors import InputError, located, suggest, whole_number
from shardsat.base.files import FilePath, convert, read_json
from shardsat.base.units import parse_bytes

# About 400 days. Sums of such costs are checked again where they are formed.
MAX_NANOSECONDS = 2**55
_MOST_TORUS_AXES = 64


_RATES = ("flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth")
_SECONDS = ("node_latency", "network_latency", "kernel_latency", "attention_latency", "collective_latency", "node_ramp")
_SHARES = (
    "flops_efficiency", "memory_efficiency", "attention_efficiency", "sustained_share", "node_efficiency",
    "network_efficiency", "pooled_efficiency",
)  # fmt: skip
_SIZES = ("memory_bytes", "nominal_memory_bytes")
_CHIP_KEYS = ("flops", "memory_bandwidth")


@dataclass(frozen=True)
class Hardware:
    """Rates are peaks, per second, device and direction. The first two latencies are seconds per step of a ring."""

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

    # Only the measured cost model reads the rest. The defaults are about those of the GPUs that were measured.
    kernel_latency: float = 4e-6
    flops_efficiency: float = 0.72
    memory_efficiency: float = 0.74
    attention_latency: float = 14e-6
    attention_efficiency: float = 0.61
    attention_ramp: int = 650
    """The length of sequence at which causal attention runs at half its efficiency."""
    sustained_share: float = 0.84
    """Of a micro-benchmark's kernel rates, what a long run keeps up."""
    collective_latency: float = 5e-6
    node_efficiency: float = 0.76
    node_ramp: float = 20e-6
    """Links reach their rate slowly. A transfer of t seconds at the peak rate takes sqrt(node_ramp x t) more."""
    network_efficiency: float = 0.95
    pooled_efficiency: float = 0.68
    """The most that a ring gets from a node's network ports together, as a share of `node_bandwidth`."""
    torus_axes: int = 1
    torus_wraps_from: int = 1
    """The least number of devices whose rings are closed, and so run both ways."""
    reserved_share: float = 0.1
    """Of the memory, what the default limit leaves to the context, the collectives' buffers and fragmentation."""
    measured: bool = False
    """Whether the efficiencies and latencies come from measurements of this hardware."""
    nominal_memory_bytes: int | None = None
    """The capacity under the peak cost model, where that is not `memory_bytes`."""

    def __post_init__(self) -> None:
        for key in ("memory_bytes", "devices_per_node", "torus_axes", "torus_wraps_from"):
            object.__setattr__(self, key, whole_number(getattr(self, key), key))
        whole_number(self.torus_axes, "torus_axes", most=_MOST_TORUS_AXES)
        whole_number(self.attention_ramp, "attention_ramp", least=0)
        if self.nominal_memory_bytes is not None:
            whole_number(self.nominal_memory_bytes, "nominal_memory_bytes")
        self._check(_RATES, 1, sys.float_info.max, "a finite rate per second of 1 or more")
        self._check(_SECONDS, 0, 1, "seconds from 0 to 1, like 2e-6")
        self._check(_SHARES, 0.001, 2, "a share from 0.001 to 2, like 0.75")
        self._check(["reserved_share"], 0, 0.9, "a share from 0 to 0.9, like 0.1")

    def _check(self, keys: Iterable[str], least: float, most: float, wanted: str) -> None:
        for key in keys:
            if not least <= getattr(self, key) <= most:
                raise InputError(f"{key} is {getattr(self, key)}. Give {wanted}.")

    def nominal(self) -> "Hardware":
        """As the peak cost model sees it."""
        return replace(self, memory_bytes=self.nominal_memory_bytes or self.memory_bytes, nominal_memory_bytes=None)

    @staticmethod
    def load(source: "FilePath | Hardware") -> "Hardware":
        """A preset by name, or a hardware file."""
        if isinstance(source, Hardware):
            return source
        word = str(source).strip().lower()
        if word in PRESETS:
            return PRESETS[word]
        if not os.path.exists(source):
            return _by_product_name(str(source))
        with located(str(source)):
            return Hardware.from_json(read_json(source))

    @staticmethod
    def from_json(data: object) -> "Hardware":
        """With `"base": PRESET`, the other keys override that preset's."""
        given = dict(convert(data, dict[str, Any]))
        base = _by_product_name(str(given.pop("base"))).to_json() if "base" in given else {}
        keys = [field.name for field in fields(Hardware)]
        for key in given:
            if key not in keys:
                raise InputError(f"unknown key {key!r}. {suggest(key, ['base', *keys])}")
        for key in _SIZES:
            if given.get(key) is not None:
                with located(key):
                    given[key] = parse_bytes(given[key])
        # What a preset says of its own capacity and its own chip is not true of another.
        if "memory_bytes" in given:
            base.pop("nominal_memory_bytes", None)
        if any(base.get(key) != given[key] for key in _CHIP_KEYS if key in given):
            base.pop("measured", None)
        return convert({**base, "name": "custom", **given}, Hardware)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _preset(name: str, flops: float, gigabytes: int, *rates: Any, **measured: Any) -> Hardware:
    """Vendors write GB for capacities that are GiB. The peak cost model takes them at their word."""
    memory_bandwidth, devices_per_node, node_bandwidth, network_bandwidth = rates
    return Hardware(
        name, flops, gigabytes * 2**30, memory_bandwidth, devices_per_node, node_bandwidth, 1e-6, network_bandwidth,
        5e-6, nominal_memory_bytes=gigabytes * 10**9, **measured,
    )  # fmt: skip


# Fitted to micro-benchmarks. docs/costs.md gives the source of each constant.
_A100 = {
    "kernel_latency": 5.6e-6, "flops_efficiency": 0.73, "memory_efficiency": 0.68,
    "attention_latency": 20e-6, "attention_efficiency": 0.63, "attention_ramp": 277,
    "collective_latency": 8.5e-6, "node_efficiency": 0.75, "node_ramp": 39e-6, "sustained_share": 0.9, "measured": True,
}  # fmt: skip
_H100 = {
    "kernel_latency": 3.4e-6, "flops_efficiency": 0.74, "memory_efficiency": 0.79,
    "attention_latency": 11e-6, "attention_efficiency": 0.61, "attention_ramp": 684,
    "collective_latency": 4.8e-6, "node_efficiency": 0.78, "node_ramp": 15e-6, "measured": True,
}  # fmt: skip
_H200 = _H100 | {"flops_efficiency": 0.71, "memory_efficiency": 0.74, "attention_efficiency": 0.62, "node_ramp": 13e-6}
_B200 = {
    "kernel_latency": 2.7e-6, "flops_efficiency": 0.64, "memory_efficiency": 0.70,
    "attention_latency": 18e-6, "attention_efficiency": 0.55, "attention_ramp": 2058,
    "collective_latency": 8.5e-6, "node_efficiency": 0.74, "node_ramp": 26e-6, "measured": True,
}  # fmt: skip
_GB200 = _B200 | {"attention_efficiency": 0.64, "attention_ramp": 600, "measured": False}

PRESETS = {
    hardware.name: hardware
    for hardware in (
        _preset("a100", 312e12, 80, 2.0e12, 8, 300e9, 25e9, **_A100),
        _preset("a100-40", 312e12, 40, 1.555e12, 8, 300e9, 25e9, **_A100),
        _preset("h100", 989e12, 80, 3.35e12, 8, 450e9, 50e9, **_H100),
        _preset("h200", 989e12, 141, 4.8e12, 8, 450e9, 50e9, **_H200),
        _preset("b200", 2250e12, 179, 7.7e12, 8, 900e9, 50e9, **_B200),
        # A GB200 "node" is a rack, in which all GPUs share one switched NVLink domain.
        _preset("gb200", 2500e12, 185, 8.0e12, 72, 900e9, 50e9, **_GB200),
        # These two have only PCIe between them, and a port or two for the whole node.
        _preset("l40s", 362e12, 45, 0.864e12, 8, 32e9, 25e9 / 8),
        _preset("rtx-4090", 165e12, 24, 1.008e12, 8, 16e9, 12.5e9 / 8),
        _preset("mi300x", 1307e12, 192, 5.3e12, 8, 448e9, 50e9, flops_efficiency=0.5, attention_efficiency=0.35),
        # A TPU "node" is a whole slice. Between slices, the chips of a host share its 25 GB/s.
        _preset("tpu-v4", 275e12, 32, 1.2e12, 4096, 45e9, 25e9 / 4, torus=True, torus_axes=3, torus_wraps_from=64),
        _preset("tpu-v5e", 197e12, 16, 0.82e12, 256, 45e9, 25e9 / 8, torus=True, torus_axes=2, torus_wraps_from=256),
        _preset("tpu-v5p", 459e12, 95, 2.76e12, 8960, 90e9, 25e9 / 4, torus=True, torus_axes=3, torus_wraps_from=64),
    )
}


_SAYS_NOTHING = re.compile(r"nvidia|amd|google|cloud|instinct|geforce|tesla|[dh]gx|sxm\d?|hbm\d?e?|oam|gpu|tpu|nvl72")


def _by_product_name(name: str) -> Hardware:
    """As vendors and drivers write it: `A100-SXM4-40GB`, `NVIDIA H100 80GB HBM3`, `tpu_v5e`."""
    text = re.sub(r"v5\W?lite(pod)?", "v5e", name.lower().replace("tpu", "tpu "))
    capacity = re.search(r"(?<![a-z0-9])(\d{2,3}) ?(gi?b?\b|$)", text.replace("_", " ").strip())
    words = re.findall(r"[a-z0-9]+", text.replace(capacity[0], "") if capacity else text)
    chip = "".join(word for word in words if not _SAYS_NOTHING.fullmatch(word))
    named = [each for each in PRESETS.values() if re.sub(r"tpu|-\d\d$|-", "", each.name) == chip]
    for preset in named:  # Vendors round capacities, and count them in either unit.
        if not capacity or abs(int(capacity[1]) * 2**30 / preset.memory_bytes - 1) < 0.1:
            return preset
    if named or {"pcie", "nvl"} & set(words):
        raise InputError(
            f"hardware {name!r} differs from the presets in its memory or its links. "
            'Describe it in a hardware file, like {"base": "h100", "memory_bytes": "94GiB"}.'
        )
    raise InputError(f"hardware {name!r} is neither a preset nor a file. {suggest(name.strip().lower(), PRESETS)}")


def nanoseconds(amount: int, per_second: float) -> int:
    """The time for `amount` at a rate, rounded up."""
    return _priceable(-(-amount * 10**9 // round(per_second)))


def whole_nanoseconds(seconds: float) -> int:
    return _priceable(math.ceil(seconds * 1e9))


def _priceable(time: int) -> int:
    if time > MAX_NANOSECONDS:
        raise InputError(
            f"one op or collective would take {time / 1e9:.3g} s, which is past the {MAX_NANOSECONDS / 1e9:.3g} s "
            "that can be priced. Check the shapes and the hardware's rates."
        )
    return time
