"""The imports that are kept on disk."""

import importlib.metadata
import json
import subprocess
import sys
import warnings
from unittest import mock

import pytest

import shardsat
from shardsat import Notice
from shardsat.frontends import cache
from shardsat.frontends.sizes import Sizes
from tests.support.tiny_models import TINY


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDSAT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "shardsat" / "imports"


def is_imported(config="a", seq=8, rules=None):
    make = mock.Mock(return_value=shardsat.load_model("mlp", layers=1))
    graph = cache.cached({"model_type": config}, Sizes.checked(2, seq, None, None, True), rules or {}, make)
    assert graph.to_json() == make.return_value.to_json()
    return make.called


def test_a_second_run_has_the_same_graph_and_notes_and_never_loads_torch(tmp_path):
    config = {"model_type": "llama", "num_nextn_predict_layers": 1, **TINY["llama"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(Notice, match="num_nextn_predict_layers is 1.*not in the plan") as notes:
        graph = shardsat.load_model(tmp_path, train=True, layers=1)
    program = (
        "import json, sys, shardsat; graph = shardsat.load_model(sys.argv[1], train=True, layers=1); "
        "print(json.dumps([graph.to_json(), list(graph.types), 'torch' in sys.modules]))"
    )
    second = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert json.loads(second.stdout) == [graph.to_json(), list(graph.types), False]
    assert str(notes[0].message) in second.stderr


def test_all_that_decides_the_graph_is_in_the_key(monkeypatch):
    assert (is_imported(), is_imported()) == (True, False)
    assert is_imported(config="b") and is_imported(seq=16) and is_imported(rules={"f": "a -> a"})
    with mock.patch.object(importlib.metadata, "version", return_value="99"):
        assert is_imported()
    with mock.patch.object(cache.Path, "read_bytes", return_value=b"another release"):
        assert is_imported()
    assert not is_imported()
    monkeypatch.setenv("SHARDSAT_CACHE", "off")
    assert is_imported()


def test_a_damaged_or_unwritable_cache_is_a_miss(folder, monkeypatch):
    is_imported()
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:40], whole[:-6] + bytes(6), whole[:30] + bytes(9) + whole[39:]):
        entry.write_bytes(damaged)
        assert (is_imported(), is_imported()) == (True, False)
    monkeypatch.setenv("SHARDSAT_CACHE", str(entry))  # Permissions would not stop root, but a file in the way does.
    with warnings.catch_warnings(action="error"):
        assert is_imported() and is_imported()


def test_the_cache_does_not_grow_without_end(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    assert all(map(is_imported, "abc")) and len(list(folder.iterdir())) == 2
