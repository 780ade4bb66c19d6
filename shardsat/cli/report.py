"""`shardsat report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: the plan's name, with .html.", metavar="FILE")
    ] = None,
) -> None:
    """Write one self-contained page about a plan, beside the greedy baselines. An estimate's has advice too."""
    from shardsat.base.files import check_writable, write_whole
    from shardsat.plans.plan import Plan
    from shardsat.report.page import html_report
    from shardsat.report.progress import progress_line

    loaded, output = Plan.load(plan), output or plan.with_suffix(".html")
    check_writable(output, sources=[plan])
    with progress_line() as line:
        line.say("running the baselines" + " and looking for advice" * (loaded.lower_bound is None))
        write_whole(output, [html_report(loaded).encode()])
    print(f"wrote {output}")
