"""Between a step's whole arrays and its microbatches'. Arrays may be NumPy's or JAX's."""

from collections.abc import Callable, Mapping

import numpy as np

from shardsat.runtime.kernels.library import Array
from shardsat.sharding.tensor import TensorType
from shardsat.step.program import Program


def whole_type(program: Program, name: str) -> TensorType:
    tensor, batch = program.types[name], program.batch_dims.get(name)
    sizes = (
        size * program.microbatches if batch and dim == batch.dim else size for dim, size in enumerate(tensor.shape)
    )
    return tensor._replace(shape=tuple(sizes))


def stacked(program: Program, name: str, array: Array) -> Array:
    """A tensor that has a batch dim, with its microbatches along a new dim 0."""
    dim, outer = program.batch_dims[name]
    cut = array.reshape((*array.shape[:dim], outer, program.microbatches, -1, *array.shape[dim + 1 :]))
    return array.__array_namespace__().moveaxis(cut, dim + 1, 0).reshape((-1, *program.types[name].shape))


def merged(program: Program, name: str, stack: Array) -> Array:
    """A result of the whole step, from those of its microbatches along dim 0."""
    if name not in program.batch_dims:
        total = stack.sum(0)
        return (total / program.microbatches if name in program.averaged else total).astype(stack.dtype)
    dim, outer = program.batch_dims[name]
    cut = stack.reshape((*stack.shape[: dim + 1], outer, -1, *stack.shape[dim + 2 :]))
    return stack.__array_namespace__().moveaxis(cut, 0, dim + 1).reshape(whole_type(program, name).shape)


def share_of(program: Program, name: str, array: Array) -> Array:
    """What each microbatch is given of a tensor with no batch dim."""
    return array / program.microbatches if name == program.seed and program.outputs[0] in program.averaged else array


def over_microbatches(
    program: Program, arrays: Mapping[str, Array], draw: int, run: Callable[[dict[str, Array], int], dict[str, Array]]
) -> dict[str, Array]:
    """Call `run` with each microbatch's NumPy arrays and its own draw, and put together what it returns."""
    count = program.microbatches
    stacks = {name: stacked(program, name, array) for name, array in arrays.items() if name in program.batch_dims}
    shared = {name: share_of(program, name, array) for name, array in arrays.items()}
    found = [
        run(shared | {name: stack[at] for name, stack in stacks.items()}, draw * count + at) for at in range(count)
    ]
    if count == 1:
        return found[0]
    return {name: np.asarray(merged(program, name, np.stack([each[name] for each in found]))) for name in found[0]}
