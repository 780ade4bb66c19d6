"""`shardsat explain` and `shardsat diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from shardsat.cli.status import ExitStatus, status_of
from shardsat.cli.values import seconds, share

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Full = Annotated[bool, Option("--full", help="Leave no row out.")]


def explain_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    tensor: Annotated[str, Argument(help="Any name that a pin could fix.", metavar="TENSOR")],
    instead: Annotated[str | None, Option(help="Plan again with this layout for it.", metavar="LAYOUT")] = None,
    time_limit: Annotated[
        float | None, Option(parser=seconds, metavar="SECONDS", help="For planning again. Default: the plan's own.")
    ] = None,
    gap: Annotated[
        float | None, Option(parser=share, metavar="SHARE", help="For planning again. Default: the plan's own.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the new plan here.", metavar="FILE")] = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """Say why a tensor has its layout, and what another would cost."""
    import json

    from shardsat.base.errors import InputError
    from shardsat.base.files import check_writable
    from shardsat.plans.plan import Plan
    from shardsat.report.changes import describe_explanation
    from shardsat.report.progress import progress_line
    from shardsat.tasks.explain import explain

    if output is not None:
        if instead is None:
            raise InputError("there is no new plan to write. Add --instead LAYOUT, or leave out -o.")
        check_writable(output, sources=[plan])
    options = {name: value for name, value in (("time_limit", time_limit), ("gap", gap)) if value is not None}
    with progress_line() as line:
        line.say("planning again" if instead else "reading the plan")
        found = explain(Plan.load(plan), tensor, instead, **options)
    print(json.dumps(found.to_json()) if as_json else describe_explanation(found, full))
    if output and found.instead and found.difference:
        found.instead.save(output)
    raise Exit(status_of(found.instead.status) if found.instead else ExitStatus.DONE)


def diff_command(
    first: Annotated[Path, Argument(help="A plan file.", metavar="FIRST")],
    second: Annotated[Path, Argument(help="Another.", metavar="SECOND")],
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """Show how two plans differ in their options, figures, layouts and collectives."""
    import json

    from shardsat.plans.plan import Plan
    from shardsat.report.changes import describe_difference
    from shardsat.tasks.diff import diff

    found = diff(Plan.load(first), Plan.load(second))
    print(json.dumps(found.to_json()) if as_json else describe_difference(found, full))
