"""Reading an ONNX file, and giving its symbolic dims their sizes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import inliner

from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.extras import in_brief
from shardsat.frontends.lowering import Lowerer, Unsupported
from shardsat.frontends.onnx_model.walk import Walk
from shardsat.graph.graph import Graph


def import_onnx(
    path: Path, batch: int | None, seq: int | None, dims: Mapping[str, int], rules: Mapping[str, str]
) -> Graph:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        kept = [
            (each.domain, each.name)
            for each in model.functions
            if {each.name, f"{each.domain}.{each.name}"} & rules.keys()
        ]
        model = inliner.inline_selected_functions(model, kept, exclude=True) if model.functions else model
    except Exception as error:  # Protobuf's errors, the file system's and ONNX's own.
        raise InputError(f"cannot read it as an ONNX model ({in_brief(error)}). Export the model again.") from None
    if not model.graph.output:
        raise InputError("it holds no graph with outputs. Check that it is an ONNX model, and export it again.")
    stored = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in stored]
    walk = Walk(Lowerer(Graph(path.stem), rules), model, _symbol_sizes(inputs, batch, seq, dims))
    try:
        return walk.run(inputs)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, IndexError, Unsupported) as error:
        raise InputError(f"cannot import it ({in_brief(error)}). Check it with onnx.checker.") from None


def _symbol_sizes(inputs: list[Any], batch: int | None, seq: int | None, dims: Mapping[str, int]) -> dict[str, int]:
    """`batch` sets the symbols of dim 0 and those that say so, and `seq` those of dim 1 and those that say so."""
    places: dict[str, int] = {}
    for each in inputs:
        for position, dim in enumerate(each.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                dim.dim_param = dim.dim_param or f"{each.name}.{position}"
                places.setdefault(dim.dim_param, position)
    for symbol in dims:
        if symbol not in places:
            raise InputError(f"its inputs have no symbolic dim {symbol!r}. {suggest(symbol, places)}")
    sizes = {}
    for symbol, position in places.items():
        says = [size for word, size in (("batch", batch), ("seq", seq)) if word in symbol.lower()]
        size = dims.get(symbol, says[0] if says else {0: batch, 1: seq}.get(position))
        if size is None:
            raise InputError(f"the dim {symbol!r} is symbolic. Set it with --dim '{symbol}=SIZE', --batch or --seq.")
        sizes[symbol] = whole_number(size, f"the dim {symbol!r}")
    return sizes
