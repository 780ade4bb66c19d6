"""Reading JSON that is nearly all lists of whole numbers, most of them repeated, a chunk at a time.

Each innermost list is cut out, and parsed once however often it occurs. Each run of such lists is replaced by
`[its number]`. What is left is a few lines, and goes to an ordinary parser.
"""

import bisect
import gzip
import hashlib
import io
import json
import math
import re
import zlib
from array import array
from decimal import Decimal
from typing import Any, TextIO

import msgspec

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError
from shardsat.base.files import FilePath, parse_json

_CHUNK = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_KEY = 32
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_WHOLE_NUMBERS = msgspec.json.Decoder(list[int])


class Scanner:
    """List k is `numbers[starts[k] : starts[k + 1]]`, unless `faults[k]` says what is wrong with it."""

    def __init__(self) -> None:
        self.numbers, self.starts = array("q"), array("q", [0])
        self.faults: dict[int, str] = {}
        self.runs: list[array[int]] = []
        self._known: dict[str | bytes, int] = {}
        self._outline = io.StringIO()
        self._offsets = [(0, 0)]
        """Where each piece starts in the outline, and in the file."""

    def scan(self, path: FilePath, deadline: Deadline) -> Any:
        """The outline: the file's value, in which `[k]` stands for the lists `runs[k]`. The file may be gzipped."""
        try:
            with open(path, "rb") as file:
                packed = file.peek(2).startswith(_GZIP_MAGIC)
                stream: Any = gzip.GzipFile(fileobj=file) if packed else file
                self._cut(io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), newline=""), deadline)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"the gzip stream is damaged or cut short ({error}). Copy the file again.") from None
        except OSError as error:
            raise InputError(f"cannot read the file ({error.strerror}). Check the path.") from None
        except UnicodeError:
            raise InputError("this is not text. Give JSON in UTF-8, plain or gzipped.") from None
        self._known.clear()
        return self._parsed(self._outline.getvalue())

    def _cut(self, text: TextIO, deadline: Deadline) -> None:
        buffer, at, passed, in_run = "", 0, 0, False
        while chunk := text.read(max(_CHUNK, len(buffer) - at)):
            deadline.check()
            buffer, at, passed = buffer[at:] + chunk, 0, passed + at
            while (closing := buffer.find("]", at)) >= 0:
                if (quote := buffer.find('"', at, closing)) >= 0:
                    if not (string := _STRING.match(buffer, quote)):
                        break  # It ends in a later chunk.
                    closing, opening = string.end() - 1, -1
                else:
                    opening = buffer.rfind("[", at, closing)
                if opening < 0:
                    self._keep(buffer[at : closing + 1], passed + at)
                else:
                    if not in_run or buffer[at:opening].strip(" \t\r\n") != ",":
                        self._keep(f"{buffer[at:opening]}[{len(self.runs)}]", passed + at)
                        self.runs.append(array("q"))
                    self.runs[-1].append(self._number_of(buffer[opening : closing + 1]))
                at, in_run = closing + 1, opening >= 0
        self._keep(buffer[at:], passed + at)

    def _keep(self, piece: str, offset: int) -> None:
        self._offsets.append((self._outline.tell(), offset))
        self._outline.write(piece)

    def _number_of(self, listed: str) -> int:
        key = listed if len(listed) <= _LONGEST_KEY else hashlib.sha256(listed.encode()).digest()
        if (number := self._known.get(key)) is None:
            number = self._known[key] = len(self.starts) - 1
            try:
                self.numbers.fromlist(_whole_numbers(listed))
            except InputError as error:
                self.faults[number] = str(error)
            except OverflowError:
                self.faults[number] = "a number is beyond 64 bits. Scale it down, or write 10^18 for a forbidden cost."
            self.starts.append(len(self.numbers))
        return number

    def _parsed(self, outline: str) -> Any:
        try:
            json.loads(outline)
        except json.JSONDecodeError as error:
            start, offset = self._offsets[bisect.bisect_right(self._offsets, error.pos, key=lambda pair: pair[0]) - 1]
            raise InputError(
                f"not valid JSON at character {offset + error.pos - start + 1} ({error.msg}). "
                "Correct the syntax there, or copy the file again if it was cut short."
            ) from None
        except (RecursionError, ValueError):
            pass  # `parse_json` has words for these.
        return parse_json(outline)


def _whole_numbers(listed: str) -> list[int]:
    try:
        return _WHOLE_NUMBERS.decode(listed)
    except msgspec.DecodeError:
        pass
    try:  # Slowly, to take 15.0 and 1e18 exactly, and to name the entry that is neither.
        entries = json.loads(listed, parse_float=Decimal, parse_int=Decimal)
    except (ValueError, ArithmeticError) as error:
        near = listed[max(0, getattr(error, "pos", 0) - 20) :][:40]
        raise InputError(f"not valid JSON near {near!r}. Correct the syntax there.") from None
    for index, entry in enumerate(entries):
        if not isinstance(entry, Decimal) or entry != entry.to_integral_value():
            shown = entry if isinstance(entry, Decimal) else json.dumps(entry)
            hint = ", such as 10^18 for a forbidden cost" if entry == math.inf else ""
            raise InputError(f"entry {index} is {shown}. Write a whole number{hint}.")
        if entry.copy_abs() >= 2**63:
            raise OverflowError
    return [int(entry) for entry in entries]
