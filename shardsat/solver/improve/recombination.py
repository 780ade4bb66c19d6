"""Partition crossover: CP-SAT decides among the choices that some solutions disagree on, under the exact limit.

Where another solution differs from the base, each connected region can be swapped in on its own. Swaps that
touch no common term add up exactly, in cost and in memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from ortools.sat.python.cp_model import CpModel, LinearExpr

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.cpsat import MOST_WEIGHT, minimise
from shardsat.solver.dual import kernels
from shardsat.solver.dual.master_lp import Combination
from shardsat.solver.improve.peaks import highest_allowed, overflowing_points
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.network import Network, Terms

_MAX_RESOLVES = 8
_POINTS_PER_RESOLVE = 12
_EFFORT = 0.2
_DONORS = 12


class Swap(NamedTuple):
    nodes: Ints
    choices: Ints
    extra_cost: int
    terms: Ints
    """The usage terms that it changes."""
    extra_usages: Ints


class Recombiner:
    """Recombines the solutions of the master LP with the latest others, but never the same ones twice."""

    def __init__(self, incumbent: Incumbent, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._deadline = deadline
        self._tried: set[tuple[Candidate, frozenset[Candidate]]] = set()

    def recombine(self, combination: Combination) -> None:
        """From its two heaviest solutions in turn, since a region that differs throughout can only be had as a base."""
        incumbent = self._incumbent
        heaviest = [candidate for candidate, _ in sorted(combination, key=lambda part: -part[1])[:2]]
        for base in reversed(incumbent.with_best(heaviest)):
            donors = incumbent.with_best([*(candidate for candidate, _ in combination), *incumbent.seen[-_DONORS:]])
            if not incumbent.done and (base, frozenset(donors)) not in self._tried:
                self._tried.add((base, frozenset(donors)))
                swap_regions(incumbent, base, donors, self._deadline)


def swap_regions(
    incumbent: Incumbent, base: Candidate, donors: list[Candidate], deadline: Deadline, tight: Iterable[int] = ()
) -> None:
    """Loads are first watched where these solutions peak, and at the points known to be `tight`."""
    network = incumbent.network
    edges = network.edges
    swaps = list(
        {
            (swap.nodes.tobytes(), swap.choices.tobytes()): swap
            for donor in donors
            for swap in _swaps(network, edges, base, donor)
        }.values()
    )
    if not swaps or sum(abs(swap.extra_cost) + int(abs(swap.extra_usages).sum()) for swap in swaps) > MOST_WEIGHT:
        return
    model = CpModel()
    taken = [model.new_bool_var("") for _ in swaps]
    for group in _clashes(swaps, edges, len(network.sizes)):
        model.add_at_most_one(taken[index] for index in group)
    heights = {peak: model.new_int_var(0, highest_allowed(peak, incumbent.to_beat), "") for peak in network.peaks}
    cost = LinearExpr.weighted_sum([model.new_constant(1), *taken], [base.cost, *(swap.extra_cost for swap in swaps)])
    model.minimize(cost + sum(height for peak, height in heights.items() if peak.in_objective))

    owners = np.repeat(np.arange(len(swaps)), [len(swap.terms) for swap in swaps])
    terms, extras = (
        np.concatenate([swap.terms for swap in swaps]),
        np.concatenate([swap.extra_usages for swap in swaps]),
    )
    points = {peak.point_of(known.profile) for known in (base, *donors) for peak in network.peaks}.union(tight)
    for _ in range(_MAX_RESOLVES):
        for point, height in ((at, heights[peak]) for at in sorted(points) for peak in heights if at in peak.points):
            live = (network.starts[terms] <= point) & (point < network.ends[terms])
            extra = np.zeros(len(swaps), dtype=np.int64)
            np.add.at(extra, owners[live], extras[live])
            model.add(LinearExpr.weighted_sum(taken, extra.tolist()) + int(base.profile[point]) <= height)
        settings = incumbent.settings._replace(gap=incumbent.settings.gap / 4, threads=1)
        # Presolve would order the swaps of equal layers pair by pair, and swamp the LP with that.
        values = minimise(model, settings, deadline, _EFFORT, presolve=False).values
        if values is None:
            return
        solution = base.solution.copy()
        for swap, literal in zip(swaps, taken, strict=True):
            if values[literal.index]:
                solution[swap.nodes] = swap.choices
        if (mixed := incumbent.offer(solution)) is None:
            return
        rooms = {
            peak: values[height.index] if peak.in_objective else peak.limit or 0 for peak, height in heights.items()
        }
        if not (points := set(overflowing_points(mixed.profile, rooms, _POINTS_PER_RESOLVE))):
            return


def _swaps(network: Network, edges: tuple[Ints, Ints], base: Candidate, donor: Candidate) -> list[Swap]:
    differs = base.solution != donor.solution
    inside = differs[edges[0]] & differs[edges[1]]
    regions = np.arange(len(differs))
    kernels.join_regions(edges[0][inside], edges[1][inside], regions)
    regions = np.append(np.where(differs, regions, -1), -1)

    def region_of(terms: Terms) -> Ints:
        return np.maximum(regions[terms.first], regions[terms.second])

    extra_costs = np.zeros(len(regions), dtype=np.int64)
    changes = network.values(network.costs, donor.solution) - network.values(network.costs, base.solution)
    np.add.at(extra_costs, region_of(network.costs), changes)
    extra_usages = donor.usages - base.usages
    terms_in = _grouped(np.where(extra_usages != 0, region_of(network.usages), -1))
    nothing = np.zeros(0, dtype=np.int64)
    swaps = []
    for region, nodes in _grouped(regions).items():
        terms = terms_in.get(region, nothing)
        swap = Swap(nodes, donor.solution[nodes], int(extra_costs[region]), terms, extra_usages[terms])
        if swap.extra_cost < 0 or swap.extra_usages.min(initial=0) < 0:
            swaps.append(swap)
    return swaps


def _grouped(labels: Ints) -> dict[int, Ints]:
    """The indices that have each label but -1."""
    order = np.flatnonzero(labels >= 0)
    order = order[np.argsort(labels[order], kind="stable")]
    found, starts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, starts[1:]), strict=False))


def _clashes(swaps: list[Swap], edges: tuple[Ints, Ints], node_count: int) -> list[tuple[int, ...]]:
    """Groups of swaps that meet at a node or an edge."""
    at_node: list[tuple[int, ...]] = [()] * node_count
    for index, swap in enumerate(swaps):
        for node in swap.nodes.tolist():
            at_node[node] += (index,)
    meetings = {
        (at_node[first], at_node[second]) for first, second in zip(*(end.tolist() for end in edges), strict=True)
    }
    groups = {tuple(sorted({*one, *other})) for one, other in meetings} | set(at_node)
    return sorted(group for group in groups if len(group) > 1)
