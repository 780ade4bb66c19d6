"""`shardsat sweep`."""

import functools
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.units import parse_counts
from shardsat.cli.job import Job, takes_job
from shardsat.cli.status import ExitStatus


@functools.partial(
    takes_job, without=("mesh", "devices", "memory", "output", "dump_network", "target", "hardware", "price")
)
def sweep_command(
    job: Job,
    devices: Annotated[
        list[str], Option(help="How many devices every mesh has. Use commas for several counts.", metavar="N")
    ],
    hardware: Annotated[
        list[str] | None, Option(help="Presets or hardware files, with commas. Default: h100.", metavar="NAMES")
    ] = None,
    price: Annotated[
        str | None, Option(help="Of one device for an hour: 2.50, or h100=2.50,b200=4.", metavar="DOLLARS")
    ] = None,
    memory: Annotated[
        list[str] | None, Option(help="Limit per device. Repeat it, or use commas, for several.", metavar="SIZE")
    ] = None,
    pareto: Annotated[bool, Option("--pareto", help="Add ever tighter limits, to draw time against memory.")] = False,
    max_axes: Annotated[int, Option(help="The most axes that a mesh has.")] = 3,
    no_cut: Annotated[bool, Option("--no-cut", help="Give each mesh a search of its own, and so a plan.")] = False,
    workers: Annotated[int | None, Option(help="Local processes. Default: the cores, up to 8.")] = None,
    scheduler: Annotated[str | None, Option(help="Run on this Dask scheduler.", metavar="ADDRESS")] = None,
    output: Annotated[
        Path,
        Option("--output", "-o", help="For the tables, the plots, the best plan and finished points.", metavar="DIR"),
    ] = Path("sweep"),
    as_json: Annotated[bool, Option("--json", help="Print the table as JSON.")] = False,
    full: Annotated[bool, Option("--full", help="List every mesh under every limit.")] = False,
) -> None:
    """Search as plan --devices does, and show every mesh. Run it again to resume."""
    import json
    import re

    from shardsat.report.progress import progress_bar
    from shardsat.report.sweeps import describe_sweep, plot_sweep
    from shardsat.tasks.sweep.sweep import sweep

    # A comma before exactly three digits might group thousands, so it is left for the size's reader to refuse.
    limits = [each for entry in memory or () for each in re.split(r"(?<!\d),|,(?!\d{3}(?!\d))", entry)]
    with located("--devices"):
        counts = [each for entry in devices for each in parse_counts(entry)]
    kinds = [
        each for entry in hardware or ["h100"] for each in ([entry] if Path(entry).is_file() else entry.split(","))
    ]
    keywords = job.keywords()
    keywords |= {"hardware": [each.strip() for each in kinds], "price": price}
    keywords |= {"pareto": pareto, "max_axes": max_axes, "cut": not no_cut, "workers": workers, "scheduler": scheduler}
    graph = job.load()
    with progress_bar("searches") as advance:
        found = sweep(graph, counts, memory=limits, folder=output, progress=advance, **keywords)
    print(json.dumps(found.to_json()) if as_json else describe_sweep(found, full))
    try:
        with warnings.catch_warnings(action="ignore"):  # A font may lack a letter of the model's name.
            plot_sweep(found, output)
    except InputError as error:
        warnings.warn(f"there are no plots: {error}", Notice, stacklevel=1)
    print(f"wrote {output}, with {found.reused} searches from earlier runs", file=sys.stderr)
    statuses = {point.status for point in found.points}
    if statuses == {"refused"}:
        raise InputError(f"no mesh suits the input. On {found.points[0].mesh}: {found.points[0].note}")
    raise Exit(
        ExitStatus.DONE
        if found.best
        else ExitStatus.NO_PLAN_IN_TIME
        if "unknown" in statuses
        else ExitStatus.INFEASIBLE
    )
