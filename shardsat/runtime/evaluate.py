"""What the ops mean: a step's forward and backward values, unsharded and in 64 bits."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardsat.graph.program import Program
from shardsat.runtime import layers, pointwise, structural  # noqa: F401
from shardsat.runtime.call import KERNELS, Array, Call
from shardsat.tensor import TensorType


def run_kernel(call: Call, blocks: Sequence[Array]) -> list[Array]:
    results = KERNELS[call.node.op](call, *blocks)
    listed = results if isinstance(results, list) else [results]
    return [_widest(result, tensor) for result, tensor in zip(listed, call.node.signature.results, strict=True)]


def evaluate(program: Program, given: Mapping[str, Array]) -> dict[str, Array]:
    """Every tensor but the updates, from the inputs and parameters. A gradient from outside defaults to ones."""
    values = {name: _widest(value, program.types[name]) for name, value in given.items()}
    if program.seed:
        values.setdefault(program.seed, np.ones(program.types[program.seed].shape))
    for node, phase, _ in program.steps:
        if phase != "update":
            operands, results = (
                [tuple(slice(0, size) for size in tensor.shape) for tensor in side]
                for side in (node.signature.operands, node.signature.results)
            )
            computed = run_kernel(Call(node, operands, results), [values[name] for name in node.inputs])
            values.update(zip(node.outputs, computed, strict=True))
    return values


def _widest(value: Array, tensor: TensorType) -> Array:
    return np.asarray(value).astype(np.float64 if tensor.is_float else np.bool_ if tensor.dtype == "bool" else np.int64)
