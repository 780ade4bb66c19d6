"""`shardsat estimate`."""

import functools
from typing import Annotated

from typer import Option

from shardsat.cli.job import Job, takes_job
from shardsat.cli.values import count


@functools.partial(takes_job, without=("mesh", "devices", "dump_network"))
def estimate_command(
    job: Job,
    recipe: Annotated[str, Option("--recipe", help="Your layout, like dp=16,tp=8,zero=1,sp.", metavar="RECIPE")],
    devices: Annotated[
        int | None, Option(parser=count, metavar="N", help="Check that the recipe's degrees multiply to this.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan file instead of the summary.")] = False,
    full: Annotated[bool, Option("--full", help="List every weight, even past one screen.")] = False,
) -> None:
    """Price your own layout for MODEL, with no search."""
    from shardsat.baselines.recipe import Recipe
    from shardsat.report.text import describe
    from shardsat.tasks.estimate import estimate

    checked = Recipe(recipe)
    job.check_output()
    result = estimate(job.load(), checked, devices=devices, **job.keywords())
    job.finish(result, result.to_json if as_json else None, lambda: describe(result, full))
