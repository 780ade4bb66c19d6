"""`shardsat plan`."""

from typing import Annotated

from typer import Option

from shardsat.base.garbage import collecting_rarely
from shardsat.cli.job import Job, takes_job


@takes_job
@collecting_rarely()
def plan_command(
    job: Job,
    as_json: Annotated[bool, Option("--json", help="Print the plan file instead of the summary.")] = False,
    full: Annotated[bool, Option("--full", help="List every weight, even past one screen.")] = False,
) -> None:
    """Find the best plan for MODEL on a mesh, with a proved lower bound."""
    from shardsat.planning.planner import plan
    from shardsat.report.text import describe

    result = job.run(plan)
    job.finish(result, result.to_json if as_json else None, lambda: describe(result, full))
