"""The table model: a network handed whole to CP-SAT, with a Boolean for each choice and each allowed pair."""

import math

import numpy as np
from ortools.sat.python.cp_model import CpModel

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints
from shardsat.solver.cpsat import MOST_WEIGHT, minimise
from shardsat.solver.dual.elimination import CONSTANT, Scope
from shardsat.solver.improve.peaks import highest_allowed, overflowing_points
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, Terms
from shardsat.solver.settings import Settings

_POINTS_PER_RESOLVE = 24
_ONE = 0


class TableModel:
    """Written straight into the model's proto, which is several times faster than building expressions."""

    def __init__(self, network: Network, deadline: Deadline) -> None:
        self._network = network
        self._deadline = deadline
        self._model = CpModel()
        self._proto = self._model.proto
        self._proto.variables.add().domain.extend((1, 1))
        self._heights = {peak: self._model.new_int_var(0, 0, "").index for peak in network.peaks}
        self._variables: dict[Scope, Ints] = {CONSTANT: np.array([[_ONE]])}
        """By cell, and -1 where it is forbidden."""
        self._possible = True
        self._add_variables()
        self._cost = self._flattened(network.costs)
        self._usage = self._flattened(network.usages)

    def solve(self, to_beat: int, points: list[int], settings: Settings, effort: float) -> tuple[Ints | None, float]:
        """The best solution found below `to_beat`, and a bound on all that are. Loads are first watched at `points`."""
        network = self._network
        if not self._possible or to_beat <= 0:
            return None, math.inf
        variables, weights = _merged(*self._cost[:2])
        for peak, height in self._heights.items():
            domain = self._proto.variables[height].domain
            domain[1] = highest_allowed(peak, to_beat)
            if peak.in_objective:
                variables, weights = [*variables, height], [*weights, 1]
            else:
                domain[0] = domain[1]
        self._proto.objective.vars.extend(variables or [_ONE])
        self._proto.objective.coeffs.extend(weights or [0])
        self._proto.objective.domain.extend((0, to_beat - 1))
        bound = -math.inf
        while True:
            for peak, height in self._heights.items():
                for point in filter(peak.points.__contains__, points):
                    self._watch(point, height)
            values, found = minimise(self._model, settings, self._deadline, effort)
            bound = max(bound, found)
            if values is None:
                return None, bound
            chosen = np.append(values, 0)
            nodes = range(len(network.sizes))
            solution = np.array([chosen[self._variables[node, NO_NODE]].argmax() for node in nodes], dtype=np.int64)
            profile = network.profile(network.values(network.usages, solution))
            rooms = {peak: values[height] for peak, height in self._heights.items()}
            points = overflowing_points(profile, rooms, _POINTS_PER_RESOLVE)
            if not points:
                return solution, bound

    def _add_variables(self) -> None:
        network = self._network
        sizes = [*network.sizes.tolist(), 1]
        allowed = {(node, NO_NODE): np.ones((size, 1), dtype=np.bool_) for node, size in enumerate(sizes[:-1])}
        for first, second, table in network.costs.rows() + network.usages.rows():
            allowed[first, second] = allowed.get((first, second), True) & (network.tables[table] < FORBIDDEN)
        self._possible = bool(allowed.pop(CONSTANT, np.ones(1)).all())
        for (first, second), cells in allowed.items():
            self._deadline.check()
            numbers = self._variables[first, second] = self._new_literals(cells)
            if second == NO_NODE:
                self._exactly_one(numbers.ravel().tolist(), _ONE)
                continue
            for node, lines in ((first, numbers), (second, numbers.T)):
                for choice, line in zip(self._variables[node, NO_NODE].ravel().tolist(), lines.tolist(), strict=True):
                    self._exactly_one(line, choice)

    def _new_literals(self, cells: Flags) -> Ints:
        variables = self._proto.variables
        numbers = np.where(cells, len(variables) + np.cumsum(cells).reshape(cells.shape) - 1, -1)
        for _ in range(int(cells.sum())):
            variables.add().domain.extend((0, 1))
        return numbers

    def _exactly_one(self, line: list[int], choice: int) -> None:
        """One of the line's literals if its choice is made, and else none."""
        not_chosen = -1 - choice if choice >= 0 else _ONE
        self._proto.constraints.add().exactly_one.literals.extend([*(at for at in line if at >= 0), not_chosen])

    def _flattened(self, terms: Terms) -> tuple[Ints, Ints, Ints]:
        """The variable, the weight and the term of every allowed cell that is not zero."""
        parts = [np.zeros((3, 0), dtype=np.int64)]
        for term, (first, second, table) in enumerate(terms.rows()):
            numbers, weights = self._variables[first, second], self._network.tables[table]
            kept = (numbers >= 0) & (weights > 0)
            parts.append(np.array([numbers[kept], weights[kept], np.full(kept.sum(), term)]))
        variables, weights, owners = np.concatenate(parts, axis=1)
        if weights.sum(dtype=np.float64) < MOST_WEIGHT:
            return variables, weights, owners
        # Huge weights: a variable for each term takes the chosen cell's. That is exact, but has no useful LP.
        everyone, first = np.arange(len(terms.table)), len(self._proto.variables)
        for largest in self._network.largest[terms.table].tolist():
            self._proto.variables.add().domain.extend((0, largest))
        for variable, weight, owner in zip(variables.tolist(), weights.tolist(), owners.tolist(), strict=True):
            at_least = self._proto.constraints.add()
            at_least.enforcement_literal.append(variable)
            at_least.linear.vars.append(first + owner)
            at_least.linear.coeffs.append(1)
            at_least.linear.domain.extend((weight, FORBIDDEN))
        return first + everyone, np.ones_like(everyone), everyone

    def _watch(self, point: int, height: int) -> None:
        variables, weights, terms = self._usage
        live = (self._network.starts[terms] <= point) & (point < self._network.ends[terms])
        numbers, sizes = _merged(variables[live], weights[live])
        row = self._proto.constraints.add().linear
        row.vars.extend([*numbers, height])
        row.coeffs.extend([*sizes, -1])
        row.domain.extend((-(2**61), 0))


def _merged(variables: Ints, weights: Ints) -> tuple[list[int], list[int]]:
    distinct, positions = np.unique(variables, return_inverse=True)
    totals = np.zeros(len(distinct), dtype=np.int64)
    np.add.at(totals, positions, weights)
    return distinct.tolist(), totals.tolist()
