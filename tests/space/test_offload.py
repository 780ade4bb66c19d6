"""Offloading: its memory and time worked out by hand, its limits, and the search's choice."""

import itertools
from dataclasses import replace

import pytest

import shardsat
from shardsat import Hardware, InputError, Plan
from shardsat.space.options import OFFLOADED
from tests.support.plans import plan_of, small_model
from tests.support.problems import TOY

H100 = Hardware.load("h100")
LAYERS, TOKENS, WEIGHTS = 8, 2 * 512, 8 * 2 * 4096 * 16384


def estimate(recipe="dp=1", batch=2, **options):
    graph = shardsat.load_model("mlp", train=True, batch=batch, seq=512, layers=LAYERS)
    return shardsat.estimate(graph, recipe, train=True, **{"overlap": 0, "cuda_graphs": True} | options)


@pytest.mark.parametrize(
    ("kinds", "on_host", "sent", "touched"),
    [
        ("optimizer", 14 * WEIGHTS, 4 * WEIGHTS, 28 * WEIGHTS),
        # The first weight's input needs no gradient, so the backward pass does not read it.
        ("parameters", 2 * WEIGHTS, 8 * WEIGHTS - WEIGHTS // LAYERS, 0),
        # Each layer but the last saves a wide tensor twice, and each but the first its input too.
        ("activations", (saved := 2 * TOKENS * (7 * 2 * 16384 + 6 * 4096)), 2 * saved, 0),
    ],
)
def test_what_the_host_holds_and_how_long_that_takes(kinds, on_host, sent, touched):
    plan, plain = estimate(offload=kinds), estimate()
    assert (plan.host_memory_bytes, plain.host_memory_bytes) == (on_host, 0)
    extra = sent / H100.host_bandwidth + touched / H100.host_memory_bandwidth
    assert plan.step_seconds - plain.step_seconds == pytest.approx(extra, rel=1e-5) == plan.offload_seconds
    # What is on its way counts on the device too: two layers' worth, and no more than three.
    assert on_host * (1 - 3 / LAYERS) < plain.peak_memory_bytes - plan.peak_memory_bytes < on_host


def test_transfers_hide_behind_compute_but_never_more_than_it_takes():
    plain = estimate(overlap="auto")
    for link in (1e9, 1e12):
        plan = estimate(overlap="auto", offload="activations", hardware=replace(H100, host_bandwidth=link))
        transfers = 2 * plan.host_memory_bytes / link
        assert 0 < plan.hidden_seconds <= min(0.9 * transfers + 1e-6, plain.compute_seconds)
        assert plan.step_seconds == pytest.approx(plain.step_seconds + transfers - plan.hidden_seconds, rel=1e-5)


def test_the_host_holds_every_microbatch_that_is_in_flight():
    few, many = (estimate("pp=2,micro_batch=2", batch, offload="activations") for batch in (2, 8))
    assert many.host_memory_bytes == 2 * few.host_memory_bytes


def test_devices_share_their_hosts_memory():
    hardware = replace(H100, host_memory_bytes=14 * WEIGHTS)
    whole, sharded = (estimate(f"dp=2,zero={zero}", offload="optimizer", hardware=hardware) for zero in (0, 3))
    assert (estimate(offload="optimizer", hardware=hardware).fits, whole.fits, sharded.fits) == (True, False, True)
    assert "on the host" in shardsat.describe(whole).split("It does not fit")[1].splitlines()[0]
    assert not shardsat.verify(whole).passed


@pytest.mark.parametrize("where", [{"mesh": "dp=2"}, {"mesh": "pp=2,dp=2"}, {"devices": 2}], ids=str)
def test_the_search_keeps_to_the_hosts_limit(where):
    def plan(host_bytes):
        hardware = replace(TOY, host_memory_bytes=host_bytes, host_bandwidth=1e15, host_memory_bandwidth=1e15)
        job = {"train": True, "offload": "optimizer", "gap": 0, "diagnose": False}
        return plan_of(small_model("mlp"), hardware=hardware, **where, **job)

    free = plan(2**30)
    sharers, weights = min(free.mesh.devices, TOY.host_size), 2 * 2 * 8 * 16
    least = 12 * weights // free.mesh.devices * sharers
    tight = plan(least)
    assert tight.status == "optimal" and tight.cost >= free.cost and tight.host_memory_bytes * sharers == least
    assert plan(least - sharers).status == "infeasible"


@pytest.mark.parametrize(
    ("where", "share"), [({"mesh": "dp=2"}, 1), ({"mesh": "dp=2"}, 0.55), ({"devices": 1}, 0.4)], ids=str
)
def test_auto_is_the_best_of_all_kinds(where, share):
    graph, job = small_model("mlp", layers=4), where | {"train": True, "gap": 0, "diagnose": False, "pipeline": "none"}
    job["memory"] = int(share * plan_of(graph, **job).peak_memory_bytes)
    kinds = [each for count in range(4) for each in itertools.combinations(OFFLOADED, count)]
    costs = [plan_of(graph, offload=each, **job).cost for each in kinds]
    plan = plan_of(graph, offload="auto", **job)
    assert (plan.status, plan.cost) == ("optimal", min(filter(None, costs)))
    assert bool(plan.options.offload) == (costs[0] != plan.cost)
    assert shardsat.verify(Plan.from_json(plan.to_json())).passed


@pytest.mark.parametrize("typed", ["optimizer,parameters", "params+Optimizer", "optimizer, weights", OFFLOADED[:2]])
def test_kinds_as_people_type_them(typed):
    assert estimate(offload=typed).options.offload == ("optimizer", "parameters")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "auto"}, "--offload cannot be auto"),
        ({"offload": "none,optimizer"}, "unknown kind to offload 'none'"),
        ({"offload": "optimizer", "objective": "memory"}, "needs --objective time"),
        ({"offload": "optimizer", "target": "deepspeed"}, "no zero=0 with --offload optimizer"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        estimate(**options)
