"""`shardsat calibrate`."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardsat.base.errors import InputError, Notice
from shardsat.base.files import check_writable
from shardsat.cli.values import seconds


def calibrate_command(
    logs: Annotated[list[Path] | None, Argument(help="The output of nccl-tests' programs.", metavar="[LOG...]")] = None,
    plan: Annotated[
        list[Path] | None, Option(help="The estimate of a job that you ran. Repeat it for several.", metavar="FILE")
    ] = None,
    step_seconds: Annotated[
        list[float] | None, Option(parser=seconds, help="What a step took, for each --plan in turn.", metavar="SECONDS")
    ] = None,
    hardware: Annotated[
        str | None, Option(help="A preset or a hardware file to start from. Default: the plan's, or h100.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the hardware file here, and a plot beside it.", metavar="FILE"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the hardware and the fit as JSON.")] = False,
) -> None:
    """Fit the hardware to timings from your own cluster: of nccl-tests, or of your job's steps."""
    from shardsat.report.calibration import describe_calibration, plot_calibration
    from shardsat.tasks.calibrate.calibration import calibrate

    if output is not None:
        check_writable(output, [*(logs or ()), *(plan or ()), *filter(None, [hardware])])
    found = calibrate(
        logs or (), hardware, plan=plan or (), step_seconds=step_seconds or (), name=output.stem if output else None
    )
    print(json.dumps(found.to_json()) if as_json else describe_calibration(found))
    if output is None:
        return
    found.save(output)
    if not found.timings:
        print(f"wrote {output}", file=sys.stderr)
        return
    plot = output.with_name(f"{output.stem}.fit.png")
    try:
        plot_calibration(found, plot)
    except InputError as error:
        warnings.warn(f"there is no plot: {error}", Notice, stacklevel=1)
        print(f"wrote {output}", file=sys.stderr)
    else:
        print(f"wrote {output} and {plot}", file=sys.stderr)
