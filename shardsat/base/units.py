"""Counts, shares, sizes and times, as people type and read them."""

import math
import re
import warnings
from fractions import Fraction

from shardsat.base.errors import InputError, Notice, whole_number

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?|\.\d{1,30})\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?")
_IN_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}([,' \u00a0\u202f])\d{3}(?:\1\d{3})*\s*")
_NUMBER = r"\s*([+-]?(?:inf|nan|[\d_]*\.?[\d_]+\.?(?:e[+-]?\d+)?))\s*"
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    "ms": 0.001,
}
_MULTIPLES = {"": 1, "k": 2**10, "ki": 2**10, "m": 2**20, "mi": 2**20}
_THOUSANDS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MOST_TOKENS, _MOST_DOLLARS = 10**18, 10**6


def _ungrouped(text: object) -> str:
    grouped = _IN_THOUSANDS.fullmatch(str(text))
    return str(text).replace(grouped[1], "") if grouped else str(text)


def _number_and_unit(text: object, units: str, example: str) -> tuple[float, str]:
    match = re.fullmatch(rf"{_NUMBER}({units})\s*", str(text).lower()[:100])
    try:
        if match:
            return float(match[1]), match[2]
    except ValueError:
        pass
    raise InputError(f"cannot read {text!r}. Write it like {example}.")


def parse_seconds(text: str) -> float:
    if str(text).strip().lower() in ("none", "unlimited"):
        return math.inf
    number, unit = _number_and_unit(text, "|".join(_SECONDS), "60, 90s, 5min or none")
    return number * _SECONDS[unit]


def parse_share(text: str) -> float:
    number, unit = _number_and_unit(text, "%?", "0.001 or 0.1%")
    return number / 100 if unit else number


def parse_count(text: str) -> int:
    """Read `4096`, `4,096` or `4k`."""
    if re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", str(text)):
        digits = str(text).strip()
        raise InputError(
            f"{digits} is ambiguous: its dot may be a decimal point, or may mark thousands. "
            f"Write {digits.replace('.', '')} or {digits.partition('.')[0]}."
        )
    number, unit = _number_and_unit(_ungrouped(text), "|".join(_MULTIPLES), "4096 or 4k")
    if not (number := number * _MULTIPLES[unit]).is_integer():
        raise InputError(f"{text} is not a whole number. Write it like 4096.")
    return int(number)


def parse_counts(text: str) -> list[int]:
    """Read `256,512` or `8 16`. A comma also marks thousands in `1,024`, since no count starts with a zero."""
    if re.fullmatch(r"\s*\d{1,2},[1-9]\d\d\s*", text) and int(text.replace(",", "")) % 2**10 == 0:
        first, second = text.strip().split(",")
        raise InputError(f"{text} may be one count or two. Write {first}{second}, or '{first}, {second}'.")
    return [parse_count(each) for each in re.split(r",(?!0\d\d(?!\d))\s*|\s+", text.strip(" ,"))]


def parse_tokens(text: str | float) -> int:
    """Read `15T`, `300B` or `2e9`. Unlike a count's, these units are powers of 1000."""
    number, unit = _number_and_unit(_ungrouped(text), "|".join(_THOUSANDS), "15T, 300B or 50M")
    if not 1 <= number * _THOUSANDS[unit] <= _MOST_TOKENS:
        raise InputError(f"{text} is not from 1 to {_MOST_TOKENS:.0e}. Write it like 15T, 300B or 50M.")
    return round(Fraction(str(number)) * _THOUSANDS[unit])


def parse_dollars(text: str | float) -> float:
    """Read `2.50`, `$2.50` or `2.50/h`."""
    number, _ = _number_and_unit(str(text).strip().removeprefix("$"), r"(?:\$|usd)?(?:/h|/hr|/hour)?", "2.50")
    if not 0 <= number < _MOST_DOLLARS:
        raise InputError(f"{text} is not from 0 to {_MOST_DOLLARS:,}. Give dollars for one device and hour, like 2.50.")
    return number


def parse_bytes(size: str | float) -> int:
    """Read `40GiB`, `40 gb` or plain bytes."""
    if not isinstance(size, str):
        return whole_number(size, "a size in bytes")
    match = _SIZE.fullmatch(_ungrouped(size).strip().lower().replace("_", ""))
    if not match:
        raise InputError(f"cannot read {size!r} as a size. Write it like 40GiB, 1.5GB or 42949672960.")
    number, prefix, binary, suffix = match.groups()
    if prefix and not binary and not suffix:  # Of its two meanings, the smaller is safe as a limit.
        message = f"{size.strip()} is read as {size.strip()}B, in powers of 1000. For 1024, write {size.strip()}iB."
        warnings.warn(message, Notice, stacklevel=2)
    unit = (1024 if binary else 1000) ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return whole_number(int(Fraction(number) * unit), f"the size {size!r}, in bytes,")


def format_bytes(count: float, digits: int = 2) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.{digits}f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float, digits: int = 2) -> str:
    for scale, unit in ((1.0, "s"), (1e-3, "ms"), (1e-6, "us")):
        if seconds >= scale:
            return f"{seconds / scale:.{digits}f} {unit}"
    return f"{seconds * 1e9:.0f} ns"
