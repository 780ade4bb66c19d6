"""One device's speeds, and a network of two levels."""

import functools
import math
import os
import re
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from shardsat.base.errors import InputError, located, suggest, whole_number
from shardsat.base.files import FilePath, convert, read_json
from shardsat.base.units import parse_bytes

# About 400 days. Sums of such costs are checked again where they are formed.
MAX_NANOSECONDS = 2**55
_MOST_TORUS_AXES = 64
# Where fast links join more devices than a host can have, they span a rack, as in a GB200 NVL72.
_MOST_ON_A_HOST, _ON_A_HOST_OF_A_RACK = 16, 4


_RATES = ("flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth", "host_bandwidth", "host_memory_bandwidth")
_SECONDS = (
    "node_latency", "network_latency", "kernel_latency", "attention_latency", "collective_latency", "node_ramp",
    "host_latency", "step_latency", "peer_latency",
)  # fmt: skip
_SHARES = (
    "flops_efficiency", "memory_efficiency", "attention_efficiency", "sustained_share", "node_efficiency",
    "network_efficiency", "pooled_efficiency",
)  # fmt: skip
_SIZES = ("memory_bytes", "nominal_memory_bytes", "host_memory_bytes")
_CHIP_KEYS = ("flops", "memory_bandwidth")
_OTHER_FLOPS = ("f32_flops", "tf32_flops", "fp8_flops", "fp4_flops")

Narrow = Literal["fp8", "fp8-block", "mxfp8", "nvfp4"]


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
    flops_efficiency: float = 0.76
    memory_efficiency: float = 0.78
    attention_latency: float = 14e-6
    attention_efficiency: float = 0.61
    attention_ramp: int = 650
    """The length of sequence at which causal attention runs at half its efficiency."""
    sustained_share: float = 0.79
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
    reserved_share: float = 0.09
    """Of the memory, what the default limit leaves to the context, the collectives' buffers and fragmentation."""
    measured: bool = False
    """Whether the efficiencies and latencies come from measurements of this hardware."""
    nominal_memory_bytes: int | None = None
    """The capacity under the peak cost model, where that is not `memory_bytes`."""
    full_mesh: bool = False
    """Whether each pair of a node's devices has a link of its own, so that a smaller group gets less bandwidth."""
    crowding: float = 0.0
    """Where a node's devices share a bus, a group of n gets (2 / n) to this power of `node_bandwidth`."""
    step_latency: float = 8e-6
    """The least that each step takes of a ring that crosses nodes at its full rate."""
    peer_latency: float = 2.5e-6
    """What an all-to-all takes for each message that a device sends to another node."""
    host_latency: float = 90e-6
    """What the host takes to get one fused kernel under way, with all of the framework's work for it."""

    # Both cost models read these. `flops` is for 16-bit products, and for any whose rate is not given.
    f32_flops: float | None = None
    tf32_flops: float | None = None
    fp8_flops: float | None = None
    fp4_flops: float | None = None
    precisions: tuple[Narrow, ...] = ()
    """The narrow formats in which it runs products."""

    # Only offloading reads these, under either cost model.
    host_bandwidth: float = 26e9
    """What a device's link to its host reaches."""
    host_memory_bytes: int = 2**40
    host_memory_bandwidth: float = 200e9
    """Both are of one host, whose devices share them. The second is what an optimizer on its cores reaches."""
    devices_per_host: int | None = None
    """Where fast links join several hosts into one node, as in a rack."""

    runs_deepep: bool = False
    """Whether a search may choose that dispatcher."""

    def __post_init__(self) -> None:
        for key in ("memory_bytes", "host_memory_bytes", "devices_per_node", "torus_axes", "torus_wraps_from"):
            object.__setattr__(self, key, whole_number(getattr(self, key), key))
        whole_number(self.torus_axes, "torus_axes", most=_MOST_TORUS_AXES)
        whole_number(self.attention_ramp, "attention_ramp", least=0)
        for key in ("nominal_memory_bytes", "devices_per_host"):
            if getattr(self, key) is not None:
                whole_number(getattr(self, key), key)
        self._check(
            [*_RATES, *(key for key in _OTHER_FLOPS if getattr(self, key) is not None)],
            1,
            sys.float_info.max,
            "a finite rate per second of 1 or more",
        )
        self._check(_SECONDS, 0, 1, "seconds from 0 to 1, like 2e-6")
        self._check(_SHARES, 0.001, 2, "a share from 0.001 to 2, like 0.75")
        self._check(["crowding"], 0, 3, "a power from 0 to 3, like 1")
        self._check(["reserved_share"], 0, 0.9, "a share from 0 to 0.9, like 0.1")

    def _check(self, keys: Iterable[str], least: float, most: float, wanted: str) -> None:
        for key in keys:
            if not least <= getattr(self, key) <= most:
                raise InputError(f"{key} is {getattr(self, key)}. Give {wanted}.")

    @property
    def host_size(self) -> int:
        usual = self.devices_per_node if self.devices_per_node <= _MOST_ON_A_HOST else _ON_A_HOST_OF_A_RACK
        return min(self.devices_per_node, self.devices_per_host or usual)

    def host_share(self, devices: int) -> int:
        """The bytes of its host's memory that each device of a job can have."""
        return self.host_memory_bytes // min(devices, self.host_size)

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
        return _overridden(_by_product_name(str(given.pop("base"))).to_json() if "base" in given else {}, given)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"precisions": list(self.precisions)}


_LATENCIES = {"node_latency": 1e-6, "network_latency": 5e-6}
_PRESET_FILES = {each.stem: each for each in Path(__file__).with_name("presets").glob("*.toml")}


@functools.cache
def _preset(name: str) -> Hardware:
    given = tomllib.loads(_PRESET_FILES[name].read_text(encoding="utf-8")) | {"name": name}
    return _overridden(_preset(given.pop("base")).to_json() if "base" in given else dict(_LATENCIES), given)


def _overridden(base: dict[str, Any], given: dict[str, Any]) -> Hardware:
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
    hardware = convert({**base, "name": "custom", **given}, Hardware)
    inherited = (key for key in _OTHER_FLOPS if key not in given and base.get(key))
    scaled: dict[str, Any] = {key: max(1.0, base[key] * (hardware.flops / base["flops"])) for key in inherited}
    return replace(hardware, **scaled)


PRESETS = {name: _preset(name) for name in sorted(_PRESET_FILES)}

_SAYS_NOTHING = re.compile(
    r"nvidia|amd|google|cloud|instinct|geforce|tesla|[dh]gx|sxm\d?|hbm\d?e?|oam|gpu|tpu|nvl72|blackwell|server|edition"
)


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
