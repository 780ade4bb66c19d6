"""A grid of devices with named axes."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardsat.base.errors import InputError, located, whole_number

MAX_AXES = 8
MAX_DEVICES = 2**24


@dataclass(frozen=True, init=False)
class Mesh:
    """Named axes, outermost first: `Mesh(dp=8, tp=8)`, `Mesh("dp=8,tp=8")`, `Mesh("8x8")` or `Mesh([8, 8])`."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]

    def __init__(self, axes: "str | Mesh | Mapping[str, int] | Sequence[int]" = (), /, **named: int) -> None:
        with located(f"mesh {axes or named!r}"):
            pairs = [*_pairs(axes), *named.items()]
            names = tuple(name for name, _ in pairs)
            sizes = tuple(whole_number(size, f"the size of axis {name!r}") for name, size in pairs)
            _check(names, sizes)
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "sizes", sizes)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)

    @property
    def splitting_axes(self) -> tuple[str, ...]:
        """The axes with more than one device. The others change nothing, so plans leave them out."""
        return tuple(name for name, size in zip(self.names, self.sizes, strict=True) if size > 1)

    def size(self, axis: str) -> int:
        return self._by_name[axis]

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return self.to_json()

    def pieces(self, axes: Iterable[str]) -> int:
        """The number of devices in a group that spans `axes`."""
        return math.prod(map(self._by_name.__getitem__, axes))

    def without(self, axis: str | None) -> "Mesh":
        """The devices that have one place on `axis`. The axis keeps its name, with size 1."""
        return Mesh({name: 1 if name == axis else size for name, size in self.to_json().items()})

    def to_json(self) -> dict[str, int]:
        return dict(zip(self.names, self.sizes, strict=True))

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.to_json().items())


def _pairs(axes: str | Mesh | Mapping[str, int] | Sequence[int]) -> Sequence[tuple[str, object]]:
    if isinstance(axes, Mesh):
        return list(axes.to_json().items())
    if isinstance(axes, Mapping):
        return list(axes.items())
    if isinstance(axes, int):
        return [("m0", axes)]
    if not isinstance(axes, str):
        return [(f"m{index}", size) for index, size in enumerate(axes)]
    text = re.sub(r"""["']""", "", axes).strip().strip("()[]{}").strip().rstrip(",;")
    if re.fullmatch(r"\d{1,20}(\s*[xX\u00d7*,]\s*\d{1,20})*", text):
        return _pairs([int(size) for size in re.findall(r"\d+", text)])
    pairs = []
    for part in re.split(r"\s*[,;]\s*|(?<=\d)\s+(?![\s=:])", text):
        match = re.fullmatch(r"\s*(\S+?)\s*[=:]\s*(-?\d{1,20})\s*", part)
        if not match:
            raise InputError(f"cannot read {part.strip()!r}. Write the mesh like dp=8,tp=8 or 8x8.")
        pairs.append((match[1], int(match[2])))
    return pairs


def _check(names: tuple[str, ...], sizes: tuple[int, ...]) -> None:
    if not 1 <= len(names) <= MAX_AXES:
        raise InputError(f"it has {len(names)} axes. Give 1 to {MAX_AXES}, like dp=8,tp=8.")
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise InputError(f"{name!r} cannot name an axis. Use a letter, then letters, digits or underscores.")
        if names.count(name) > 1:
            raise InputError(f"axis {name!r} appears {names.count(name)} times. Give each axis its own name.")
    if math.prod(sizes) > MAX_DEVICES:
        raise InputError(f"it has {math.prod(sizes)} devices, and may have at most {MAX_DEVICES}.")


def divisors(number: int) -> list[int]:
    """In rising order, from 1 to the number itself."""
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})
