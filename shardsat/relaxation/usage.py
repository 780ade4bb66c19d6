"""What is known of the resources that a model's blocks use, whichever chunks they are in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats
from shardsat.relaxation.resources import Passes, pass_prices
from shardsat.space.options import Overlap


class Query(NamedTuple):
    """What a mesh's relaxation was asked. That of any other mesh can answer it too."""

    prices: tuple[float, ...]
    in_a_row: float
    """How many blocks are likely to lie between two cuts."""
    is_rough: bool


class LeastCosts(NamedTuple):
    """At these prices, no run of blocks in any plan costs less than its entries here, plus those of its two cuts."""

    prices: Floats
    blocks: Floats
    cut: tuple[float, float] = (0.0, 0.0)
    """What a cut adds at the start of a chunk, and at its end."""
    lacks_spare: bool = False
    """Whether that holds even without the ops that need not run, and without what is saved."""
    query: Query | None = None
    """If it is one mesh's answer."""


class KnownUsage(NamedTuple):
    passes: Passes[LeastCosts]
    """At the prices of a pass in which compute hides all that it may."""
    waiting: Passes[LeastCosts] | None = None
    """At those of one that waits for the host, if any is likely to."""
    others: tuple[LeastCosts, ...] = ()
    working_bytes: float = 0.0
    """What a layer's backward pass holds at least, beside all that is saved, unless it is split."""
    rounding: float = 0.0
    """By how many nanoseconds a microbatch may be quicker, since its moves' times are rounded."""
    spare: tuple[LeastCosts, ...] = ()
    """Of the ops that need not run and of what is saved, alone."""

    @property
    def total(self) -> float:
        """Of a microbatch's passes through all blocks."""
        return float(self.passes.forward.blocks.sum() + self.passes.backward.blocks.sum())

    def by_phase(self, is_split: bool) -> tuple[LeastCosts, ...]:
        return (self.passes.forward, *self.passes[2:]) if is_split else self.passes[:2]


def known_passes(usage: Floats, overlap: Overlap, at: Callable[[Floats], LeastCosts]) -> KnownUsage:
    """`at` gives the least costs at some prices. `usage` is by block, and tells whether the host may be waited for."""
    usual, waiting = pass_prices(overlap), pass_prices(overlap, waits=True)
    may_wait = (usage[1:-1] @ np.subtract(waiting, usual).T).max(initial=0) > 0
    return KnownUsage(Passes(*map(at, usual)), Passes(*map(at, waiting)) if may_wait else None)
