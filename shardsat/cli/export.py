"""`shardsat export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export_command(
    plan: Annotated[Path, Argument(help="A plan file.", metavar="PLAN")],
    to: Annotated[
        str,
        Option(
            metavar="LIBRARY",
            help="For settings: megatron, torchtitan, deepspeed, transformers or paddle-parallelize. "
            "For each tensor's placements: dtensor, jax or paddle.",
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here, not to standard output.", metavar="FILE")
    ] = None,
    form: Annotated[
        str | None,
        Option(
            "--format",
            metavar="flags|shell|json|python",
            help="Default: python for a .py file, shell for a .sh file, or else the library's usual form.",
        ),
    ] = None,
) -> None:
    """Write a plan as a framework's settings, or as placements by parameter name."""
    from shardsat.base.files import check_writable, write_whole
    from shardsat.plans.plan import Plan
    from shardsat.tasks.export import export, forms_of

    if output is not None:
        check_writable(output, sources=[plan])
    by_suffix = {".py": "python", ".sh": "shell"}.get(output.suffix.lower() if output else "")
    form = form or (by_suffix if by_suffix in forms_of(to) else None)
    text = export(Plan.load(plan), to, form)
    if output is None:
        print(text, end="")
    else:
        write_whole(output, [text.encode()])
