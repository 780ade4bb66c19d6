"""The table of lowerings."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardsat.frontends.lowering import Ref

Lowering = Callable[..., Any]

LOWERINGS: dict[str, Lowering] = {}
"""By the op's name, with its namespace unless that is `aten`."""


class Updated(NamedTuple):
    """The result of an op that also changes some of its arguments, and their new values by position."""

    value: Any
    arguments: dict[int, Ref]


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register
