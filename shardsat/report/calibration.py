"""A calibration, as text and as a plot."""

import io
import statistics
from collections import defaultdict
from collections.abc import Sequence

from shardsat.base.extras import require
from shardsat.base.files import FilePath, write_whole
from shardsat.base.units import format_bytes
from shardsat.report.tables import printable, table
from shardsat.tasks.calibrate.fit import Calibration, errors, predicted
from shardsat.tasks.calibrate.logs import Timing


def describe_calibration(calibration: Calibration) -> str:
    """The error before and after, run by run; the constants; and those that the logs could not determine."""
    start, found = calibration.start, calibration.hardware
    before = statistics.median(errors(start, calibration.timings))
    heading = (
        f"{printable(found.name)}: off by {calibration.median_error:.1%} at the median of the "
        f"{len(calibration.timings)} fitted timings, where {printable(start.name)} is off by {before:.1%}"
    )
    runs: list[Sequence[str]] = [("run", "smallest", "largest", "before", "after", "worst")]
    for label, timings in _by_run(calibration).items():
        sizes, (old, new) = [each.message_bytes for each in timings], (errors(each, timings) for each in (start, found))
        shares = (f"{each:.0%}" for each in (statistics.median(old), statistics.median(new), max(new)))
        runs.append((label, format_bytes(min(sizes)), format_bytes(max(sizes)), *shares))
    fitted = [(name, f"{getattr(start, name):.3g}", f"{getattr(found, name):.3g}") for name in calibration.fitted]
    left = [(name, f"{getattr(start, name):.3g}", needs) for name, needs in calibration.undetermined.items()]
    sections = [
        [heading],
        table(runs, right=range(1, 6)),
        table([("fitted", "was", "is"), *fitted], right=(1, 2)) if fitted else [],
        table([("not determined", "stays", "it needs"), *left], right=(1,)) if left else [],
        [f"Timings of collectives say nothing of kernels or of memory. Those stay as for {printable(start.name)}."],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def plot_calibration(calibration: Calibration, path: FilePath) -> None:
    """Time against size, as a PNG file: a point for each timing, and a line for the fit."""
    require("plots", "drawing a calibration", "matplotlib")
    from matplotlib.figure import Figure

    figure, picture = Figure(figsize=(9, 5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for number, (label, timings) in enumerate(_by_run(calibration).items()):
        sizes, colour = [each.message_bytes for each in timings], f"C{number % 10}"
        marker = "os^Dv"[number // 10 % 5]
        axes.loglog(sizes, [each.seconds for each in timings], marker, color=colour, markersize=3, label=label)
        axes.loglog(sizes, [predicted(calibration.hardware, each) for each in timings], color=colour, linewidth=1)
    axes.set(xlabel="message, bytes", ylabel="seconds", title="Points are measured, and lines are the fit")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=7)
    figure.savefig(picture, format="png", dpi=130)
    write_whole(path, [picture.getvalue()])


def _by_run(calibration: Calibration) -> dict[str, list[Timing]]:
    runs = defaultdict(list)
    for each in sorted(calibration.timings):
        nodes = f"{each.group.nodes} nodes" if each.group.nodes > 1 else "1 node"
        runs[f"{each.collective}, {each.group.devices} GPUs on {nodes}"].append(each)
    return runs
