"""Other solvers agree with our optimum, and torch's and ONNX's own cases with our kernels."""

import re

import pytest

import shardsat
from tests.support.scripts import rows, run_script


def test_every_peer_finds_our_optimum_under_a_limit_that_binds():
    _, *table = rows("race.py")
    assert [row[4] for row in table] == ["search", "plan", "HiGHS", "CP-SAT", "toulbar2"]
    ours, *theirs = (float(row[6]) for row in table)
    assert theirs == pytest.approx([ours] * 4, rel=0.003)
    graph = shardsat.load_model("mlp", train=True, seq=512)
    assert shardsat.plan(graph, "2x2", train=True, costs="peak", co_shard=True).cost * 1e3 < ours / 1.01


def test_a_sample_of_torchs_own_cases_agrees():
    ops = "pow remainder linalg.norm std sinc xlogy index_fill prod cumprod masked_scatter mm unfold scatter"
    functions = "softplus elu selu mish relu6 hardswish logsigmoid normalize max_unpool1d embedding_bag conv3d"
    names = [*ops.split(), *(f"nn.functional.{each}" for each in [*functions.split(), "pad.replicate_negative"])]
    assert int(re.search(r"(\d+) right", run_script("opinfo.py", *names).stdout)[1]) > 65


def test_onnxs_own_cases_agree():
    assert int(re.search(r"(\d+) right", run_script("onnx_cases.py").stdout)[1]) > 1600
