"""The variables of a script, and how its words expand."""

import enum
import fnmatch
import glob
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from shardsat.frameworks.script.arithmetic import Arithmetic, NoNumber, assigned_names
from shardsat.frameworks.script.unknowns import MARK, Doubt, Unknowns

Variables = dict[str, list[str]]
"""Each is an array. The arguments of a function are under `@`."""
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_ESCAPES = {"n": "\n", "t": "\t"}


class _Kind(enum.Enum):
    BARE = enum.auto()
    QUOTED = enum.auto()
    EXPANDED = enum.auto()
    """It is split into words."""
    BORDER = enum.auto()
    """Between two elements of an array."""


class _Piece(NamedTuple):
    text: str
    kind: _Kind


def source_of(node: Node) -> str:
    return (node.text or b"").decode()


def quoted(node: Node) -> str:
    """For a message."""
    text = MARK.sub("...", " ".join(source_of(node).split()))
    return f"`{text[:60]}{'...' * (len(text) > 60)}`"


class Words:
    def __init__(self, variables: Variables, has_slurm: bool) -> None:
        self.variables, self.unknowns = variables, Unknowns()
        self.unread: str | None = None
        """A file that was sourced, and could not be read. It may set any variable."""
        self._has_slurm = has_slurm
        self._arithmetic = Arithmetic(self.scalar, self.assign)

    def array(self, name: str) -> list[str]:
        arguments = self.variables.get("@")
        if name in ("@", "*"):
            return arguments or []
        if arguments is not None and name == "#":
            return [self.count(arguments)]
        if arguments is not None and name.isdecimal() and name != "0":
            return self._element(arguments, int(name[:9]) - 1)
        return self.variables[name] if name in self.variables else self.unset(name)

    def unset(self, name: str) -> list[str]:
        """The value of a variable that the script has not set."""
        if self._has_slurm and name.startswith("SLURM"):
            return [self.unknowns.mark(f"${name}, which Slurm sets")]
        if name in ("?", "$", "!", "RANDOM"):
            return [self.unknowns.mark(f"${name}")]
        if self.unread and name.isidentifier():
            return [self.unknowns.mark(f"${name}, which {self.unread} may set")]
        return [self.unknowns.mark(f"${name}, which the script does not set", unset=name)]

    def scalar(self, name: str) -> str:
        self.unknowns.spend(len(value := "".join(self.array(name)[:1])))
        return value

    def assign(self, name: str, value: str) -> None:
        self.variables[name] = [value, *self.variables.get(name, [])[1:]]

    def count(self, elements: list[str]) -> str:
        """An unknown element may stand for any number of them."""
        return next(iter(MARK.findall("".join(elements))), str(len(elements)))

    def _element(self, elements: list[str], index: int) -> list[str]:
        doubts = self.unknowns.within("".join(elements[:index] if index >= 0 else elements[index:][1:]))
        if shifting := [each for each in doubts if each.alternatives]:
            return [self.unknowns.mark(shifting[0].cause)]
        return elements[index:][:1]

    def number(self, text: str) -> str:
        """The value of an arithmetic expression."""
        self.unknowns.spend(10 * len(text))
        try:
            if MARK.search(text):
                raise NoNumber(text)
            return str(self._arithmetic.value(text))
        except NoNumber as error:
            causes = [each.cause for each in self.unknowns.within(error.text)]
            mark = self.unknowns.mark(causes[0] if causes else f"`{text.strip()[:60]}`, which gives no number")
            self.variables |= {name: [mark] for name in assigned_names(text)}
            return mark

    def spliced(self, node: Node, start: int, end: int) -> str:
        """Its source between these bytes, with the expansions done."""
        return "".join(each.text for each in self._in_quotes(node, start, end)).replace('"', "")

    def text(self, node: Node) -> str:
        """Not split, as in an assignment."""
        return "".join(each.text for each in self._pieces(node))

    def pattern(self, node: Node) -> str:
        return "".join(glob.escape(text) if kind is _Kind.QUOTED else text for text, kind in self._pieces(node))

    def split(self, nodes: Iterable[Node]) -> list[str]:
        separators = "".join(self.variables.get("IFS", [" \t\n"]))
        words: list[str | None] = []
        for node in nodes:
            words.append(None)
            for text, kind in self._pieces(node):
                is_split = kind is _Kind.EXPANDED and separators
                first, *rest = re.split(f"[{re.escape(separators)}]+", text) if is_split else [text]
                if kind is _Kind.BORDER:
                    words.append(None)
                elif first or kind is _Kind.QUOTED:
                    words[-1] = (words[-1] or "") + first
                words += [each or None for each in rest]
        return [each for each in words if each is not None]

    def _pieces(self, node: Node, is_quoted: bool = False) -> Iterator[_Piece]:
        source = source_of(node)
        self.unknowns.spend(len(source))
        if node.type in _EXPANSIONS:
            yield from self._expansion(node, is_quoted)
        elif node.type == "string":
            pieces = list(self._in_quotes(node, node.start_byte + 1, node.end_byte - 1))
            yield from pieces or [_Piece("", _Kind.QUOTED)] * ("@" not in source)
        elif node.type == "raw_string":
            yield _Piece(source if is_quoted else source[1:-1], _Kind.QUOTED)
        elif node.type == "ansi_c_string":
            yield _Piece(re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), source[2:-1]), _Kind.QUOTED)
        elif node.type == "brace_expression":
            first, last = (int(each[:9]) for each in source[1:-1].split(".."))
            self.unknowns.spend(10 * abs(last - first))
            step = 1 if first <= last else -1
            yield from _joined(map(str, range(first, last + step, step)), _Kind.BARE)
        elif node.type in ("concatenation", "command_name"):
            for child in node.children:
                yield from self._pieces(child, is_quoted)
        else:
            for at, text in enumerate(re.split(r"\\(.)", source.replace("\\\n", ""))):
                yield _Piece(text, _Kind.QUOTED if text and (at % 2 or is_quoted) else _Kind.BARE)

    def _in_quotes(self, node: Node, start: int, end: int) -> Iterator[_Piece]:
        """The parser's nodes leave out some of the plain text, so that is taken from between the expansions."""
        for inner in [*_expansions_in(node, start, end), None]:
            stop = inner.start_byte if inner else end
            if plain := (node.text or b"")[start - node.start_byte : stop - node.start_byte].decode():
                yield _Piece(re.sub(r'\\\n|\\([$`"\\])', lambda match: match[1] or "", plain), _Kind.QUOTED)
            if inner:
                # The parser may count the blanks before an expansion as part of it.
                if blanks := source_of(inner).removesuffix(source_of(inner).lstrip()):
                    yield _Piece(blanks, _Kind.QUOTED)
                yield from self._expansion(inner, is_quoted=True)
                start = inner.end_byte

    def _expansion(self, node: Node, is_quoted: bool) -> Iterable[_Piece]:
        kind = _Kind.QUOTED if is_quoted else _Kind.EXPANDED
        if node.type == "arithmetic_expansion":
            inner = self.spliced(node, node.children[0].end_byte, node.children[-1].start_byte)
            return [_Piece(self.number(inner), kind)]
        if node.type == "command_substitution":
            return [_Piece(self._output(node), kind)]
        parts = [each for each in node.children[1:] if each.type != "}"]
        if len(parts) == 2 and parts[0].type == "#" and parts[1].type == "subscript":
            return [_Piece(self.count(self._named(parts[1])), kind)]
        if not parts or not parts[0].is_named:
            return [_Piece(self.unknowns.mark(quoted(node)), kind)]
        values = self._named(parts[0])
        self.unknowns.spend(sum(map(len, values)) + len(values))
        if is_quoted and source_of(parts[0]).endswith(("*", "*]")):
            values = [" ".join(values)]
        if not parts[1:]:
            return _joined(values, kind)
        if parts[1].type.lstrip(":") in ("-", "=", "+", "?"):
            return self._with_default(parts, values, kind)
        return _joined((self._edited(node, parts[1].type, parts[2:], each) for each in values), kind)

    def _named(self, node: Node) -> list[str]:
        if node.type != "subscript":
            return self.array(name := source_of(node))[: None if name in ("@", "*") else 1]
        elements = self.array(source_of(node.children[0]))
        if (index := self.spliced(node, node.children[1].end_byte, node.end_byte - 1)) in ("@", "*"):
            return elements
        index = self.number(index)
        return [index] if MARK.search(index) else self._element(elements, int(index))

    def _with_default(self, parts: list[Node], values: list[str], kind: _Kind) -> Iterable[_Piece]:
        """`${NAME:-word}` and its kin. With no colon, a value that is set and empty counts as one."""
        name, sign, text = source_of(parts[0]), parts[1].type, " ".join(values)
        if sign.endswith("?"):
            return _joined(values, kind)
        is_missing = self.unknowns.is_empty(text) if text or ":" in sign else not values
        if isinstance(is_missing, Doubt) and is_missing.usual is None:
            given = "".join(map(self.text, parts[2:]))
            pieces = [_Piece(self.unknowns.mark(is_missing.cause, (given, "" if "+" in sign else text)), kind)]
        elif bool(is_missing) == ("+" in sign):
            return _joined([] if is_missing else values, kind)
        else:
            found = (each for part in parts[2:] for each in self._pieces(part, kind is _Kind.QUOTED))
            pieces = [each._replace(kind=kind) if each.kind is _Kind.BARE else each for each in found]
        if "=" not in sign:
            return pieces
        self.assign(name, text := "".join(each.text for each in pieces))
        return [_Piece(text, kind)]

    def _edited(self, node: Node, sign: str, operands: list[Node], value: str) -> str:
        """`${NAME%pattern}` and its kin."""
        pattern = "".join(map(self.pattern, operands))
        if not MARK.search(value + pattern) and sign in ("^^", ",,") and not pattern:
            return value.upper() if sign == "^^" else value.lower()
        if not MARK.search(value + pattern) and sign in ("#", "##", "%", "%%") and not re.search("[$\"']", pattern):
            self.unknowns.spend(len(value) ** 2)
            cuts = range(len(value) + 1)[:: 1 if sign in ("#", "%%") else -1]
            halves = ((value[:cut], value[cut:])[:: 1 if "#" in sign else -1] for cut in cuts)
            return next((kept for cut_off, kept in halves if fnmatch.fnmatchcase(cut_off, pattern)), value)
        return self.unknowns.mark(quoted(node))

    def _output(self, node: Node) -> str:
        """Of the few programs with which scripts work out their settings."""
        commands = node.named_children
        is_plain = len(commands) == 1 and commands[0].type == "command"
        match self.split(commands[0].named_children) if is_plain else []:
            case ["echo", *words] if not (words and re.fullmatch("-[neE]+", words[0])):
                return " ".join(words)
            case ["expr", *words] if all(re.fullmatch(r"-?[1-9]\d*|[-+*/%()0]", each) for each in words):
                return self.number(" ".join(words))
            case ["dirname", path] if not MARK.search(path):
                return posixpath.dirname(path) or "."
        return self.unknowns.mark(f"the output of {quoted(node)}")


def _joined(elements: Iterable[str], kind: _Kind) -> list[_Piece]:
    return [piece for each in elements for piece in (_Piece(" ", _Kind.BORDER), _Piece(each, kind))][1:]


def _expansions_in(node: Node, start: int, end: int) -> Iterator[Node]:
    for child in (each for each in node.children if start <= each.start_byte and each.end_byte <= end):
        yield from [child] if child.type in _EXPANSIONS else _expansions_in(child, start, end)
