"""The fewest devices, a run's days and dollars, and what would make room."""

import gc
import json
import shlex

import pytest

import shardsat
from shardsat import Hardware, InputError, Plan
from shardsat.planning.fewest import device_counts
from shardsat.planning.job.job import Job

JOB = ["llama3-8b", "--layers", "4", "--train", "--batch", "8", "--seq", "512"]
GRAPH = shardsat.load_model("llama3-8b", train=True, layers=4, batch=8, seq=512)
LASTING = 16 * sum(GRAPH.types[name].elements for name in GRAPH.parameters)


def test_counts_double_up_to_a_node_and_then_grow_by_nodes():
    counts = {name: list(device_counts(Hardware.load(name)))[:9] for name in ("h100", "gb200")}
    assert counts == {"h100": [1, 2, 4, 8, 16, 24, 32, 40, 48], "gb200": [1, 2, 4, 8, 16, 32, 64, 72, 144]}


@pytest.mark.parametrize(
    ("memory", "devices", "proof"),
    [(2 * LASTING, 1, None), (LASTING // 3, 4, "weights"), (LASTING // 2 + 2**20, 4, "bounds")],
)
def test_the_fewest_devices_fit_and_the_count_before_does_not(memory, devices, proof):
    job = {"train": True, "memory": memory, "gap": 0.2, "threads": 1, "pipeline": "none"}
    plan = Plan.from_json(shardsat.plan(GRAPH, devices="min", **job).to_json())
    assert plan.fits and plan.searched.devices == plan.mesh.devices == devices
    assert (plan.searched.too_few and plan.searched.too_few.proof) == proof
    if proof:
        assert shardsat.plan(GRAPH, devices=devices // 2, diagnose=False, **job).status == "infeasible"
        assert "does not fit on 2 devices" in shardsat.describe(plan).splitlines()[1]


def test_the_hosts_can_be_what_is_too_small():
    hardware = Hardware.from_json({"base": "h100", "devices_per_node": 2, "host_memory_bytes": LASTING // 2})
    plan = shardsat.plan(GRAPH, devices="min", train=True, offload="optimizer", hardware=hardware, gap=0.5)
    assert (plan.mesh.devices, plan.searched.too_few.proof) == (4, "host")


def test_a_count_that_was_not_decided_is_not_called_too_few(monkeypatch):
    search = shardsat.planning.planner._Question.on

    def undecided_on_one(question, where, *rest):
        plan = search(question, where, *rest)
        return plan if where > 1 else Plan(plan.graph, plan.mesh, plan.hardware, plan.options, "unknown", 0.0)

    monkeypatch.setattr(shardsat.planning.planner._Question, "on", undecided_on_one)
    plan = shardsat.plan(GRAPH, devices="min", train=True, gap=0.5)
    assert plan.mesh.devices == 2 and "on 1 device, but none is ruled out" in shardsat.describe(plan)


@pytest.mark.parametrize(("typed", "tokens"), [("15T", 15e12), ("300b", 3e11), ("1.5B", 15e8), ("2e9", 2e9), ("5", 5)])
def test_days_and_dollars(cli, typed, tokens):
    command = ["estimate", *JOB, "--recipe", "dp=4", "--tokens", typed, "--price", "$2.50"]
    file, steps = json.loads(cli(*command, "--json")[1]), -(-int(tokens) // (8 * 512))
    hours = steps * file["step_seconds"] / 3600
    wanted = {"steps": steps, "days": hours / 24, "device_hours": 4 * hours, "dollars": 10 * hours}
    assert file["budget"] == pytest.approx(wanted)
    assert f"take {steps:,} steps" in (line := cli(*command)[1].splitlines()[1]) and "$" in line


def test_a_budget_needs_tokens_and_dollars_need_a_price():
    plans = [shardsat.estimate(GRAPH, "dp=1", train=True, **each) for each in ({"price": 2}, {"tokens": "1M"})]
    assert (plans[0].budget, plans[1].budget.dollars) == (None, None)
    assert "$2.00 an hour" in shardsat.describe(plans[0])
    for options in ({"tokens": "15X"}, {"tokens": 0}, {"price": "2,50"}, {"price": -1}, {"price": "nan"}):
        with pytest.raises(InputError, match="like"):
            shardsat.estimate(GRAPH, "dp=1", train=True, **options)
    with pytest.raises(InputError, match="this one has none"):
        shardsat.estimate(shardsat.load_model("mlp"), "dp=1", train=True, tokens="1M")


@pytest.mark.parametrize(
    "command",
    [
        ["plan", "--devices", "1"],
        ["plan", "--devices", "1", "--target", "transformers"],
        ["estimate", "--recipe", "dp=1"],
    ],
)
def test_each_remedy_that_is_said_to_fit_does(cli, command):
    command = [*command, *JOB, "--memory", "12GiB", "--gap", "50%"]
    status, out, _ = cli(*command, "--json")
    remedies = {each["change"]: each for each in json.loads(out)["reason"]["remedies"]}
    assert status == 3 and {"--lora 16", "--lora 16 --base-dtype nf4", "--optimizer adam8bit"} <= remedies.keys()
    for change, remedy in remedies.items():
        assert remedy["changes_results"] == change.startswith(("--lora", "--optimizer", "--no-master"))
        assert remedy["fits"] == (remedy["peak_memory_bytes"] <= 12 * 2**30)
        assert not remedy["fits"] or cli(*command, *shlex.split(change))[0] == 0, change
    assert "changes the training's results" in "".join(cli(*command)[1:])


def test_a_sweep_over_counts_and_hardware(cli, tmp_path):
    flags = ["--devices", "1,2", "--hardware", "h100,B200", "--gap", "20%", "--workers", "1", "-o", tmp_path]
    status, out, _ = cli("sweep", *JOB, *flags, "--price", "h100=2.50, b200=40", "--tokens", "1B")
    found = shardsat.Sweep.load(tmp_path)
    assert [(each.hardware, each.devices) for each in found.leaders] == [
        ("h100", 1),
        ("h100", 2),
        ("b200", 1),
        ("b200", 2),
    ]
    for point, price in zip(found.leaders, (2.5, 2.5, 40, 40), strict=True):
        assert point.dollars == pytest.approx(point.days * 24 * point.devices * price)
    assert status == 0 and "x h100" in out.splitlines()[2] and (tmp_path / "costs.png").exists()
    assert found.best.step_seconds == min(each.step_seconds for each in found.leaders) and found.best.budget.dollars
    assert "with 4 searches from earlier runs" in cli("sweep", *JOB, *flags, "--price", "3")[2]
    assert "Price each once" in cli("sweep", *JOB, *flags, "--price", "h100=2.50")[2]


@pytest.mark.parametrize(("typed", "counts"), [("256,512", [256, 512]), ("1,024", [1024]), ("8 16, 1k", [8, 16, 1024])])
def test_lists_of_counts(typed, counts):
    assert shardsat.base.units.parse_counts(typed) == counts
    with pytest.raises(InputError, match="one count or two"):
        shardsat.base.units.parse_counts("16,384")


def test_a_finished_search_leaves_nothing_behind():
    def jobs():
        gc.collect()
        return sum(type(each) is Job for each in gc.get_objects())

    before = jobs()
    shardsat.plan(GRAPH, devices=4, train=True, gap=0.2, threads=1)
    assert jobs() == before
