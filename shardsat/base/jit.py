"""The decorator for compiled kernels, and the array types that they take."""

import contextlib
import functools
import hashlib
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, event
from numba.core.runtime import rtsys
from numpy.typing import NDArray

from shardsat.base.errors import Notice

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first call and cache on disk. No fast-math: the kernels rely on infinities and on IEEE rounding."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # No folder can hold the cache.
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """numba's own looks only at the kernel's file, and fails if its folder is damaged or full."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _digest(function.__module__)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba's own first sets up the whole compiler, which takes longer than a small search."""
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # A damaged pickle can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


@functools.cache
def _digest(module: str) -> bytes:
    """Of a module's source and that of all our modules that it imports, since helpers and constants are compiled in."""
    sources, pending = {}, [module]
    while pending:
        if (name := pending.pop()) in sys.modules and name not in sources:
            sources[name], imported = _source_and_imports(name)
            pending += imported
    return hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).digest()


@functools.cache
def _source_and_imports(module: str) -> tuple[bytes, list[str]]:
    source = Path(str(sys.modules[module].__file__)).read_bytes()
    lines = re.findall(r"^from (shardsat[\w.]*) import (.*)", source.decode(), re.MULTILINE)
    return source, [name for parent, own in lines for name in (parent, *(f"{parent}.{at}" for at in own.split(", ")))]


class _Announcer(event.Listener):  # type: ignore[misc]
    """numba tells it of each compilation, and not of loads from the cache."""

    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and str(started.data["dispatcher"].py_func.__module__).startswith("shardsat."):
            self.announced = True
            warnings.warn(
                "compiling the solver for this machine, which takes a few seconds once.", Notice, stacklevel=1
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
