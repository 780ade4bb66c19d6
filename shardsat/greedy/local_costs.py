"""The prices that guide a baseline's local choices."""

import functools
from collections.abc import Iterable
from typing import Any

from shardsat.base.arrays import NONE, ints, picked
from shardsat.base.jit import Ints
from shardsat.cost.routes import Cargo
from shardsat.rules.ops.definition import Signature
from shardsat.sharding.layout import Layout, Layouts, local_elements
from shardsat.sharding.moves import reachable
from shardsat.space.overlap import WINDOWED_SHARE, Charge
from shardsat.space.problem import Problem

IMPOSSIBLE = 2**200
_BYTE_OVER_ANY_TIME = 2**64


class Palette:
    """Numbers for layouts, so that a plan can be an array. NONE stands for no layout."""

    def __init__(self) -> None:
        self._numbers: dict[Layout | None, int] = {None: NONE}

    def numbers(self, layouts: Iterable[Layout | None]) -> Ints:
        known = self._numbers
        return ints([known.setdefault(each, len(known) - 1) for each in layouts])

    def at(self, numbers: Ints) -> list[Any]:
        return picked(list(self._numbers), numbers + 1)


class LocalCosts:
    """In nanoseconds, except that bytes sent come first when they are the objective."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.ranks = problem.schedule.program.pipeline.ranks
        self.move = functools.cache(self._move)
        self.elements = functools.cache(functools.partial(local_elements, mesh=problem.mesh))

    def compute(self, signature: Signature, layouts: Layouts) -> int:
        return self._problem.costs.strategy(signature, layouts).nanoseconds

    def least_price(self, amount: int, hideable: int = 0, compute: int = 0) -> int:
        """The least that a sum of these costs can come to by the objective. They say nothing of memory."""
        if self._problem.objective == "time":
            if (overlap := self._problem.overlap) == "auto":
                overlap, hideable = WINDOWED_SHARE, min(hideable, compute)
            return (
                int(amount - Charge(hidden=max(overlap, *self._problem.streams.hidden)).beside(hideable)) // self.ranks
            )
        return amount // _BYTE_OVER_ANY_TIME // self.ranks if self._problem.objective == "bytes" else 0

    def _move(self, cargo: Cargo, source: Layout, target: Layout) -> int:
        if source == target:
            return 0
        if not reachable(source, target):
            return IMPOSSIBLE
        per_byte = _BYTE_OVER_ANY_TIME * (self._problem.objective == "bytes")
        route = self._problem.router.route(cargo, source, target)
        return route.nanoseconds + route.bytes_sent * per_byte
