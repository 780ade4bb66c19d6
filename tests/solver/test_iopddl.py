"""`shardsat solve`: the contest's rules by brute force, and its files as users bring them."""

import gzip
import itertools
import json
import math
import random
import tracemalloc

import pytest
from hypothesis import given

import shardsat
from shardsat.base.deadline import Deadline
from shardsat.solver.iopddl import scanner
from shardsat.solver.iopddl.reader import read_problem
from tests.support.networks import many, seeds

HUGE = 10**18
SMALL = {
    "name": 'a [tricky] "name" ]',
    "nodes": {"intervals": [[0, 5], [3, 9], [5, 5]], "costs": [[1, 9], [2, 7], [4]], "usages": [[8, 2], [6, 1], [99]]},
    "edges": {"nodes": [[0, 1], [2, 1]], "costs": [[0, 3, 1, HUGE], [5, 0]]},
    "usage_limit": 9,
}
TEXT = json.dumps({"problem": SMALL})


def score(problem, picks):
    """The cost by the contest's rules, or None if the limit is broken."""
    nodes, edges = problem["nodes"], problem["edges"]
    for time, _ in nodes["intervals"] if "usage_limit" in problem else ():
        spans = zip(nodes["intervals"], nodes["usages"], picks, strict=True)
        if sum(usages[pick] for (start, end), usages, pick in spans if start <= time < end) > problem["usage_limit"]:
            return None
    total = sum(costs[pick] for costs, pick in zip(nodes["costs"], picks, strict=True))
    for ends, costs in zip(edges["nodes"], edges["costs"], strict=True):
        cells = list(itertools.product(*(range(len(nodes["costs"][end])) for end in ends)))
        total += costs[cells.index(tuple(picks[end] for end in ends))]
    return total


def random_problem(rng, cost):
    sizes = [rng.randint(1, 3) for _ in range(rng.randint(0, 6))]
    pairs = [[rng.randrange(len(sizes)) for _ in range(rng.choice([1, 2, 2, 2, 2]))] for _ in sizes * rng.randint(0, 3)]
    cells = [sizes[ends[0]] * (sizes[ends[1]] if ends[1:] else 1) for ends in pairs]
    problem = {
        "nodes": {
            "costs": [[cost() for _ in range(size)] for size in sizes],
            "usages": [[rng.choice([rng.randrange(10)] * 15 + [9 * HUGE]) for _ in range(size)] for size in sizes],
            "intervals": [[rng.randrange(-2, 3) * 10**15, rng.randrange(5) * 10**15] for _ in sizes],
        },
        "edges": {"nodes": pairs, "costs": [[cost() for _ in range(count)] for count in cells]},
    }
    return problem | ({"usage_limit": rng.randrange(25)} if rng.random() < 0.8 else {})


def solved_beside_brute_force(problem, folder):
    (folder / "problem.json").write_text(json.dumps({"problem": problem}))
    result = shardsat.solve(folder / "problem.json", time_limit=None, threads=1)
    solutions = itertools.product(*(range(len(costs)) for costs in problem["nodes"]["costs"]))
    optimum = min((cost for picks in solutions if (cost := score(problem, picks)) is not None), default=None)
    assert (result.status == "infeasible") == (optimum is None)
    if optimum is not None:
        assert result.lower_bound <= optimum <= result.cost == score(problem, result.solution)
        assert (result.status == "optimal") == (result.lower_bound == result.cost)
    return result


@many
@given(seeds)
def test_the_optimum_is_proved_even_if_it_pays_forbidden_costs(tmp_path_factory, seed):
    rng = random.Random(seed)
    least, most = rng.choice([(0, 5), (0, 10**12), (-100, 100)])
    huge, share = rng.choice([HUGE, HUGE, 9 * HUGE, HUGE // 5]), rng.choice([0, 0.1, 0.6])
    problem = random_problem(rng, lambda: huge if rng.random() < share else rng.randint(least, most))
    assert solved_beside_brute_force(problem, tmp_path_factory.mktemp("solve")).status in ("optimal", "infeasible")


@given(seeds)
def test_costs_that_fill_all_64_bits_lose_only_their_last_digits(tmp_path_factory, seed):
    rng = random.Random(seed)
    problem = random_problem(rng, lambda: rng.randrange(2**63))
    assert (solved_beside_brute_force(problem, tmp_path_factory.mktemp("solve")).gap or 0) < 1e-12


@pytest.fixture
def run(cli, tmp_path):
    def invoke(content, *args):
        (tmp_path / "p.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("solve", tmp_path / "p.json", *args)

    return invoke


@pytest.mark.parametrize("chunk", [1, 7, 2**18])
@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        json.dumps({"problem": SMALL}, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace(str(HUGE), "1e18").replace("[2, 7]", "[2.0, 7]"),
    ],
    ids=["plain", "gzip", "windows", "utf-16", "floats"],
)
def test_every_spelling_of_a_file_gives_the_same_answer(run, monkeypatch, content, chunk):
    monkeypatch.setattr(scanner, "_CHUNK", chunk)
    status, out, _ = run(content, "--json")
    wanted = {"status": "optimal", "cost": 15, "lower_bound": 15, "gap": 0, "solution": [0, 1, 0], "peak_usage": 9}
    assert status == 0 and json.loads(out).items() >= wanted.items()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not valid JSON at character 1"),
        ("[[1, 2]]", "the file must be an object with 'problem'"),
        (TEXT[:-30], "not valid JSON"),
        (TEXT + "}", f"at character {len(TEXT) + 1}"),
        (gzip.compress(TEXT.encode())[:-12], "damaged or cut short"),
        (b"\x89PNG\xff\xfe", "not text"),
        (TEXT.replace('"edges"', '"links"'), "problem has no 'edges'"),
        (TEXT.replace('"usages"', '"sizes"'), "nodes has no 'usages'"),
        (TEXT.replace('"name"', '"edges"'), "appears twice"),
        (TEXT.replace("[2, 7]", "[2, 7.5]"), "nodes.costs[1]: entry 1 is 7.5"),
        (TEXT.replace("[2, 7]", "[2, NaN]"), "nodes.costs[1]: entry 1 is NaN"),
        (TEXT.replace("[2, 7]", "[true, 7]"), "nodes.costs[1]: entry 0 is true"),
        (TEXT.replace("[2, 7]", "[2, 7,]"), "nodes.costs[1]: not valid JSON near"),
        (TEXT.replace("[2, 7]", '[2, "7"]'), "nodes.costs must be a list of lists"),
        (TEXT.replace("[2, 7]", "2"), "nodes.costs must be a list of lists"),
        (TEXT.replace("[2, 7]", f"[2, {2**63}]"), "beyond 64 bits"),
        (TEXT.replace("[2, 7]", "[2, 1e999999]"), "beyond 64 bits"),
        (TEXT.replace("[4]", "[]"), "nodes.costs[2] is empty"),
        (TEXT.replace("[6, 1]", "[6]"), "nodes.usages[1] has 1 entries. It needs 2"),
        (TEXT.replace("[6, 1]", "[6, -1]"), "nodes.usages[1] holds -1"),
        (TEXT.replace(", [5, 5]", ""), "nodes.intervals has 2 lists, but nodes.costs has 3"),
        (TEXT.replace("[3, 9]", "[3]"), "nodes.intervals[1] has 1 entries"),
        (TEXT.replace("[2, 1]", "[3, 1]"), "edges.nodes[1] names node 3, but there are 3"),
        (TEXT.replace("[2, 1]", "[2, -1]"), "names node -1"),
        (TEXT.replace("[2, 1]", "[2, 1, 0]"), "one for each combination"),
        (TEXT.replace("[5, 0]", "[5, 0, 1]"), "edges.costs[1] has 3 entries. It needs 2"),
        (TEXT.replace(": 9}", ": -9}"), "usage_limit must be a whole number"),
        (TEXT.replace(": 9}", ': "9"}'), "usage_limit must be a whole number"),
        (TEXT.replace(": 9}", f": {9 * HUGE}}}").replace("[8, 2]", f"[{HUGE}, 2]"), "larger unit"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{" not in value else "",
)
def test_a_malformed_problem_exits_2_and_says_where(run, content, words):
    status, out, err = run(content, "--json")
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and "p.json" in err and words in err


def test_the_other_endings(run, tmp_path):
    status, out, err = run(TEXT.replace(": 9}", ": 2}"), "--json")
    assert (status, json.loads(out)["status"], json.loads(out)["peak_usage"]) == (3, "infeasible", 3)
    assert "usage_limit, 2" in err
    status, out, _ = run(TEXT, "--json", "--time-limit", 0)
    assert (status, json.loads(out)["status"]) == (4, "unknown")
    assert run(TEXT, "--gap", 2)[0] == run(TEXT, "--time-limit", -1)[0] == run(TEXT, "-o", tmp_path / "p.json")[0] == 2
    status, out, err = run(TEXT.replace("usage_limit", "usage_limt"), "-o", tmp_path / "out.json")
    assert (status, json.loads((tmp_path / "out.json").read_text())["solution"]) == (0, [0, 0, 0])
    assert out.startswith("optimal: cost 12,") and "Did you mean 'usage_limit'?" in err


def test_a_dump_says_that_it_relaxes_the_windows(tmp_path):
    graph = shardsat.load_model("mlp", seq=16)
    job = {"train": True, "pins": {"x": "[m0, -, -]", "*.weight": "[-, -]"}, "gap": 0}
    with pytest.warns(shardsat.Notice, match="is a relaxation"):
        plan = shardsat.plan(graph, "8", dump_network=tmp_path / "dump.json", **job)
    assert shardsat.solve(tmp_path / "dump.json", time_limit=None).cost <= round(plan.cost * 1e9)


def test_a_dumped_plan_solves_to_the_plans_cost(tmp_path):
    graph = shardsat.load_model("gpt2", train=True, layers=1)
    job = {"train": True, "overlap": 0, "cuda_graphs": True, "memory": None, "gap": 0}
    plan = shardsat.plan(graph, "2x4", dump_network=tmp_path / "dump.json", **job)
    result = shardsat.solve(tmp_path / "dump.json", time_limit=None)
    assert (plan.status, result.status, result.cost) == ("optimal", "optimal", round(plan.cost * 1e9))


def test_reading_takes_less_than_twice_the_file_even_if_no_table_repeats(tmp_path):
    rng, count = random.Random(0), 300
    edges = {"nodes": [[0, 1]] * count, "costs": [rng.choices(range(10**6), k=1600) for _ in range(count)]}
    path = tmp_path / "large.json"
    path.write_text(json.dumps({"problem": {"nodes": {"costs": [[0] * 40] * 2}, "edges": edges}}))
    tracemalloc.start()
    network = read_problem(path, Deadline()).network
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert network.tables[network.costs.table[-1]].T.ravel().tolist() == edges["costs"][-1]
    assert peak < 2 * path.stat().st_size


@pytest.mark.parametrize("seed", range(25))
def test_edges_of_many_nodes_reach_the_optimum(seed, tmp_path):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 3) for _ in range(5)]

    def numbers(count, choices=(*range(-9, 30), 10**18)):
        return rng.choices(choices, k=count)

    own, usages = [numbers(size) for size in sizes], [numbers(size, range(5)) for size in sizes]
    ends = [rng.choices(range(5), k=rng.randint(2, 4)) for _ in range(4)]
    tables = [numbers(math.prod(sizes[node] for node in each)) for each in ends]
    limit = sum(map(min, usages)) + 3
    nodes = {"costs": own, "usages": usages, "intervals": [[0, 1]] * 5}
    problem = {"nodes": nodes, "edges": {"nodes": ends, "costs": tables}, "usage_limit": limit}
    (tmp_path / "wide.json").write_text(json.dumps({"problem": problem}))

    def cost(choice):
        def cell(edge):
            return list(itertools.product(*(range(sizes[node]) for node in edge))).index(
                tuple(choice[at] for at in edge)
            )

        return sum(map(list.__getitem__, own, choice)) + sum(map(list.__getitem__, tables, map(cell, ends)))

    fitting = [
        each for each in itertools.product(*map(range, sizes)) if sum(map(list.__getitem__, usages, each)) <= limit
    ]
    found = shardsat.solve(tmp_path / "wide.json", threads=1)
    assert found.lower_bound <= found.cost == cost(found.solution) == min(map(cost, fitting))
    assert tuple(found.solution) in fitting
