"""Reading JSON with errors that help, and writing files whole or not at all."""

import itertools
import json
import os
import re
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from shardsat.base.errors import InputError, suggest

FilePath = str | os.PathLike[str]
Record = TypeVar("Record")

# A plan for Llama-3-405B takes 5 MiB, and nests 7 deep.
MAX_FILE_BYTES = 2**27
MAX_NESTING = 32
_TOO_DEEP = f"the JSON nests more than {MAX_NESTING} deep, the most that is read. Check that this is the right file."


def read_json(path: FilePath, finite: bool = True) -> Any:
    return parse_json(read_bytes(path), finite)


def read_text(path: FilePath) -> str:
    content = read_bytes(path)
    return content.decode(json.detect_encoding(content), errors="replace")


def read_bytes(path: FilePath | int) -> bytes:
    try:
        with open(path, "rb") as file:  # A pipe has no size to ask for.
            is_too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            content = (
                b""
                if is_too_large
                else b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), 1 + (MAX_FILE_BYTES >> 20)))
            )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the file ({getattr(error, 'strerror', error)}). Check the path.") from None
    if is_too_large or len(content) > MAX_FILE_BYTES:
        raise InputError(f"the file is over {MAX_FILE_BYTES >> 20} MiB, the most that is read. Check the path.")
    return content


def parse_json(text: str | bytes, finite: bool = True) -> Any:
    """UTF-8, UTF-16 and byte-order marks are all read; a repeated key is refused, and if `finite` so is `Infinity`."""
    try:
        # Given bytes, the standard parser works out the encoding, and unlike msgspec it shows repeated keys.
        constant = _no_constant if finite else float
        return _shallow(json.loads(text, object_pairs_hook=_without_repeats, parse_constant=constant))
    except json.JSONDecodeError as error:
        raise InputError(
            f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). Correct the syntax there."
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not text. Save the file as JSON in UTF-8.") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except MemoryError:
        raise InputError("there is not enough memory to read the file. Check that it is the right one.") from None
    except ValueError as error:
        raise InputError(str(error)) from None


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return value
        level = list(itertools.chain.from_iterable(containers))
    raise InputError(_TOO_DEEP)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {key!r} appears twice in one object. Remove or rename one.")
        found[key] = value
    return found


def _no_constant(word: str) -> NoReturn:
    raise InputError(f'{word} is not JSON. Write a finite number, or the text "inf" or "-inf".')


def convert(data: object, kind: type[Record]) -> Record:
    """Check parsed JSON against a typed record."""
    try:
        return msgspec.convert(data, kind, strict=False)
    except UnicodeError:
        raise InputError("a name holds half of a surrogate pair. Use valid Unicode.") from None
    except msgspec.ValidationError as error:
        message = str(error).replace("`", "'")
        unknown = re.fullmatch(r"Object contains unknown field '(.*)'", message)
        if unknown and issubclass(kind, msgspec.Struct):
            raise InputError(f"unknown key {unknown[1]!r}. {suggest(unknown[1], kind.__struct_fields__)}") from None
        raise InputError(f"{message[0].lower()}{message[1:]}. See docs/formats.md for the form.") from None


def check_format(data: object, expected: str, *earlier: str) -> None:
    """Refuse a file that says it is something else, such as a later version."""
    if isinstance(data, dict) and data.get("format", expected) not in (expected, *earlier):
        raise InputError(
            f"its format is {data['format']!r}, where {expected!r} is needed. "
            "Check the path, or upgrade shardsat if a later version wrote the file."
        )


def check_writable(path: FilePath, sources: Iterable[FilePath] = ()) -> None:
    """Fail before a long search, not after it. `sources` are the files that the job reads."""
    target = Path(path)
    for source in sources:
        if os.path.isfile(target) and os.path.exists(source) and target.samefile(source):
            raise InputError(f"cannot write {target}: it is also the input {source}. Give it a name of its own.")
    if os.path.isdir(target):
        raise InputError(f"cannot write {target}: it is a folder. Give a file's name.")
    if not os.path.isdir(target.parent):
        raise InputError(f"cannot write {target}: there is no folder {target.parent}. Create it first.")


def write_whole(path: FilePath, chunks: Iterable[bytes]) -> None:
    """Write beside the target and rename, so that a failure leaves the old file as it was."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".shardsat-{secrets.token_hex(6)}.tmp")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
            with open(path, "wb") as stream:
                stream.writelines(chunks)
            return
        try:
            with draft.open("xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}). Choose another place, or free some space.") from None


def write_json(path: FilePath, data: object) -> None:
    write_whole(path, [msgspec.json.encode(data), b"\n"])
