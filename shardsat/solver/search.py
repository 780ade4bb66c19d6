"""The search: reduce, pass messages, price memory, let CP-SAT decide, and close the gap."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.jit import Ints
from shardsat.solver.dual.branching import Tree
from shardsat.solver.dual.multipliers import FIRST_CELLS, Blend, Priced, Pricer
from shardsat.solver.hubs.annealer import can_anneal
from shardsat.solver.hubs.diving import HUB_DEGREE
from shardsat.solver.hubs.explorer import Explorer
from shardsat.solver.improve.neighbourhood import Neighbourhoods
from shardsat.solver.improve.recombination import recombine
from shardsat.solver.improve.table_model import TableModel
from shardsat.solver.improve.tilting import cross_over
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.network import Network
from shardsat.solver.presolve.reductions import Infeasible, Presolved, presolve
from shardsat.solver.settings import Settings

# Each round doubles these.
_FIRST_BRANCHINGS = 4
_FIRST_NEIGHBOURHOOD = 8_000
_FIRST_EFFORT = 0.5
_FIRST_MOVES = 8
_MAX_NEIGHBOURHOOD = 1_000_000
_MAX_DOUBLINGS = 30
# Reduced costs take memory for every cell, shared or not.
_MOST_RANKED_CELLS = 100_000_000
_DONORS = 12
# With more hubs than this, exact elimination is hopeless and plain messages stall far below the relaxation's optimum.
_MOST_HUBS = 32
# Until the gap is this small, exploring gains more than an attempt at a proof.
_PROVABLE, _PROVABLE_WITH_HUBS = 0.03, 1e-4
_OPENING_MOVES = 1000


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
        unreduced = Presolved(network, [], np.arange(network.horizon))
        presolved = unreduced if "presolve" in settings.without and network.sizes.all() else presolve(network, deadline)
    except Infeasible:
        return Outcome(None, None, 0, infeasible=True)
    except OutOfTime:
        return Outcome(None, None, 0)
    incumbent = Incumbent(presolved.network, settings)
    with contextlib.suppress(OutOfTime):
        run = (
            functools.partial(_by_cp_sat_alone, incumbent, deadline)
            if "messages" in settings.without
            else _Search(incumbent, deadline).run
        )
        run(None if start is None else presolved.nearest(start))
    if incumbent.best is None:
        return Outcome(None, None, incumbent.bound, infeasible=incumbent.done)
    return Outcome(presolved.lift(incumbent.best.solution), incumbent.to_beat, min(incumbent.bound, incumbent.to_beat))


def _by_cp_sat_alone(incumbent: Incumbent, deadline: Deadline, start: Ints | None) -> None:
    if start is not None:
        incumbent.offer(start)
    solution, bound = TableModel(incumbent.network, deadline).solve(incumbent.to_beat, [], incumbent.settings, math.inf)
    if solution is not None:
        incumbent.offer(solution)
    incumbent.raise_bound(bound)


class _Search:
    def __init__(self, incumbent: Incumbent, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._without = incumbent.settings.without
        self._closing = self._stopped = False
        # While the gap is being closed, the thread that meets it stops the others.
        self._deadline = deadline.until(lambda: self._stopped or (self._closing and incumbent.done))
        self._recombined: set[tuple[Candidate, frozenset[Candidate]]] = set()

    @cached_property
    def _pricer(self) -> Pricer:
        return Pricer(self._incumbent, self._deadline)

    def run(self, start: Ints | None) -> None:
        incumbent, network = self._incumbent, self._incumbent.network
        explorable = (
            "exploring" not in self._without and can_anneal(network) and network.cost_cells > _FIRST_NEIGHBOURHOOD
        )
        tangled = explorable and (network.degrees > HUB_DEGREE).sum() > _MOST_HUBS
        root = None if tangled else self._pricer.start()
        if start is not None:  # Not sooner, or ties in the first relaxation would go the way of a poor start.
            incumbent.offer(start)
        root = root and self._price(root, cells=0)
        if incumbent.done:
            return
        self._closing = True
        explorer = Explorer(incumbent, self._deadline) if explorable else None
        with self._helpers(explorer):
            if explorer:
                self._explore_first(explorer, tangled)
            # Exact elimination costs more than message passing, so it waits until that has failed.
            root = self._price(root or self._pricer.start(), FIRST_CELLS)
            cross_over(incumbent, self._pricer, root)
            self._swap(root.blend)
            self._close_gap(root, explorer)

    def _explore_first(self, explorer: Explorer, tangled: bool) -> None:
        incumbent = self._incumbent
        moves, provable = (None, _PROVABLE_WITH_HUBS) if tangled else (_OPENING_MOVES, _PROVABLE)
        if incumbent.settings.rounds is not None:
            moves = _FIRST_MOVES * (1 + incumbent.settings.rounds)
        explorer.explore(
            itertools.islice(itertools.count(), moves), lambda: incumbent.bound >= (1 - provable) * incumbent.to_beat
        )

    def _price(self, root: Priced, cells: int) -> Priced:
        if not self._incumbent.done:
            self._pricer.cells = cells
            root = self._pricer.improve((), root)
            self._swap(root.blend)
        return root

    def _close_gap(self, root: Priced, explorer: Explorer | None) -> None:
        """Branching, CP-SAT and any explorer take turns, with twice the effort each round."""
        incumbent, pricer = self._incumbent, self._pricer
        tree = Tree(incumbent, pricer, root)
        neighbourhoods = None
        threads = 1 if explorer else incumbent.settings.threads
        for index in self._rounds():
            scale = 2 ** min(index, _MAX_DOUBLINGS)
            for _ in range(_FIRST_BRANCHINGS * scale):
                if not (branched := "branching" not in self._without and tree.branch()):
                    break
                self._swap(tree.blend)
            if incumbent.network.cost_cells <= _MOST_RANKED_CELLS and "cp-sat" not in self._without:
                neighbourhoods = neighbourhoods or Neighbourhoods(incumbent, pricer, root, self._deadline)
                cells = min(_FIRST_NEIGHBOURHOOD * scale, _MAX_NEIGHBOURHOOD)
                neighbourhoods.search(cells, _FIRST_EFFORT * scale, threads, self._promising(root.blend + tree.blend))
            elif not (branched or explorer):
                return
            if explorer:
                explorer.explore(range(_FIRST_MOVES * scale))

    @contextlib.contextmanager
    def _helpers(self, explorer: Explorer | None) -> Iterator[None]:
        """Every further thread explores until this one is done."""

        def help_out(explorer: Explorer) -> None:
            try:
                explorer.explore(itertools.count())
            except OutOfTime:
                pass
            finally:
                self._stopped = True

        threads = self._incumbent.settings.threads
        with ThreadPoolExecutor(threads) as pool:
            running = [pool.submit(help_out, explorer) for _ in range(threads - 1)] if explorer else []
            try:
                yield
            finally:
                self._stopped = True
                for helper in running:
                    helper.result()

    def _rounds(self) -> Iterator[int]:
        return itertools.islice(itertools.count(), self._incumbent.settings.rounds)

    def _promising(self, blend: Blend) -> list[Candidate]:
        return list(dict.fromkeys([*filter(None, [self._incumbent.best]), *(candidate for candidate, _ in blend)]))

    def _swap(self, blend: Blend) -> None:
        """From each end of the blend in turn, since a region that differs throughout can only be had as a base."""
        incumbent = self._incumbent
        for base in reversed(self._promising(sorted(blend, key=lambda part: -part[1])[:2])):
            donors = list(dict.fromkeys(self._promising(blend) + incumbent.seen[-_DONORS:]))
            if (
                not incumbent.done
                and "swaps" not in self._without
                and (base, frozenset(donors)) not in self._recombined
            ):
                self._recombined.add((base, frozenset(donors)))
                recombine(incumbent, base, donors, self._deadline)
