"""`[ ... ]`, `[[ ... ]]` and `test`."""

import fnmatch
import glob
import operator
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from shardsat.frameworks.script.unknowns import MARK, Doubt, Truth, both, negated
from shardsat.frameworks.script.words import Words, quoted

_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARING = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMBERS)


class _Term(NamedTuple):
    text: str
    pattern: str


def tested(node: Node, words: Words) -> Truth:
    """The parser groups a test's operators wrongly, so its terms are taken in a row and grouped here."""
    if node.children[0].type == "[[":
        patterns = ((words.text(each), words.pattern(each)) for each in _terms(node.children[1:-1]))
        return _Test(node, words, [_Term(*each) for each in patterns], is_extended=True).outcome()
    given = node.children[1:-1] if node.type == "test_command" else node.children_by_field_name("argument")
    return _Test(node, words, [_Term(each, glob.escape(each)) for each in words.split(_terms(given))]).outcome()


def _terms(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        is_compound = node.type in ("binary_expression", "unary_expression", "parenthesized_expression")
        yield from _terms(node.children) if is_compound else [node]


class _Test:
    def __init__(self, node: Node, words: Words, terms: list[_Term], is_extended: bool = False) -> None:
        self._words, self._terms, self._is_extended = words, deque(terms), is_extended
        self._undecided = Doubt(quoted(node))

    def outcome(self) -> Truth:
        """A faulty test fails, as it does in Bash."""
        has_unknowns = any(MARK.search(each.text) for each in self._terms)
        try:
            truth = self._any()
        except (IndexError, ValueError):
            return has_unknowns and self._undecided
        return (has_unknowns and self._undecided) if self._terms else truth

    def _takes(self, *signs: str) -> bool:
        return bool(self._terms) and self._terms[0].text in signs and bool(self._terms.popleft())

    def _any(self) -> Truth:
        truth = self._all()
        while self._takes("||", "-o"):
            truth = negated(both(negated(truth), negated(self._all())))
        return truth

    def _all(self) -> Truth:
        truth = self._one()
        while self._takes("&&", "-a"):
            truth = both(truth, self._one())
        return truth

    def _one(self) -> Truth:
        terms, unknowns = self._terms, self._words.unknowns
        if len(terms) > 2 and terms[1].text in _COMPARING:
            return self._compared(terms.popleft().text, terms.popleft().text, terms.popleft())
        if len(terms) > 1 and self._takes("!"):
            return negated(self._one())
        if self._takes("("):
            truth = self._any()
            return self._takes(")") and truth
        if len(terms) > 1 and re.fullmatch("-[a-zA-Z]", terms[0].text):
            sign, operand = terms.popleft().text, terms.popleft().text
            if sign == "-v":
                return negated(unknowns.is_empty("".join(each or "set" for each in self._words.array(operand))))
            if sign in ("-z", "-n"):
                return unknowns.is_empty(operand) if sign == "-z" else negated(unknowns.is_empty(operand))
            return self._undecided
        return negated(unknowns.is_empty(terms.popleft().text))

    def _compared(self, one: str, sign: str, other: _Term) -> Truth:
        unknowns = self._words.unknowns
        if sign in _NUMBERS and self._is_extended and not MARK.search(one + other.text):
            one, other = self._words.number(one), other._replace(text=self._words.number(other.text))
        if sign in ("=", "==", "!=") and "" in (one, other.text) and other.pattern == other.text:
            truth = unknowns.is_empty(one + other.text)
            return negated(truth) if sign == "!=" else truth
        if doubts := unknowns.within(one + other.text):
            # With no arguments, their count is 0.
            is_usual = [each.unset for each in doubts] == ["#"] and MARK.fullmatch(one)
            usual = self._compared("0", sign, other) if is_usual else None
            return Doubt(doubts[0].cause, usual if isinstance(usual, bool) else None)
        if sign in _NUMBERS:
            return bool(_NUMBERS[sign](int(one), int(other.text)))
        if sign in ("=", "==", "!=") and "(" not in other.pattern:
            return fnmatch.fnmatchcase(one, other.pattern) != (sign == "!=")
        return self._undecided
