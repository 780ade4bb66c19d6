"""CP-SAT decides among the choices that the priced solutions disagree on, under the exact limit.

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
from shardsat.solver.dual.rows import overflowing_points
from shardsat.solver.incumbent import Candidate, Incumbent
from shardsat.solver.network import NO_NODE, Network, Terms

_MAX_RESOLVES = 8
_POINTS_PER_RESOLVE = 12
_EFFORT = 0.2


class Swap(NamedTuple):
    nodes: Ints
    choices: Ints
    extra_cost: int
    terms: Ints
    """The usage terms that it changes."""
    extra_usages: Ints


def recombine(
    incumbent: Incumbent, base: Candidate, donors: list[Candidate], deadline: Deadline, tight: Iterable[int] = ()
) -> None:
    """Memory is first watched where these solutions peak, and at the points known to be `tight`."""
    network = incumbent.network
    edges = _edges(network)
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
    peak = model.new_int_var(0, incumbent.to_beat - 1 if network.minimise_peak else network.limit or 2**60, "")
    cost = LinearExpr.weighted_sum([model.new_constant(1), *taken], [base.cost, *(swap.extra_cost for swap in swaps)])
    model.minimize(peak if network.minimise_peak else cost)

    owners = np.repeat(np.arange(len(swaps)), [len(swap.terms) for swap in swaps])
    terms, extras = (
        np.concatenate([swap.terms for swap in swaps]),
        np.concatenate([swap.extra_usages for swap in swaps]),
    )
    points = {int(known.profile.argmax()) for known in (base, *donors) if network.memory_matters}.union(tight)
    for _ in range(_MAX_RESOLVES):
        for point in sorted(points):
            live = (network.starts[terms] <= point) & (point < network.ends[terms])
            extra = np.zeros(len(swaps), dtype=np.int64)
            np.add.at(extra, owners[live], extras[live])
            model.add(LinearExpr.weighted_sum(taken, extra.tolist()) + int(base.profile[point]) <= peak)
        settings = incumbent.settings._replace(gap=incumbent.settings.gap / 4, threads=1)
        # Presolve would order the swaps of equal layers pair by pair, and swamp the LP with that.
        values = minimise(model, settings, deadline, _EFFORT, presolve=False).values
        if values is None:
            return
        solution = base.solution.copy()
        for swap, literal in zip(swaps, taken, strict=True):
            if values[literal.index]:
                solution[swap.nodes] = swap.choices
        mixed = incumbent.offer(solution)
        room = values[peak.index] if network.minimise_peak else network.limit
        if mixed is None or room is None or mixed.peak <= room:
            return
        points = set(overflowing_points(mixed.profile, room, _POINTS_PER_RESOLVE))


def _edges(network: Network) -> tuple[Ints, Ints]:
    first, second = (np.concatenate(ends) for ends in zip(network.costs[:2], network.usages[:2], strict=True))
    pairs = np.unique((first * len(network.sizes) + second)[second != NO_NODE])
    return np.divmod(pairs, max(1, len(network.sizes)))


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
