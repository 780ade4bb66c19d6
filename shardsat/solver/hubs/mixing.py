"""Solutions at randomly shaken multipliers, for CP-SAT to swap parts of.

One set of multipliers gives one solution, which seldom just fits. Shaken ones give many, each lean in other places.
"""

import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual.relaxation import Relaxation
from shardsat.solver.improve.recombination import swap_regions
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.network import Network
from shardsat.solver.presolve.reductions import presolve
from shardsat.solver.settings import Settings, Tolerance

_BATCH = 6
_DONORS = 24
_NEW_MULTIPLIER = 0.01
_LEAST_NOISE, _MOST_NOISE = 0.03, 1.5
# Relaxations are solved roughly, and given up after about as many sweeps.
_ROUGH = 1e-4
_SWEEPS = 12


class Mixer:
    """Works on the solutions in which node v takes one of `options[v]`. Raises Infeasible if there are plainly none."""

    def __init__(self, network: Network, options: list[Ints], multipliers: Floats, deadline: Deadline) -> None:
        self._deadline = deadline
        self._presolved = presolved = presolve(network, deadline, options)
        self._multipliers = np.bincount(presolved.points, multipliers, presolved.network.horizon).astype(np.float64)
        self._relaxation = Relaxation(presolved.network, deadline)
        self._own = Incumbent(presolved.network, Settings(), most_seen=_DONORS)
        self._rescue = 1.0
        """What multipliers are scaled by, while no solution fits."""

    @property
    def cost(self) -> float:
        return self._own.best.cost if self._own.best else math.inf

    def mix(self, incumbent: Incumbent, rng: np.random.Generator) -> None:
        """One batch. The best solution goes to `incumbent`, whose network is the whole one."""
        own, network = self._own, self._own.network
        tolerance = Tolerance(0.25, _ROUGH, work=_SWEEPS * max(1, self._relaxation.core.cells))
        for _ in range(_BATCH if network.limit is not None else 1):
            multipliers = self._shaken(rng) if own.seen else network.term_multipliers(self._multipliers)
            own.offer(self._relaxation.solve(multipliers, (), own.preferred, tolerance)[1])
        if own.seen:
            leanest = min(own.seen, key=lambda candidate: candidate.peak)
            for base in dict.fromkeys([own.best or leanest, own.seen[-1]]):
                swap_regions(own, base, own.seen, self._deadline, np.flatnonzero(self._multipliers).tolist())
        if own.best:
            self._rescue = 1.0
            incumbent.offer(self._presolved.lift(own.best.solution))
        else:
            self._rescue *= 4

    def _shaken(self, rng: np.random.Generator) -> Floats:
        """By term. Points where solutions overflow get a multiplier too, since they may have had none."""
        own, network = self._own, self._own.network
        noise = math.exp(rng.uniform(math.log(_LEAST_NOISE), math.log(_MOST_NOISE)))
        latest = own.seen[-1]
        if not own.fits(latest) and not self._multipliers[worst := latest.profile.argmax()]:
            self._multipliers[worst] = _NEW_MULTIPLIER * (self._multipliers.sum() or (latest.cost + 1) / latest.peak)
        multipliers = self._multipliers * np.exp(noise * (rng.standard_normal(network.horizon) + rng.standard_normal()))
        by_node = np.exp(noise * rng.standard_normal(len(network.sizes) + 1))
        shaken: Floats = network.term_multipliers(multipliers) * by_node[network.usages.first] * self._rescue
        return shaken
