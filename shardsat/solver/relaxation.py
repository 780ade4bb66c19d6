"""The network with a price on memory in place of the limit: a lower bound and a solution, by TRW-S on the core."""

import itertools
import math

import numpy as np

from shardsat.deadline import Deadline
from shardsat.jit import Floats, Ints
from shardsat.solver import kernels
from shardsat.solver.elimination import CONSTANT, Ban, Elimination, Recipe
from shardsat.solver.network import NO_NODE, Network

ROUNDOFF = 2.0**-52
_SWEEPS_BETWEEN_ROUNDINGS = 3
_MAX_ROUNDINGS = 60


class Relaxation:
    """Messages stay from one call to the next, so a small change of prices needs few sweeps."""

    def __init__(self, network: Network) -> None:
        self.elimination = Elimination(network)
        core = self.elimination.core
        self.nodes = np.array(list(core), dtype=np.int64)
        sizes = network.sizes[self.nodes]
        self.starts = np.cumsum([0, *sizes], dtype=np.int64)
        self.link_starts = np.cumsum([0, *map(len, core.values())], dtype=np.int64)
        self._pairs = [(node, other) for node, around in core.items() for other in around]
        message_starts = [0, *itertools.accumulate(self.elimination.sizes[node] for node, _ in self._pairs)]
        incoming = dict(zip(self._pairs, message_starts, strict=False))
        position = {node: index for index, node in enumerate(core)}
        links = [(position[other], 0, incoming[node, other], incoming[other, node]) for node, other in self._pairs]
        self.links = np.array(links, dtype=np.int64).reshape(-1, 4)
        self.messages = np.zeros(message_starts[-1])
        self.own = np.zeros(self.starts[-1])
        self._order = np.array(self.elimination.order, dtype=np.int64).reshape(-1, 3)
        self._follow(np.zeros(len(network.starts), dtype=np.int64))

    def solve(
        self, prices: Floats, bans: tuple[Ban, ...], preferred: Ints, tolerance: float, deadline: Deadline
    ) -> tuple[float, Ints]:
        """A valid bound on cost + prices x usage, and a solution. Ties go to `preferred`.

        Stops once the two are within `tolerance`, or the bound stalls. An infinite bound proves infeasibility.
        """
        self._separate_classes(prices, bans)
        recipe = self.recipe
        recipe.compute(prices, bans, deadline)
        self.own = recipe.pool[self._own_cells]
        constant = float(recipe.table(*CONSTANT)[0, 0])
        best, best_value, bound = preferred[self.nodes], math.inf, -math.inf
        for _ in range(_MAX_ROUNDINGS):
            earlier = bound
            for _ in range(_SWEEPS_BETWEEN_ROUNDINGS):
                deadline.check()
                self.sweep(1)
                bound = self.sweep(-1)
            if bound + constant == math.inf:
                return math.inf, preferred
            rounded = preferred[self.nodes]
            self._choose(rounded, trust_messages=True)
            if (value := self._choose(rounded, trust_messages=False)) < best_value:
                best, best_value = rounded, value
            # At its present pace, the bound would need a hundred more rounds to meet the solution.
            if best_value - bound <= tolerance or bound - earlier < min(tolerance, (best_value - bound) / 100):
                break
        solution = np.append(preferred, 0)
        solution[self.nodes] = best
        kernels.restore(recipe.pool, recipe.steps, self._order, solution, recipe.scratch)
        return bound + constant - self.rounding_error(bound + constant), solution[:-1]

    def sweep(self, direction: int) -> float:
        return kernels.sweep(*self._core(), direction, self.recipe.scratch)

    def rounding_error(self, total: float) -> float:
        """More than floating point can have added to a bound of this size.

        Tables are sums of terms that are not negative, so their error is relative. Messages cancel, so theirs
        grows with their size and with the number that meet at a node.
        """
        error = (self.recipe.depth + 4) * abs(total)
        if len(self.nodes):
            own = np.maximum.reduceat(np.where(self.own < np.inf, self.own, 0), self.starts[:-1])
            incoming = np.maximum.reduceat(self.messages, self.links[:, kernels.INCOMING])
            degrees = np.diff(self.link_starts)
            magnitudes = own + np.add.reduceat(incoming, self.link_starts[:-1])
            error += float((degrees + 8) @ magnitudes) + len(self.links) * abs(total)
        return ROUNDOFF * error

    def _choose(self, solution: Ints, trust_messages: bool) -> float:
        return kernels.choose(*self._core(), solution, trust_messages, self.recipe.scratch)

    def _core(self) -> tuple[Floats, Floats, Ints, Ints, Ints, Floats]:
        return self.recipe.pool, self.own, self.starts, self.links, self.link_starts, self.messages

    def _separate_classes(self, prices: Floats, bans: tuple[Ban, ...]) -> None:
        """Keep the recipe while the terms that it treats alike still are."""
        marks = prices.copy()
        for term, _, _ in bans:
            marks[term] = -1.0 - term
        classes = self.recipe.classes
        if (marks != marks[self.recipe.examples][classes]).any():
            levels = np.unique(marks, return_inverse=True)[1]
            self._follow(np.unique(classes * len(marks) + levels, return_inverse=True)[1])

    def _follow(self, classes: Ints) -> None:
        self.recipe = recipe = Recipe(self.elimination, classes)
        self.links[:, kernels.TABLE] = [recipe.start_of_rows(node, other) for node, other in self._pairs]
        places = np.array([recipe.place.get((node, NO_NODE), 0) for node in self.elimination.core], dtype=np.int64)
        self._own_cells = np.repeat(places - self.starts[:-1], np.diff(self.starts)) + np.arange(self.starts[-1])
