"""The soft minimum, and the bounds and solutions that come of it, against brute force."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shardsat.base.deadline import Deadline
from shardsat.solver.dual.core import sweep_both_ways
from shardsat.solver.hubs.annealer import Annealer
from shardsat.solver.hubs.explorer import Explorer
from shardsat.solver.hubs.field import Field
from shardsat.solver.hubs.repairing import Repairer
from shardsat.solver.incumbent import Incumbent
from shardsat.solver.network import NO_NODE, NetworkBuilder
from shardsat.solver.presolve.merging import merge_terms
from shardsat.solver.search import FEW_HUBS, LAGRANGIAN, MANY_HUBS, search, steps_for
from shardsat.solver.settings import Settings
from tests.support.networks import RandomNetwork, many, seeds

cases = st.builds(RandomNetwork, seeds, st.sampled_from([True, True, False]), memory_on_edges=st.just(False))


@given(seeds, st.integers(1, 20), st.integers(1, 20), st.sampled_from([0, 3, 50]))
def test_a_message_is_the_soft_minimum_of_its_column(seed, height, width, temperature):
    table, builder = np.random.default_rng(seed).integers(1, 100, size=(height, width)), NetworkBuilder()
    receiver, sender = builder.add_node(width), builder.add_node(height)
    builder.add_cost(sender, receiver, builder.add_table(table))
    field = Field(builder.build(1, None))
    sweep_both_ways(field.pool, field.own, field.nodes, field.links, field.messages, float(temperature))
    wanted = -temperature * np.log(np.exp(-table / temperature).sum(axis=0)) if temperature else table.min(axis=0)
    assert field.messages[:width] == pytest.approx(wanted - wanted.min(), abs=0.01 * temperature + 1e-9)


@many
@given(cases, seeds)
def test_the_annealed_bound_holds_whatever_is_fixed(case, seed):
    rng, network = np.random.default_rng(seed), merge_terms(case.network, Deadline())
    annealer, kept = Annealer(network, Deadline()), case.feasible.copy()
    for node in rng.permutation(len(network.sizes))[:3]:
        annealer.cool(np.geomspace(0.1, 0.001, 12) * max(1, network.ceiling), momentum=0.9)
        assert annealer.bound() <= min(case.costs[kept].tolist(), default=math.inf)
        choice = rng.integers(network.sizes[node])
        annealer.field.fix(np.array([node]), np.array([choice]))
        kept &= case.solutions[:, node] == choice


def test_annealing_reaches_the_bound_of_a_fractional_knapsack():
    rng, builder = np.random.default_rng(0), NetworkBuilder()
    values, sizes = rng.integers(1000, 9000, size=(2, 50))
    for value, size in zip(values, sizes, strict=True):
        node = builder.add_node(2)
        builder.add_cost(node, NO_NODE, builder.add_table(np.array([[value], [0]])))
        builder.add_usage(node, NO_NODE, builder.add_table(np.array([[0], [size]])), 0, 1)
    annealer, order = Annealer(builder.build(1, 80_000), Deadline()), np.argsort(-values / sizes)
    annealer.cool(np.geomspace(1000, 1, 60), momentum=0.5)
    exact = values.sum() - np.interp(80_000, sizes[order].cumsum(), values[order].cumsum())
    assert exact * 0.9999 <= annealer.bound() <= exact


def test_the_likeliest_choices_fit_their_budget_and_include_each_favourite():
    network, _ = hubs_and_spokes(seed=0)
    annealer = Annealer(network, Deadline())
    annealer.cool(np.full(5, 2.0), momentum=0.5)
    options = annealer.likeliest(annealer.field.cells // 3)
    cells = sum(2 * len(options[first]) * len(options[second]) for first, second, _ in network.costs.rows())
    assert annealer.field.cells // 4 < cells <= annealer.field.cells // 3
    assert all(favourite[0] in kept for favourite, kept in zip(annealer.likeliest(0), options, strict=True))


@settings(max_examples=settings.default.max_examples // 2)
@given(cases)
def test_exploring_alone_finds_the_optimum_and_never_overstates_the_bound(case):
    assume(case.optimum is not None)
    reports = []
    incumbent = Incumbent(merge_terms(case.network, Deadline()), Settings(report=reports.append))
    Explorer(incumbent, search, Deadline()).explore(range(40), lambda: incumbent.done)
    assert case.objective_of(incumbent.best.solution) == incumbent.best.cost == case.optimum
    assert max(report.bound for report in reports) <= case.optimum


def hubs_and_spokes(seed, hubs=40, spokes=300, size=4):
    """Hubs in a ring, and spokes that each join three neighbouring hubs. Also returns the exact optimum."""
    rng, builder = np.random.default_rng(seed), NetworkBuilder()
    ring = [builder.add_node(size) for _ in range(hubs)]
    triples = np.zeros((hubs, size, size, size), dtype=np.int64)
    for spoke in range(spokes):
        node, at, tables = builder.add_node(size), spoke % hubs, rng.integers(100, size=(3, size, size))
        for step, table in enumerate(tables):
            builder.add_cost(node, ring[(at + step) % hubs], builder.add_table(table))
        one, two, three = tables
        triples[at] += (one[:, :, None, None] + two[:, None, :, None] + three[:, None, None, :]).min(axis=0)
    totals = []
    for first_two in itertools.product(range(size), repeat=2):
        least = np.full((size, size), math.inf)
        least[first_two] = 0
        for triple in triples:
            least = (least[:, :, None] + triple).min(axis=0)
        totals.append(least[first_two])
    return builder.build(1, None), min(totals)


def test_repairs_mend_a_spoilt_region():
    network, _ = hubs_and_spokes(seed=2, hubs=40, spokes=120)
    good = search(network, Settings(rounds=0, without=frozenset(["exploring"])), Deadline())
    spoilt, annealer, incumbent = good.solution.copy(), Annealer(network, Deadline()), Incumbent(network, Settings())
    spoilt[80:100] = (spoilt[80:100] + 1) % 4
    assert incumbent.offer(spoilt).cost > 1.05 * good.objective
    annealer.cool(np.geomspace(20, 0.5, 30), momentum=0.5)
    repairer = Repairer(incumbent, annealer, search, Deadline())
    for seed in range(8):
        repairer.repair(np.random.default_rng(seed))
    assert good.bound <= incumbent.best.cost <= 1.005 * good.objective


@pytest.mark.parametrize("threads", [1, 2])
def test_a_network_of_many_hubs_is_solved_on_any_number_of_threads(threads):
    network, optimum = hubs_and_spokes(seed=1)
    outcome = search(network, Settings(threads=threads, rounds=1), Deadline())
    assert outcome.bound <= optimum <= outcome.objective == network.cost(outcome.solution) <= 1.01 * optimum


def test_the_steps_follow_the_hubs_and_parallel_edges_are_not_annealed():
    many, few = (hubs_and_spokes(seed=1, hubs=hubs)[0] for hubs in (40, 10))
    assert (steps_for(many, frozenset()), steps_for(few, frozenset())) == (MANY_HUBS, FEW_HUBS)
    assert steps_for(many, frozenset(["presolve"])) == steps_for(many, frozenset(["exploring"])) == LAGRANGIAN
