"""Work that runs side by side: compute, the traffic that can hide behind it, and the host that launches the kernels.

A window is a microbatch's forward or backward pass. A share of each time goes into one of the window's streams, and
the rest is an ordinary cost. The window then takes its busiest stream, which makes it a maximum in the objective.
A pipeline's rank may have several passes in a window. Traffic spans them, but each waits for the host by itself.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsat.cost.hardware import Hardware, whole_nanoseconds
from shardsat.cost.software import Software
from shardsat.rules.ops.definition import Trait
from shardsat.space.options import Options
from shardsat.step.program import Pass, Program
from shardsat.step.traffic import Purpose

WINDOWED_SHARE = 0.9
"""Of compute, and of the traffic of weights and gradients."""
OVERLAPS = {"tp_overlap": Purpose.TENSOR, "ep_overlap": Purpose.EXPERTS, "ring_attention": Purpose.ATTENTION}
"""For each option, the traffic that it puts beside compute."""
_HIDDEN_EXPERTS = 0.6
# An eager kernel is one op, and a fused one stands for several.
_HOST_WORK = {"fused": 1, "eager": 0.25}
_SHARES = 10**6


class Stream(enum.IntEnum):
    COMPUTE = 0
    TRAFFIC = enum.auto()
    HOST = enum.auto()
    ONCE = enum.auto()
    """Traffic that runs once a step. It joins that of the first forward or the last backward pass."""
    EXPOSED = enum.auto()
    """Nothing hides it, and nothing hides behind it."""

    @property
    def in_windows(self) -> "Stream":
        return Stream.TRAFFIC if self is Stream.ONCE else self


SIDE_BY_SIDE = (Stream.COMPUTE, Stream.TRAFFIC, Stream.HOST)


class Streams(NamedTuple):
    """What a step's options say of them, but for the traffic of weights."""

    hidden: tuple[float, ...] = (0.0,) * len(Purpose)
    """By purpose, the share of a move that runs beside compute."""
    sends_tokens_once: bool = False
    launch_time: int = 0
    """The host's nanoseconds for each kernel."""

    @staticmethod
    def of(options: Options, hardware: Hardware, program: Program) -> "Streams":
        is_captured = program.software.captures_simple_steps and program.pipeline.ranks == 1
        is_captured = is_captured and not any(node.has(Trait.ROUTES | Trait.EXPERTS) for node in program.graph.nodes)
        has_host = options.costs == "measured" and not (options.cuda_graphs or is_captured)
        return Streams(
            hidden_shares(tuple(name for name in OVERLAPS if getattr(options, name)), program.software),
            options.dispatcher == "deepep",
            whole_nanoseconds(hardware.host_latency * _HOST_WORK[options.kernels] * has_host),
        )


@functools.cache
def hidden_shares(switched_on: tuple[str, ...], software: Software) -> tuple[float, ...]:
    """By purpose. docs/costs.md gives the sources."""
    shares = {Purpose.TENSOR: software.hidden_tp, Purpose.EXPERTS: _HIDDEN_EXPERTS, Purpose.ATTENTION: WINDOWED_SHARE}
    return tuple(shares[each] if each in map(OVERLAPS.get, switched_on) else 0.0 for each in Purpose)


class Window(NamedTuple):
    """`repeats` equal passes. Traffic that runs once a step can hide only in the first forward or last backward one."""

    phase: Pass
    repeats: int
    is_at_an_end: bool


def windows_of(phases: Sequence[Pass], microbatches: int) -> list[Window]:
    ends = [Window(phase, 1, True) for phase in phases]
    return ends + [Window(phase, microbatches - 1, False) for phase in phases if microbatches > 1]


class Charge(NamedTuple):
    """How a time counts in the time for which its rank is busy."""

    repeats: int = 1
    hidden: float = 0.0
    """The share of it that is no ordinary cost."""
    windows: tuple[tuple[int, int], ...] = ()
    """The windows that take that share, each by its number and with how often. With none, the share is free."""
    stream: Stream = Stream.EXPOSED

    def beside(self, nanoseconds: Any) -> Any:
        """That share, of one time or an array of them."""
        share = round(self.hidden * _SHARES)
        # In two parts, so that no product overflows.
        return nanoseconds // _SHARES * share + nanoseconds % _SHARES * share // _SHARES

    def exposed(self, nanoseconds: Any) -> Any:
        """The ordinary cost."""
        return (nanoseconds - self.beside(nanoseconds)) * self.repeats

    def loads(self, nanoseconds: Any) -> list[tuple[int, Any]]:
        """What each of its windows gets."""
        beside = self.beside(nanoseconds)
        return [(window, beside * repeats) for window, repeats in self.windows]


def charge_in_windows(windows: list[Window], phase: Pass, stream: Stream, share: float, microbatches: int) -> Charge:
    own = [
        (number, window.repeats)
        for number, window in enumerate(windows)
        if window.phase == phase and (window.is_at_an_end or stream is not Stream.ONCE)
    ]
    return Charge(1 if stream is Stream.ONCE else microbatches, share, tuple(own), stream)
