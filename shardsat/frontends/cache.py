"""The graphs of configs that were imported before, in the user's cache folder."""

import contextlib
import dataclasses
import gzip
import hashlib
import importlib.metadata
import json
import os
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from shardsat.base.errors import InputError, Notice
from shardsat.base.files import read_bytes, write_whole
from shardsat.frontends.sizes import Sizes
from shardsat.graph.graph import Graph

MAX_ENTRIES = 200
_SUFFIX = ".graph.gz"
_LIBRARIES = ("torch", "transformers", "numpy")
_ROOMS = ("base", "sharding", "rules", "graph", "frontends")
"""Those whose code decides what a graph comes out as."""


class _Entry(msgspec.Struct):
    graph: dict[str, Any]
    notes: list[str]


def cached(config: Mapping[str, Any], sizes: Sizes, rules: Mapping[str, str], make: Callable[[], Graph]) -> Graph:
    """What `make` returns, with its notes. Whatever is wrong with the cache, the result is only that `make` runs."""
    try:
        path = _path(config, sizes, rules)
    except (OSError, RuntimeError, ImportError):  # There is no home folder, or a library's version is unknown.
        path = None
    if path is None:
        return make()
    if (graph := _read(path)) is not None:
        return graph
    seen: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", Notice)
            graph = make()
    finally:
        for each in seen:
            warnings.warn(each.message, stacklevel=2)
    _write(path, _Entry(graph.to_json(), [str(each.message) for each in seen if each.category is Notice]))
    return graph.in_file_order()


def _path(config: Mapping[str, Any], sizes: Sizes, rules: Mapping[str, str]) -> Path | None:
    if (chosen := os.environ.get("SHARDSAT_CACHE", "")) == "off":
        return None
    folder = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardsat"))
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    key = hashlib.sha256(json.dumps([config, dataclasses.astuple(sizes), list(rules.items()), versions]).encode())
    for room in _ROOMS:
        for source in sorted((Path(__file__).parents[1] / room).rglob("*.py")):
            key.update(source.read_bytes())
    return folder / "imports" / f"{key.hexdigest()[:32]}{_SUFFIX}"


def _read(path: Path) -> Graph | None:
    try:  # The checksum of gzip tells of any damage.
        entry = msgspec.json.decode(gzip.decompress(read_bytes(path)), type=_Entry)
        graph = Graph.from_json(entry.graph)
    except (InputError, OSError, EOFError, zlib.error, msgspec.DecodeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    for note in entry.notes:
        warnings.warn(note, Notice, stacklevel=3)
    return graph


def _write(path: Path, entry: _Entry) -> None:
    """Those that were used longest ago make room."""
    with contextlib.suppress(InputError, OSError, UnicodeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, [gzip.compress(msgspec.json.encode(entry), 1)])
        for old in sorted(path.parent.glob(f"*{_SUFFIX}"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            old.unlink()
