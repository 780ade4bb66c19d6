"""The packages that only some jobs need."""

import importlib.util

from shardsat.base.errors import InputError


def require(extra: str, job: str, *packages: str) -> None:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if missing:
        raise InputError(
            f"{job} needs {' and '.join(missing)}. Install shardsat's {extra} extra: "
            f"pip install '.[{extra}]' in its checkout."
        )


def in_brief(error: BaseException) -> str:
    """Another library's error, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
