"""`shardsat infer`."""

import gzip
import io
import json
import logging
import re
import sys
import warnings
import zlib
from typing import Annotated, Any

from typer import Argument, Option

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import MAX_FILE_BYTES, parse_json, read_bytes
from shardsat.cli.job import HardwareName

_GZIP_MAGIC = b"\x1f\x8b"


def infer_command(
    cases: Annotated[
        str, Argument(help="One JSON case a line, plain or gzipped; - for standard input.", metavar="CASES")
    ],
    optimal: Annotated[bool, Option("--optimal", help="Add the cheapest legal mapping, and both costs.")] = False,
    hardware: HardwareName = "h100",
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Log each tensor's shape, and its layout before and after.")
    ] = False,
) -> None:
    """Answer as Paddle's greedy rule does, one op a line, and say whether the answer is legal."""
    from shardsat.cost.hardware import Hardware
    from shardsat.tasks.infer.inference import infer

    with located(cases):
        lines = _read_lines(cases)
    device = Hardware.load(hardware)
    if verbose:
        log = logging.getLogger("shardsat.infer")
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
    unanswered = 0
    for number, line in lines:
        case = None
        try:
            case = _parsed(line)
            reply = infer(case, optimal=optimal, hardware=device)
        except InputError as error:
            reply = {"id": case.get("id") if isinstance(case, dict) else None, "error": f"line {number}: {error}"}
            unanswered += 1
        print(json.dumps(reply, separators=(",", ":")))
    if unanswered:
        message = f"{unanswered} of {len(lines)} lines could not be read as cases. Each one's 'error' says why."
        warnings.warn(message, Notice, stacklevel=1)


def _read_lines(path: str) -> list[tuple[int, str]]:
    data = read_bytes(sys.stdin.fileno() if path == "-" else path)
    try:
        data = (
            gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1) if data.startswith(_GZIP_MAGIC) else data
        )
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read the file ({error}). Check the path, and that the file is whole.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it unpacks to over {MAX_FILE_BYTES >> 20} MiB, the most that is read. Split it.")
    # Splitting at other line breaks would cut the JSON strings that hold one.
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), errors="replace"))
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError("it holds no cases. Write one JSON object a line.")
    return numbered


def _parsed(line: str) -> Any:
    try:
        return parse_json(line)
    except InputError as error:
        cause = str(error).replace("at line 1, ", "at ")
        raise InputError(f"{cause} Each line must hold one whole case.") from None
