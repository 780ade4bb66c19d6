"""A calibration, as text and as a plot."""

import io
import statistics
from collections.abc import Sequence

from shardsat.base.extras import require
from shardsat.base.files import FilePath, write_whole
from shardsat.base.units import format_bytes, format_seconds
from shardsat.report.tables import printable, table
from shardsat.tasks.calibrate.calibration import Calibration
from shardsat.tasks.calibrate.links import by_run, errors, predicted


def describe_calibration(calibration: Calibration) -> str:
    """The error before and after, run by run; the constants; and those that the logs could not determine."""
    start, found = calibration.start, calibration.hardware
    fitted = [(name, f"{getattr(start, name):.3g}", f"{getattr(found, name):.3g}") for name in calibration.fitted]
    left = [(name, f"{getattr(start, name):.3g}", needs) for name, needs in calibration.undetermined.items()]
    rest = "Timings of collectives say nothing of kernels or of memory. Those"
    rest = f"{'All other' if fitted else 'All'} constants" if calibration.runs else rest
    sections = [
        *(_of_the_logs(calibration) if calibration.timings else ()),
        *(_of_the_steps(calibration) if calibration.runs else ()),
        table([("fitted", "was", "is"), *fitted], right=(1, 2)) if fitted else [],
        table([("not determined", "stays", "it needs"), *left], right=(1,)) if left else [],
        [f"{rest} stay as for {printable(start.name)}."],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _of_the_logs(calibration: Calibration) -> list[list[str]]:
    start, found, timings = calibration.start, calibration.hardware, calibration.timings
    before, after = (statistics.median(errors(each, timings)) for each in (start, found))
    heading = (
        f"{printable(found.name)}: off by {after:.1%} at the median of the "
        f"{len(timings)} fitted timings, where {printable(start.name)} is off by {before:.1%}"
    )
    runs: list[Sequence[str]] = [("run", "smallest", "largest", "before", "after", "worst")]
    for label, own in by_run(timings).items():
        sizes, (old, new) = [each.message_bytes for each in own], (errors(each, own) for each in (start, found))
        shares = (f"{each:.0%}" for each in (statistics.median(old), statistics.median(new), max(new)))
        runs.append((label, format_bytes(min(sizes)), format_bytes(max(sizes)), *shares))
    return [[heading], table(runs, right=range(1, 6))]


def _of_the_steps(calibration: Calibration) -> list[list[str]]:
    rows = [
        (
            printable(each.name),
            *map(format_seconds, each[1:4]),
            "not fitted: likely a fault in the job" * each.is_faulty,
        )
        for each in calibration.runs
    ]
    is_a_guess = sum(not each.is_faulty for each in calibration.runs) == 1 and calibration.fitted
    remark = "One run cannot tell the constants apart, so the likeliest was fitted. Add a run with another layout."
    return [table([("step", "measured", "before", "after", ""), *rows], right=(1, 2, 3)), [remark] * bool(is_a_guess)]


def plot_calibration(calibration: Calibration, path: FilePath) -> None:
    """Time against size, as a PNG file: a point for each timing, and a line for the fit."""
    require("plots", "drawing a calibration", "matplotlib")
    from matplotlib.figure import Figure

    figure, picture = Figure(figsize=(9, 5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for number, (label, timings) in enumerate(by_run(calibration.timings).items()):
        sizes, colour = [each.message_bytes for each in timings], f"C{number % 10}"
        marker = "os^Dv"[number // 10 % 5]
        axes.loglog(sizes, [each.seconds for each in timings], marker, color=colour, markersize=3, label=label)
        axes.loglog(sizes, [predicted(calibration.hardware, each) for each in timings], color=colour, linewidth=1)
    axes.set(xlabel="message, bytes", ylabel="seconds", title="Points are measured, and lines are the fit")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=7)
    figure.savefig(picture, format="png", dpi=130)
    write_whole(path, [picture.getvalue()])
