"""Why there is no plan: conflicts are infeasible and minimal, and remedies are real."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsat
from shardsat.base.deadline import Deadline
from shardsat.encodings.direct import DirectEncoding
from tests.support.plans import plan_of, small_model
from tests.support.problems import problem_of, questions


@given(questions(3, ["2", "2x2"], most_pins=4), st.sampled_from([0.2, 0.6, 0.9, 0.99, None]))
def test_a_conflict_is_infeasible_and_feasible_without_any_one_member(question, share):
    graph, mesh, options = question
    pins = options.pop("pins")
    free = plan_of(graph, mesh, pins=pins, memory=None, **options | {"objective": "memory"}, gap=0)
    limit = max(1, int(share * (free.cost or 50))) if share else None
    plan = plan_of(graph, mesh, pins=pins, memory=limit, **options)
    if plan.status != "infeasible":
        assert plan.peak_memory_bytes <= (limit or plan.peak_memory_bytes)
        return

    def status(members, memory=limit):
        """By the other encoding."""
        kept = [each for each in members if not each.startswith("memory=")]
        asked = options | {"co_shard": plan.options.co_shard, "memory": memory if len(kept) < len(members) else None}
        return plan_of(graph, mesh, pins=kept, encoding="direct", diagnose=False, gap=1, **asked).status

    conflict = plan.reason.conflict
    assert plan.reason.minimal and status(conflict) == "infeasible"
    assert "infeasible" not in [status([each for each in conflict if each != member]) for member in conflict]
    if f"memory={limit}" in conflict:
        least, members = plan.reason.least_memory_bytes, [*plan.options.pins, "memory="]
        assert least == plan.reason.least_memory_bound
        assert status(members, least) != "infeasible" == status(members, least - 1)
        # Moves that send least can take other routes, with other temporaries.
        assert least == free.cost or options["objective"] == "bytes"


def test_cp_sats_core_leaves_out_an_unrelated_pin():
    graph = small_model("mlp", layers=1)
    pins = {"layers.0.up.weight": "[-, -]", "x": "[a, -, -]", "block.0.output": "[-, -, -] max(a)"}
    core = DirectEncoding(problem_of(graph, shardsat.Mesh(a=2), pins), Deadline(), loose=True).core()
    assert [pin.pattern for pin in core] == ["block.0.output"]


def test_a_glob_that_a_later_pin_overrides_is_judged_as_the_user_would_rerun_it():
    graph = small_model("mlp", layers=2)
    pins = ["*.weight=[-, -]", "layers.0.*=[a, -]", "x=[a, -, -]"]
    limit = plan_of(graph, "a=8", pins=pins[:2], objective="memory", gap=0).cost - 1
    assert plan_of(graph, "a=8", pins=pins[:2], memory=limit).reason.conflict == [pins[0], f"memory={limit}"]


def test_too_little_memory_exits_3_with_the_least_limit_and_what_helps(cli):
    job = [
        "plan",
        "llama3-8b",
        "--layers",
        8,
        "--seq",
        4096,
        "--train",
        "--mesh",
        "dp=4,tp=4",
        "--kernels",
        "eager",
        "--pin",
        "input_ids=[dp, -]",
    ]
    status, out, err = cli(*job, "--memory", "20GiB", "--json")
    reason = json.loads(out)["reason"]
    assert (status, reason["conflict"]) == (3, [f"memory={20 * 2**30}"])
    assert all(part in err for part in ("--recompute block", "--mesh dp=8,tp=4", "Largest at its peak"))
    assert cli(*job, "--memory", reason["least_memory_bytes"], "--gap", 0.5)[0] == 0
    fitting = [each["change"] for each in reason["remedies"] if each["fits"]]
    assert fitting and [cli(*job, "--memory", "20GiB", "--gap", 0.5, *each.split())[0] for each in fitting] == [
        0
    ] * len(fitting)


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_running_out_of_time_is_never_called_infeasible(seconds):
    graph = shardsat.load_model("llama3-8b", train=True, seq=4096)
    assert shardsat.plan(graph, "8x8", train=True, memory="16.9GiB", time_limit=seconds).status in (
        "unknown",
        "feasible",
    )
