"""How compute hides the traffic of weights and gradients: by a share that the user gives, or within windows.

A window is a microbatch's forward or backward pass. It takes the longer of its two streams, compute and traffic, and a
tenth of the other. So a tenth of every time is an ordinary cost, and the rest is part of a maximum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsat.step.program import Pass

WINDOWED_SHARE = 0.9
_SHARES = 10**6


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


def charge_in_windows(windows: list[Window], phase: Pass, outside: Charge, once_a_step: bool) -> Charge:
    """`outside` is how the time would count with no overlap."""
    own = [
        (number, window.repeats)
        for number, window in enumerate(windows)
        if window.phase == phase and (window.is_at_an_end or not once_a_step)
    ]
    return outside._replace(hidden=WINDOWED_SHARE, windows=tuple(own))
