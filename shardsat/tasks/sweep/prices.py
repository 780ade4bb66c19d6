"""The price of each kind of hardware in a sweep."""

import re
from collections.abc import Mapping, Sequence

from shardsat.base.errors import InputError
from shardsat.cost.hardware import Hardware
from shardsat.space.options import parse_price

Prices = float | str | Mapping[str, float | str] | None
"""One for all kinds, or one for each by name, which as text is `h100=2.50,b200=4`."""


def prices_by_name(given: Prices, kinds: Sequence[Hardware]) -> dict[str, float | None]:
    names = [each.name for each in kinds]
    if isinstance(given, str) and re.search("[=:]", given):
        entries = (re.split(r"\s*[=:]\s*", each, maxsplit=1) for each in re.split(r"\s*[,;]\s*", given.strip(" ,;")))
        given = {each[0]: each[-1] if len(each) > 1 else "" for each in entries}
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, parse_price(given))
    found = {name if name in names else Hardware.load(name).name: parse_price(price) for name, price in given.items()}
    if found.keys() != set(names):
        raise InputError(f"--price is for {', '.join(found)}, and --hardware is {', '.join(names)}. Price each once.")
    return found
