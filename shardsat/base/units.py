"""Counts, shares, sizes and times, as people type and read them."""

import re
from fractions import Fraction

from shardsat.base.errors import InputError, whole_number

_SIZE = re.compile(
    r"(\d{1,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?|\.\d{1,30})\s*(?:([kmgtp])(i(?=$)|i?(?=b))b?|b|bytes?)?"
)
_NUMBER = r"\s*([+-]?(?:inf|nan|[\d_]*\.?[\d_]+\.?(?:e[+-]?\d+)?))\s*"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _number_and_unit(text: object, units: str, example: str) -> tuple[float, str]:
    match = re.fullmatch(rf"{_NUMBER}({units})\s*", str(text).lower()[:100])
    try:
        if match:
            return float(match[1]), match[2]
    except ValueError:
        pass
    raise InputError(f"cannot read {text!r}. Write it like {example}.")


def parse_seconds(text: str) -> float:
    number, unit = _number_and_unit(text, "|".join(_SECONDS), "60, 90s or 5min")
    return number * _SECONDS[unit]


def parse_share(text: str) -> float:
    number, unit = _number_and_unit(text, "%?", "0.001 or 0.1%")
    return number / 100 if unit else number


def parse_count(text: str) -> int:
    number, _ = _number_and_unit(text, "", "4096")
    if not number.is_integer():
        raise InputError(f"{text} is not a whole number. Write it like 4096.")
    return int(number)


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
