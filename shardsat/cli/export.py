"""`shardsat export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    to: Annotated[str, Option(metavar="dtensor|jax|paddle", help="The library that will read it.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here, not to standard output.", metavar="FILE")
    ] = None,
    form: Annotated[
        str | None, Option("--format", metavar="json|python", help="Default: python for a .py file, or else json.")
    ] = None,
) -> None:
    """Write a plan's placements, by parameter name."""
    from shardsat.base.files import check_writable, write_whole
    from shardsat.planning.result import Plan
    from shardsat.tasks.export import export

    if output is not None:
        check_writable(output, sources=[plan])
    text = export(Plan.load(plan), to, form or ("python" if output and output.suffix.lower() == ".py" else "json"))
    if output is None:
        print(text, end="")
    else:
        write_whole(output, [text.encode()])
