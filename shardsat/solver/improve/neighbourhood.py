"""Reduced-cost fixing: CP-SAT gets the choices with the least reduced costs. With all that could win, it is a proof."""

import math

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags
from shardsat.solver.dual.elimination import Scope
from shardsat.solver.dual.multipliers import DualPoint, LagrangianDual
from shardsat.solver.dual.reduced_costs import reduced_costs
from shardsat.solver.improve.table_model import TableModel
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.network import FORBIDDEN, NO_NODE
from shardsat.solver.presolve.reductions import Infeasible, presolve
from shardsat.solver.settings import Tolerance


class Neighbourhoods:
    def __init__(self, incumbent: Incumbent, dual: LagrangianDual, root: DualPoint, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._deadline = deadline
        self._dual = dual
        self._bound = dual.evaluate(root.multipliers, (), Tolerance(dual.tolerance), cells=0)
        self._excess = {}
        if self._bound < math.inf:
            cutoff = incumbent.to_beat - self._bound
            excess = reduced_costs(dual.relaxation, cutoff, deadline)
            scopes = {(first, second) for first, second, _ in dual.relaxation.elimination.terms.rows()}
            scopes |= {(node, NO_NODE) for node in range(len(incumbent.network.sizes))}
            self._excess = {scope: excess[scope] for scope in sorted(scopes) if scope[0] != NO_NODE}
            # The reduced costs were summed in floating point too.
            self._bound -= 4 * dual.relaxation.rounding_error(abs(self._bound) + cutoff)
            self._ranked = np.sort(np.concatenate([[], *(cells[cells <= cutoff] for cells in self._excess.values())]))

    def search(self, cells: int, effort: float, threads: int, also: list[Candidate]) -> None:
        """Over about `cells` cells, and those that the candidates use."""
        incumbent = self._incumbent
        if self._bound == math.inf:
            incumbent.raise_bound(math.inf)
            return
        could_win = incumbent.to_beat - self._bound
        threshold = min(could_win, self._ranked[cells] if cells < len(self._ranked) else math.inf)
        kept = {scope: excess < threshold for scope, excess in self._excess.items()}
        for candidate in also:
            choices = [*candidate.solution.tolist(), 0]
            for (first, second), mask in kept.items():
                mask[choices[first], choices[second]] = True
        try:
            bound = self._solve(kept, effort, threads)
        except Infeasible:
            bound = math.inf
        incumbent.raise_bound(bound if threshold == could_win else min(bound, self._bound + threshold))

    def _solve(self, kept: dict[Scope, Flags], effort: float, threads: int) -> float:
        incumbent, network = self._incumbent, self._incumbent.network
        options = [np.flatnonzero(kept[node, NO_NODE]) for node in range(len(network.sizes))]
        masks: dict[tuple[bytes, int], tuple[int, Flags]] = {}
        terms = [
            (first, second, masks.setdefault((mask.tobytes(), len(mask)), (len(masks), mask))[0])
            for (first, second), mask in kept.items()
            if second != NO_NODE
        ]
        network = network.with_costs(terms, [FORBIDDEN * ~mask for _, mask in masks.values()])
        presolved = presolve(network, self._deadline, options)
        points = sorted({int(presolved.points[row.points[0]]) for row in self._dual.rows})
        settings = incumbent.settings._replace(gap=incumbent.settings.gap / 4, threads=threads)
        solution, bound = TableModel(presolved.network, self._deadline).solve(
            incumbent.to_beat, points, settings, effort
        )
        if solution is not None:
            incumbent.offer(presolved.lift(solution))
        return bound
