"""Numbers in flags, as people type them."""

import re

from typer import BadParameter

_NUMBER = r"\s*([+-]?(?:inf|nan|[\d_]*\.?[\d_]+\.?(?:e[+-]?\d+)?))\s*"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _split(text: object, units: str, example: str) -> tuple[float, str]:
    match = re.fullmatch(rf"{_NUMBER}({units})\s*", str(text).lower()[:100])
    try:
        if match:
            return float(match[1]), match[2]
    except ValueError:
        pass
    raise BadParameter(f"cannot read {text!r}. Write it like {example}.")


def seconds(text: str) -> float:
    number, unit = _split(text, "|".join(_SECONDS), "60, 90s or 5min")
    return number * _SECONDS[unit]


def share(text: str) -> float:
    number, unit = _split(text, "%?", "0.001 or 0.1%")
    return number / 100 if unit else number


def count(text: str) -> int:
    number, _ = _split(text, "", "4096")
    if not number.is_integer():
        raise BadParameter(f"{text} is not a whole number. Write it like 4096.")
    return int(number)
