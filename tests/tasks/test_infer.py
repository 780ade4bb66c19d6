"""`shardsat infer`, and the gradients of 0-d einsums."""

import gzip
import json

import numpy as np
import pytest

import shardsat
from shardsat import Graph, InputError, Layout, Mesh
from shardsat.runtime.evaluate import evaluate
from shardsat.step.training import training_program
from tests.support.recorded import CASES, DATA, SEEDS, accepted

CONTESTED = {
    "id": "contested",
    "op": "einsum",
    "mesh": [4],
    "attrs": {"equation": "mk,kn->mn"},
    "inputs": [{"shape": [8, 4096], "dims_mapping": [0, -1]}, {"shape": [4096, 8192], "dims_mapping": [-1, 0]}],
}


@pytest.fixture
def infer(cli, tmp_path):
    def invoke(content, *flags):
        (tmp_path / "cases").write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, err = cli("infer", tmp_path / "cases", *flags)
        return status, [json.loads(line) for line in out.splitlines()], err

    return invoke


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
    ],
    ids=["plain", "gzip", "windows"],
)
def test_a_line_a_case_in_order(saved, infer):
    status, answers, err = infer(saved((DATA / "seed_cases.jsonl").read_text()))
    assert (status, err) == (0, "")
    assert answers == [{"id": case["id"], **case["expect"], "legal": True} for case in SEEDS]


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ('"op":', '"op"', ["not valid JSON", "column"]),
        ("einsum", "einsun", ["Did you mean 'einsum'"]),
        ("[0, -1]", "[1, -1]", ["input 0", "no dim 1", "0 to 0"]),
        ("[0, -1]", "[0]", ["input 0", "1 entries", "one for each dim"]),
        ("[0, -1]", "[[0, 0], -1]", ["input 0", "appears twice"]),
        ('"dims_mapping": [0', '"dim_mapping": [0', ["input 0", "Did you mean 'dims_mapping'"]),
        ('"dims_mapping": [0, -1]', '"placements": ["Shard(2)"]', ["input 0", "rank 2"]),
        ('"dims_mapping": [0, -1]', '"placements": ["Split(0)"]', ["'Split(0)'", "Write Replicate()"]),
        ("[8, 4096]", "[8, 4095]", ["4095", "4096", "Make them equal"]),
        ('"mesh": [4]', '"mesh": [0]', ["mesh", "at least 1"]),
        ('"mesh"', '"direction": "grad", "mesh"', ["outputs", "[[8, 8192]]"]),
        ('"mesh"', '"direction": "back", "mesh"', ["forward, reverse, grad"]),
    ],
)
def test_a_bad_line_does_not_stop_the_others(old, new, parts, infer):
    good = json.dumps(CONTESTED)
    status, (bad, after), err = infer(f"{good.replace(old, new)}\n{good}\n")
    assert (status, list(bad), after["legal"]) == (0, ["id", "error"], True)
    assert "1 of 2 lines" in err
    assert [part for part in ["line 1", *parts] if part not in bad["error"]] == []


def test_an_op_with_no_gradient():
    case = {
        "op": "equal",
        "direction": "grad",
        "mesh": [2],
        "inputs": [{"shape": [4]}] * 2,
        "outputs": [{"shape": [4]}],
    }
    with pytest.raises(InputError, match="this equal has no gradient"):
        shardsat.infer(case)


def test_a_file_that_cannot_be_read(infer, cli):
    assert infer(gzip.compress(b"{}" * 99)[:-9])[:2] == infer("\n")[:2] == (2, [])
    status, _, err = cli("infer", "missing.jsonl")
    assert status == 2
    assert "missing.jsonl: cannot read" in err


def test_verbose_logs_each_shape_and_both_layouts(infer):
    _, answers, err = infer(json.dumps(CONTESTED), "-v")
    assert len(answers) == 1
    assert "operand 1, shape [4096, 8192]: [-, m0] -> [-, -], blocks of [4096, 8192]" in err
    assert "result, shape [8, 8192]: [m0, -], blocks of [2, 8192]" in err


def test_the_cheapest_mapping_gathers_the_small_operand_where_paddle_gathers_the_large(infer):
    _, (answer,), _ = infer(json.dumps(CONTESTED), "--optimal")
    assert [each["dims_mapping"] for each in answer["inputs"]] == [[[0], []], [[], []]]
    assert answer["optimal"]["inputs"][1]["dims_mapping"] == [[], [0]]
    gather_x, read_and_write = 3e-6 + 2 * 4096 * 4 * 3 / 450e9, 4 * (8 * 4096 + 4096 * 2048 + 8 * 2048) / 3.35e12
    assert answer["optimal"]["cost"] == pytest.approx(gather_x + read_and_write, abs=3e-9)
    assert answer["cost"] > 10 * answer["optimal"]["cost"]


def test_the_cheapest_mapping_is_legal_and_never_dearer_in_any_direction():
    priced = set()
    for case in [case for case in CASES if len(case["mesh"]) < 3][::40]:
        answer = shardsat.infer(case, optimal=True)
        if answer["cost"] is not None:
            assert answer["optimal"]["cost"] <= answer["cost"]
            priced.add(case["direction"])
        assert "error" in answer["optimal"] or accepted(case, answer["optimal"])
    assert priced == {"forward", "reverse", "grad"}


def test_placements_in_give_placements_out():
    placements = ["Shard(0)", "Shard(2, shard_order=1)", "Shard(2, shard_order=0)"]
    tensor = {"shape": [8, 16, 24], "placements": placements}
    answer = shardsat.infer(
        {"op": "tile", "mesh": [2, 2, 2], "inputs": [tensor], "attrs": {"repeat_times": [2, 2, 1, 1]}}
    )
    assert answer["outputs"] == [
        {
            "dims_mapping": [[], [], [], [2, 1]],
            "partial": [],
            "placements": ["Replicate()", "Shard(dim=3, shard_order=1)", "Shard(dim=3, shard_order=0)"],
        }
    ]


def test_both_forms_keep_the_reduction_and_refuse_a_foreign_axis():
    mesh, layout = Mesh(a=2, b=3, c=2), Layout.parse("[c*a] max(b)")
    assert shardsat.to_dims_mapping(layout, mesh) == {"dims_mapping": [[2, 0]], "partial": [1], "reduce": "max"}
    assert shardsat.from_dims_mapping([[2, 0]], mesh, [1], "max") == layout
    assert shardsat.from_placements(shardsat.to_placements(layout, mesh), mesh, rank=1) == layout
    with pytest.raises(InputError, match="no axis 'd'"):
        shardsat.to_placements(Layout.parse("[d]"), mesh)


@pytest.mark.parametrize(
    ("equation", "shapes", "stopped"),
    [
        ("...,...->...", [(), ()], None),
        ("...,ij->...", [(), (2, 2)], None),
        ("ij,ij->", [(2, 2), (2, 2)], None),
        ("ij,ij->", [(2, 2), (2, 2)], "x0"),
        ("...->...", [()], None),
        ("i...j, i...j->...", [(2, 2), (2, 2)], None),
        ("ij->", [(2, 2)], None),
        ("ij...,...,...->...", [(2, 2), (), ()], None),
        ("ij...,...,..., km->...", [(2, 2), (), (), (3, 1)], None),
    ],
)
def test_einsums_with_a_0d_result(equation, shapes, stopped):
    graph, rng = Graph(), np.random.default_rng(0)
    values = {f"x{index}": rng.random(shape) for index, shape in enumerate(shapes)}
    operands = [graph.input(name, np.shape(value), "f64", name != stopped) for name, value in values.items()]
    graph.output(graph.op("mean", graph.op("einsum", *operands, equation=equation, name="z")))
    computed = evaluate(training_program(graph, "none"), values)

    def true(**changed):
        return np.einsum(equation, *(values | changed).values())

    assert computed["z"].shape == ()
    assert computed["z"] == pytest.approx(true())
    assert [name for name in values if f"{name}:grad" not in computed] == [stopped] * bool(stopped)
    for name in values.keys() - {stopped}:
        # The result is linear in each operand, so putting a unit tensor in its place gives one entry of the gradient.
        units = np.eye(np.size(values[name])).reshape(-1, *np.shape(values[name]))
        assert computed[f"{name}:grad"].shape == np.shape(values[name])
        assert computed[f"{name}:grad"].ravel() == pytest.approx([true(**{name: unit}) for unit in units])
    assert shardsat.compare(graph, "2", train=True).baselines[0].fits
