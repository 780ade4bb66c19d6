"""Between a module's tensors and those of a padded program."""

import torch

from shardsat.runtime.kernels.library import Array
from shardsat.step.program import Program


def padded(program: Program, name: str, tensor: Array) -> Array:
    for axis, kept, stored in program.padded.get(name, ()):
        blocks = tensor.unflatten(axis, (-1, kept))
        zeros = blocks.new_zeros((*blocks.shape[: axis + 1], stored - kept, *blocks.shape[axis + 2 :]))
        tensor = torch.cat([blocks, zeros], axis + 1).flatten(axis, axis + 1)
    return tensor


def unpadded(program: Program, name: str, tensor: Array) -> Array:
    for axis, kept, stored in reversed(program.padded.get(name, ())):
        tensor = tensor.unflatten(axis, (-1, stored)).narrow(axis + 1, 0, kept).flatten(axis, axis + 1)
    return tensor
