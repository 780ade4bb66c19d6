"""The search: reduce, pass messages, price memory, let CP-SAT decide, and close the gap."""

import contextlib
import itertools
from typing import NamedTuple

from shardsat.deadline import Deadline, OutOfTime
from shardsat.jit import Ints
from shardsat.solver.branching import Tree
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.neighbourhood import Neighbourhoods
from shardsat.solver.network import Network
from shardsat.solver.presolve import Infeasible, presolve
from shardsat.solver.prices import FIRST_CELLS, Blend, Pricer
from shardsat.solver.settings import Settings
from shardsat.solver.swaps import recombine

# Each round doubles these.
_FIRST_BRANCHINGS = 4
_FIRST_NEIGHBOURHOOD = 8_000
_FIRST_EFFORT = 0.5
_MAX_NEIGHBOURHOOD = 1_000_000
_DONORS = 12


class Outcome(NamedTuple):
    solution: Ints | None
    objective: int | None
    bound: int
    infeasible: bool = False


def search(network: Network, settings: Settings, deadline: Deadline) -> Outcome:
    """Runs until the gap is met, infeasibility is proved, or time is up."""
    try:
        presolved = presolve(network, deadline)
    except Infeasible:
        return Outcome(None, None, 0, infeasible=True)
    except OutOfTime:
        return Outcome(None, None, 0)
    incumbent = Incumbent(presolved.network, settings)
    with contextlib.suppress(OutOfTime):
        _close_gap(incumbent, deadline)
    if incumbent.best is None:
        return Outcome(None, None, incumbent.bound, infeasible=incumbent.done)
    return Outcome(presolved.lift(incumbent.best.solution), incumbent.to_beat, min(incumbent.bound, incumbent.to_beat))


def _close_gap(incumbent: Incumbent, deadline: Deadline) -> None:
    pricer = Pricer(incumbent, deadline)
    root = pricer.start()
    if incumbent.done:
        return
    for cells in (0, FIRST_CELLS):
        pricer.cells = cells
        root = pricer.improve((), root)
        _swap(incumbent, root.blend, deadline)
    tree = Tree(incumbent, pricer, root)
    neighbourhoods = None
    rounds = incumbent.settings.rounds
    for scale in (2**index for index in (itertools.count() if rounds is None else range(rounds))):
        for _ in range(_FIRST_BRANCHINGS * scale):
            if incumbent.done or not tree.branch():
                break
            _swap(incumbent, tree.blend, deadline)
        if incumbent.done:
            return
        neighbourhoods = neighbourhoods or Neighbourhoods(incumbent, pricer, root, deadline)
        cells = min(_FIRST_NEIGHBOURHOOD * scale, _MAX_NEIGHBOURHOOD)
        neighbourhoods.search(cells, _FIRST_EFFORT * scale, _promising(incumbent, root.blend + tree.blend))


def _promising(incumbent: Incumbent, blend: Blend) -> list[Candidate]:
    return list(dict.fromkeys([*filter(None, [incumbent.best]), *(candidate for candidate, _ in blend)]))


def _swap(incumbent: Incumbent, blend: Blend, deadline: Deadline) -> None:
    """From each end of the blend in turn, since a region that differs throughout can only be had as a base."""
    for base in _promising(incumbent, sorted(blend, key=lambda part: -part[1])[:2])[::-1]:
        if not incumbent.done:
            latest = list(incumbent.seen.values())[-_DONORS:]
            recombine(incumbent, base, list(dict.fromkeys(_promising(incumbent, blend) + latest)), deadline)
