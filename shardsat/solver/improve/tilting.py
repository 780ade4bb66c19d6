"""Solutions that are lean in their first layers and fast in the rest.

At the best multipliers, the plans on either side of the limit may differ in every layer and leave no region to swap.
Tilting them, higher before some node and lower after it, makes the relaxation find the seam between them.
"""

import numpy as np

from shardsat.solver.dual.multipliers import DualPoint, LagrangianDual
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.settings import Tolerance

_TILTS = (1.25, 2.0, 8.0)
_MAX_TRIES = 6


def tilt_multipliers(incumbent: Incumbent, dual: LagrangianDual, point: DualPoint) -> None:
    network = incumbent.network
    if network.memory.in_objective or network.limit is None or len(point.combination) < 2:
        return
    lean, *_, fast = sorted((candidate for candidate, _ in point.combination), key=lambda candidate: candidate.peak)
    fullest, nodes = network.memory.point_of(fast.profile), network.usages.first
    live = (network.starts <= fullest) & (fullest < network.ends) & (nodes >= 0)
    savings = np.bincount(nodes[live], (fast.usages - lean.usages)[live], minlength=len(network.sizes))
    saved_up_to = np.maximum.accumulate(np.cumsum(savings))
    multipliers = dual.rows.term_multipliers(point.multipliers)
    needed, tilts = fast.peak - network.limit, list(_TILTS)
    tried: set[tuple[int, float]] = set()
    while tilts and not incumbent.done and len(tried) < _MAX_TRIES:
        seam = int(np.searchsorted(saved_up_to, needed))
        if (seam, tilts[0]) in tried or seam == len(saved_up_to):
            return
        tried.add((seam, tilts[0]))
        slope = np.where(nodes <= seam, tilts[0], 1 / tilts[0])
        tilted = multipliers * np.where(network.starts < network.horizon, slope, 1)
        solution = dual.relaxation.solve(tilted, (), fast.solution, Tolerance(dual.tolerance), dual.cells)[1]
        if (found := incumbent.offer(solution)) is None:
            return
        overflow = found.peak - network.limit
        if (lean.peak - network.limit) / 2 < overflow < (fast.peak - network.limit) / 2:
            needed += overflow
        else:  # Still one of the two plans: the tilt did not pay for a seam.
            tilts.pop(0)
