"""Work that is done once for equal layers must give what it gives when it is done for each."""

import itertools
import random

import numpy as np
import pytest

from shardsat import Mesh
from shardsat.base import arrays
from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.cost.software import SOFTWARE
from shardsat.encodings import table
from shardsat.encodings.table import Narrowing, TableEncoding
from shardsat.greedy.plans import Baselines
from shardsat.greedy.walk import Walker
from shardsat.planning.building import Steps
from shardsat.planning.mesh.by_ranks import plan_by_ranks
from shardsat.solver.search import search
from shardsat.solver.settings import Settings
from shardsat.space.options import Options
from shardsat.space.price import price, price_rank
from shardsat.space.problem import Problem
from shardsat.step import fusion
from tests.support.patterns import patterned
from tests.support.plans import small_model
from tests.support.problems import DEFAULTS, TOY, problem_of

MODELS = {
    "several kinds": lambda: patterned("AABABAAB"),
    "tied weights": lambda: small_model("gpt2", layers=6),
    "experts": lambda: small_model("mixtral", layers=4),
}
CASES = list(zip(itertools.cycle(MODELS), SOFTWARE))


def problem_for(model, software):
    turn = list(SOFTWARE).index(software)
    options = {"train": True, "costs": "measured", "software": software, "microbatches": 2, "interleave": 1}
    options |= [{"recompute": "auto"}, {"recompute": "block", "recompute_layers": 1}][turn % 2]
    if turn % 3 == 2:
        return problem_of(MODELS[model](), Mesh(x=2), **options)
    return problem_of(MODELS[model](), Mesh(pp=2, x=2), pipeline="pp", **options | {"interleave": 1 + turn // 3})


def all_distinct(borders, _):
    return arrays.Kinds(np.arange(len(borders) - 1), np.arange(len(borders) - 1))


def test_equal_rows_are_of_one_kind():
    draw = random.Random(0)
    rows = [tuple(draw.choices([-1, 0, 2**40], k=draw.randrange(5))) for _ in range(500)]
    borders = arrays.borders_of(arrays.ints(map(len, rows)))
    firsts, kinds = arrays.kinds_of_stretches(borders, arrays.ints(itertools.chain(*rows)))
    assert arrays.picked(rows, firsts) == list(dict.fromkeys(rows)) and arrays.picked(rows, firsts[kinds]) == rows


@pytest.mark.parametrize(("model", "software"), CASES)
def test_equal_blocks_are_fused_and_walked_as_each_would_be(model, software, monkeypatch):
    def outcome():
        problem = problem_for(model, software)
        program, plans = problem.schedule.program, Baselines(problem, Deadline(0)).unaided()
        kernels = [(node.signature.traffic, node.signature.launches) for node, _, _ in program.steps]
        return kernels, program.unwritten, list(itertools.islice(plans, 0, None, 3))

    once = outcome()
    monkeypatch.setattr(fusion, "kinds_of_stretches", all_distinct)
    monkeypatch.setattr(Walker, "_moves_alike", lambda *_: False)
    assert outcome() == once


@pytest.mark.parametrize(("model", "software"), CASES)
def test_equal_moves_are_priced_as_each_would_be(model, software, monkeypatch):
    problem = problem_for(model, software)
    plans = list(itertools.islice(Baselines(problem, Deadline(0)).unaided(), 0, 12, 2))
    once = [own for each in plans for own in price(problem, each.layouts).ranks]
    monkeypatch.setattr(Problem, "move_kinds", lambda _, moves, __: all_distinct(np.append(moves, 0), None))
    for own, alone in zip(once, (own for each in plans for own in price(problem, each.layouts).ranks), strict=True):
        assert own == alone and own.hops == alone.hops
        assert own.moved == tuple(sum(hop.traffic[at] for _, hop in own.hops) for at in range(2))
    assert any(each.hops for each in once)


@pytest.mark.parametrize(("model", "software"), CASES)
def test_layers_that_share_nodes_cost_and_hold_what_the_price_says(model, software):
    problem = problem_for(model, software)
    rank = problem.ranks[-1]
    encoding = TableEncoding(problem, Deadline(), [rank], Narrowing(shares_layers=True))
    network = encoding.network
    solution = search(network, Settings(gap=0.5, rounds=0), Deadline()).solution
    priced = price_rank(problem, rank, encoding.layouts(solution), {})
    loads = network.profile(network.values(network.usages, solution))
    assert network.memory.of(loads) == priced.peak
    assert network.cost(solution) + sum(loads[each].max() for each in network.maxima) == priced.busy


def test_shared_layers_can_still_differ_and_a_wrong_guess_of_the_peak_is_mended(monkeypatch):
    def planned(layers, limit, narrowing):
        problem = problem_of(patterned("B" * layers), Mesh(x=1), train=True, recompute="auto", memory=limit)
        found = plan_by_ranks(problem, narrowing, Settings(gap=0.002, rounds=0), Deadline())
        assert price(problem, found.layouts).peak <= (limit or np.inf)
        return found.price, len(TableEncoding(problem, Deadline(), narrowing=narrowing).network.sizes)

    shared = Narrowing(shares_layers=True)
    (free, nodes), (_, nodes_of_more) = planned(16, None, shared), planned(48, None, shared)
    assert nodes_of_more < 1.05 * nodes
    limit = free.peak - free.fullest.memory["activations"] // 4
    best = planned(16, limit, Narrowing())[0].time
    assert free.time < planned(16, limit, shared)[0].time <= best * 1.005
    sharing_of = table.sharing_of
    monkeypatch.setattr(table, "sharing_of", lambda *given: (nodes := sharing_of(*given).nodes, nodes == 0))
    assert free.time < planned(16, limit, shared)[0].time <= best * 1.005


def test_meshes_of_as_many_devices_share_a_step_and_a_deadline_ends_the_building():
    steps, options = Steps(patterned("AB")), Options.checked(TOY, train=True, pad=True, **DEFAULTS)
    with pytest.raises(OutOfTime):
        steps.on(Mesh(x=4), options, Deadline(0))
    first = steps.on(Mesh(x=2, y=2), options, Deadline())
    assert steps.on(Mesh(a=2, b=2), options, Deadline()) is first
    assert steps.on(Mesh(x=5), options, Deadline()) is not first
