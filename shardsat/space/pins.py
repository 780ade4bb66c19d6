"""From the user's pins, with their globs, to the ports that they fix."""

import bisect
import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from shardsat.base.errors import InputError, located, suggest
from shardsat.graph.builder import ROLES
from shardsat.rules.rule import Rule, Term
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh

if TYPE_CHECKING:  # The command line reads pins before it loads NumPy.
    from shardsat.space.timeline import Schedule
    from shardsat.step.program import Step

GivenLayout = str | Layout | Mapping[str, Any]
GivenPins = Mapping[str, GivenLayout] | Iterable[str | tuple[str, GivenLayout]]


class Pin(NamedTuple):
    pattern: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.pattern}={self.layout}"


class Fixed(NamedTuple):
    """What a pin asks of one port. `layout` leaves out the mesh axes of size 1."""

    name: str
    layout: Layout
    pin: Pin


def parse_pins(given: GivenPins) -> list[Pin]:
    pins = []
    for entry in given.items() if isinstance(given, Mapping) else [given] if isinstance(given, str) else given:
        if isinstance(entry, str):
            pattern, equals, text = entry.rpartition("=")
            if not equals:
                raise InputError(f"pin {entry!r} has no '='. Write it like 'w=[-, tp]'.")
            entry = (pattern, text)
        with located(f"pin {entry[0].strip()!r}"):
            pins.append(Pin(entry[0].strip(), Layout.parse(entry[1])))
    return pins


def pinnable(schedule: "Schedule") -> dict[str, int]:
    """The names that pins match and plans report, each with its port."""
    names = {}
    for tensor in schedule.program.graph.types:
        ports = {
            tensor: schedule.stage(tensor, "held"),
            f"{tensor}:grad": schedule.stage(f"{tensor}:grad", "held"),
            f"{tensor}:optimizer": schedule.state_ports.get(tensor),
            f"{tensor}:saved": schedule.stage(tensor, "saved"),
        }
        names.update({name: port for name, port in ports.items() if port is not None})
    return names


def resolve_pins(pins: list[Pin], schedule: "Schedule", mesh: Mesh, pipeline: str | None = None) -> dict[int, Fixed]:
    """The later pin wins, so only the winners have to fit their tensors."""
    if not pins:
        return {}
    program, ports, views = schedule.program, pinnable(schedule), schedule.program.views()
    ports |= {f"{view}:saved": _saved_port(schedule, views, view) for view in views if view in program.saved_views}
    names = _Names(ports)
    winners = {ports[name]: (name, pin) for pin in pins for name in _matches(pin, names)}
    for copy, original in program.copies.items():
        for role in ("", *(f":{role}" for role in ROLES)):
            if ports.get(original + role) in winners and copy + role in ports:
                winners[ports[copy + role]] = (copy + role, winners[ports[original + role]][1])
    fixed = {}
    for port, (name, pin) in winners.items():
        tensor = _split_role(name)[0]
        with located(f"pin '{pin}' does not fit {name!r} {program.types[tensor]}"):
            if pipeline in (*pin.layout.split_axes, *pin.layout.partial):
                raise InputError(f"the axis {pipeline!r} holds the pipeline's stages, and splits no tensor. Drop it.")
            pin.layout.check(program.types[tensor].shape, mesh)
            layout = pin.layout.only_on(mesh.splitting_axes)
            if layout.partial and name.endswith(":optimizer"):
                raise InputError("optimizer state cannot be partial. Split it or replicate it.")
            while name.endswith(":saved") and tensor in views:
                layout = _before_view(views[tensor].node.signature.rule, layout, mesh)
                tensor = views[tensor].node.inputs[0]
        fixed[port] = Fixed(name, layout, pin)
    return fixed


def saved_by(pins: list[Pin], tensors: Iterable[str]) -> list[set[str]]:
    """For each pin of saved copies, their tensors."""
    patterns = [pattern for pattern, role in (_split_role(pin.pattern) for pin in pins) if role == "saved"]
    names = _Names(tensors if patterns else ())
    return [set(names.matching(pattern)) for pattern in patterns]


class _Names:
    """Thousands of globs may meet tens of thousands of names, so each is tried only where all its words occur."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self._known, self._text = set(self.all), "".join(self.all)
        self._ends = list(itertools.accumulate(map(len, self.all)))
        self._with_word = functools.cache(self._numbers_with)

    def matching(self, pattern: str) -> list[str]:
        """A glob stays within its role: `layers.*` does not match `layers.0.w:grad`."""
        if pattern in self._known:
            return [pattern]
        rarest, *others = sorted(map(self._with_word, re.split(r"[*?]|\[.*\]", pattern)), key=len)
        names, role = (self.all[number] for number in sorted(rarest.intersection(*others))), _split_role(pattern)[1]
        return [name for name in names if fnmatch.fnmatchcase(name, pattern) and _split_role(name)[1] == role]

    def _numbers_with(self, word: str) -> set[int]:
        found, number = set(), 0
        while number < len(self.all) and (at := self._text.find(word, self._ends[number] - len(self.all[number]))) >= 0:
            found.add(number := bisect.bisect(self._ends, at))
            number += 1
        return found


def _saved_port(schedule: "Schedule", views: dict[str, "Step"], tensor: str) -> int:
    """A view is saved by saving the tensor that it is a view of."""
    while tensor in views:
        tensor = views[tensor].node.inputs[0]
    return schedule.stages[tensor, "saved"]


def _split_role(name: str) -> tuple[str, str]:
    tensor, colon, role = name.rpartition(":")
    return (tensor, role) if colon and role in ROLES else (name, "")


def _matches(pin: Pin, names: _Names) -> list[str]:
    if matches := names.matching(pin.pattern):
        return matches
    role = _split_role(pin.pattern)[1]
    candidates = [name for name in names.all if _split_role(name)[1] == role]
    if role and not any(_split_role(name)[1] for name in names.all):
        raise InputError(f"pin '{pin}' matches no tensor: ':{role}' exists only in training. Add --train.")
    raise InputError(f"pin '{pin}' matches no tensor. {suggest(pin.pattern, candidates)}")


def _before_view(rule: Rule, layout: Layout, mesh: Mesh) -> Layout:
    """The layout of a view's operand that has the same blocks."""
    sizes = dict(rule.factors)

    def carried(dims: tuple[Axes, ...], start: Term, goal: Term) -> tuple[Axes, ...]:
        on_factor: dict[str, Axes] = dict.fromkeys(sizes, ())
        for axes, factors in zip(dims, start, strict=True):
            for axis in axes:
                factor = next(factor for factor in factors if mesh.pieces(on_factor[factor]) != sizes[factor])
                if sizes[factor] % mesh.pieces((*on_factor[factor], axis)) == 0:
                    on_factor[factor] += (axis,)
        return tuple(sum((on_factor[factor] for factor in factors), ()) for factors in goal)

    dims = carried(layout.dims, rule.results[0], rule.operands[0])
    if carried(dims, rule.operands[0], rule.results[0]) != layout.dims:
        raise InputError("it is saved as part of the tensor that it is a view of, which has no such layout. Pin that.")
    return layout._replace(dims=dims)
