"""An option is declared once, and `plan`, the command line, the file and the manual all follow."""

import inspect
import json
from pathlib import Path

import pytest

import shardsat
from shardsat import InputError, Plan
from shardsat.space.options import DECLARED, DEFAULTS, KEYWORDS

ROOT = Path(__file__).parents[2]
STORED = json.loads((ROOT / "tests" / "data" / "plan-format-1.json").read_text())


def test_plan_takes_every_option_with_its_declared_default():
    parameters = inspect.signature(shardsat.plan).parameters
    assert {name: parameters[name].default for name in KEYWORDS} == {name: DEFAULTS[name] for name in KEYWORDS}


def test_every_option_has_its_flag_and_its_row_in_the_manual(cli):
    shown, manual = cli("plan", "--help")[1], (ROOT / "docs" / "usage.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in KEYWORDS]
    assert [flag for flag in flags if f"{flag} " not in shown or f"`{flag}" not in manual] == []


def test_flags_reach_the_file(cli):
    flags = "--train --microbatches 2 --overlap 50% --time-limit 2min --without beam --without SWAPS --seed 3"
    status, out, _ = cli("plan", "mlp", "--mesh", "2", "--json", *flags.split())
    stored = json.loads(out)["options"]
    wanted = {"train": True, "microbatches": 2, "overlap": 0.5, "time_limit": 120, "without": ["beam", "swaps"]}
    assert (status, list(stored)) == (0, list(DECLARED))
    assert {name: stored[name] for name in wanted} == wanted


@pytest.mark.parametrize("name", DECLARED)
def test_a_file_of_format_1_may_lack_the_later_options_and_one_of_today_may_lack_none(name):
    today = Plan.from_json(STORED).to_json()
    del today["options"][name]
    with pytest.raises(InputError, match=f"options: .*missing required field '{name}'"):
        Plan.from_json(today)
    data = STORED | {"options": {key: value for key, value in STORED["options"].items() if key != name}}
    if name not in STORED["options"]:
        of_format_1 = DEFAULTS | {"costs": "peak", "overlap": 0, "kernels": "eager", "experts": "gather"}
        of_format_1 |= {"recompute": "none", "microbatches": 1, "interleave": 1, "pad": False}
        of_format_1 |= {"loss": "plain", "software": "shardsat", "schedule": "1f1b", "dispatcher": "all-to-all"}
        of_format_1 |= {"tp_overlap": False, "ep_overlap": False, "ring_attention": False}
        of_format_1 |= {"master_weights": True, "lora_targets": ("all-linear",), "offload": ()}
        assert getattr(Plan.from_json(data).options, name) == of_format_1[name]


@pytest.mark.parametrize("option", [{"recompute": "block"}, {"microbatches": 2}, {"reduce_dtype": "f32"}], ids=str)
def test_a_training_option_is_refused_in_a_forward_pass(option):
    with pytest.raises(InputError, match="is for training"):
        shardsat.plan(shardsat.load_model("mlp"), "2", **option)
