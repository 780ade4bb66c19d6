"""The error that bad input raises, and helpers that word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the place, the numbers and the remedy."""


class Notice(UserWarning):
    """shardsat went on, but changed or assumed something that the user should know of."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any InputError raised inside, so that inner code states only the cause."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or else lists some."""
    words = list(known)
    if nearest := difflib.get_close_matches(word[:200], words, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not words:
        return "There are none, so remove it."
    return f"Choose from: {', '.join(words[:12])}{', ...' if len(words) > 12 else '.'}"


def one_of(word: object, known: Iterable[str], what: str) -> str:
    """The member of `known` that `word` spells, whatever its letter case."""
    words = list(known)
    spelled = str(word).strip().lower()
    if spelled not in words:
        raise InputError(f"unknown {what} {word!r}. {suggest(spelled, words)}")
    return spelled


def whole_number(value: object, what: str, least: int = 1, most: int = 2**62) -> int:
    """`value` as an int. 4096.0 and NumPy's integers count; True and "4096" do not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    number: int = value.__index__()
    if number > most:
        raise InputError(f"{what} is {number}, and may be at most {most}.")
    return number
