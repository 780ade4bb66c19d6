"""A layout as engineers say it: `dp=16,tp=8,zero=1,sp`."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from shardsat.base.errors import InputError, located, one_of, whole_number
from shardsat.base.units import parse_count
from shardsat.baselines.roles import Roles, Storage
from shardsat.sharding.mesh import MAX_DEVICES, Mesh, divisors
from shardsat.step.program import Recompute

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOT_YET = {"pp": "pipelines", "interleave": "pipelines", "stages": "pipelines", "ep": "expert parallelism"}


class Sizes(NamedTuple):
    """The sizes that a recipe has to divide."""

    batch: int
    seq: int
    key_heads: int
    """The greatest common divisor of all the attentions' counts, and 0 if there is no attention."""


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """`Recipe("dp=16,tp=8,zero=1,sp")`, or `Recipe(dp=16, tp=8, zero=1, sp=True)`."""

    dp: int = 1
    tp: int = 1
    cp: int = 1
    zero: int = 0
    zero_group: int | None = None
    """The devices that ZeRO shards over. By default all `dp * cp`; fewer is hybrid sharding."""
    sp: bool = False
    micro_batch: int | None = None
    """Sequences for each replica and pass. By default all of its share."""
    recompute: Recompute | None = None

    def __init__(self, text: "str | Recipe" = "", /, **named: Any) -> None:
        with located(f"recipe {text or named!r}"):
            for key, value in {**_entries(str(text)), **named}.items():
                key = one_of(key, [*_KEYS, *_NOT_YET], "key")
                if key in _NOT_YET and str(value) != "1":
                    raise InputError(f"{key} is {value}, and {_NOT_YET[key]} cannot be priced yet. Leave it out.")
                if key in _KEYS and value is not None:
                    object.__setattr__(self, key, _value(key, value))
            if self.devices > MAX_DEVICES:
                raise InputError(f"it has {self.devices} devices, and may have at most {MAX_DEVICES}.")
            self._check_zero_group()

    def _check_zero_group(self) -> None:
        allowed = [self.cp * count for count in divisors(self.dp)]
        if self.zero_group not in (None, *allowed):
            nearest = min(allowed, key=lambda each: _distance(each, self.zero_group or 1))
            raise InputError(
                f"zero_group is {self.zero_group}, and must be cp={self.cp} times a divisor of dp={self.dp}. "
                f"The nearest that is, is zero_group={nearest}."
            )
        if self.zero_group and not self.zero:
            raise InputError(f"zero_group is {self.zero_group}, but nothing is sharded. Add zero=1, 2 or 3.")

    @property
    def devices(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def mesh(self) -> Mesh:
        """Under hybrid sharding, `replica` and `dp` together are the data-parallel devices."""
        shards = (self.zero_group or self.dp * self.cp) // self.cp
        sizes = {"replica": self.dp // shards, "dp": shards, "cp": self.cp, "tp": self.tp}
        return Mesh({axis: size for axis, size in sizes.items() if size > 1} or {"dp": 1})

    @property
    def roles(self) -> Roles:
        tensor = self._axes("tp")
        return Roles(self._axes("replica", "dp"), tensor, self.sp and bool(tensor), context=self._axes("cp"))

    @property
    def storage(self) -> Storage:
        """Megatron-LM's sequence parallelism saves a layer's inputs split, and gathers them again."""
        return Storage(self.zero, self._axes("dp", "cp"), regathers=self.roles.sequence)

    def _axes(self, *wanted: str) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.splitting_axes if axis in wanted)

    def microbatches(self, batch: int) -> int:
        return batch // self.dp // self.micro_batch if self.micro_batch else 1

    def check(self, sizes: Sizes, devices: int | None = None) -> None:
        """Raises InputError, with the nearest recipe that would work, unless this one divides the sizes."""
        if devices is not None and devices != self.devices:
            fault = (
                f"dp x cp x tp is {self.dp} x {self.cp} x {self.tp} = {self.devices}, and there are {devices} devices"
            )
        elif (fault := next(self._faults(sizes), "")) == "":
            return
        nearest = self._nearest(sizes, devices or self.devices)
        remedy = f"The nearest that works is '{nearest}'." if nearest else "None works on this many devices: use fewer."
        raise InputError(f"recipe '{self}': {fault}. {remedy}")

    def _faults(self, sizes: Sizes) -> Iterator[str]:
        if sizes.key_heads % self.tp:
            yield f"tp={self.tp} does not divide the {sizes.key_heads} key heads"
        if sizes.batch % self.dp:
            yield f"dp={self.dp} does not divide the batch of {sizes.batch}"
        if sizes.seq % (pieces := self.cp * (self.tp if self.sp else 1)):
            yield f"the sequence of {sizes.seq} does not divide into {'cp x tp' if self.sp else 'cp'} = {pieces} pieces"
        if self.micro_batch and sizes.batch // self.dp % self.micro_batch:
            yield f"micro_batch={self.micro_batch} does not divide a replica's {sizes.batch // self.dp} sequences"

    def _nearest(self, sizes: Sizes, devices: int) -> "Recipe | None":
        """On that many devices. It keeps tp and cp as well as it can."""
        options = []
        for tp in divisors(devices):
            for cp in divisors(devices // tp):
                dp = devices // tp // cp
                shares = divisors(max(1, sizes.batch // dp))
                micro_batch = self.micro_batch and min(shares, key=lambda size: _distance(size, self.micro_batch or 1))
                group = self.zero_group and cp * math.gcd(dp, self.zero_group // self.cp)
                changed = vars(self) | {"dp": dp, "tp": tp, "cp": cp, "micro_batch": micro_batch, "zero_group": group}
                if not any((option := Recipe(**changed))._faults(sizes)):
                    options.append(option)
        return min(options, key=lambda each: _distance(each.tp, self.tp) + _distance(each.cp, self.cp), default=None)

    def __str__(self) -> str:
        given = {
            each.name: value for each in dataclasses.fields(self) if (value := getattr(self, each.name)) != each.default
        }
        return ",".join(key if value is True else f"{key}={value}" for key, value in given.items()) or "dp=1"


_KEYS = [each.name for each in dataclasses.fields(Recipe)]


def _entries(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in re.sub(r"\s*[=:]\s*", "=", text).replace(",", " ").split():
        key, equals, value = entry.lower().partition("=")
        if (key := key.replace("-", "_")) in found:
            raise InputError(f"{key} appears twice. Give it once.")
        if not equals and key != "sp":
            raise InputError(f"cannot read {entry!r}. Write a recipe like dp=16,tp=8,zero=1,sp.")
        found[key] = value if equals else "true"
    return found


def _value(key: str, given: Any) -> Any:
    if key == "sp":
        return _SWITCHES[one_of(given, _SWITCHES, "value of sp")]
    if key == "recompute":
        word = one_of(given, [*get_args(Recompute), "full"], "way to recompute")
        return "block" if word == "full" else word
    with located(key):
        number = parse_count(given) if isinstance(given, str) else given
    return whole_number(number, key, least=0, most=3) if key == "zero" else whole_number(number, key, most=MAX_DEVICES)


def _distance(one: int, other: int) -> float:
    return abs(math.log(one / other))
