"""Between a step's whole arrays and its microbatches'. Arrays may be NumPy's or JAX's."""

from collections.abc import Callable, Mapping, Sequence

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


def microbatches_of(program: Program, arrays: Mapping[str, Array]) -> list[dict[str, Array]]:
    """NumPy arrays, with one for each copy that a pipeline's later chunks have."""
    arrays = {**arrays, **{copy: arrays[name] for copy, name in program.copies.items()}}
    stacks = {name: stacked(program, name, array) for name, array in arrays.items() if name in program.batch_dims}
    shared = {name: share_of(program, name, array) for name, array in arrays.items()}
    return [shared | {name: stack[at] for name, stack in stacks.items()} for at in range(program.microbatches)]


def put_together(program: Program, found: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """From each microbatch's NumPy results."""
    if len(found) == 1:
        return dict(found[0])
    return {name: np.asarray(merged(program, name, np.stack([each[name] for each in found]))) for name in found[0]}


def over_microbatches(
    program: Program, arrays: Mapping[str, Array], draw: int, run: Callable[[dict[str, Array], int], dict[str, Array]]
) -> dict[str, Array]:
    """Call `run` with each microbatch's NumPy arrays and its own draw, and put together what it returns."""
    first = draw * program.microbatches
    return put_together(program, [run(own, first + at) for at, own in enumerate(microbatches_of(program, arrays))])
