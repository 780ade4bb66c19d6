"""A trace whose repeated calls are copies, against one in which torch traces every call."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from torch.fx.experimental import proxy_tensor

import shardsat
from shardsat.frontends.pytorch.repeats import Repeats
from tests.support.tiny_models import TINY


def traced(load):
    """The graph's file, and how many calls torch traced for it."""
    with (
        mock.patch.object(proxy_tensor, "proxy_call", wraps=proxy_tensor.proxy_call) as calls,
        mock.patch.object(torch.export, "export", wraps=torch.export.export) as exports,
    ):
        graph = load()
    assert exports.call_count == 1
    return graph.to_json(), calls.call_count


def numbered(file):
    """Its ops, with their results named by their order."""
    numbers = {name: number for number, name in enumerate(name for op in file["ops"] for name in op["outputs"])}
    return [(op["op"], op["attrs"], [numbers.get(name, name) for name in op["inputs"]]) for op in file["ops"]]


def assert_as_in_a_full_trace(load, seen=dict):
    quick, few = traced(load)
    with mock.patch.object(Repeats, "inside", lambda *_: contextlib.nullcontext()):
        full, many = traced(load)
    assert seen(quick) == seen(full) and few < many


def loader(folder, kind, settings, **sizes):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **TINY[kind], **settings}))
    return lambda: shardsat.load_model(folder, train=True, batch=2, seq=6, **sizes)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", {"num_hidden_layers": 3}),
        ("deepseek_v3", {"num_hidden_layers": 3}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*MM-"}),
        ("gpt2", {"n_layer": 3, "scale_attn_by_inverse_layer_idx": True, "attn_pdrop": 0.1, "resid_pdrop": 0.1}),
    ],
)
def test_kinds_in_a_period_or_in_no_pattern_and_constants_of_each_layer(kind, settings, tmp_path):
    assert_as_in_a_full_trace(loader(tmp_path, kind, settings))


def test_more_layers_of_a_kind_cost_torch_nothing(tmp_path):
    few, many = (traced(loader(tmp_path, "llama", {}, layers=layers))[1] for layers in (2, 6))
    assert few == many


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return -grad


class Awkward(torch.nn.Linear):
    def forward(self, x, number, shared):
        hidden = super().forward(x).to(x.dtype) * torch.tensor([1.0, 2.0, 3.0, number])
        hidden += shared.get("earlier", x) * (1, 1.0, True, -0.0, 0.0)[number]
        shared["earlier"] = hidden.t().contiguous().t() if number % 2 else hidden
        filled = torch.zeros_like(x)
        left, right = filled[:, :2], filled[:, 1:]
        left.copy_(hidden[:, 2:])  # From here on `right` needs a gradient, or its reversal would be lost.
        with torch.no_grad():
            size = (x * x).sum()
        return x * (x if number < 3 else hidden) / size + Reversed.apply(right).sum(1, keepdim=True)


class Stack(torch.nn.ModuleList):
    def forward(self, x):
        shared = {}
        for number, layer in enumerate(self):
            x = layer(x, number, shared)
        return x


def test_state_between_layers_and_writes_through_views():
    model = Stack(Awkward(4, 4).requires_grad_(number != 2) for number in range(5))
    # Torch takes a stale view again, to no end, and that uses up a name.
    assert_as_in_a_full_trace(lambda: shardsat.from_torch(model, [torch.ones(3, 4)]), numbered)


def test_a_short_cut_that_fails_costs_only_time():
    model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), torch.ones(3, 4)
    with mock.patch.object(Repeats, "_copy", side_effect=AttributeError) as copy:
        slow = shardsat.from_torch(model, [x])
    assert not torch.overrides._get_current_function_mode_stack() and "_call_impl" not in vars(model)
    assert copy.called and slow.to_json() == shardsat.from_torch(model, [x]).to_json()
