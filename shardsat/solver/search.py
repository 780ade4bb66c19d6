"""The search: presolve, and then one of these lists of steps, until the gap is met."""

import contextlib
import itertools
from collections.abc import Iterable

import numpy as np

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Ints
from shardsat.solver.hubs.explorer import can_explore, has_many_hubs
from shardsat.solver.incumbent import Incumbent, Outcome
from shardsat.solver.network import Network
from shardsat.solver.presolve.reductions import Infeasible, Presolved, presolve
from shardsat.solver.settings import Settings
from shardsat.solver.state import State
from shardsat.solver.steps import (
    Step,
    branch,
    explore,
    explore_until,
    in_turns,
    offer_start,
    optimise_multipliers,
    recombine,
    relax,
    search_neighbourhood,
    solve_whole,
    splice,
    tighten,
)

# The start is offered second, or ties in the first relaxation would go the way of a poor one.
OPENING = (relax, offer_start, optimise_multipliers, recombine)
TIGHTENING = (splice, recombine, tighten, recombine, splice, recombine)

LAGRANGIAN = (*OPENING, *TIGHTENING, in_turns(branch, search_neighbourhood))
"""For any network."""

FEW_HUBS = (*OPENING, explore_until(gap=0.03, most_moves=1000), *TIGHTENING, in_turns(search_neighbourhood, explore))
"""For one that can be annealed. The explorer then does the branching."""

MANY_HUBS = (offer_start, explore_until(gap=1e-4), relax, *TIGHTENING, in_turns(search_neighbourhood, explore))
"""Among many hubs exact elimination is hopeless, and plain messages stall far below the relaxation's optimum."""

CP_SAT_ALONE = (offer_start, solve_whole)
"""For experiments."""


def search(
    network: Network, settings: Settings, deadline: Deadline, start: Ints | None = None, hints: Iterable[Ints] = ()
) -> Outcome:
    """Runs until the gap is met, infeasibility is proved, or time is up. Never worse than a `start` that fits.

    `hints` are further solutions. They are read only if the first relaxation leaves a gap.
    """
    outcome = _presolve_and_search(
        network, settings, deadline, itertools.chain(hints, [] if start is None else [start])
    )
    if start is None:
        return outcome
    # Presolve may have dropped the start's choices, or time may have run out before they were looked at.
    given = Incumbent(network, Settings())
    given.offer(start)
    if given.best is None or (outcome.objective is not None and outcome.objective <= given.to_beat):
        return outcome
    return Outcome(start, given.to_beat, outcome.bound)


def steps_for(network: Network, without: frozenset[str]) -> tuple[Step, ...]:
    if "messages" in without:
        return CP_SAT_ALONE
    # Only presolve merges parallel edges, which the annealer cannot take.
    if "exploring" in without or "presolve" in without or not can_explore(network):
        return LAGRANGIAN
    return MANY_HUBS if has_many_hubs(network) else FEW_HUBS


def _presolve_and_search(network: Network, settings: Settings, deadline: Deadline, starts: Iterable[Ints]) -> Outcome:
    try:
        if "presolve" in settings.without and network.sizes.all():
            presolved = Presolved(network, [], np.arange(network.points))
        else:
            presolved = presolve(network, deadline)
    except Infeasible:
        return Outcome(None, None, 0, infeasible=True)
    except OutOfTime:
        return Outcome(None, None, 0)
    incumbent = Incumbent(presolved.network, settings)
    state = State(incumbent, deadline, map(presolved.nearest, starts), search)
    with contextlib.suppress(OutOfTime), state.running():
        for step in steps_for(presolved.network, settings.without):
            step(state)
            if incumbent.done:
                break
    if incumbent.best is None:
        return Outcome(None, None, incumbent.bound, infeasible=incumbent.bound >= incumbent.to_beat)
    best, bound = presolved.lift(incumbent.best.solution), min(incumbent.bound, incumbent.to_beat)
    return Outcome(best, incumbent.to_beat, bound)
