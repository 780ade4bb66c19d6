"""Flags as people type them."""

import json

import pytest

import shardsat
from shardsat import Hardware, InputError, Layout, Mesh, Recipe
from shardsat.base.units import parse_count


def test_everyday_spellings_give_the_clean_job(cli):
    def job(*flags):
        status, out, err = cli("plan", "mlp", "--train", "--json", "--threads", "1", *flags)
        assert status == 0, err
        return {key: json.loads(out)[key] for key in ("graph", "mesh", "hardware", "options", "cost")}

    typed = ["--seq", "4k", "--batch", "1,024", "--memory", "800G", "--hardware", "H100-SXM", "--mesh", "dp=4 tp=2"]
    clean = ["--seq", "4096", "--batch", "1024", "--memory", "800GB", "--hardware", "h100", "--mesh", "dp=4,tp=2"]
    typed += ["--optimizer", "AdamW", "--time-limit", "none", "--pin", "x=[dp, None, None]"]
    assert job(*typed) == job(*clean, "--time-limit", "inf", "--pin", "x=[dp, -, -]")


@pytest.mark.parametrize(
    ("read", "clean", "spellings"),
    [
        (parse_count, "16384", ["16k", "16 K", "16,384", "16 384", "16_384", "16384.0", "1.6384e4"]),
        (Mesh, "dp=8,tp=4", ["dp=8 tp=4", "dp = 8; tp = 4", "dp:8, tp:4,", "{'dp': 8, 'tp': 4}"]),
        (Mesh, "8x4", ["(8, 4)", "[8,4]", "8*4", "8 X 4"]),
        (
            Layout.parse,
            "[dp*tp, -]",
            ["P(('dp', 'tp'), None)", 'jax.sharding.PartitionSpec(("dp","tp"), ())', "[(dp, tp), None]"],
        ),
        (Layout.parse, "[dp]", ["P('dp',)", "('dp',)", "['dp']"]),
        (Layout.parse, "[]", ["P()"]),
        (Hardware.load, "h100", ["H100-SXM", "NVIDIA H100 80GB HBM3", "h100_sxm5", "DGX H100"]),
        (Hardware.load, "a100", ["A100-SXM", "NVIDIA A100-SXM4-80GB", "a100-80", "a100_80gb"]),
        (Hardware.load, "a100-40", ["A100-SXM4-40GB", "A100 40 GB", "a100_40"]),
        (Hardware.load, "tpu-v5e", ["tpu_v5e", "TPU v5e", "v5litepod", "TPU v5 lite", "tpuv5e"]),
        (Hardware.load, "rtx-4090", ["NVIDIA GeForce RTX 4090"]),
        (Hardware.load, "mi300x", ["AMD Instinct MI300X"]),
        (Hardware.load, "gb200", ["GB200 NVL72"]),
        (
            Recipe,
            "dp=8,tp=4,zero=3,sp",
            ["DP=8 TP=4 ZeRO-3 SP", "dp8; tp4; zero3; sequence-parallel", "dp8+mp4+zero_stage=3+sp"],
        ),
        (
            Recipe,
            "tp=2,pp=2,interleave=2,micro_batch=1",
            ["tensor_model_parallel_size=2, pp=2, vpp=2, micro-batch-size=1"],
        ),
    ],
)
def test_spellings(read, clean, spellings):
    assert [read(each) for each in spellings] == [read(clean)] * len(spellings)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (parse_count, "1.000", "ambiguous.*Write 1000 or 1"),
        (parse_count, "1,5", "cannot read"),
        (Hardware.load, "H100 PCIe", "differs from the presets"),
        (Hardware.load, "A100 20GB", "differs from the presets"),
    ],
)
def test_what_is_ambiguous_names_its_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_config_with_no_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 64, "vocab_size": 100}')
    with pytest.raises(InputError, match="no 'model_type'"):
        shardsat.load_model(tmp_path)
