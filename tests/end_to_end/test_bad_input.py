"""Input as people write it, input past the limits, and fuzzing: only InputError may come out."""

import contextlib
import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsat
from shardsat import Graph, InputError, Layout, Mesh, Plan
from shardsat.base.units import parse_bytes
from shardsat.graph.file import attrs_to_json
from tests.support.op_cases import CASES, program_of

pytestmark = pytest.mark.filterwarnings("ignore::shardsat.Notice")
DATA = Path(__file__).parents[1] / "data"
MLP = json.loads((DATA / "mlp.json").read_text())
STORED_PLAN = json.loads((DATA / "plan-format-1.json").read_text())
MANY = settings(max_examples=settings.default.max_examples * 10)

odd_values = st.sampled_from(
    [2**70, -(2**70), 1.5, 1e308, "", "x", "ij->i", "f32", "[dp, -]", "inf", "\ud800", "a -> a"]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 5) | odd_values,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shape", "axis", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def texts(*pieces):
    """Mostly of the grammar's own pieces, so that the parser gets past its first line."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=1), max_size=14).map("".join) | st.text(max_size=20)


def damaged(data, value, random):
    """With one value, at a random place, replaced or removed."""
    data = parent = copy.deepcopy(data)
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or not parent[key] or random.random() < 0.1:
            break
        parent = parent[key]
    if random.random() < 0.15:
        del parent[key]
    else:
        parent[key] = value
    return data


@MANY
@given(texts("[", "]", "-", ", ", "dp", "tp", "*", " sum(", "max(", ")"))
def test_a_layout_that_is_read_prints_as_itself(text):
    with contextlib.suppress(InputError):
        layout = Layout.parse(text)
        assert Layout.parse(str(layout)) == layout


@MANY
@given(texts("dp", "tp", "=", ",", "x", "8", "0", "-", " ", "9" * 19, "²", "٣"))
def test_a_mesh_that_is_read_prints_as_itself(text):
    with contextlib.suppress(InputError):
        mesh = Mesh(text)
        assert Mesh(str(mesh)) == mesh


@MANY
@given(texts("40", ".", "e", "9", "-", " ", "G", "i", "B", "_", "٣"))
def test_a_size_that_is_read_is_a_whole_number(text):
    with contextlib.suppress(InputError):
        assert 1 <= parse_bytes(text) <= 2**62


small_shapes = st.lists(st.lists(st.sampled_from([1, 2, 4]), max_size=3), min_size=1, max_size=3)


@MANY
@given(texts("i", "j", "k", ",", "->", "...", " ", "."), small_shapes)
def test_an_einsum_that_is_read_has_strategies(equation, shapes):
    with contextlib.suppress(InputError):
        assert shardsat.strategies("einsum", shapes, "2", equation=equation)


terms = st.lists(st.sampled_from(["a", "b", "c", "1", "...", "(a b)", "(c a)", "(a a)"]), max_size=3).map(" ".join)
clauses = texts("; whole a", "; reduce max", "; linear 0", "; size a=2", "; size c=", "+1", "4", " b")


@MANY
@given(st.data(), small_shapes, st.just("") | clauses)
def test_a_rule_that_is_read_can_be_planned_and_trained(data, shapes, ending):
    rule = (
        f"{', '.join(data.draw(terms) for _ in shapes)} -> {data.draw(terms | texts('a', '(', ')', ',', ' '))}{ending}"
    )
    graph = Graph()
    with contextlib.suppress(InputError):
        graph.output(graph.op("own", *(graph.parameter(f"w{at}", shape) for at, shape in enumerate(shapes)), rule=rule))
        assert shardsat.verify(shardsat.plan(graph, "2", train=True, threads=1)).passed


@MANY
@given(st.one_of(CASES.values()), json_values, st.randoms(use_true_random=True))
def test_a_damaged_graph_is_planned_or_refused(case, value, random):
    graph = case.build()[0]
    data = graph.to_json()
    if random.random() < 0.3:  # The ops that gradients are made of can be written in a file too.
        node = random.choice(program_of(graph).steps).node
        inputs = {
            f"t{at}": {"shape": list(each.shape), "dtype": each.dtype}
            for at, each in enumerate(node.signature.operands)
        }
        outputs = [f"y{at}" for at in range(len(node.outputs))]
        op = {"op": node.op, "inputs": list(inputs), "outputs": outputs, "attrs": attrs_to_json(node.attrs)}
        data = {"inputs": inputs, "ops": [op], "outputs": outputs}
    with contextlib.suppress(InputError):
        plan = shardsat.plan(
            Graph.from_json(damaged(data, value, random)), "2", train=random.random() < 0.5, memory=None
        )
        assert plan.gap <= 0.001 and json.dumps(plan.to_json())


@MANY
@given(json_values, st.randoms(use_true_random=True))
def test_a_damaged_plan_is_used_or_refused(value, random):
    uses = [
        shardsat.describe,
        lambda plan: str(shardsat.verify(plan)),
        lambda plan: shardsat.export(plan, "dtensor", "python"),
        lambda plan: shardsat.describe_explanation(shardsat.explain(plan, "w2")),
        lambda plan: shardsat.describe_difference(shardsat.diff(plan, Plan.from_json(STORED_PLAN))),
        lambda plan: shardsat.html_report(plan, baselines=False),
    ]
    with contextlib.suppress(InputError):
        assert random.choice(uses)(Plan.from_json(damaged(STORED_PLAN, value, random))).encode()


def test_flags_with_spaces_and_other_units_give_the_clean_result(cli):
    def options(*flags):
        status, out, _ = cli("plan", "mlp", "--train", "--json", *flags)
        plan = json.loads(out)
        return status, plan["options"], plan["mesh"], plan["cost"]

    clean = ["dp=2,tp=4", "42949672960", "0.005", "120", "0.5", "16", "bf16", "x=[dp, -, -]"]
    loose = [" dp = 2, tp = 4 ", "40 Gi", "0.5 %", "2 min", "50%", "16.0", "torch.BFloat16", " x = [ dp,-,- ] "]
    names = ["--mesh", "--memory", "--gap", "--time-limit", "--overlap", "--batch", "--dtype", "--pin"]
    first, second = (
        options(*(word for pair in zip(names, each, strict=True) for word in pair)) for each in (clean, loose)
    )
    assert first == second and first[0] == 0
    for flag, value in (("--gap", "1,5"), ("--time-limit", "soon"), ("--batch", "1.5"), ("--memory", "1,5GiB")):
        status, _, err = cli("plan", "mlp", "--mesh", "2", flag, value)
        assert (status, "Write it like" in err) == (2, True)


def one_op(op, count=1, shape=(2,), **attrs):
    return {
        "inputs": {"x": {"shape": shape}},
        "ops": [{"op": op, "inputs": ["x"] * count, "outputs": ["y"], "attrs": attrs}],
        "outputs": ["y"],
    }


PAST_THE_LIMITS = {
    "32 deep": lambda: MLP | {"returns": json.loads("[" * 40 + "]" * 40)},
    "at most 16": lambda: one_op("relu", shape=[1] * 17),
    "elements allowed": lambda: one_op("tile", repeat_times=[2**30, 2**30]),
    "at most 250000": lambda: MLP | {"ops": [{}] * 250_001},
    "1 to 4096 inputs": lambda: one_op("concat", 10**5),
    "may have 32": lambda: one_op("einsum", 1000, equation=",".join("i" * 1000)),
    "Keep it to 4096": lambda: one_op("transpose", perm=[0] * 10**6),
    "at most 1000": lambda: {"inputs": {"x" * 10**6: {"shape": []}}, "outputs": []},
    "can be priced": lambda: one_op("matmul", 2, shape=(2**23, 2**23)),
}
UNDER_A_CAP = """
import resource, sys
import shardsat
shardsat.plan(shardsat.load_model("mlp"), "2", threads=1)
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
slow = shardsat.Hardware("slow", 1e6, 2**60, 1e6, 1, 1e6, 0, 1e6, 0)
for path in sys.argv[1:]:
    try:
        print(shardsat.plan(shardsat.load_model(path), "2", hardware=slow, threads=1))
    except shardsat.InputError as error:
        print(str(error)[-300:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    for index, make in enumerate(PAST_THE_LIMITS.values()):
        (tmp_path / f"{index}.json").write_text(json.dumps(make()))
    (tmp_path / "deep.json").write_text("[" * 10**6)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**33)
    paths = [*(f"{index}.json" for index in range(len(PAST_THE_LIMITS))), "deep.json", "huge.json", "/dev/zero"]
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], cwd=tmp_path, capture_output=True, text=True)
    expected = [*PAST_THE_LIMITS, "32 deep", "over 128 MiB", "over 128 MiB"]
    assert [part for part, line in zip(expected, done.stdout.splitlines(), strict=True) if part not in line] == []
    with pytest.raises(InputError, match=re.escape("Give 1 to 8")):
        Mesh([2] * 9)
