"""A job's settings by name, whether they were flags or keys. It remembers which ones a reader has looked at."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from shardsat.base.errors import InputError

_OFF = ("false", "no", "off", "0", "none")
_MOST_KEYS = 20_000


def plain(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


@dataclass
class Given:
    """Names are asked for with hyphens, and with none in front."""

    words: dict[str, list[str]]
    """By name, as the file spells it."""
    doubts: dict[str, str] = field(default_factory=dict)
    """By plain name, what the setting depends on."""
    devices: int | None = None
    """Those that a launcher starts."""

    def __post_init__(self) -> None:
        self._spellings = {plain(name): name for name in self.words}
        self._heeded: set[str] = set()

    @staticmethod
    def of_keys(data: Mapping[str, object]) -> "Given":
        """The names of nested keys are joined by dots."""
        leaves = dict(zip(range(_MOST_KEYS + 1), nested_keys(data), strict=False))
        if len(leaves) > _MOST_KEYS:
            raise InputError(f"it has over {_MOST_KEYS:,} keys, and settings have far fewer. Check the path.")
        return Given({name: _words(value) for name, value in leaves.values() if value is not None})

    @property
    def names(self) -> set[str]:
        return {*self._spellings, *self.doubts}

    def spelled(self, name: str) -> str:
        return self._spellings.get(name, f"--{name}")

    def all(self, name: str) -> list[str] | None:
        self._heeded.add(name)
        if name in self.doubts:
            raise InputError(f"{self.spelled(name)} depends on {self.doubts[name]}. Write the value in the file.")
        return self.words[self._spellings[name]] if name in self._spellings else None

    def text(self, name: str) -> str | None:
        return None if (words := self.all(name)) is None else "".join(words[:1])

    def number(self, name: str, least: int = 1) -> int | None:
        """None for "auto" too, which a trainer fills in from its own arguments."""
        if (text := self.text(name)) in (None, "auto"):
            return None
        if not re.fullmatch(r"-?[0-9]{1,18}", text := str(text).strip()) or int(text) < least:
            raise InputError(f"{self.spelled(name)} is {text[:80] or 'empty'}, and must be a count. Write the number.")
        return int(text)

    def is_on(self, *names: str, default: bool = False) -> bool:
        """Whether any is. Some launchers give a switch a value."""
        texts = [text for name in names if (text := self.text(name)) is not None]
        return any(text.lower() not in _OFF for text in texts) if texts else default

    def unheeded(self, harmless: re.Pattern[str]) -> list[str]:
        """Those that are in effect, or may be."""
        names = (name for name in {**self._spellings, **self.doubts} if name not in self._heeded)
        left = [name for name in names if not harmless.fullmatch(name)]
        return [self.spelled(name) for name in left if name in self.doubts or self.is_on(name)]


def nested_keys(data: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in data.items():
        yield from (
            nested_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
        )


def _words(value: object) -> list[str]:
    """A list within a list is one word, as on a command line."""
    items = value[:_MOST_KEYS] if isinstance(value, list) else [value]
    return [",".join(map(_word, each[:100])) if isinstance(each, list) else _word(each) for each in items] or ["none"]


def _word(value: object) -> str:
    if isinstance(value, list | dict):
        return "..." if value else "none"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
