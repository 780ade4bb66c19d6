"""From what a user calls a model to its graph."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardsat.errors import InputError, Notice, located, suggest
from shardsat.extras import require
from shardsat.files import FilePath, read_json
from shardsat.frontends.builtin import BUILT_IN
from shardsat.frontends.sizes import Sizes
from shardsat.graph.graph import Graph


def load_model(
    model: FilePath,
    *,
    train: bool = False,
    batch: int | None = None,
    seq: int | None = None,
    layers: int | None = None,
    dtype: str | None = None,
) -> Graph:
    """A built-in model's name, a graph file, or a Hugging Face `config.json` or its folder.

    With `train`, a language model ends in its loss and keeps its dropout; without, it ends in its logits.
    """
    sizes = Sizes.checked(batch, seq, layers, dtype, train)
    word = str(model).strip().lower()
    if word in BUILT_IN:
        return BUILT_IN[word](word, sizes)
    if not os.path.exists(model):
        raise InputError(f"the model {str(model)!r} is neither built in nor a file. {suggest(word, BUILT_IN)}")
    path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    with located(str(path)):
        data = read_json(path)
        if isinstance(data, dict) and data.keys() & {"model_type", "architectures"}:
            require("torch", "importing this model", "torch", "transformers")
            from shardsat.frontends.hugging_face import from_config

            return from_config(data, sizes)
        if any(size is not None for size in (batch, seq, layers, dtype)):
            warnings.warn("batch, seq, layers and dtype are ignored: a graph file has its own.", Notice, stacklevel=2)
        return Graph.from_json({"name": path.stem, **data} if isinstance(data, dict) else data)


def from_torch(module: Any, example_inputs: Sequence[Any] | Mapping[str, Any]) -> Graph:
    """The forward pass of a torch module, which may be on the meta device. Inputs go by position or by name."""
    require("torch", "importing this model", "torch")
    from shardsat.frontends.torch_export import import_module

    return import_module(module, example_inputs)
