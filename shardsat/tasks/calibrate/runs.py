"""Fitting the fewest constants that explain the measured steps of the user's own jobs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from shardsat.base.errors import InputError
from shardsat.base.jit import Floats
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import ERROR_BETWEEN_RUNS
from shardsat.planning.building import router_for
from shardsat.planning.reopen import reopen
from shardsat.plans.plan import Plan
from shardsat.space.overlap import Streams
from shardsat.space.price import price

# How much each constant varies among clusters, as the deviation of its logarithm. The sign is that which slows a step.
SPREADS = {"sustained_share": -0.2, "host_latency": 0.4, "network_bandwidth": -0.5, "node_efficiency": -0.2}
# No cluster is taken to lie further out, in deviations, or to have a share that is higher.
_MOST_DEVIATIONS, _HIGHEST_SHARE = 3, 1.15
_PROBES = (-3.0, -1.0, 0.0, 1.0, 3.0)
_EXACT = 0.005
# What is left of a run's error beyond this is not the model's.
_FAULTY = 2 * ERROR_BETWEEN_RUNS


class OwnRun(NamedTuple):
    name: str
    measured_seconds: float
    seconds_before: float
    seconds_after: float
    is_faulty: bool
    """Whether no cluster explains it. It then has no part in the fit."""


class Repricer:
    """A plan's layouts on other hardware."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        if plan.options.costs == "peak":
            raise InputError(
                "the plan is priced at peak costs, which have no constants to fit. Leave out --costs peak."
            )
        self._plan, (self._problem, self._layouts) = plan, reopen(replace(plan, hardware=hardware))

    def seconds(self, hardware: Hardware) -> float:
        plan, problem = self._plan, self._problem
        streams = Streams.of(plan.options, hardware, problem.schedule.program)
        return (
            price(problem.at_other_prices(router_for(plan.mesh, hardware, plan.options), streams), self._layouts).time
            / 1e9
        )


def fit_runs(
    start: Hardware, jobs: Sequence[tuple[str, Repricer, float]], names: Sequence[str]
) -> tuple[Hardware, list[str], list[OwnRun]]:
    """`jobs` have a name and a measured time each. Only the constants with these `names` may change."""
    measured = np.array([seconds for _, _, seconds in jobs])
    fit, kept = _Fit(start, [job for _, job, _ in jobs], measured, names), list(range(len(jobs)))
    while True:
        deviations = fit.fewest(kept)
        after = fit.seconds(deviations)
        off = np.abs(np.log(after / measured))[kept]
        if off.max(initial=0) <= _FAULTY:
            break
        del kept[int(np.abs(np.log(fit.before / measured))[kept].argmax() if len(kept) < 3 else off.argmax())]
    runs = [
        OwnRun(name, seconds, float(fit.before[at]), float(after[at]), at not in kept)
        for at, (name, _, seconds) in enumerate(jobs)
    ]
    return _changed(start, deviations), list(deviations), runs


def _changed(start: Hardware, deviations: dict[str, float]) -> Hardware:
    values: dict[str, Any] = {}
    for name, deviation in deviations.items():
        value = getattr(start, name) * math.exp(SPREADS[name] * deviation)
        most = math.inf if name == "network_bandwidth" else max(_HIGHEST_SHARE, getattr(start, name))
        values[name] = float(f"{min(value, most):.6g}")
    return replace(start, **values)


class _Fit:
    """Each constant is probed alone, and sets of them are compared on the lines between the probes."""

    def __init__(self, start: Hardware, jobs: list[Repricer], measured: Floats, names: Sequence[str]) -> None:
        self._start, self._jobs, self._measured = start, jobs, measured
        self.before = self.seconds({})
        added = {
            name: np.array([self.seconds({name: each}) - self.before if each else 0 * measured for each in _PROBES])
            for name in names
        }
        self._added = {name: own for name, own in added.items() if np.abs(own / self.before).max() > _EXACT}

    def seconds(self, deviations: dict[str, float]) -> Floats:
        hardware = _changed(self._start, deviations)
        return np.array([job.seconds(hardware) for job in self._jobs])

    def _about(self, deviations: dict[str, float]) -> Floats:
        seconds = self.before.copy()
        for name, deviation in deviations.items():
            slowing, probes = np.exp(abs(SPREADS[name]) * deviation), np.exp(abs(SPREADS[name]) * np.array(_PROBES))
            seconds += [np.interp(slowing, probes, own) for own in self._added[name].T]
        return seconds.clip(self.before / 100)

    def fewest(self, runs: list[int]) -> dict[str, float]:
        """Of the smallest sets that explain the runs, the one that is least unusual. One run is met exactly."""
        tolerance = _EXACT if len(runs) == 1 else ERROR_BETWEEN_RUNS / 2

        def off(seconds: Floats) -> Floats:
            found: Floats = np.log(seconds / self._measured)[runs]
            return found

        def solved(first: dict[str, float], times: Any, most: int | None = None) -> dict[str, float]:
            def residuals(shifted: Floats) -> Floats:  # Steps are relative, so the values are kept away from zero.
                return off(times(dict(zip(first, shifted - 2 * _MOST_DEVIATIONS, strict=True))))

            start, bounds = np.array([*first.values()]) + 2 * _MOST_DEVIATIONS, (_MOST_DEVIATIONS, 3 * _MOST_DEVIATIONS)
            found = least_squares(residuals, start, bounds=bounds, diff_step=2e-3, max_nfev=most, gtol=1e-6).x
            return dict(zip(first, (found - 2 * _MOST_DEVIATIONS).tolist(), strict=True))

        def rank(deviations: dict[str, float]) -> tuple[float, ...]:
            errors = np.abs(off(self._about(deviations)))
            # A further constant has to explain more than the model's own error could.
            unexplained = 0 if errors.max() <= tolerance else np.sqrt(np.mean(errors**2)) + tolerance * len(deviations)
            return unexplained, len(deviations), sum(each**2 for each in deviations.values())

        if not runs or np.abs(off(self.before)).max() <= _EXACT:
            return {}
        tried: list[dict[str, float]] = [{}]
        for count in range(1, min(len(runs), len(self._added)) + 1):
            for names in itertools.combinations(self._added, count):
                # A time that hides has no slope, so the search starts from the best of the probes.
                probes = (dict(zip(names, each, strict=True)) for each in itertools.product(_PROBES, repeat=count))
                first = min(probes, key=lambda each: (np.square(off(self._about(each))).sum(), rank(each)))
                tried.append(solved(first, self._about))
        best = min(tried[1:] or tried, key=rank)
        return best and solved(best, self.seconds, most=4)
