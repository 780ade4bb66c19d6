"""Finding the flags in a shell script, without running it."""

import contextlib
import re

from shardsat.base.errors import InputError

_ASSIGNMENT = re.compile(r"""(?<![\w-])(\w+)=["']?(\$\(\(.*?\)\)|[^\s"';(][^\s"';]*)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?[-=]([^{}]*))?\}|\$(\w+)")
_LONGEST_VALUE = 10_000


class Script:
    """Variables that are set plainly, to a default or to a product are followed. Nothing else is worked out."""

    def __init__(self, text: str) -> None:
        code = re.sub(r"(?<!\S)#(?! WORLD_SIZE=\d+\s*$).*", "", "\n".join(text.splitlines()), flags=re.MULTILINE)
        self._variables: dict[str, list[str]] = {}
        for name, value in _ASSIGNMENT.findall(code):
            if (value := self._expanded(value)) not in self._variables.setdefault(name, []):
                self._variables[name].append(value)
        self.flags: dict[str, list[list[str]]] = {}
        """The words after each flag, for each time that it is given."""
        for line in code.splitlines():
            words: list[str] = []
            for word in re.findall(r"\$\(\(.*?\)\)|[^\s\"'\\]+", re.sub(r"=\((?=\s*--)", " ", line)):
                word = word.removesuffix(")") if word.count(")") > word.count("(") else word
                if re.match(r"--[a-z]", word):
                    name, _, value = word[2:].partition("=")
                    self.flags.setdefault(name.replace("_", "-"), []).append(words := [value] * bool(value))
                elif word.strip(","):
                    words.append(word.rstrip(","))

    def _expanded(self, word: str) -> str:
        def value(match: re.Match[str]) -> str:
            known = self._variables.get(match[1] or match[3]) or [match[2] or match[0]]
            return known[0] if len(known) == 1 else f"either {' or '.join(known)}"

        word = _VARIABLE.sub(value, word)[:_LONGEST_VALUE]
        if arithmetic := re.fullmatch(r"\$\(\(([\w\s*/]+)\)\)", word):
            result = 1
            with contextlib.suppress(ValueError, ZeroDivisionError):
                for sign, term in re.findall(r"([*/]?)\s*(\w+)", arithmetic[1]):
                    number = int(self._expanded(f"${term}") if term.isidentifier() else term)
                    result = result // number if sign == "/" else result * number
                return str(result)
        return word

    def text(self, flag: str) -> str | None:
        given = {self._expanded(words[0]) if words else "" for words in self.flags.get(flag, ())}
        if len(given) > 1:
            raise InputError(f"--{flag} is given as {' and as '.join(sorted(given))}. Keep the one that you run.")
        return next(iter(given), None)

    def number(self, flag: str) -> int | None:
        if (text := self.text(flag)) is None:
            return None
        if not re.fullmatch(r"[0-9]{1,18}", text) or not int(text):
            raise InputError(f"--{flag} is {text[:80] or 'empty'}, and must be a count. Write the number there.")
        return int(text)

    def number_of(self, variable: str) -> int | None:
        """None unless the script sets it to one count."""
        text = self._expanded(f"${variable}")
        return int(text) if re.fullmatch(r"[1-9][0-9]{0,17}", text) else None
