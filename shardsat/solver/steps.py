"""The steps of the search. `search.py` puts them in order, and docs/search.md explains each."""

import itertools
import math
from collections.abc import Callable

from shardsat.solver.improve.table_model import TableModel
from shardsat.solver.state import State

Step = Callable[[State], bool | None]
"""One that is run in turns says whether another turn could gain anything."""

# What a step may do in its first turn.
_BRANCHINGS = 4
_NEIGHBOURHOOD_CELLS = 8_000
_CP_SAT_SECONDS = 0.5
_MOVES = 8

_MOST_EFFORT = 2**30
_MOST_NEIGHBOURHOOD_CELLS = 1_000_000
# Reduced costs take memory for every cell, shared or not.
_MOST_RANKED_CELLS = 100_000_000


def offer_start(state: State) -> None:
    for start in state.starts:
        state.incumbent.offer(start)


def relax(state: State) -> None:
    """Pass messages, with memory free."""
    state.root, state.combination = state.dual.start(), []


def optimise_multipliers(state: State) -> None:
    state.root = state.dual.maximise((), state.root)
    state.combination = state.root.combination


def tighten(state: State) -> None:
    """Exact elimination costs more than message passing, so it waits until that has failed."""
    state.dual.tighten()
    optimise_multipliers(state)


def recombine(state: State) -> None:
    if state.allows("swaps"):
        state.recombiner.recombine(state.combination)


def splice(state: State) -> None:
    if state.allows("splicing"):
        state.splicer.splice(state.root)


def branch(state: State) -> bool:
    for _ in range(_BRANCHINGS * state.effort):
        if state.incumbent.done or not state.allows("branching") or not state.tree.branch():
            return False
        state.combination = state.tree.combination
        recombine(state)
    return True


def search_neighbourhood(state: State) -> bool:
    """CP-SAT, on the choices with the least reduced costs."""
    incumbent = state.incumbent
    if incumbent.network.cost_cells > _MOST_RANKED_CELLS or not state.allows("cp-sat"):
        return False
    cells = min(_NEIGHBOURHOOD_CELLS * state.effort, _MOST_NEIGHBOURHOOD_CELLS)
    threads = 1 if state.is_exploring else incumbent.settings.threads
    also = incumbent.with_best(candidate for candidate, _ in state.root.combination + state.combination)
    state.neighbourhoods.search(cells, _CP_SAT_SECONDS * state.effort, threads, also)
    return True


def explore(state: State) -> bool:
    state.explorer.explore(range(_MOVES * state.effort))
    return True


def explore_until(gap: float, most_moves: int | None = None) -> Step:
    """Above that gap, annealing and diving gain more than an attempt at a proof."""

    def step(state: State) -> None:
        incumbent, rounds = state.incumbent, state.incumbent.settings.rounds
        moves = itertools.islice(itertools.count(), most_moves if rounds is None else _MOVES * (1 + rounds))
        state.explorer.explore(moves, lambda: incumbent.bound >= (1 - gap) * incumbent.to_beat)

    return step


def in_turns(*steps: Step) -> Step:
    """Round after round, each with twice the effort, for as long as any of the steps could gain."""

    def step(state: State) -> None:
        for _ in itertools.islice(itertools.count(), state.incumbent.settings.rounds):
            could_gain = [each(state) for each in steps if not state.incumbent.done]
            if not any(could_gain):
                return
            state.effort = min(2 * state.effort, _MOST_EFFORT)

    return step


def solve_whole(state: State) -> None:
    """CP-SAT, on all of the network."""
    incumbent = state.incumbent
    model = TableModel(incumbent.network, state.deadline)
    solution, bound = model.solve(incumbent.to_beat, [], incumbent.settings, math.inf)
    if solution is not None:
        incumbent.offer(solution)
    incumbent.raise_bound(bound)
