"""Each reduction on its own, against brute force."""

import numpy as np
from hypothesis import given

from shardsat.base.deadline import Deadline
from shardsat.solver.network import FORBIDDEN, NO_NODE, NetworkBuilder
from shardsat.solver.presolve.dominance import undominated_choices
from shardsat.solver.presolve.merging import keep_possible_peaks, merge_terms
from shardsat.solver.presolve.projection import project
from shardsat.solver.presolve.reductions import (
    Infeasible,
    contract_decided_nodes,
    forbid_what_cannot_fit,
    supported_choices,
)
from tests.support.networks import many, networks, seeds


def priced(network, solution):
    """The cost, the peak of memory and the objective, read straight from the tables."""
    choices, loads = [*solution, 0], [0] * network.points
    cost = sum(int(network.tables[table][choices[one], choices[other]]) for one, other, table in network.costs.rows())
    for (one, other, table), start, end in zip(network.usages.rows(), network.starts, network.ends, strict=True):
        for point in range(start, end):
            loads[point] += int(network.tables[table][choices[one], choices[other]])
    cost = min(cost, FORBIDDEN)
    return cost, max(loads[: network.horizon]), cost + sum(max(loads[at] for at in each) for each in network.maxima)


def expected(case, index):
    return case.costs[index], case.peaks[index], case.objectives[index]


def some_solutions(case):
    return range(0, len(case.solutions), 1 + len(case.solutions) // 40)


def within(case, masks):
    return np.all([mask[case.solutions[:, node]] for node, mask in enumerate(masks)], axis=0)


@many
@given(networks)
def test_merging_terms_and_dropping_points_keep_every_cost_and_peak(case):
    shorter, stand_ins = keep_possible_peaks(case.network)
    assert set(stand_ins) == set(range(shorter.points))
    for network in (shorter, merge_terms(case.network, Deadline()), merge_terms(shorter, Deadline())):
        for index in some_solutions(case):
            assert priced(network, case.solutions[index, :-1]) == expected(case, index)


def test_parallel_edges_that_add_up_to_a_row_plus_a_column_leave_no_edge():
    builder = NetworkBuilder()
    one, other = builder.add_node(2), builder.add_node(2)
    builder.add_cost(one, other, builder.add_table(np.array([[0, 5], [5, 0]])))
    builder.add_cost(other, one, builder.add_table(np.array([[6, 3], [2, 9]])))
    assert merge_terms(builder.build(1, None), Deadline()).costs.second.tolist() == [NO_NODE, NO_NODE]


@many
@given(networks)
def test_no_solution_that_fits_is_forbidden_or_loses_its_support(case):
    try:
        network = forbid_what_cannot_fit(case.network)
        masks = supported_choices(network, Deadline())
    except Infeasible:
        assert case.optimum is None
        return
    assert within(case, masks)[case.feasible].all()
    for index in some_solutions(case):
        cost, *_ = priced(network, case.solutions[index, :-1])
        assert cost == case.costs[index] or (cost == FORBIDDEN and not case.feasible[index])


@many
@given(networks)
def test_an_optimum_survives_dominance(case):
    survivors = case.feasible & within(case, undominated_choices(case.network, Deadline()))
    assert min(case.objectives[survivors], default=None) == case.optimum


@many
@given(networks, seeds)
def test_a_contracted_network_prices_what_it_lifts_and_keeps_every_allowed_solution(case, seed):
    options = [np.arange(size) for size in case.network.sizes]
    projection = project(case.network, options, Deadline(), contract_decided_nodes(case.network, options))
    rng = np.random.default_rng(seed)
    for _ in range(10):
        solution = rng.integers(projection.network.sizes)
        (index,) = np.flatnonzero((case.solutions[:, :-1] == projection.lift(solution)).all(axis=1))
        assert priced(projection.network, solution) == expected(case, index)
    for solution in rng.permutation(case.solutions[case.costs < FORBIDDEN, :-1])[:10]:
        assert projection.lift(projection.nearest(solution)).tolist() == solution.tolist()
