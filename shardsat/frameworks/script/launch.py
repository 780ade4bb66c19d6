"""The command with which a script launches its job, as settings."""

import re
import shlex
import warnings
from collections.abc import Container
from pathlib import Path

from shardsat.base.errors import InputError, Notice
from shardsat.frameworks.given import Given, plain
from shardsat.frameworks.script.devices import devices_of
from shardsat.frameworks.script.interpreter import Command, Script
from shardsat.frameworks.script.unknowns import MARK, Unknown, Unknowns

_FLAG = re.compile(r"--[a-zA-Z]|activation.checkpoint:")
# A word after one of these is not its value.
_SWITCH = re.compile(
    r"bf16|fp16|swiglu|sequence-parallel|standalone|(use|no|disable|overlap|untie|add)-.*|.*-attention"
)
_MOST_LISTED = 12


def launched(text: str, path: Path, marks: Container[str]) -> Given:
    """`marks` are flags by which a training job is known. A file with only flags needs no command."""
    code = re.sub(r"(?m)^\s*#.*", "", text := re.sub(r"\r\n?", "\n", text))
    if code.lstrip().startswith("--") and "$" not in code:
        return _of_bare_flags(text)
    script = Script(text, path)
    commands = [each for each in script.commands if not each.words[0].startswith("--")]
    strays = [each for each in script.commands if each.words[0].startswith("--")]
    jobs = [each for each in commands if any(name in marks for name in _Flags(each.words, script.unknowns).names)]
    if strays and (jobs or any(_FLAG.match(word) for each in commands for word in each.words)):
        raise InputError(
            f"line {strays[0].line} starts with a flag, which the shell takes for a new command. "
            "End the line before it with a backslash, with no space or comment after that."
        )
    if strays:
        jobs = [strays[-1]._replace(words=[word for each in strays for word in each.words])]
    if not jobs and script.failure:
        raise InputError(f"with no arguments, it exits at {script.failure}. Set what it asks for at its top.")
    given = _agreed([(each.line, _settings(each, script.unknowns)) for each in jobs])
    if names := [f"${name}" for name in script.unknowns.defaulted][:_MOST_LISTED]:
        message = f"the script is read with no arguments, and with nothing in the environment for {', '.join(names)}."
        warnings.warn(message, Notice, stacklevel=2)
    return given


def _of_bare_flags(text: str) -> Given:
    try:
        words = shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError as error:
        raise InputError(f"cannot split it into flags ({str(error).lower()}). Check its quotes.") from None
    devices = re.search(r"(?m)^# WORLD_SIZE=([0-9]{1,9})\s*$", text)
    flags = _Flags([MARK.sub("?", each) for each in words], Unknowns())
    return Given(flags.words, devices=int(devices[1]) if devices else devices_of(words, {}, ()))


class _Flags:
    """Of one command. Where a flag is repeated the last counts, as in Python's parser."""

    def __init__(self, words: list[str], unknowns: Unknowns) -> None:
        self.words: dict[str, list[str]] = {}
        self.doubts: dict[str, str] = {}
        self.loose: list[Unknown] = []
        """Words that are no flag's value, and that may hold any flags."""
        self._unknowns, self._name = unknowns, ""
        for word in words:
            for part in MARK.sub(lambda mark: f"\0{mark[0]}\0" if self._hides_flags(mark[0]) else mark[0], word).split(
                "\0"
            ):
                self._add(part) if part or not word else None

    @property
    def names(self) -> set[str]:
        return {*map(plain, self.words), *self.doubts}

    def _hides_flags(self, mark: str) -> bool:
        self._unknowns.spend()
        texts = self._unknowns.within(mark)[0].alternatives
        return any(
            re.search(r"(?<!\S)--[a-zA-Z]", text) or any(map(self._hides_flags, MARK.findall(text))) for text in texts
        )

    def _add(self, word: str) -> None:
        if _FLAG.match(word):
            self._name, equals, word = word.partition("=")
            self.words = {name: own for name, own in self.words.items() if plain(name) != plain(self._name)}
            self.words[self._name] = []
            self.doubts.pop(plain(self._name), None)
            if not equals:
                return
        values, unknowns = self.words.get(self._name, []), self._unknowns.within(word)
        is_value = self._name and not values and not _SWITCH.fullmatch(plain(self._name))
        if unknowns and is_value:
            self.doubts[plain(self._name)] = unknowns[0].cause
        if not unknowns or MARK.sub("", word) or (is_value and not self._hides_flags(word[0])):
            values.append(word)
            return
        self.loose += [each for each in unknowns if not each.alternatives and "path" not in self._name]
        for unknown, text in ((each, text) for each in unknowns for text in each.alternatives):
            inner = _Flags(text.split(), self._unknowns)
            self.doubts |= dict.fromkeys(inner.names, unknown.cause)
            self.loose += inner.loose
            if self._name and not values and text.strip().lower() == "false":
                self.doubts[plain(self._name)] = unknown.cause


def _settings(command: Command, unknowns: Unknowns) -> Given:
    flags = _Flags(command.words[not command.words[0].startswith("--") :], unknowns)
    for unknown in flags.loose:
        if not unknown.unset:
            raise InputError(f"the flags at line {command.line} depend on {unknown.cause}. Write them in the file.")
        unknowns.defaulted[unknown.unset] = None
    devices = devices_of(command.starter + command.words, command.variables, flags.doubts)
    return Given(flags.words, flags.doubts, devices)


def _agreed(jobs: list[tuple[int, Given]]) -> Given:
    """Where a script may start several jobs, the settings in which they differ are in doubt."""
    _, given = jobs[0] if jobs else (0, Given({}))
    for line, other in jobs[1:]:
        own, theirs = ({plain(name): words for name, words in each.words.items()} for each in (given, other))
        differing = [name for name in own | theirs if own.get(name) != theirs.get(name)]
        where = f"lines {jobs[0][0]} and {line}" if line != jobs[0][0] else f"line {line}"
        given.doubts |= other.doubts | dict.fromkeys(differing, f"which of the jobs at {where} is meant")
        given.devices = given.devices if given.devices == other.devices else None
    return given
