"""What a thread does on a hard network, move after move: cool, branch, dive, mix or repair."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.solver.hubs.annealer import Annealer, can_anneal
from shardsat.solver.hubs.branching import SoftTree
from shardsat.solver.hubs.diving import HUB_DEGREE, Dive
from shardsat.solver.hubs.mixing import Mixer
from shardsat.solver.hubs.repairing import Repairer
from shardsat.solver.incumbent import Candidate, Incumbent, Search
from shardsat.solver.network import Network
from shardsat.solver.presolve.reductions import Infeasible

# Temperatures are in units of the bound's share for one node. Each stage of cooling goes from one of these to the next.
_COOLING = np.geomspace(1 / 3, 1 / 500, 10)
_DIVING_STAGES = range(3, 7)
_COLDEST_DIVE, _WARMEST_DIVE = 0.005, 0.03
_LEAST_NOISE, _MOST_NOISE = 0.005, 0.06
_STEPS = 30
# A network with this many cells for each second of the time limit gets full care. A larger one gets fewer steps.
_CELLS_PER_SECOND = 3e5
_SHORTEST_PLAN, _LONGEST_PLAN = 30, 600
_LEAST_CARE = 0.25
# Mixing costs the cube of a node's choices, so it takes only the likeliest, up to this many cells.
_MOST_MIXED_CELLS = 12_000_000
# A best solution further than this from the bound is a stopgap, and no guide.
_WORST_GUIDE = 2
# While a branching closes less of its leaf's gap than this, the pauses between branchings double.
_WORTH_BRANCHING = 0.02
_MOVES_PER_MIXING = 4
_SHARE_NEAR_BEST = 0.7
_FEW_HUBS, _MANY_HUBS = 8, 32
# CP-SAT takes a smaller network whole in its first turn.
_LEAST_CELLS = 8_000
_IDLE_BATCHES = 2
# Dives give way to repairs and branching once this many in a row have failed, or with this share of the time left.
_IDLE_DIVES, _LATE = 12, 0.25
_SHARE_OF_LATE_DIVES = 0.1
_REGIONS, _IDLE_REPAIRS, _WORTH_REPAIRING = 4, 16, 0.002


def can_explore(network: Network) -> bool:
    return can_anneal(network) and network.cost_cells > _LEAST_CELLS


def has_many_hubs(network: Network) -> bool:
    return bool((network.degrees > HUB_DEGREE).sum() > _MANY_HUBS)


class Explorer:
    """Several threads may explore at once. One works on the bound, and the others help it once their dives fail."""

    def __init__(self, incumbent: Incumbent, search: Search, deadline: Deadline) -> None:
        self._search = search
        self._incumbent = incumbent
        self._deadline = deadline
        self._cooling = Annealer(incumbent.network, deadline)
        affordable = _CELLS_PER_SECOND * min(max(deadline.seconds, _SHORTEST_PLAN), _LONGEST_PLAN)
        self._care = float(np.clip(affordable / max(1, self._cooling.field.cells), _LEAST_CARE, 1))
        self._steps = round(_STEPS * self._care)
        self._stage = self._next_branching = self._idle_dives = self._idle_repairs = 0
        self._pause = 1
        self._root: Annealer | None = None
        """Cool enough to dive from, and still warm enough to change its mind."""
        self._tree: SoftTree | None = None
        self._best_mixer: Mixer | None = None
        self._moves = itertools.count()
        self._bounding, self._mixing = threading.Lock(), threading.Lock()

    def explore(self, moves: Iterable[int], enough: Callable[[], bool] = lambda: False) -> None:
        for _ in itertools.takewhile(lambda _: not enough(), moves):
            self._deadline.check()
            move = next(self._moves)
            rng = np.random.default_rng([self._incumbent.settings.seed, move])
            if move >= self._next_branching and self._bounding.acquire(blocking=self._root is None):
                try:
                    self._raise_bound(move)
                finally:
                    self._bounding.release()
            elif self._are_dives_spent and rng.random() > _SHARE_OF_LATE_DIVES:
                self._repair_or_branch(rng)
            elif move % _MOVES_PER_MIXING == 0 and self._best_mixer and self._mixing.acquire(blocking=False):
                try:
                    self._best_mixer.mix(self._incumbent, rng)
                finally:
                    self._mixing.release()
            else:
                self._idle_dives += 1
                self._dive(rng)

    @property
    def _are_dives_spent(self) -> bool:
        """A repaired solution is hard for a dive to beat, even from better hubs. So repairs come late.

        Among few hubs they come last, since they would only hold up CP-SAT, which can reach a proof there.
        """
        is_late = self._deadline.remaining < _LATE * self._deadline.seconds
        are_idle = self._idle_dives >= _IDLE_DIVES and has_many_hubs(self._incumbent.network)
        return bool(self._tree and self._guide) and (is_late or are_idle)

    def _repair_or_branch(self, rng: np.random.Generator) -> None:
        """Repairs get rarer while they gain little."""
        incumbent, without = self._incumbent, self._incumbent.settings.without
        if "repairing" not in without and rng.random() * self._idle_repairs < _IDLE_REPAIRS:
            for _ in range(_REGIONS):
                before = incumbent.to_beat
                self._repairer.repair(rng)
                has_gained = before - incumbent.to_beat > _WORTH_REPAIRING * (before - incumbent.bound)
                self._idle_repairs = 0 if has_gained else self._idle_repairs + 1
        elif self._tree and "branching" not in without:
            self._tree.branch()

    @functools.cached_property
    def _repairer(self) -> Repairer:
        return Repairer(self._incumbent, self._cooling, self._search, self._deadline)

    @property
    def _unit(self) -> float:
        return max(1, self._incumbent.bound) / len(self._incumbent.network.sizes)

    def _raise_bound(self, move: int) -> None:
        if self._tree is not None:
            may_branch = "branching" not in self._incumbent.settings.without
            gain = max(self._tree.branch(), self._tree.branch()) if may_branch else 0.0
            self._pause = 2 if gain > _WORTH_BRANCHING else 2 * self._pause
            self._next_branching = move + self._pause
            return
        annealer, stage = self._cooling, self._stage
        if stage == 0:
            self._incumbent.raise_bound(annealer.bound())
        annealer.cool(np.geomspace(_COOLING[stage], _COOLING[stage + 1], self._steps) * self._unit, momentum=0.9)
        self._incumbent.raise_bound(annealer.bound())
        self._stage += 1
        if self._stage in _DIVING_STAGES:
            self._root = annealer.copy()
        if self._stage == len(_COOLING) - 1:
            self._tree = SoftTree(self._incumbent, annealer, self._steps)
        if self._stage == _DIVING_STAGES[-1]:  # A lone thread should have a solution before it cools further.
            self._next_branching = move + 2

    @property
    def _guide(self) -> Candidate | None:
        best = self._incumbent.best
        return best if best and best.cost <= _WORST_GUIDE * self._incumbent.bound else None

    def _dive(self, rng: np.random.Generator) -> None:
        incumbent, annealer = self._incumbent, self._starting_point(rng)
        temperature = self._unit * _log_uniform(rng, _COLDEST_DIVE, _WARMEST_DIVE)
        annealer.cool(np.geomspace(2 * temperature, temperature, self._steps // 3), momentum=0.85)
        dive = Dive(annealer, temperature, _log_uniform(rng, _LEAST_NOISE, _MOST_NOISE), self._care, rng)
        # The greatest hubs go first, and a dive that they have already spoilt is given up.
        for degree in (_log_uniform(rng, 2 * HUB_DEGREE, annealer.field.degrees.max() / 8), HUB_DEGREE):
            (dive.fix_in_turn if self._guide is None or rng.random() < 0.5 else dive.fix_together)(degree)
            if annealer.bound() >= incumbent.to_beat:
                return
        annealer.cool(np.geomspace(2 * temperature, temperature / 5, self._steps), momentum=0.85)
        if annealer.bound() < incumbent.to_beat:
            with contextlib.suppress(Infeasible):
                self._finish(
                    Mixer(
                        incumbent.network, annealer.likeliest(_MOST_MIXED_CELLS), annealer.multipliers, self._deadline
                    ),
                    rng,
                )

    def _starting_point(self, rng: np.random.Generator) -> Annealer:
        """The root with some of the best solution's hubs kept, or else a leaf, the lower the likelier."""
        assert self._root is not None
        best, degrees = self._guide, self._root.field.degrees
        if best and (degrees > HUB_DEGREE).sum() > _FEW_HUBS and rng.random() < _SHARE_NEAR_BEST:
            great = degrees > _log_uniform(rng, HUB_DEGREE, degrees.max() / 4)
            kept = np.flatnonzero(great & (rng.random(len(degrees)) < rng.uniform(0.1, 0.7)))
            annealer = self._root.copy()
            annealer.field.fix(kept, best.solution[kept])
            return annealer
        if self._tree and len(leaves := self._tree.leaves) > 1:
            return self._tree.annealer_at(leaves[int(len(leaves) * rng.random() ** 2)])
        return self._root.copy()

    def _finish(self, mixer: Mixer, rng: np.random.Generator) -> None:
        """Mix until it has the best solution, or has stopped catching up."""
        incumbent, earlier, idle = self._incumbent, math.inf, 0
        while idle < _IDLE_BATCHES:
            mixer.mix(incumbent, rng)
            if mixer.cost <= incumbent.to_beat:
                self._best_mixer, self._idle_dives = mixer, 0
                return
            idle += not earlier - mixer.cost > (mixer.cost - incumbent.to_beat) / 4
            earlier = mixer.cost


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))
