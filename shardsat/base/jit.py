"""The decorator for compiled kernels, and the array types that they take."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

from shardsat.base.errors import Notice

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first call and cache on disk. No fast-math: the kernels rely on infinities and on IEEE rounding."""
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # No folder can hold the cache.
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


class _Announcer(event.Listener):  # type: ignore[misc]
    """numba tells it of each compilation, and not of loads from the cache."""

    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith("shardsat."):
            self.announced = True
            warnings.warn(
                "compiling the solver for this machine, which takes a few seconds once.", Notice, stacklevel=1
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
