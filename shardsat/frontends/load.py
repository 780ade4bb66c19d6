"""From what a user calls a model to its graph."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardsat.base.errors import InputError, Notice, located, suggest
from shardsat.base.extras import require
from shardsat.base.files import FilePath, read_json
from shardsat.base.garbage import collecting_rarely
from shardsat.frontends.builtin import BUILT_IN, built_in
from shardsat.frontends.cache import cached
from shardsat.frontends.notes import report_import
from shardsat.frontends.paddle_model.walk import import_saved, is_program
from shardsat.frontends.python_file import model_from_file
from shardsat.frontends.sizes import Sizes
from shardsat.frontends.watch import long_import
from shardsat.graph.graph import Graph

Rules = Mapping[str, str]


def load_model(
    model: FilePath,
    *,
    train: bool = False,
    batch: int | None = None,
    seq: int | None = None,
    layers: int | None = None,
    dtype: str | None = None,
    dims: Mapping[str, int] | None = None,
    rules: Rules | None = None,
    strict: bool = False,
) -> Graph:
    """A built-in name, a graph file, a Hugging Face config, its folder or `hf:NAME`, `.pt2`, `.onnx`, the `.json`
    of `paddle.jit.save`, or `file.py:function`.

    With `train`, a built-in or Hugging Face model ends in its loss and keeps its dropout. `dims` sets a built-in
    transformer's other sizes, or an ONNX model's symbolic dims.
    `rules` gives ops a rule by name, and with `strict` an op that has none is an error.
    """
    sizes, rules = Sizes.checked(batch, seq, layers, dtype, train), rules or {}
    asked = {"batch": batch, "seq": seq, "layers": layers, "dtype": dtype, "dim": dims or None}
    graph, heeded = _load(os.fspath(model).strip(), sizes, asked, rules)
    if ignored := [name for name, value in asked.items() if value is not None and name not in heeded]:
        warnings.warn(f"{', '.join(ignored)} ignored: this kind of model has its own sizes.", Notice, stacklevel=2)
    report_import(graph, rules, strict)
    return graph


def _load(model: str, sizes: Sizes, asked: dict[str, Any], rules: Rules) -> tuple[Graph, Sequence[str]]:
    """The graph, and the sizes that its kind of model heeds."""
    resizable = ("batch", "seq", "layers", "dtype")
    if model.lower() in BUILT_IN:
        heeded = [*resizable] if model.lower() == "mlp" else [*resizable, "dim"]
        return built_in(model.lower(), sizes, asked["dim"] or {}), heeded
    if not os.path.exists(model):
        if model.lower().startswith("hf:"):
            with located(model):
                return _from_config(model[3:].strip(), sizes, rules), resizable
        if match := re.fullmatch(r"(.+\.py):(\w+)", model, re.IGNORECASE):
            with located(model), long_import(f"running {match[1]}"):
                graph, heeded = model_from_file(Path(match[1]), match[2], {**asked, "train": sizes.train}, rules)
            return graph, heeded
        raise InputError(f"the model {model!r} is neither built in nor a file. {suggest(model.lower(), BUILT_IN)}")
    path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    with located(str(path)):
        if path.suffix.lower() == ".py":
            raise InputError(f"name the function that makes the model, like {path}:make_model.")
        if path.suffix.lower() == ".pt2":
            require("torch", "reading a .pt2 file", "torch")
            with long_import("reading it with torch"):
                from shardsat.frontends.pytorch.archive import import_archive

                return import_archive(path, rules), ()
        if path.suffix.lower() == ".onnx":
            require("onnx", "reading an ONNX file", "onnx")
            with long_import("reading it with onnx"):
                from shardsat.frontends.onnx_model.file import import_onnx

                graph = import_onnx(path, asked["batch"], asked["seq"], asked["dim"] or {}, rules)
            return graph, ("batch", "seq", "dim")
        if path.suffix.lower() in (".pdmodel", ".pdiparams", ".pdparams"):
            raise InputError("give the .json that paddle.jit.save writes in Paddle 3, or file.py:function.")
        data = read_json(path, finite=False)  # Transformers writes Infinity.
        keys = data.keys() if isinstance(data, dict) else set()
        if is_program(data):
            return import_saved(data, path.stem, rules, (asked["batch"], asked["seq"]), sizes.train), ("batch", "seq")
        if keys & {"model_type", "architectures", "hidden_size", "vocab_size"}:
            return _from_config(data, sizes, rules), resizable
        if keys & {"_class_name", "_diffusers_version"}:
            raise InputError(
                "it is a config of diffusers, whose models have no standard inputs. "
                "Build the model and its example inputs in a function, and give it as file.py:function."
            )
        return Graph.from_json({"name": path.stem, **data} if isinstance(data, dict) else data, rules), ()


def _from_config(config: dict[str, Any] | str, sizes: Sizes, rules: Rules) -> Graph:
    require("torch", "importing this model", "torch", "transformers")
    if isinstance(config, str):
        with long_import("fetching its config"):
            from shardsat.frontends.hub import fetch_config

            config = fetch_config(config)

    def imported() -> Graph:
        with long_import("loading torch and transformers"):
            from shardsat.frontends.pytorch.hugging_face import from_config

            return from_config(config, sizes, rules)

    with collecting_rarely():
        return cached(config, sizes, rules, imported)


def from_torch(
    module: Any, example_inputs: Sequence[Any] | Mapping[str, Any], *, rules: Rules | None = None, strict: bool = False
) -> Graph:
    """The forward pass of a torch module, which may be on the meta device. Inputs go by position or by name."""
    require("torch", "importing this model", "torch")
    from shardsat.frontends.pytorch.capture import import_module

    graph = import_module(module, example_inputs, rules or {})
    report_import(graph, rules or {}, strict)
    return graph


def from_paddle(
    layer: Any, example_inputs: Sequence[Any] | Mapping[str, Any], *, rules: Rules | None = None, strict: bool = False
) -> Graph:
    """The forward pass of a Paddle layer, which may be built under `paddle.LazyGuard`.

    Inputs go by position or by name, as tensors, arrays or `InputSpec`s.
    """
    require("paddle", "importing this model", "paddle")
    from shardsat.frontends.paddle_model.capture import import_layer

    graph = import_layer(layer, example_inputs, rules or {})
    report_import(graph, rules or {}, strict)
    return graph


def from_jax(
    function: Callable[..., Any],
    *args: Any,
    parameters: int | Sequence[int] | None = None,
    rules: Rules | None = None,
    strict: bool = False,
) -> Graph:
    """`function(*args)`, where arrays may be `jax.ShapeDtypeStruct`s.

    `parameters` numbers the arguments that are weights. By default they are the one called `params`, or the first.
    """
    require("jax", "importing this model", "jax")
    from shardsat.frontends.jaxpr.walk import import_function

    graph = import_function(function, args, parameters, rules or {})
    report_import(graph, rules or {}, strict)
    return graph
