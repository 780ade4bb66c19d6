"""`.pt2` files. Only the graph and the raw constants are read: no weight is loaded and nothing is unpickled."""

import json
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize

from shardsat.base.errors import InputError, Notice
from shardsat.base.extras import in_brief
from shardsat.frontends.lowering import MAX_CONSTANT_ELEMENTS
from shardsat.frontends.pytorch.program import Captured, import_program
from shardsat.frontends.quiet import quiet
from shardsat.graph.graph import Graph


def import_archive(path: Path, rules: Mapping[str, str]) -> Graph:
    warnings.warn(
        "loading a .pt2 file can run code from it, so plan only files that you trust. Its pickles are never read, "
        "but torch evaluates the shape expressions in its graph.",
        Notice,
        stacklevel=4,
    )
    try:
        with zipfile.ZipFile(path) as archive, quiet():
            captured = _read(archive, path.stem)
    except Exception as error:  # Torch's reader checks little, and fails in many ways.
        raise InputError(
            f"cannot read it as an exported program ({in_brief(error)}). Save it again with torch.export.save, "
            f"in torch {torch.__version__.partition('+')[0]}, or give the module as file.py:function."
        ) from None
    return import_program(captured, rules)


def _read(archive: zipfile.ZipFile, name: str) -> Captured:
    members = {member.partition("/")[2]: member for member in archive.namelist()}

    def read(member: str) -> bytes:
        return archive.read(members[member])

    program = serialize._bytes_to_dataclass(schema.ExportedProgram, read("models/model.json"))
    loaded = serialize.GraphModuleDeserializer().deserialize(program.graph_module, {}, {}, None, {})
    weights = json.loads(read("data/weights/model_weights_config.json"))["config"]
    weights = {key: entry for key, entry in weights.items() if entry["is_param"]}
    placeholders = {node.name: node for node in loaded.graph_module.graph.find_nodes(op="placeholder")}
    readers = {key: len(placeholders[name].users) for name, key in loaded.signature.inputs_to_parameters.items()}
    alike: dict[tuple[str, str], list[str]] = {}
    for key, entry in weights.items():
        alike.setdefault((entry["path_name"], json.dumps(entry["tensor_meta"])), []).append(key)
    first_names = {key: key for key in weights}
    for (file, _), keys in alike.items():
        tied = keys if archive.getinfo(members[f"data/weights/{file}"]).file_size else _tied_without_data(keys, readers)
        first_names |= dict.fromkeys(tied, next(iter(tied), ""))
    trained = {key for key, entry in weights.items() if (entry["tensor_meta"] or {}).get("requires_grad", True)}
    constants = {
        key: _constant(entry["tensor_meta"], read(f"data/constants/{entry['path_name']}"))
        for key, entry in json.loads(read("data/constants/model_constants_config.json"))["config"].items()
        if not entry["use_pickle"]
    }
    out_spec = loaded.module_call_graph[0].signature.out_spec
    return Captured(name, loaded.graph_module, loaded.signature, out_spec, first_names, trained, constants)


def _tied_without_data(keys: list[str], readers: Mapping[str, int]) -> list[str]:
    """Meta weights all share one empty file. A tie shows as one name with every read, and others with none."""
    shared = [key for key in keys if readers.get(key, 0) > 1]
    return [key for key in keys if key in shared or not readers.get(key)] if len(shared) == 1 else []


def _constant(meta: dict[str, Any], content: bytes) -> Any:
    if not content or len(content) > 8 * MAX_CONSTANT_ELEMENTS:
        return None
    flat = torch.frombuffer(bytearray(content), dtype=serialize.deserialize_scalar_type(meta["dtype"]))
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
