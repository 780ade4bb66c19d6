"""What is known of the resources that a model's blocks use, whichever chunks they are in."""

from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats


class LeastCosts(NamedTuple):
    """At these prices, no run of blocks in any plan costs less than its entries here, plus those of its two cuts."""

    prices: Floats
    blocks: Floats
    cut: tuple[float, float] = (0.0, 0.0)
    """What a cut adds at the start of a chunk, and at its end."""
    lacks_spare: bool = False
    """Whether that holds even without the ops that need not run, and without what is saved."""

    def total(self, chunks: int | Floats = 1) -> Floats:
        """For the whole model, in so many chunks."""
        total: Floats = self.blocks.sum() + (np.asarray(chunks) - 1) * sum(self.cut)
        return total


class KnownUsage(NamedTuple):
    passes: tuple[LeastCosts, LeastCosts]
    """At the prices of one forward and of one backward pass in which compute hides all the traffic that it may."""
    halves: tuple[LeastCosts, LeastCosts]
    """Of a backward pass that is split."""
    others: tuple[LeastCosts, ...] = ()
    working_bytes: float = 0.0
    """What a layer's backward pass holds at least, beside all that is saved, unless it is split."""
    rounding: float = 0.0
    """By how many nanoseconds a microbatch may be quicker, since its moves' times are rounded."""
    spare: tuple[LeastCosts, ...] = ()
    """Of the ops that need not run and of what is saved, alone."""

    def by_phase(self, is_split: bool) -> tuple[LeastCosts, ...]:
        return (self.passes[0], *self.halves) if is_split else self.passes
