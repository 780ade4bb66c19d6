"""What the ops mean: a step's forward and backward values, unsharded and in 64 bits."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shardsat.rules.ops.definition import Node
from shardsat.runtime.blocks import whole_region
from shardsat.runtime.instructions import Counted
from shardsat.runtime.kernels import run_kernel
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import NUMPY, Array, Library
from shardsat.step.program import Program


def evaluate_op(
    node: Node, operands: Sequence[Array], draw: int = 0, counts: Mapping[str, Array] = {}, library: Library = NUMPY
) -> list[Array]:
    signature = node.signature
    regions = ([whole_region(tensor.shape) for tensor in side] for side in (signature.operands, signature.results))
    return run_kernel(Call(node, next(regions), next(regions), library, draw, counts), operands)


def evaluate(
    program: Program, given: Mapping[str, Array], draw: int = 0, counts: Mapping[str, Array] = {}
) -> dict[str, Array]:
    """Every tensor of one microbatch, from the inputs and parameters. A gradient from outside defaults to ones."""
    values = {name: NUMPY.cast(value, program.types[name].dtype) for name, value in given.items()}
    if program.seed:
        values.setdefault(program.seed, np.ones(program.types[program.seed].shape))
    for node, _, _ in program.steps:
        results = evaluate_op(node, [values[name] for name in node.inputs], draw, counts)
        values.update(zip(node.outputs, results, strict=True))
    return values


def counts_of(program: Program, whole_input: Callable[[str], Array], library: Library = NUMPY) -> Counted:
    """What each microbatch divides by, under every name that it reads it by."""
    values: dict[str, Array] = {}
    for node in program.counts.nodes:
        for name, tensor in zip(node.inputs, node.signature.operands, strict=True):
            if name not in values:
                values[name] = library.cast(whole_input(name), tensor.dtype)
        results = evaluate_op(node, [values[name] for name in node.inputs], library=library)
        values.update(zip(node.outputs, results, strict=True))
    shares = program.counts.shares
    return {name: library.widened(values[own]) * shares[own] for name, own in program.count_names().items()}
