"""Traffic beside compute, within windows."""

import json

import pytest

import shardsat
from shardsat import Notice

SHARDED = "dp=64,zero=3"


def estimated(recipe, batch=64, seq=2048, **options):
    graph = shardsat.load_model("llama3-8b", train=True, layers=4, batch=batch, seq=seq)
    return shardsat.estimate(graph, recipe, train=True, memory=None, cuda_graphs=True, **options)


def test_compute_never_hides_more_than_it_takes():
    serial, overlapped = (estimated(SHARDED, seq=128, overlap=each) for each in (0, "auto"))
    assert serial.communication_seconds > 3 * serial.compute_seconds
    assert 0.5 * serial.compute_seconds < overlapped.hidden_seconds <= 0.9 * overlapped.compute_seconds
    assert overlapped.step_seconds == pytest.approx(serial.step_seconds - overlapped.hidden_seconds)
    assert sum(each.seconds for each in overlapped.collectives) == pytest.approx(overlapped.communication_seconds)


def test_a_tenth_of_the_shorter_stream_still_shows():
    serial, overlapped = (estimated(SHARDED, seq=8192, overlap=each) for each in (0, "auto"))
    assert overlapped.communication_seconds == pytest.approx(serial.communication_seconds / 10, rel=0.03)


def test_traffic_that_runs_once_a_step_hides_in_one_microbatch_only():
    one, eight = (estimated(f"dp=64,zero=1,micro_batch={size}", batch=512, seq=512) for size in (8, 1))
    assert one.bytes_sent == pytest.approx(eight.bytes_sent, rel=1e-6)
    assert eight.hidden_seconds < eight.compute_seconds / 8 < one.hidden_seconds


def test_what_is_fetched_early_is_held_longer():
    serial, overlapped = (estimated(SHARDED, seq=128, overlap=each) for each in (0, "auto"))
    assert overlapped.peak_memory_bytes > serial.peak_memory_bytes


def test_a_dumped_network_is_a_relaxation_and_says_so(tmp_path):
    graph, job = (
        shardsat.load_model("mlp", batch=8, seq=16),
        {"train": True, "memory": None, "gap": 0, "cuda_graphs": True},
    )
    pins = {"x": "[dp, -, -]", "*.weight": "[dp, -]", "*.wide": "[dp, -, -]"}
    with pytest.warns(Notice, match="is a relaxation"):
        plan = shardsat.plan(graph, "dp=8", pins=pins, dump_network=tmp_path / "dump.json", **job)
    assert "usage_limit" not in json.loads((tmp_path / "dump.json").read_text())["problem"]
    assert plan.compute_seconds / 2 < shardsat.solve(tmp_path / "dump.json").cost / 1e9 < plan.cost
