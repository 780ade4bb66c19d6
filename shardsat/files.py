"""Reading JSON with errors that help, and writing files whole or not at all."""

import json
import os
import re
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from shardsat.errors import InputError, suggest

FilePath = str | os.PathLike[str]
Record = TypeVar("Record")


def read_json(path: FilePath) -> Any:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the file ({error.strerror}). Check the path.") from None
    return parse_json(content)


def parse_json(text: str | bytes) -> Any:
    """UTF-8, UTF-16 and byte-order marks are all read; a repeated key is refused."""
    try:
        # Given bytes, the standard parser works out the encoding, and unlike msgspec it shows repeated keys.
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        raise InputError(
            f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). Correct the syntax there."
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not text. Save the file as JSON in UTF-8.") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply. Check that this is the right file.") from None
    except ValueError as error:
        raise InputError(str(error)) from None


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


def check_format(data: object, expected: str) -> None:
    """Refuse a file that says it is something else, such as a later version."""
    if isinstance(data, dict) and data.get("format", expected) != expected:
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
