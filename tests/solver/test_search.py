"""Each step of the search against brute force, on random networks that are far less tight than real ones."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardsat.base.deadline import Deadline
from shardsat.solver.dual.buckets import Buckets
from shardsat.solver.dual.folding import Fold
from shardsat.solver.dual.reduced_costs import reduced_costs
from shardsat.solver.dual.relaxation import Relaxation
from shardsat.solver.improve.table_model import TableModel
from shardsat.solver.network import NO_NODE, NetworkBuilder
from shardsat.solver.presolve.dominance import undominated_choices
from shardsat.solver.presolve.reductions import Infeasible, presolve
from shardsat.solver.search import search
from shardsat.solver.settings import STEPS, Settings, Tolerance
from tests.support.networks import RandomNetwork, many, networks, repeated_blocks, seeds


@many
@given(networks, st.sampled_from([0, 0, 0.05]))
def test_the_search_finds_and_proves_the_optimum(case, gap):
    reports = []
    outcome = search(case.network, Settings(gap=gap, report=reports.append), Deadline())
    assert outcome.infeasible == (case.optimum is None)
    if not outcome.infeasible:
        assert outcome.objective == case.objective_of(outcome.solution)
        assert outcome.objective * (1 - gap) <= outcome.bound <= case.optimum
        assert all(report.bound <= case.optimum for report in reports)


@pytest.mark.parametrize("step", STEPS)
@given(networks)
def test_with_a_step_switched_off_the_outcome_stays_valid(step, case):
    outcome = search(case.network, Settings(rounds=3, without=frozenset([step])), Deadline())
    if case.optimum is None:
        assert outcome.solution is None
    else:
        assert outcome.bound <= case.optimum and not outcome.infeasible
        assert outcome.solution is None or outcome.objective == case.objective_of(outcome.solution)


def test_the_multipliers_alone_find_the_weights_of_a_maximum():
    """Jobs on two machines. The best weights give the bound of the LP, which can share one job between them."""
    rng, builder = np.random.default_rng(0), NetworkBuilder()
    first, second = rng.integers(1000, 9000, size=(2, 60))
    for on_first, on_second in zip(first, 3 * second, strict=True):
        node = builder.add_node(2)
        builder.add_usage(node, NO_NODE, builder.add_table(np.array([[on_first], [0]])), 1, 2)
        builder.add_usage(node, NO_NODE, builder.add_table(np.array([[0], [on_second]])), 2, 3)
    weights = 3 * second / (first + 3 * second)
    best = max(np.minimum(weight * first, (1 - weight) * 3 * second).sum() for weight in weights)
    outcome = search(builder.build(1, None, (range(1, 3),)), Settings(rounds=0), Deadline())
    assert outcome.bound == pytest.approx(best, rel=1e-5)
    assert best <= outcome.objective <= 1.01 * best


@given(networks, seeds, st.sampled_from([0, math.inf]))
def test_the_outcome_is_never_worse_than_a_start_that_fits(case, seed, seconds):
    index = np.random.default_rng(seed).choice(np.flatnonzero(case.feasible | ~case.feasible.any()))
    outcome = search(case.network, Settings(gap=0.9), Deadline(seconds), case.solutions[index, :-1])
    if case.feasible[index]:
        assert outcome.bound <= case.optimum
        assert outcome.objective == case.objective_of(outcome.solution) <= case.objectives[index]
    else:
        assert outcome.solution is None


@many
@given(networks)
@example(RandomNetwork(360))  # CP-SAT's own presolve, left as it is, calls this one infeasible.
def test_presolve_and_the_table_model_keep_the_optimum(case):
    try:
        presolved = presolve(case.network, Deadline())
    except Infeasible:
        assert case.optimum is None
        return
    network = presolved.network
    solution, bound = TableModel(network, Deadline()).solve(network.ceiling + 1, [], Settings(), math.inf)
    assert bound == (math.inf if case.optimum is None else case.optimum)
    if solution is not None:
        assert case.objective_of(presolved.lift(solution)) == case.optimum


@many
@given(seeds)
def test_the_bound_and_the_reduced_costs_are_never_too_high(seed):
    case = RandomNetwork(seed, limited=False)
    network = case.network
    multipliers = np.random.default_rng(seed).choice([0, 0.5, 3], size=len(network.starts))
    allowed = case.solutions[case.feasible]
    priced = case.costs[case.feasible] + [multipliers @ network.values(network.usages, each[:-1]) for each in allowed]
    relaxation = Relaxation(network, Deadline())
    bound, _ = relaxation.solve(multipliers, (), np.zeros(len(network.sizes), dtype=np.int64), Tolerance(0.25))
    assert bound <= priced.min(initial=math.inf)
    tight, _ = Relaxation(network, Deadline()).solve(
        multipliers, (), case.solutions[0, :-1], Tolerance(0.25), cells=10**6
    )
    assert priced.min(initial=math.inf) * (1 - 1e-12) - 1 <= tight <= priced.min(initial=math.inf)
    if len(allowed):
        if not len(relaxation.ids):
            assert bound == pytest.approx(priced.min(), rel=1e-12)
        for (first, second), excess in reduced_costs(relaxation, math.inf, Deadline()).items():
            assert (bound + excess[allowed[:, first], allowed[:, second]] <= priced * (1 + 1e-12) + 1e-9).all()


@pytest.mark.parametrize(
    ("usage", "kept"),
    [([[0, 5], [0, 5]], [True, False]), ([[0, 5], [0, 6]], [True, False]), ([[0, 6], [0, 5]], [True, True])],
)
def test_a_dearer_choice_stays_if_it_saves_memory_beside_any_neighbour(usage, kept):
    builder = NetworkBuilder()
    node, neighbour = builder.add_node(2), builder.add_node(2)
    builder.add_cost(node, NO_NODE, builder.add_table(np.array([[1], [2]])))
    builder.add_usage(node, neighbour, builder.add_table(np.array(usage)), 0, 1)
    assert undominated_choices(builder.build(1, 5), Deadline())[node].tolist() == kept


def test_a_large_elimination_is_exact_too():
    tables = {pair: np.random.default_rng(pair).random((8, 8)) for pair in itertools.combinations(range(6), 2)}
    choices = np.indices([8] * 6, sparse=True)
    totals = sum(table[choices[first], choices[second]] for (first, second), table in tables.items())
    arguments = (np.full(6, 8), list(tables.values()), 0.0)
    least, solution = Buckets(list(tables), Deadline()).minimise(*arguments, 10**6)
    assert least == pytest.approx(totals.min()) == totals[tuple(solution)]
    assert Buckets(list(tables), Deadline()).minimise(*arguments, 10**5) is None


@settings(max_examples=settings.default.max_examples // 4)
@given(seeds)
def test_folding_and_coarse_to_fine_reach_the_optimum_of_repeated_blocks(seed):
    network, optimum = repeated_blocks(seed, copies=40)
    relaxation = Relaxation(network, Deadline())
    start = np.zeros(len(network.sizes), dtype=np.int64)
    for cells in (0, 1000):
        assert relaxation.solve(np.zeros(0), (), start, Tolerance(0.25), cells)[0] <= optimum
    assert len(Fold(relaxation.core).nodes) < len(relaxation.core.nodes) / 2
    bound, solution = relaxation.solve(np.zeros(0), (), start, Tolerance(0.25), cells=10**8)
    assert math.ceil(bound) == optimum == network.cost(solution)


def test_no_time_gives_neither_a_solution_nor_a_claim_of_infeasibility():
    outcome = search(RandomNetwork(0, limited=False).network, Settings(), Deadline(0))
    assert (outcome.solution, outcome.bound, outcome.infeasible) == (None, 0, False)
