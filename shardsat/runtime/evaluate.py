"""What the ops mean: a step's forward and backward values, unsharded and in 64 bits."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import whole_region
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import NUMPY, Array
from shardsat.step.program import Program


def evaluate_op(node: Node, operands: Sequence[Array], draw: int = 0) -> list[Array]:
    signature = node.signature
    regions = ([whole_region(tensor.shape) for tensor in side] for side in (signature.operands, signature.results))
    return run_kernel(Call(node, next(regions), next(regions), draw=draw), operands)


def evaluate(program: Program, given: Mapping[str, Array], draw: int = 0) -> dict[str, Array]:
    """Every tensor of one microbatch, from the inputs and parameters. A gradient from outside defaults to ones."""
    values = {name: NUMPY.cast(value, program.types[name].dtype) for name, value in given.items()}
    if program.seed:
        values.setdefault(program.seed, np.ones(program.types[program.seed].shape))
    for node, _, _ in program.steps:
        values.update(zip(node.outputs, evaluate_op(node, [values[name] for name in node.inputs], draw), strict=True))
    return values
