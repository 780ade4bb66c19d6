"""Fitting the constants of the links to timings of collectives, as far as the timings determine them."""

import math
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from shardsat.base.errors import InputError, Notice
from shardsat.base.files import FilePath
from shardsat.base.jit import Floats
from shardsat.cost.hardware import Hardware
from shardsat.cost.links import collective_seconds, message_bytes
from shardsat.sharding.moves import Collective, on_a_ring
from shardsat.tasks.calibrate.logs import Timing, read_log

# Each constant, the range in which it is looked for, and the run that would determine it.
_IN_A_NODE = {
    "collective_latency": (1e-7, 1e-2, "messages of a few bytes, in one node"),
    "node_latency": (1e-8, 1e-3, "messages of a few bytes in one node, among 2 GPUs and among all"),
    "node_efficiency": (0.002, 2.0, "messages of a gigabyte, in one node"),
    "node_ramp": (1e-8, 1e-2, "messages from a kilobyte to a gigabyte, in one node"),
}
_ACROSS_NODES = {
    "network_latency": (1e-7, 1e-2, "messages of a few bytes, across nodes"),
    "network_bandwidth": (1e6, 1e13, "messages of a gigabyte across nodes, with one GPU in each"),
    "pooled_efficiency": (0.002, 2.0, "messages of a gigabyte across nodes, with one GPU in each and with all"),
}
_CONSTANTS = _IN_A_NODE | _ACROSS_NODES
_RINGS = (Collective.ALL_GATHER, Collective.REDUCE_SCATTER, Collective.ALL_REDUCE)
MAX_TIMINGS = 5000
_SMALL_MESSAGE = 2**20
# Steps in the logarithm, the smallest first, so that a constant which changes nothing stays where it is.
_SCAN = sorted(np.arange(-30, 31) / 10, key=abs)
_POOR_FIT = 0.2
# A constant is determined if it could be told to within this share from timings that are each off by `_NOISE`.
_NOISE, _MOST_DOUBT = 0.1, 0.25


RUNS_NEEDED = {name: needs for name, (_, _, needs) in _CONSTANTS.items()}


def fit_logs(start: Hardware, paths: Sequence[FilePath]) -> tuple[Hardware, list[str], list[Timing]]:
    """The hardware with its links fitted, the constants that changed, and the timings."""
    read = [read_log(path, start) for path in paths]
    timings = [timing for log in read for timing in log.timings]
    if not 0 < len(timings) <= MAX_TIMINGS:
        raise InputError(f"the logs have {len(timings)} timings that can be used. Give from 1 to {MAX_TIMINGS}.")
    if start.torus:
        raise InputError(f"{start.name!r} is a torus, and nccl-tests time GPUs. Give the --hardware that they ran on.")
    _note_other_devices({name for log in read for name in log.devices}, start)
    found, inside = _fit_determined(start, list(_IN_A_NODE), [each for each in timings if each.group.nodes == 1])
    found, across = _fit_determined(found, list(_ACROSS_NODES), [each for each in timings if each.group.nodes > 1])
    in_a_node = max(start.devices_per_node, *(each.group.per_node for each in timings))
    _note_poor_fits(found := replace(found, devices_per_node=in_a_node), timings)
    return found, inside + across, timings


def by_run(timings: Sequence[Timing]) -> dict[str, list[Timing]]:
    runs = defaultdict(list)
    for each in sorted(timings):
        nodes = f"{each.group.nodes} nodes" if each.group.nodes > 1 else "1 node"
        runs[f"{each.collective}, {each.group.devices} GPUs on {nodes}"].append(each)
    return runs


def _note_poor_fits(found: Hardware, timings: list[Timing]) -> None:
    """The fit is robust, so it may follow most runs well and one not at all."""
    medians = {label: statistics.median(errors(found, own)) for label, own in by_run(timings).items()}
    if poor := [f"{error:.0%} on {label}" for label, error in medians.items() if error > _POOR_FIT]:
        message = (
            f"the fit is still off by {', and by '.join(poor[:3])}: the model lacks something that these runs did."
        )
        warnings.warn(f"{message} Add runs of all_gather_perf, from bytes to gigabytes.", Notice, stacklevel=4)


def _least_port(start: Hardware, timings: list[Timing]) -> float:
    """What the quickest ring shows that a port carries. A slower run on more nodes says nothing against that."""
    rings = (each for each in timings if each.collective in _RINGS and each.group.nodes > 1)
    carried = (
        on_a_ring(each.collective, each.group.devices, _local_bytes(each)).bytes_sent
        / each.seconds
        / each.group.per_node
        for each in rings
    )
    return min(start.network_bandwidth, max(carried, default=0))


def _local_bytes(timing: Timing) -> int:
    return timing.message_bytes // message_bytes(timing.collective, timing.group.devices, 1)


def predicted(hardware: Hardware, timing: Timing) -> float:
    return collective_seconds(timing.collective, timing.group, _local_bytes(timing), hardware)


def errors(hardware: Hardware, timings: Sequence[Timing]) -> list[float]:
    return [abs(predicted(hardware, timing) / timing.seconds - 1) for timing in timings]


def _fit_determined(start: Hardware, names: list[str], timings: list[Timing]) -> tuple[Hardware, list[str]]:
    """The most doubtful constant is left as it was, and the others are fitted again, until none is in doubt."""
    if all(each.message_bytes > _SMALL_MESSAGE for each in timings):  # A latency would only soak up other errors.
        names = [name for name in names if not name.endswith("_latency")]
    if len({each.group.per_node > 1 and each.collective in _RINGS for each in timings}) < 2:
        # Only runs that pool their ports, beside runs that do not, tell a slow port from a limit on pooling.
        names = [name for name in names if name != "pooled_efficiency"]
    while names and timings:
        found, doubts = _fit(start, names, timings)
        if doubts.max() <= _MOST_DOUBT:
            return found, names
        names = [name for at, name in enumerate(names) if at != doubts.argmax()]
    return start, []


def _fit(start: Hardware, names: list[str], timings: list[Timing]) -> tuple[Hardware, Floats]:
    """Robust least squares in logarithms. Also returns the standard error of each constant's logarithm."""
    least, most = (np.log([_CONSTANTS[name][end] for name in names]) for end in (0, 1))
    if "network_bandwidth" in names:
        at = names.index("network_bandwidth")
        least[at] = max(least[at], math.log(1 + _least_port(start, timings)))

    def hardware(logarithms: Floats) -> Hardware:
        values: dict[str, Any] = {
            name: float(f"{math.exp(each):.9g}") for name, each in zip(names, logarithms, strict=True)
        }
        return replace(start, **values)

    def residuals(logarithms: Floats) -> list[float]:
        trial = hardware(logarithms)
        return [math.log(max(1e-12, predicted(trial, timing)) / timing.seconds) for timing in timings]

    def loss(logarithms: Floats) -> float:
        return round(float(np.log1p(np.square(residuals(logarithms)) / _NOISE**2).sum()), 6)

    # A rate is the lesser of two, and only that one has a slope. So a coarse scan of each constant comes first.
    first = np.clip(np.log([max(getattr(start, name), 1e-12) for name in names]), least, most)
    for direction in np.tile(np.eye(len(names)), (2, 1)):
        first = min(np.clip(first + np.outer(_SCAN, direction), least, most), key=loss)
    found = least_squares(residuals, first, bounds=(least, most), loss="cauchy", f_scale=_NOISE, diff_step=1e-4)
    at_best = np.array(residuals(found.x))
    slopes = np.array([(residuals(found.x - 0.01 * step) - at_best) / 0.01 for step in np.eye(len(names))])
    information = slopes @ slopes.T / _NOISE**2 + 1e-9 * np.eye(len(names))
    return hardware(found.x), np.sqrt(np.diag(np.linalg.inv(information)))


def _note_other_devices(devices: set[str], start: Hardware) -> None:
    chip = re.search(r"[a-z]*\d{2,}", start.name.lower())
    if others := sorted(each for each in devices if each and chip and chip[0] not in each.lower()):
        message = (
            f"the logs ran on {others[0]!r}, and the kernels' rates stay those of {start.name!r}. Check --hardware."
        )
        warnings.warn(message, Notice, stacklevel=3)
