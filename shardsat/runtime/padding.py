"""Between the user's arrays and those of a padded program."""

import numpy as np

from shardsat.runtime.kernels.library import Array
from shardsat.step.program import Program


def with_padding(program: Program, name: str, array: Array) -> Array:
    """An array of the wrong shape is left as it is, for the check of shapes to find."""
    for axis, kept, stored in program.padded.get(name.removesuffix(":grad"), ()):
        if array.ndim > axis and array.shape[axis] % kept == 0:
            blocks = array.reshape((*array.shape[:axis], -1, kept, *array.shape[axis + 1 :]))
            margins = [(0, stored - kept if dim == axis + 1 else 0) for dim in range(blocks.ndim)]
            array = np.pad(blocks, margins).reshape((*array.shape[:axis], -1, *array.shape[axis + 1 :]))
    return array


def without_padding(program: Program, name: str, array: Array) -> Array:
    for axis, kept, stored in reversed(program.padded.get(name.removesuffix(":grad"), ())):
        array = np.compress(np.arange(array.shape[axis]) % stored < kept, array, axis)
    return array
