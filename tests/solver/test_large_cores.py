"""What saves work on many equal layers with wide tables: the fold and the shortlist."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

import shardsat
from shardsat.base.deadline import Deadline
from shardsat.cost.hardware import Hardware
from shardsat.encodings.table import TableEncoding
from shardsat.solver.dual.relaxation import Relaxation
from shardsat.solver.network import NO_NODE, NetworkBuilder
from shardsat.solver.presolve.reductions import presolve
from shardsat.solver.search import search
from shardsat.solver.settings import Settings, Tolerance
from tests.support.networks import networks
from tests.support.problems import problem_of


def test_a_few_sweeps_solve_each_relaxation_of_equal_layers_as_the_weights_move():
    """A fold that does not hear the model's ends keeps stale messages. Here it would end 9% short of its solution."""
    graph = shardsat.load_model("llama3-8b", train=True, batch=32, seq=2048, layers=12)
    options = {
        "hardware": replace(Hardware.load("h100"), step_latency=0, peer_latency=0),
        "costs": "measured",
        "overlap": "auto",
        "co_shard": True,
    }
    problem = problem_of(graph, shardsat.Mesh("16x8"), train=True, cuda_graphs=True, **options)
    network = presolve(TableEncoding(problem, Deadline()).network, Deadline()).network
    relaxation, start = Relaxation(network, Deadline()), np.zeros(len(network.sizes), dtype=np.int64)
    for weight in (1, 0.9, 0.7, 0.5, 0.3, 0):
        multipliers = network.term_multipliers(np.append(np.zeros(network.horizon), [0, 1, weight, 1 - weight]))
        bound, solution = relaxation.solve(multipliers, (), start, Tolerance(0.25, work=4 * relaxation.core.cells))
        priced = network.cost(solution) + multipliers @ network.values(network.usages, solution)
        assert 0.999 * priced < bound <= priced


def test_with_a_shortlist_the_whole_network_is_relaxed_less_often(monkeypatch):
    rng, builder, size = np.random.default_rng(0), NetworkBuilder(), 64
    nodes, move = [builder.add_node(size) for _ in range(48)], builder.add_table(1 - np.eye(size, dtype=np.int64))
    for node, distance in itertools.product(nodes, (1, 2, 3)):  # So that none can be eliminated.
        if node >= distance:
            builder.add_cost(node, node - distance, move)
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
