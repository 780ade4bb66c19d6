"""Meshes, layouts and sizes as people type them."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsat import InputError, Layout, Mesh
from shardsat.base.units import parse_bytes
from shardsat.report.folding import fold
from shardsat.rules.ops.einsum import parse_equation
from shardsat.sharding.layout import REDUCTIONS
from tests.oracles import costs


def test_every_way_to_write_a_mesh():
    assert Mesh("dp=8,tp=4") == Mesh(" dp = 8 , tp = 4 ") == Mesh(dp=8, tp=4) == Mesh({"dp": 8, "tp": 4})
    assert Mesh("8x4") == Mesh([8, 4]) == Mesh(m0=8, m1=4)
    assert Mesh("dp=8,tp=4") != Mesh("tp=4,dp=8")


@pytest.mark.parametrize("text", ["", "dp=0", "dp=-2", "dp=2,dp=2", "dp", "8x", "2=2", "a*b=2", "x".join("2" * 9)])
def test_bad_meshes(text):
    with pytest.raises(InputError, match="mesh"):
        Mesh(text)


def test_layouts_round_trip():
    for layout in costs.layouts((12, 2), Mesh(a=2, b=3, c=2), True, REDUCTIONS):
        assert Layout.parse(str(layout)) == Layout.parse(layout.to_json()) == layout


def test_the_forms_of_a_layout():
    assert Layout.parse("[dp, -] sum(tp)").to_json() == {"dims": [["dp"], []], "partial": {"tp": "sum"}}
    assert Layout.parse("[ dp * tp,- ]").dims == (("dp", "tp"), ())
    assert Layout.parse("[] sum(b) sum(a)") == Layout.parse("[] SUM(a*b)") == Layout((), ("a", "b"))


@pytest.mark.parametrize(
    "text", ["dp, -", "[dp,, -]", "[dp, dp]", "[dp] sum(dp)", "[-] sum(a) max(b)", "[-] add(a)", "[-] sum()"]
)
def test_bad_layouts(text):
    with pytest.raises(InputError):
        Layout.parse(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40GiB", 40 * 2**30),
        ("40 gib", 40 * 2**30),
        ("40GB", 40 * 10**9),
        ("1.5 KiB", 1536),
        ("4e10", 4 * 10**10),
        ("17", 17),
    ],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@settings(max_examples=settings.default.max_examples * 5)
@given(st.text("ab01[](),*-=x. >eGiB\u0663"))
def test_parsers_raise_only_input_errors(text):
    for parse in (Mesh, Layout.parse, parse_bytes, lambda equation: parse_equation(equation, [2])):
        with contextlib.suppress(InputError):
            assert parse(text) is not None


def test_equal_layers_fold():
    named = [(f"layers.{index}.fc1.w", index in (2, 5, 6)) for index in range(8)] + [
        ("head", False),
        ("w1", 0),
        ("w2", 0),
    ]
    assert fold(named) == [
        ("layers.{0-1,3-4,7}.fc1.w", False, 5),
        ("layers.{2,5-6}.fc1.w", True, 3),
        ("head", False, 1),
        ("w1-2", 0, 2),
    ]
