"""The search: reduce, pass messages, price memory, let CP-SAT decide, and close the gap."""

import contextlib
import itertools
from typing import NamedTuple

from shardsat.deadline import Deadline, OutOfTime
from shardsat.jit import Ints
from shardsat.solver.branching import Tree
from shardsat.solver.crossover import cross_over
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.neighbourhood import Neighbourhoods
from shardsat.solver.network import Network
from shardsat.solver.presolve import Infeasible, presolve
from shardsat.solver.prices import FIRST_CELLS, Blend, Priced, Pricer
from shardsat.solver.settings import Settings
from shardsat.solver.swaps import recombine

# Each round doubles these.
_FIRST_BRANCHINGS = 4
_FIRST_NEIGHBOURHOOD = 8_000
_FIRST_EFFORT = 0.5
_MAX_NEIGHBOURHOOD = 1_000_000
_MAX_DOUBLINGS = 30
_DONORS = 12


class Outcome(NamedTuple):
    solution: Ints | None
    objective: int | None
    bound: int
    infeasible: bool = False


def search(network: Network, settings: Settings, deadline: Deadline, start: Ints | None = None) -> Outcome:
    """Runs until the gap is met, infeasibility is proved, or time is up. Never worse than a `start` that fits."""
    outcome = _reduce_and_search(network, settings, deadline, start)
    if start is None:
        return outcome
    # Presolve may have dropped the start's choices, or time may have run out before they were looked at.
    given = Incumbent(network, Settings())
    given.offer(start)
    if given.best is None or (outcome.objective is not None and outcome.objective <= given.to_beat):
        return outcome
    return Outcome(start, given.to_beat, outcome.bound)


def _reduce_and_search(network: Network, settings: Settings, deadline: Deadline, start: Ints | None) -> Outcome:
    try:
        presolved = presolve(network, deadline)
    except Infeasible:
        return Outcome(None, None, 0, infeasible=True)
    except OutOfTime:
        return Outcome(None, None, 0)
    incumbent = Incumbent(presolved.network, settings)
    with contextlib.suppress(OutOfTime):
        _Search(incumbent, deadline).run(None if start is None else presolved.nearest(start))
    if incumbent.best is None:
        return Outcome(None, None, incumbent.bound, infeasible=incumbent.done)
    return Outcome(presolved.lift(incumbent.best.solution), incumbent.to_beat, min(incumbent.bound, incumbent.to_beat))


class _Search:
    def __init__(self, incumbent: Incumbent, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._deadline = deadline
        self._pricer = Pricer(incumbent, deadline)
        self._recombined: set[tuple[Candidate, frozenset[Candidate]]] = set()

    def run(self, start: Ints | None) -> None:
        root = self._pricer.start()
        if start is not None:  # Not sooner, or ties in the first relaxation would go the way of a poor start.
            self._incumbent.offer(start)
        # Message passing alone usually meets the gap. Exact elimination costs more, so it waits until that fails.
        for cells in (0, FIRST_CELLS):
            if self._incumbent.done:
                return
            self._pricer.cells = cells
            root = self._pricer.improve((), root)
            self._swap(root.blend)
        cross_over(self._incumbent, self._pricer, root)
        self._swap(root.blend)
        self._close_gap(root)

    def _close_gap(self, root: Priced) -> None:
        """Branching and CP-SAT take turns, with twice the effort each round."""
        incumbent, pricer = self._incumbent, self._pricer
        tree = Tree(incumbent, pricer, root)
        neighbourhoods = None
        for index in itertools.islice(itertools.count(), incumbent.settings.rounds):
            scale = 2 ** min(index, _MAX_DOUBLINGS)
            for _ in range(_FIRST_BRANCHINGS * scale):
                if incumbent.done or not tree.branch():
                    break
                self._swap(tree.blend)
            if incumbent.done:
                return
            neighbourhoods = neighbourhoods or Neighbourhoods(incumbent, pricer, root, self._deadline)
            cells = min(_FIRST_NEIGHBOURHOOD * scale, _MAX_NEIGHBOURHOOD)
            neighbourhoods.search(cells, _FIRST_EFFORT * scale, self._promising(root.blend + tree.blend))

    def _promising(self, blend: Blend) -> list[Candidate]:
        return list(dict.fromkeys([*filter(None, [self._incumbent.best]), *(candidate for candidate, _ in blend)]))

    def _swap(self, blend: Blend) -> None:
        """From each end of the blend in turn, since a region that differs throughout can only be had as a base."""
        incumbent = self._incumbent
        for base in reversed(self._promising(sorted(blend, key=lambda part: -part[1])[:2])):
            donors = list(dict.fromkeys(self._promising(blend) + list(incumbent.seen.values())[-_DONORS:]))
            if not incumbent.done and (base, frozenset(donors)) not in self._recombined:
                self._recombined.add((base, frozenset(donors)))
                recombine(incumbent, base, donors, self._deadline)
