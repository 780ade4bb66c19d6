"""Branch and bound on the smoothed relaxation: a node in doubt keeps one part of its choices or the other."""

import itertools
import threading
from typing import NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.solver.hubs.annealer import Annealer
from shardsat.solver.incumbent import Incumbent

_MOMENTUM = 0.85
# From and to, in units of the gap's share for one node.
_TEMPERATURES = (3.0, 0.05)
# Leaves keep their own messages up to this many in all. The rest start again from the root's.
_MOST_KEPT_MESSAGES = 30_000_000


class Leaf(NamedTuple):
    bound: float
    serial: int
    barred: Ints
    """The places of the choices that it rules out."""
    multipliers: Floats
    messages: Floats | None
    split: tuple[int, Ints, Ints] | None
    """The node to branch on next, and the places of the two parts of its choices."""


class SoftTree:
    """Several threads may branch, each on its own leaf. A leaf stays in the tree until its children are bounded."""

    def __init__(self, incumbent: Incumbent, root: Annealer, steps: int) -> None:
        self._incumbent = incumbent
        self._root = root
        self._steps = steps
        self._lock = threading.Lock()
        self._taken: set[int] = set()
        self._serial = itertools.count()
        self._gains, self._tries = np.ones((2, len(root.field.sizes)))
        self.leaves = [self._leaf(root, incumbent.bound, np.zeros(0, dtype=np.int64))]
        """Lowest bound first."""

    def annealer_at(self, leaf: Leaf) -> Annealer:
        annealer = self._root.copy()
        annealer.field.costs[leaf.barred] = np.inf
        annealer.multipliers = leaf.multipliers
        if leaf.messages is not None:
            annealer.field.messages = leaf.messages.copy()
        return annealer

    def branch(self) -> float:
        """Split the lowest leaf that no thread has taken. Returns the share of its gap that this closed, on average."""
        with self._lock:
            parent = next((leaf for leaf in self.leaves if leaf.serial not in self._taken), None)
            if parent is None or parent.split is None:
                return 0.0
            self._taken.add(parent.serial)
        incumbent, (node, *parts) = self._incumbent, parent.split
        children = []
        for part in parts:
            barred = np.append(parent.barred, part)
            annealer = self.annealer_at(parent._replace(barred=barred))
            annealer.cool(np.geomspace(*_TEMPERATURES, self._steps) * self._gap_share(parent.bound), _MOMENTUM)
            children.append(self._leaf(annealer, max(parent.bound, annealer.bound()), barred))
        gap = max(1.0, incumbent.to_beat - parent.bound)
        gains = [min(1.0, (child.bound - parent.bound) / gap) + 1e-4 for child in children]
        self._gains[node] += 50 * (gains[0] * gains[1]) ** 0.5
        self._tries[node] = 2 * self._tries[node] if min(gains) < 1e-3 else self._tries[node] + 1
        with self._lock:
            others = [leaf for leaf in self.leaves if leaf is not parent]
            self.leaves = sorted(leaf for leaf in others + children if leaf.bound <= incumbent.to_beat - 1)
            incumbent.raise_bound(self.leaves[0].bound if self.leaves else np.inf)
        return sum(gains) / 2

    def _leaf(self, annealer: Annealer, bound: float, barred: Ints) -> Leaf:
        messages = annealer.field.messages
        kept = len(barred) == 0 or len(self.leaves) * len(messages) < _MOST_KEPT_MESSAGES
        return Leaf(
            bound,
            next(self._serial),
            barred,
            annealer.multipliers,
            messages if kept else None,
            self._split(annealer, bound),
        )

    def _gap_share(self, bound: float) -> float:
        gap = min(self._incumbent.to_beat - bound, bound / 4)
        return max(1.0, gap) / len(self._root.field.sizes)

    def _split(self, annealer: Annealer, bound: float) -> tuple[int, Ints, Ints] | None:
        """Where most memory or most edges are in doubt, weighted by what splitting that node has gained before."""
        field = annealer.field
        starts, count = field.starts[:-1], field.starts[-1]
        marginals, memory = annealer.marginals[:count], annealer.memory_costs()[:count]
        mean = np.add.reduceat(marginals * memory, starts)
        swings = np.add.reduceat(marginals * abs(memory - mean.repeat(field.sizes)), starts)
        doubts = (1 - np.maximum.reduceat(marginals, starts)) * field.degrees * self._gap_share(bound)
        scores = np.nan_to_num(np.maximum(swings, doubts)) * self._gains / self._tries
        node = int(scores.argmax())
        places = np.arange(starts[node], starts[node] + field.sizes[node])
        places = places[field.costs[places] < np.inf]
        if swings[node] > doubts[node]:
            in_first = memory[places] <= mean[node]
        else:
            places = places[np.argsort(-marginals[places], kind="stable")]
            in_first = np.cumsum(marginals[places]) - marginals[places] / 2 <= 0.5
        return (node, places[in_first], places[~in_first]) if 0 < in_first.sum() < len(places) else None
