"""How compute hides the traffic of weights and gradients: by a share that the user gives, or within windows.

A window is a microbatch's forward or backward pass. It takes the longer of its two streams, compute and traffic, and a
tenth of the other. So a tenth of every time is an ordinary cost, and the rest is part of a maximum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsat.step.program import Pass

WINDOWED_SHARE = 0.9
NO_BUBBLE = (0, 1)
_SHARES = 10**6


class Window(NamedTuple):
    """`repeats` equal passes. Traffic that runs once a step can hide only in the first forward or last backward one."""

    phase: Pass
    repeats: int
    is_at_an_end: bool


def windows_of(phases: Sequence[Pass], microbatches: int, has_bubble: bool = False) -> list[Window]:
    ends = [Window(phase, 1, True) for phase in phases]
    return ends + [Window(phase, microbatches - 1, False) for phase in phases if microbatches > 1 or has_bubble]


class Charge(NamedTuple):
    """How a time counts in the step."""

    repeats: int = 1
    hidden: float = 0.0
    """The share of it that is no ordinary cost."""
    windows: tuple[tuple[int, int], ...] = ()
    """The windows that take that share, each by its number and with how often. With none, the share is free."""
    bubble: tuple[int, int] = NO_BUBBLE
    """A pipeline's rank waits as long as some further passes would take: this fraction. Its last window gets them."""

    def beside(self, nanoseconds: Any) -> Any:
        """That share, of one time or an array of them."""
        share = round(self.hidden * _SHARES)
        # In two parts, so that no product overflows.
        return nanoseconds // _SHARES * share + nanoseconds % _SHARES * share // _SHARES

    def exposed(self, nanoseconds: Any) -> Any:
        """The ordinary cost."""
        rest = nanoseconds - self.beside(nanoseconds)
        return rest * self.repeats + self._waiting(rest)

    def loads(self, nanoseconds: Any) -> list[tuple[int, Any]]:
        """What each of its windows gets."""
        beside = self.beside(nanoseconds)
        return [
            (window, beside * repeats + (self._waiting(beside) if window == self.windows[-1][0] else 0))
            for window, repeats in self.windows
        ]

    def _waiting(self, nanoseconds: Any) -> Any:
        return nanoseconds * self.bubble[0] // self.bubble[1]


def charge_in_windows(windows: list[Window], phase: Pass, outside: Charge, once_a_step: bool) -> Charge:
    """`outside` is how the time would count with no overlap."""
    own = [
        (number, window.repeats)
        for number, window in enumerate(windows)
        if window.phase == phase and (window.is_at_an_end or not once_a_step)
    ]
    return outside._replace(hidden=WINDOWED_SHARE, windows=tuple(own))
