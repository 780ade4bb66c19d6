"""`shardsat compare`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Option

from shardsat.cli.job import Job, takes_job


@takes_job
def compare_command(
    job: Job,
    against: Annotated[Path | None, Option(help="Also price this plan of the same model.", metavar="FILE")] = None,
    recipe: Annotated[
        str | None, Option("--recipe", help="Also price your own layout: dp=8,tp=8,zero=1,sp.", metavar="RECIPE")
    ] = None,
    html: Annotated[Path | None, Option(help="Also write the comparison as one page.", metavar="FILE")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan and the baselines as JSON.")] = False,
    full: Annotated[bool, Option("--full", help="List every baseline and every loss.")] = False,
) -> None:
    """Show the best plan for MODEL beside the standard recipes and the greedy merge."""
    from shardsat.base.files import check_writable, write_whole
    from shardsat.report.comparison import describe_comparison
    from shardsat.report.page import html_report
    from shardsat.tasks.compare.comparison import compare

    if html is not None:
        check_writable(html, filter(None, (job.model, job.hardware, job.pins, against)))
    result = job.run(functools.partial(compare, against=against, recipe=recipe), against)
    if html is not None and result.plan.cost is not None:
        write_whole(html, [html_report(result).encode()])
    job.finish(result.plan, result.to_json if as_json else None, lambda: describe_comparison(result, full))
