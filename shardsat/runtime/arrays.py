"""The arrays that a step is given, and the `.npz` files that hold them."""

import difflib
import io
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from shardsat.base.errors import InputError
from shardsat.base.files import FilePath, write_whole
from shardsat.runtime.batches import whole_type
from shardsat.runtime.kernels.library import Array
from shardsat.runtime.script import Script


def check_arrays(script: Script, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Those that the step needs, if all are there and fit. A gradient from outside defaults to ones."""
    checked, seed = {}, script.program.seed
    for name in script.given:
        tensor = whole_type(script.program, name)
        if name == seed:
            array = arrays.get(f"{script.program.outputs[0]}:grad")
            array = np.ones(tensor.shape, np.float32) if array is None else array
        elif name in arrays:
            array = arrays[name]
        else:
            near = difflib.get_close_matches(name, [other for other in arrays if other not in script.given], n=1)
            hint = f"There is one named {near[0]!r}. " if near else ""
            raise InputError(f"there is no array for {name!r} {tensor}. {hint}Give every input and parameter by name.")
        array = array if hasattr(array, "dtype") else np.asarray(array)
        if tuple(array.shape) != tensor.shape:
            raise InputError(f"{name!r} has shape {list(array.shape)}, and the plan is for {tensor}. Make them equal.")
        if not _holds(array, tensor.is_float):
            raise InputError(f"{name!r} holds {array.dtype}, which cannot be read as {tensor.dtype}. Convert it.")
        checked[name] = array
    return checked


def _holds(array: Array, floats: bool) -> bool:
    kind = np.dtype(array.dtype).kind
    if kind in "biu":
        return True
    if floats:
        return kind == "f" or "float" in str(array.dtype)
    return kind == "f" and isinstance(array, np.ndarray) and bool((np.isfinite(array) & (array == array.round())).all())


def read_arrays(path: FilePath) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
                if name.endswith(".npy")
            }
    except OSError as error:
        raise InputError(f"cannot read the file ({error.strerror or error}). Check the path.") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not an archive of numeric arrays ({error}). Write it with numpy.savez.") from None


def write_arrays(path: FilePath, arrays: Mapping[str, Array]) -> None:
    """Not by `numpy.savez`, which takes a tensor named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_whole(path, [buffer.getvalue()])
