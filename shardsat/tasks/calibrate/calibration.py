"""From logs of nccl-tests, and from the measured steps of the user's own jobs, to a hardware file."""

import math
import os
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.files import FilePath, write_json
from shardsat.cost.hardware import Hardware
from shardsat.plans.plan import Plan
from shardsat.tasks.calibrate.links import RUNS_NEEDED, errors, fit_logs
from shardsat.tasks.calibrate.logs import Timing
from shardsat.tasks.calibrate.runs import SPREADS, OwnRun, Repricer, fit_runs

MAX_RUNS = 32


@dataclass(frozen=True)
class Calibration:
    hardware: Hardware
    start: Hardware
    timings: list[Timing]
    fitted: list[str]
    runs: list[OwnRun] = field(default_factory=list)

    @property
    def undetermined(self) -> dict[str, str]:
        """The links' constants that the logs leave as they were, each with the run that would determine it."""
        return {name: needs for name, needs in RUNS_NEEDED.items() if self.timings and name not in self.fitted}

    @property
    def median_error(self) -> float:
        """Of the timings and the steps themselves, as a share of their times."""
        of_runs = (abs(each.seconds_after / each.measured_seconds - 1) for each in self.runs)
        return statistics.median([*errors(self.hardware, self.timings), *of_runs])

    @property
    def faults(self) -> list[str]:
        """For each run that no cluster explains, what to look for."""
        return [_fault(each) for each in self.runs if each.is_faulty]

    def to_json(self) -> dict[str, Any]:
        return {
            "hardware": self.hardware.to_json(),
            "fitted": self.fitted,
            "undetermined": self.undetermined,
            "timings": len(self.timings),
            "median_error": self.median_error,
            "runs": [each._asdict() for each in self.runs],
            "faults": self.faults,
        }

    def save(self, path: FilePath) -> None:
        """As a hardware file."""
        write_json(path, self.hardware.to_json())


def _fault(run: OwnRun) -> str:
    ratio = run.measured_seconds / run.seconds_after
    if ratio < 1:
        return (
            f"{run.name} is {1 / ratio:.1f} times as fast as priced, which no cluster explains. The likely fault is "
            "that the plan is another job: check its batch, sequence and hardware, and that a whole step was timed."
        )
    return (
        f"{run.name} takes {ratio:.1f} times as long as priced, which no cluster explains, so there is likely a fault "
        "in the job. Look for a slow data loader, a straggler, attention that is not fused, 32-bit products, or NCCL "
        "on sockets. If the network really is that slow, calibrate with logs of nccl-tests."
    )


def calibrate(
    logs: FilePath | Iterable[FilePath] = (),
    hardware: Hardware | FilePath | None = None,
    *,
    plan: Plan | FilePath | Sequence[Plan | FilePath] = (),
    step_seconds: float | Sequence[float] = (),
    name: str | None = None,
) -> Calibration:
    """`hardware`, fitted to the output of nccl-tests, and then to the measured `step_seconds` of each `plan`.

    By default it is that of the plans, or else the H100.
    """
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    given = [plan] if isinstance(plan, Plan | str | os.PathLike) else list(plan)
    times = _checked_times([step_seconds] if isinstance(step_seconds, int | float) else list(step_seconds), len(given))
    if not (paths or given):
        raise InputError("there is nothing to fit. Give logs of nccl-tests, or --plan FILE --step-seconds SECONDS.")
    plans = [each if isinstance(each, Plan) else Plan.load(each) for each in given]
    if hardware is None and len(kinds := {each.hardware.name for each in plans}) > 1:
        raise InputError(f"the plans are for {' and '.join(sorted(kinds))}. Say which they ran on, with --hardware.")
    found = start = Hardware.load(hardware or (plans[0].hardware if plans else "h100"))
    timings, fitted, runs = list[Timing](), list[str](), list[OwnRun]()
    if paths:
        found, fitted, timings = fit_logs(start, paths)
    if plans:
        jobs = []
        for number, (source, own, seconds) in enumerate(zip(given, plans, times, strict=True), 1):
            with located(label := f"run {number}" if isinstance(source, Plan) else str(source)):
                jobs.append((label, Repricer(own, found), seconds))
        found, further, runs = fit_runs(found, jobs, [each for each in SPREADS if each not in fitted])
        fitted += further
    result = Calibration(replace(found, name=name or f"{start.name}, calibrated"), start, timings, fitted, runs)
    for fault in result.faults:
        warnings.warn(fault, Notice, stacklevel=2)
    return result


def _checked_times(times: list[float], plans: int) -> list[float]:
    if len(times) != plans or plans > MAX_RUNS:
        raise InputError(
            f"there are {plans} plans and {len(times)} times. Give each --plan its --step-seconds, up to {MAX_RUNS}."
        )
    for each in times:
        if not (isinstance(each, int | float) and 0 < each < math.inf):
            raise InputError(f"--step-seconds is {each!r}. Give the seconds of one optimizer step, like 9.4.")
    return times
