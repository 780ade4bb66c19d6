"""`shardsat solve`."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from shardsat.cli import values
from shardsat.cli.status import status_of

if TYPE_CHECKING:
    from shardsat.solver.iopddl.solve import Solution

# Kept back from the time limit for starting Python and stopping the search, so that the process ends within it.
_RESERVE_SECONDS, _RESERVE_SHARE = 2.0, 0.05


def solve_command(
    problem: Annotated[Path, Argument(help="An IOPDDL contest problem: JSON, plain or gzipped.", metavar="PROBLEM")],
    time_limit: Annotated[
        float, Option(parser=values.seconds, metavar="SECONDS", help="For reading the file and solving it.")
    ] = 60.0,
    gap: Annotated[
        float,
        Option(parser=values.share, metavar="SHARE", help="Stop within this share of the bound. 0 asks for a proof."),
    ] = 0.0,
    threads: Annotated[int | None, Option(help="Default: the cores, up to 8.")] = None,
    seed: Annotated[int, Option(help="For the search's random choices.")] = 0,
    without: Annotated[list[str] | None, Option(help="Switch a step of the search off.", metavar="STEP")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the result here.", metavar="FILE")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON, with the solution.")] = False,
) -> None:
    """Solve a sharding problem of the IOPDDL contest, with a proved lower bound."""
    started = time.monotonic()
    from shardsat.base.files import check_writable, write_whole
    from shardsat.report.progress import progress_line
    from shardsat.solver.iopddl.solve import solve
    from shardsat.solver.settings import checked_seconds

    if output is not None:
        check_writable(output, [problem])
    if (seconds := checked_seconds(time_limit)) is not None:
        # A short limit is not spent on imports, or it would leave nothing.
        seconds -= min(_RESERVE_SECONDS, _RESERVE_SHARE * seconds) + min(time.monotonic() - started, seconds / 4)
    with progress_line() as line:
        line.say("reading the problem")

        def report(cost: int | None, bound: int) -> None:
            line.say(f"{'no solution yet' if cost is None else f'cost {cost:,}'}, bound {bound:,}")

        result = solve(
            problem, time_limit=seconds, gap=gap, threads=threads, seed=seed, without=without or (), progress=report
        )
    # Totals can pass 64 bits, which the standard encoder writes exactly.
    encoded = json.dumps(result.to_json(), separators=(",", ":"))
    try:
        if output is not None and not status_of(result.status):
            write_whole(output, [encoded.encode(), b"\n"])
    finally:
        if as_json:
            print(encoded)
        if status_of(result.status):
            print(f"{result.status}: {result.reason}", file=sys.stderr)
        elif not as_json:
            print(_summary(result))
    raise typer.Exit(status_of(result.status))


def _summary(result: "Solution") -> str:
    from shardsat.report.text import format_gap

    assert result.solution is not None and result.gap is not None
    lines = [
        f"{result.status}: cost {result.cost}, lower bound {result.lower_bound}, gap {format_gap(result.gap)}",
        f"{len(result.solution)} nodes, {result.seconds:.1f} s{', interrupted' if result.interrupted else ''}"
        + ("" if result.peak_usage is None else f", peak usage {result.peak_usage}"),
    ]
    shown = len(result.solution) <= 30
    return "\n".join([*lines, f"solution {result.solution}" if shown else "--json or -o FILE gives the solution."])
