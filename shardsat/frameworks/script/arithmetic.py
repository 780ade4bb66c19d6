"""Bash's arithmetic, on text whose `$` expansions are done."""

import operator
import re
from collections import deque
from collections.abc import Callable

_TOKEN = re.compile(r"\w+#\w+|\w+|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|\S")
_BITS = 64


class NoNumber(Exception):
    """The expression is faulty, or reads a value that is not known."""

    def __init__(self, text: str = "") -> None:
        self.text = text


def _quotient(one: int, other: int) -> int:
    if not other:
        raise NoNumber
    return abs(one) // abs(other) * (1 if (one < 0) == (other < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise NoNumber
    return int(pow(base, exponent, 2**_BITS))


# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda one, other: bool(one or other)},
    {"&&": lambda one, other: bool(one and other)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda one, other: one << other % _BITS, ">>": lambda one, other: one >> other % _BITS},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda one, other: one - other * _quotient(one, other)},
    {"**": _power},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}
_STEPS = {"++": 1, "--": -1}
_ASSIGNING = {"=", *(f"{sign}=" for sign in ("+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^"))}

_Value = Callable[[], int]
"""It is worked out only when it is needed, since `&&`, `||` and `?` skip an operand."""


def assigned_names(text: str) -> list[str]:
    tokens = ["", *_TOKEN.findall(text), ""]
    around = zip(tokens, tokens[1:], tokens[2:], strict=False)
    return [
        name
        for before, name, after in around
        if name.isidentifier() and (after in _ASSIGNING or after in _STEPS or before in _STEPS)
    ]


class Arithmetic:
    def __init__(self, read: Callable[[str], str], write: Callable[[str, str], None]) -> None:
        self._read, self._write = read, write

    def value(self, text: str) -> int:
        tokens = deque([*(_TOKEN.findall(text) or ["0"]), ""])
        value = self._sequence(tokens)
        if tokens[0]:
            raise NoNumber(text)
        return value()

    def _sequence(self, tokens: deque[str]) -> _Value:
        values = [self._assignment(tokens)]
        while _takes(tokens, ","):
            values.append(self._assignment(tokens))
        return lambda: [each() for each in values][-1]

    def _assignment(self, tokens: deque[str]) -> _Value:
        if not (tokens[0].isidentifier() and tokens[1] in _ASSIGNING):
            return self._choice(tokens)
        name, sign, value = tokens.popleft(), tokens.popleft()[:-1], self._assignment(tokens)
        return lambda: self._stored(name, _BINARY[sign][1](self._variable(name), value()) if sign else value())

    def _choice(self, tokens: deque[str]) -> _Value:
        condition = self._binary(tokens, 0)
        if not _takes(tokens, "?"):
            return condition
        one = self._sequence(tokens)
        _expect(tokens, ":")
        other = self._choice(tokens)
        return lambda: one() if condition() else other()

    def _binary(self, tokens: deque[str], least: int) -> _Value:
        value = self._unary(tokens)
        while tokens[0] in _BINARY and (level := _BINARY[tokens[0]][0]) >= least:
            sign = tokens.popleft()
            value = _applied(sign, value, self._binary(tokens, level + (sign != "**")))
        return value

    def _unary(self, tokens: deque[str]) -> _Value:
        if not tokens[0]:
            raise NoNumber
        if (token := tokens.popleft()) in _STEPS and tokens[0].isidentifier():
            name = tokens.popleft()
            return lambda: self._stored(name, self._variable(name) + _STEPS[token])
        if token in _UNARY:
            operand = self._unary(tokens)
            return lambda: _wrapped(_UNARY[token](operand()))
        if token == "(":
            inner = self._sequence(tokens)
            _expect(tokens, ")")
            return inner
        if token.isidentifier() and tokens[0] in _STEPS:
            step = _STEPS[tokens.popleft()]
            return lambda: self._stored(token, self._variable(token) + step) - step
        return lambda: self._variable(token) if token.isidentifier() else _literal(token)

    def _variable(self, name: str) -> int:
        return self.value(self._read(name))

    def _stored(self, name: str, value: int) -> int:
        self._write(name, str(_wrapped(value)))
        return _wrapped(value)


def _applied(sign: str, one: _Value, other: _Value) -> _Value:
    def value() -> int:
        first = one()
        if sign == ("||" if first else "&&"):
            return int(bool(first))
        return _wrapped(_BINARY[sign][1](first, other()))

    return value


def _literal(token: str) -> int:
    base, _, digits = token.rpartition("#")
    try:
        return _wrapped(int(digits, int(base or (16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10))))
    except ValueError:
        raise NoNumber(token) from None


def _wrapped(number: int) -> int:
    return int((number + 2 ** (_BITS - 1)) % 2**_BITS - 2 ** (_BITS - 1))


def _takes(tokens: deque[str], sign: str) -> bool:
    return tokens[0] == sign and bool(tokens.popleft())


def _expect(tokens: deque[str], sign: str) -> None:
    if not _takes(tokens, sign):
        raise NoNumber
