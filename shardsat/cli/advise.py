"""`shardsat advise`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardsat.cli.values import seconds


def advise_command(
    plan: Annotated[Path, Argument(help="The estimate of your job, from estimate -o.", metavar="PLAN")],
    hardware: Annotated[
        str | None, Option(help="A preset or a hardware file, such as calibrate writes. Default: the plan's.")
    ] = None,
    time_limit: Annotated[float, Option(parser=seconds, metavar="SECONDS", help="For pricing the changes.")] = 8.0,
    as_json: Annotated[bool, Option("--json", help="Print the changes as JSON.")] = False,
) -> None:
    """List the single changes to your job that would help most."""
    from shardsat.report.advice import describe_advice
    from shardsat.tasks.advise.advice import advise

    found = advise(plan, hardware, time_limit=time_limit)
    print(json.dumps(found.to_json()) if as_json else describe_advice(found))
