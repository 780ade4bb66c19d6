"""Byte counts and times, as people type and read them."""

import re
from fractions import Fraction

from shardsat.base.errors import InputError, whole_number

_SIZE = re.compile(
    r"(\d{1,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?|\.\d{1,30})\s*(?:([kmgtp])(i(?=$)|i?(?=b))b?|b|bytes?)?"
)


def parse_bytes(size: str | float) -> int:
    """Read `40GiB`, `40 gb` or plain bytes."""
    if not isinstance(size, str):
        return whole_number(size, "a size in bytes")
    match = _SIZE.fullmatch(size.strip().lower().replace("_", ""))
    if not match:
        raise InputError(f"cannot read {size!r} as a size. Write it like 40GiB, 40GB or 42949672960.")
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return whole_number(int(Fraction(number) * unit), f"the size {size!r}, in bytes,")


def format_bytes(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((1.0, "s"), (1e-3, "ms"), (1e-6, "us")):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e9:.0f} ns"
