"""`shardsat infer`."""

import gzip
import json
import logging
import re
import sys
import zlib
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardsat.cli.job import HardwareName
from shardsat.errors import InputError, located

if TYPE_CHECKING:
    from shardsat.cost.hardware import Hardware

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

    with located(cases):
        lines = _read_lines(cases)
    device = Hardware.load(hardware)
    if verbose:
        log = logging.getLogger("shardsat.infer")
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
    for number, line in enumerate(lines, 1):
        if line.strip():
            print(json.dumps(_reply(line, number, optimal, device), separators=(",", ":")))


def _read_lines(path: str) -> list[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
            data = file.read()
        data = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the file ({cause}). Check the path, and that the file is whole.") from None
    # Splitting at other line breaks would cut the JSON strings that hold one.
    return re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), errors="replace"))


def _reply(line: str, number: int, optimal: bool, hardware: "Hardware") -> dict[str, Any]:
    from shardsat.files import parse_json
    from shardsat.planning.inference import infer

    case = None
    try:
        case = parse_json(line)
        return infer(case, optimal=optimal, hardware=hardware)
    except InputError as error:
        return {"id": case.get("id") if isinstance(case, dict) else None, "error": f"line {number}: {error}"}
