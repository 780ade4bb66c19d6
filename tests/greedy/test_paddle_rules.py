"""The greedy rule for one op, against Paddle's recorded answers and against the installed Paddle."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsat
from shardsat.greedy.paddle.merges import merge_general
from shardsat.tasks.infer.judgement import Judge
from tests.support.recorded import CASES, SEEDS, accepted, is_even, mappings


@pytest.fixture(scope="module")
def answers():
    """Without the verdicts, which take a solve each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Judge, "run", lambda *_: None)
        return {case["id"]: shardsat.infer(case) for case in CASES if case["sound"] or case["op"] == "einsum"}


def missed(cases, answers):
    return [case["id"] for case in cases if mappings(answers[case["id"]]) != mappings(case["expect"])]


@pytest.mark.parametrize("case", SEEDS, ids=lambda case: case["id"])
def test_cases_from_paddles_own_tests(case):
    assert shardsat.infer(case) == {"id": case["id"], **case["expect"], "legal": True}


def test_einsum_matmul_and_tile_match_even_where_splits_are_uneven(answers):
    cases = [case for case in CASES if case["sound"] and case["op"] in ("einsum", "matmul", "tile")]
    # On a mesh dim of size 1, Paddle's unsound answers do no harm, and so count as sound.
    assert missed([case for case in cases if 1 not in case["mesh"]], answers) == []
    assert len(missed(cases, answers)) <= 0.005 * len(cases)


def test_every_op_matches_where_splits_are_even(answers):
    cases = [case for case in CASES if case["sound"] and is_even(case)]
    assert missed([case for case in cases if case["direction"] != "reverse"], answers) == []
    assert len(missed(cases, answers)) <= 0.001 * len(cases)


def test_einsum_refuses_one_label_on_two_mesh_dims(answers):
    cases = [
        case for case in CASES if case["op"] == "einsum" and case["expect"].get("error") == "axis on two mesh dims"
    ]
    assert {answers[case["id"]].get("error", "").partition(":")[0] for case in cases} == {"axis on two mesh dims"}


def test_no_unsound_answer_is_legal():
    unsound = [case for case in CASES if case["sound"] is False]
    assert len(unsound) == 295
    # This gradient of a tile is right: each device adds up its own copies. The label assumes that it has them all.
    assert [case["id"] for case in unsound if accepted(case, case["expect"])] == ["tile-0304"]
    repeated = [answer for case in unsound if mappings(answer := shardsat.infer(case)) == mappings(case["expect"])]
    assert {answer["legal"] for answer in repeated} == {False}


def test_sound_even_answers_are_legal():
    cases = [case for case in CASES[::5] if case["sound"] and is_even(case)]
    assert [case["id"] for case in cases if not shardsat.infer(case)["legal"]] == []


@pytest.mark.parametrize("trans_x", [False, True])
def test_a_transposed_operands_shape_swaps_with_its_mapping(trans_x):
    """Only the dim of size 1 must stay whole, wherever the transposition puts it."""
    order = -1 if trans_x else 1
    x, y = {"shape": [1, 8][::order], "dims_mapping": [[], [0]][::order]}, {"shape": [8, 6]}
    answer = shardsat.infer({"op": "matmul", "mesh": [2], "inputs": [x, y], "attrs": {"trans_x": trans_x}})
    assert [each["dims_mapping"] for each in answer["inputs"]] == [x["dims_mapping"], [[0], []]]


def test_the_general_merge_pools_axes_trims_them_and_gives_a_contested_one_to_the_larger_dim():
    mesh, offers = shardsat.Mesh(a=2, b=2, c=2), [{"i": ("c",), "j": ("a",)}, {"i": ("b", "a"), "j": ()}]
    assert merge_general(offers, {"i": 8, "j": 2}, mesh) == {"i": ("b", "a", "c"), "j": ()}
    assert merge_general(offers, {"i": 4, "j": 6}, mesh) == {"i": ("b",), "j": ("a",)}


class InstalledPaddle:
    """Paddle's rules in a process of their own, which is started again if it dies."""

    def __init__(self):
        self._process = None

    def answer(self, case):
        command = [sys.executable, Path(__file__).parents[1] / "oracles" / "paddle_rules.py"]
        self._process = self._process or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(json.dumps(case), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        self.close()
        return {"error": "crashed"}

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None


@pytest.fixture(scope="module")
def paddle():
    installed = InstalledPaddle()
    yield installed
    installed.close()


SIZES = st.sampled_from([8, 4, 12, 6, 2, 24, 1])


@st.composite
def einsums(draw):
    sizes = {label: draw(SIZES) for label in "ijkl"}
    terms = draw(st.lists(st.text("ijkl", min_size=1, max_size=3), min_size=1, max_size=2))
    result = "".join(draw(st.lists(st.sampled_from(sorted({*"".join(terms)})), unique=True)))
    *shapes, result_shape = ([sizes[label] for label in term] for term in (*terms, result))
    return "einsum", {"equation": f"{','.join(terms)}->{result}"}, shapes, result_shape, "grad"


@st.composite
def matmuls(draw):
    batch, (rows, inner, columns) = draw(st.lists(SIZES, max_size=2)), (draw(SIZES) for _ in range(3))
    attrs = {"trans_x": draw(st.booleans()), "trans_y": draw(st.booleans())}
    x = batch + [rows, inner][:: -1 if attrs["trans_x"] else 1]
    y = batch[draw(st.integers(0, len(batch))) :] + [inner, columns][:: -1 if attrs["trans_y"] else 1]
    return "matmul", attrs, [x, y], [*batch, rows, columns], "reverse"


@st.composite
def tiles(draw):
    shape, repeats = draw(st.lists(SIZES, min_size=1, max_size=3)), draw(st.lists(st.integers(1, 2), max_size=4))
    rank = max(len(shape), len(repeats))
    sizes, times = (([1] * rank + each)[-rank:] for each in (shape, repeats))
    return "tile", {"repeat_times": repeats}, [shape], [a * b for a, b in zip(sizes, times, strict=True)], "reverse"


@st.composite
def fresh_cases(draw, ops):
    op, attrs, shapes, result, backward = draw(ops)
    mesh = draw(st.sampled_from([[2, 2], [2], [2, 3], [4, 2], [2, 2, 2]]))
    direction = draw(st.sampled_from(["forward", backward]))

    def tensor(shape):
        mapping, partial, left = [[] for _ in shape], [], list(shape)
        for dim in draw(st.permutations(range(len(mesh)))):
            place = draw(st.sampled_from([*(at for at, size in enumerate(left) if size % mesh[dim] == 0), "P", "R"]))
            if place == "P":
                partial.append(dim)
            elif place != "R":
                mapping[place].append(dim)
                left[place] //= mesh[dim]
        return {"shape": shape, "dims_mapping": mapping, "partial": sorted(partial)}

    inputs, outputs = list(map(tensor, shapes)), [tensor(result)] if direction != "forward" else []
    return {"op": op, "direction": direction, "mesh": mesh, "inputs": inputs, "outputs": outputs, "attrs": attrs}


@pytest.mark.parametrize("ops", [einsums(), matmuls(), tiles()], ids=["einsum", "matmul", "tile"])
def test_fresh_cases_match_the_installed_paddle(ops, paddle):
    """We may differ from Paddle only where its answer is not legal."""
    matched = []

    @settings(max_examples=4 * settings().max_examples)
    @given(fresh_cases(ops))
    def compare(case):
        theirs, ours = paddle.answer(case), shardsat.infer(case)
        if "two different mesh dimension" in theirs.get("error", ""):
            assert "error" in ours
        elif "error" not in theirs:
            matched.append(mappings(ours) == theirs)
            assert matched[-1] or not accepted(case, theirs)

    compare()
    assert sum(matched) > 2 * settings().max_examples


def test_placements_mean_to_paddle_what_they_mean_to_us(paddle):
    mesh = shardsat.Mesh(x=2, y=2, z=2)
    for text in ("[x, -, y*z]", "[z*x, -, y]", "[-, z*y*x, -]", "[-, y, -] sum(x, z)", "[-, -, -]"):
        layout = shardsat.Layout.parse(text)
        placements = shardsat.to_placements(layout, mesh)
        read = paddle.answer({"placements": placements, "rank": 3})
        assert read == {**shardsat.to_dims_mapping(layout, mesh), "printed": placements}
        assert shardsat.from_placements(placements, mesh, rank=3) == layout
