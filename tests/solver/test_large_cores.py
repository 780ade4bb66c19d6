"""What saves work on many equal layers with wide tables: the fold and the shortlist."""

import itertools

import numpy as np
import pytest
from hypothesis import given

from shardsat.base.deadline import Deadline
from shardsat.solver.dual.relaxation import Relaxation
from shardsat.solver.network import NO_NODE, NetworkBuilder
from shardsat.solver.search import search
from shardsat.solver.settings import Settings, Tolerance
from tests.support.networks import networks


def ladder(builder, count, size, move):
    """Each node is joined to the next two, so that elimination leaves them, and pays `move` if they differ."""
    nodes = [builder.add_node(size) for _ in range(count)]
    table = builder.add_table(move * (1 - np.eye(size, dtype=np.int64)))
    ends = [(0, 3), (count - 4, count - 1)]
    for earlier, later in (*itertools.pairwise(nodes), *zip(nodes, nodes[2:], strict=False), *ends):
        builder.add_cost(earlier, later, table)
    return nodes


def test_the_fold_hears_the_ends_after_costs_have_changed():
    """The layers are indifferent, the ends disagree, and stale messages favour what one end wants."""
    builder = NetworkBuilder()
    nodes = ladder(builder, 200, size=2, move=1000)
    for node in nodes:
        builder.add_usage(node, NO_NODE, builder.add_table(np.array([[0], [1]])), 0, 1)
    builder.add_cost(nodes[0], NO_NODE, builder.add_table(np.array([[0], [500]])))
    builder.add_cost(nodes[-1], NO_NODE, builder.add_table(np.array([[700], [0]])))
    network = builder.build(1, None)
    relaxation, start = Relaxation(network, Deadline()), np.zeros(len(nodes), dtype=np.int64)
    few_sweeps = Tolerance(0.25, work=4 * relaxation.core.cells)
    relaxation.solve(np.full(len(nodes), 1000.0), (), start, few_sweeps)
    bound, solution = relaxation.solve(np.zeros(len(nodes)), (), start, few_sweeps)
    assert 490 < bound <= network.cost(solution) == 500


def test_with_a_shortlist_the_whole_network_is_relaxed_less_often(monkeypatch):
    rng, builder, size = np.random.default_rng(0), NetworkBuilder(), 64
    nodes = ladder(builder, 48, size, move=1)
    for point in range(1, 5):
        table = builder.add_table(rng.integers(10_000, 90_000, size=(size, 1)))
        for node in nodes:
            builder.add_usage(node, NO_NODE, table, point, point + 1)
    network, solve, calls = builder.build(1, None, (range(1, 3), range(3, 5))), Relaxation.solve, []
    monkeypatch.setattr(Relaxation, "solve", lambda *args: calls.append(None) or solve(*args))

    def relaxations_and_bound(*without):
        calls.clear()
        settings = Settings(1e-4, rounds=0, without=frozenset(["presolve", "swaps", "splicing", "wildcards", *without]))
        bound = search(network, settings, Deadline()).bound
        return len(calls), bound

    (few, bound), (many, plain_bound) = relaxations_and_bound(), relaxations_and_bound("shortlist")
    assert few <= many / 2
    assert bound == pytest.approx(plain_bound, rel=1e-4)


@given(networks)
def test_a_shortlist_that_misses_the_best_choices_keeps_the_optimum_and_the_bound(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardsat.solver.dual.relaxation._WIDE_TABLES", 0)
        patch.setattr("shardsat.solver.dual.shortlist._LIKELIEST", 1)
        outcome = search(case.network, Settings(without=frozenset(["presolve"])), Deadline())
    assert outcome.objective == case.optimum
    assert outcome.infeasible or outcome.bound == case.optimum
