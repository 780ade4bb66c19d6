"""`shardsat calibrate`."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardsat.base.errors import InputError, Notice
from shardsat.base.files import check_writable
from shardsat.cli.job import HardwareName


def calibrate_command(
    logs: Annotated[list[Path], Argument(help="The output of nccl-tests' programs.", metavar="LOG...")],
    hardware: HardwareName = "h100",
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the hardware file here, and a plot beside it.", metavar="FILE"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the hardware and the fit as JSON.")] = False,
) -> None:
    """Fit the hardware's links to timings from your own cluster."""
    from shardsat.report.calibration import describe_calibration, plot_calibration
    from shardsat.tasks.calibrate.fit import calibrate

    if output is not None:
        check_writable(output, [*logs, hardware])
    found = calibrate(logs, hardware, name=output.stem if output else None)
    print(json.dumps(found.to_json()) if as_json else describe_calibration(found))
    if output is None:
        return
    found.save(output)
    plot = output.with_name(f"{output.stem}.fit.png")
    try:
        plot_calibration(found, plot)
    except InputError as error:
        warnings.warn(f"there is no plot: {error}", Notice, stacklevel=1)
        print(f"wrote {output}", file=sys.stderr)
    else:
        print(f"wrote {output} and {plot}", file=sys.stderr)
