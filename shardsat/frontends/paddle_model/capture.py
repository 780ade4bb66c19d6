"""A live Paddle layer becomes a program, and that is read like a saved one."""

import inspect
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from shardsat.base.errors import InputError
from shardsat.base.extras import in_brief
from shardsat.base.files import read_json
from shardsat.frontends.paddle_model.walk import import_program
from shardsat.graph.graph import Graph


def import_layer(layer: Any, example_inputs: Any, rules: Mapping[str, str]) -> Graph:
    if not isinstance(layer, paddle.nn.Layer):
        raise InputError(f"the model is a {type(layer).__name__}. Give a paddle.nn.Layer.")
    specs = _specs(layer, example_inputs)
    with tempfile.TemporaryDirectory() as folder:
        _write_program(layer, specs, path := Path(folder, "program.json"))
        program = read_json(path, finite=False)
    names = {tensor.name: name for name, tensor in (*layer.named_buffers(), *layer.named_parameters())}
    return import_program(program, type(layer).__name__, rules, names=names)


def _specs(layer: Any, given: Any) -> list[Any]:
    """They go by position, under the names of the arguments."""
    positional = given if isinstance(given, list | tuple) else [given]
    try:
        signature = inspect.signature(layer.forward)
        bound = signature.bind(**given) if isinstance(given, Mapping) else signature.bind(*positional)
    except TypeError as error:
        raise InputError(f"the example inputs do not suit forward{signature}: {error}. Correct them.") from None
    bound.apply_defaults()
    names = [name for name, each in signature.parameters.items() if each.kind != each.VAR_POSITIONAL]
    names += [f"input_{at}" for at in range(len(names), len(bound.args))]
    return [
        InputSpec(list(value.shape), value.dtype, getattr(value, "name", None) or name, stop_gradient=True)
        if isinstance(value, InputSpec)
        else InputSpec(list(value.shape), value.dtype, name, stop_gradient=True)
        if isinstance(value, paddle.Tensor | np.ndarray)
        else value
        for name, value in zip(names, bound.args, strict=False)
    ]


def _write_program(layer: Any, specs: list[Any], path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        static = paddle.jit.to_static(layer.forward, input_spec=specs, full_graph=True)
        try:
            traced = static.concrete_program
            outputs = [each for each in paddle.utils.flatten(traced.outputs) if isinstance(each, paddle.pir.Value)]
            with paddle.pir_utils.IrGuard(), paddle.static.program_guard(traced.main_program):
                for at, output in enumerate(outputs):
                    paddle._pir_ops.fetch(output, f"output_{at}" if outputs[1:] else "output", at)
            paddle.base.core.serialize_pir_program(traced.main_program, str(path))
        except Exception as error:
            raise InputError(
                f"Paddle cannot make a static program of the model ({in_brief(error)}). "
                "Check that paddle.jit.to_static(model, full_graph=True) runs on these inputs."
            ) from None
        finally:
            static.rollback()
