"""Exact reductions that hold whatever the multipliers are. Together they keep at least one optimal solution."""

import bisect
import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Flags, Ints
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network
from shardsat.solver.presolve.dominance import undominated_choices
from shardsat.solver.presolve.merging import keep_possible_peaks, merge_terms
from shardsat.solver.presolve.projection import Projection, project

# A round that leaves more than this share of the choices is the last.
_WORTH_ANOTHER_ROUND = 0.8


class Infeasible(Exception):
    """The network is proved to have no solution."""


class Presolved(NamedTuple):
    network: Network
    projections: list[Projection]
    points: Ints
    """For each old point of the schedule, the new one that stands in for it."""

    def lift(self, solution: Ints) -> Ints:
        for projection in reversed(self.projections):
            solution = projection.lift(solution)
        return solution

    def nearest(self, solution: Ints) -> Ints:
        for projection in self.projections:
            solution = projection.nearest(solution)
        return solution


def presolve(network: Network, deadline: Deadline, options: list[Ints] | None = None) -> Presolved:
    """Of the solutions in which node v takes one of `options[v]`, if those are given. Raises Infeasible."""
    projections, points = [], np.arange(network.points)
    if options is not None:
        if not all(map(len, options)):
            raise Infeasible
        projections.append(project(network, options, deadline))
        network = projections[-1].network
    while True:
        network = forbid_what_cannot_fit(network)
        choices_before = network.sizes.sum()
        masks = zip(supported_choices(network, deadline), undominated_choices(network, deadline), strict=True)
        options = [(supported & undominated).nonzero()[0] for supported, undominated in masks]
        if not all(map(len, options)):
            raise Infeasible
        leaders = contract_decided_nodes(network, options)
        projections.append(project(network, options, deadline, leaders))
        network, stand_ins = keep_possible_peaks(projections[-1].network)
        network, points = merge_terms(network, deadline), stand_ins[points]
        if network.sizes.sum() >= _WORTH_ANOTHER_ROUND * choices_before:
            return Presolved(network, projections, points)


def forbid_what_cannot_fit(network: Network) -> Network:
    """Forbid each entry that breaks the limit even when all other terms are at their least."""
    if network.limit is None:
        return network
    least = network.smallest[network.usages.table]
    slack = network.limit - network.profile(least)
    slack[network.horizon :] = FORBIDDEN
    if slack.min() < 0:
        raise Infeasible

    @functools.cache
    def levels(table: int) -> list[int]:
        found: list[int] = np.unique(network.tables[table]).tolist()
        return found

    numbers: dict[tuple[int, int], int] = {}
    terms = []
    for term in np.flatnonzero(network.largest[network.usages.table] - least > slack.min()).tolist():
        first, second, table = (int(column[term]) for column in network.usages)
        room = least[term] + slack[network.starts[term] : network.ends[term]].min()
        most = levels(table)[bisect.bisect_right(levels(table), room) - 1]
        if most < network.largest[table]:
            terms.append((first, second, numbers.setdefault((table, most), len(numbers))))
    return network.with_costs(terms, [FORBIDDEN * (network.tables[table] > most) for table, most in numbers])


def supported_choices(network: Network, deadline: Deadline) -> list[Flags]:
    """Arc consistency: a choice stays if every table has an allowed entry for it with a choice that stays."""
    forbids = np.array([table.max() >= FORBIDDEN for table in network.tables], dtype=np.bool_)
    terms = network.costs.only(np.flatnonzero(forbids[network.costs.table])).rows()
    alive = [b"\1" * size for size in [*network.sizes.tolist(), 1]]
    terms_at = defaultdict(list)
    for index, (first, second, _) in enumerate(terms):
        terms_at[first].append(index)
        terms_at[second].append(index)

    @functools.cache
    def supported(table: int, rows: bytes, columns: bytes) -> tuple[bytes, bytes]:
        deadline.check()
        allowed = (network.tables[table] < FORBIDDEN) & _flags(rows)[:, None] & _flags(columns)
        if not allowed.any():
            raise Infeasible
        return allowed.any(axis=1).tobytes(), allowed.any(axis=0).tobytes()

    pending = set(range(len(terms)))
    while pending:
        first, second, table = terms[pending.pop()]
        for node, mask in zip((first, second), supported(table, alive[first], alive[second]), strict=True):
            if mask != alive[node]:
                alive[node] = mask
                pending.update(terms_at[node])
    return [_flags(mask) for mask in alive[:-1]]


def contract_decided_nodes(network: Network, options: list[Ints]) -> Ints:
    """Where a table allows one choice of a node for each choice of its neighbour, the node follows the neighbour.

    Returns each node's leader, and rewrites the followers' `options` to match their leader's, choice by choice.
    """

    @functools.cache
    def decided_column(table: int, transposed: bool) -> Ints | None:
        allowed = (network.tables[table].T if transposed else network.tables[table]) < FORBIDDEN
        return allowed.argmax(axis=1) if allowed.sum(axis=1).max() == 1 else None

    leaders = np.arange(len(options))
    followers: dict[int, list[int]] = defaultdict(list)
    for first, second, table in network.costs.only(np.flatnonzero(network.costs.second != NO_NODE)).rows():
        for decider, node, transposed in ((first, second, False), (second, first, True)):
            decided = decided_column(table, transposed)
            if decided is None or leaders[node] != node or leaders[decider] == node:
                continue
            wanted = decided[options[decider]]
            # A wanted choice that was dropped is replaced by a kept one, and the table then forbids the pair.
            positions = np.minimum(np.searchsorted(options[node], wanted), len(options[node]) - 1)
            group = [node, *followers.pop(node, [])]
            for member in group:
                options[member] = options[member][positions]
            leaders[group] = leaders[decider]
            followers[int(leaders[decider])] += group
    return leaders


def _flags(mask: bytes) -> Flags:
    return np.frombuffer(mask, dtype=np.bool_)
