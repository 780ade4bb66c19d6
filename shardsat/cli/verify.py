"""`shardsat verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shardsat.cli.status import ExitStatus


def verify_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    seed: Annotated[int, Option(help="For the random data.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Check a plan's legality, price and numbers afresh."""
    import json

    from shardsat.base.errors import located
    from shardsat.plans.plan import Plan
    from shardsat.report.progress import progress_line
    from shardsat.tasks.verify.verdict import verify

    with progress_line() as line:
        line.say("checking")
        loaded = Plan.load(plan)
        with located(str(plan)):
            verdict = verify(loaded, seed=seed)
    print(json.dumps(verdict.to_json()) if as_json else verdict)
    raise typer.Exit(ExitStatus.DONE if verdict else ExitStatus.CHECK_FAILED)
