"""Offloading: the terms of the memory formula that the host holds instead, and the time that their transfers take.

The memory that a tensor needs on the device around each use is one of the buffers.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import ints, kinds_of, picked
from shardsat.base.jit import Flags, Ints
from shardsat.cost.hardware import Hardware
from shardsat.space.memory import ALWAYS, GRADIENTS, OPTIMIZER, WEIGHTS, Holding, Holdings
from shardsat.space.timeline import SAVED, Schedule
from shardsat.step.program import Pass
from shardsat.step.recompute import unrun_steps
from shardsat.step.wiring import FORWARD, PASSES, UPDATE

_CATEGORIES = {"optimizer": (OPTIMIZER, GRADIENTS), "parameters": (WEIGHTS,), "activations": ()}


class HostWork(NamedTuple):
    """A transfer to or from the host, or an update there. It runs once in its pass."""

    port: int
    phase: Pass
    nanoseconds: float
    """For each local element."""
    can_hide: bool = True
    """Whether it runs beside compute as the weights' traffic does."""


class Placed(NamedTuple):
    """The formula's terms, by where they are held."""

    on_device: Holdings
    on_host: Holdings
    work: list[HostWork]
    kinds: tuple[str, ...]


def placed(schedule: Schedule, terms: Holdings, kinds: tuple[str, ...], hardware: Hardware, devices: int) -> Placed:
    """The optimizer takes the gradients with it, since it updates the weights on the host."""
    is_offloaded = np.isin(terms.category, [category for kind in kinds for category in _CATEGORIES[kind]])
    if "activations" in kinds:
        is_offloaded |= _are_saved(schedule, terms)
    on_host = terms.only(is_offloaded)
    work = list(_work(schedule, on_host, kinds, hardware, devices)) if kinds else []
    copies = Holdings.listed(_for_the_update(schedule) if "optimizer" in kinds else ())
    return Placed(terms.only(~is_offloaded), Holdings.joined([on_host, copies]), work, kinds)


def _are_saved(schedule: Schedule, terms: Holdings) -> Flags:
    """The last block's backward pass comes at once, so its activations stay."""
    (tensor, role, origin), port = schedule.port, terms.port
    is_own = (role[port] == SAVED) & (terms.twin == ALWAYS) & ~schedule.wiring.among(schedule.weights)[tensor[port]]
    lasts = (terms.start <= schedule.seed_point) & (schedule.seed_point < terms.end)
    is_early = schedule.blocks_at(origin[port]) < schedule.blocks[schedule.wiring.phase == FORWARD].max()
    flags: Flags = is_own & lasts & is_early
    return flags


def _for_the_update(schedule: Schedule) -> Iterator[Holding]:
    for (node, _, _), slot in schedule.steps_at(schedule.wiring.phase == UPDATE):
        size = schedule.program.software.update_copy_bytes(node.signature.operands[0].item_bytes)
        yield Holding(slot.operands[0], ALWAYS, 0, schedule.horizon, "temporaries", size)


def parameter_reads(schedule: Schedule, but_by: Iterable[int] = ()) -> Ints:
    """The operands at which each block first reads each parameter, in each stretch of the step, but for some steps."""
    wiring, (tensor, step, _) = schedule.wiring, schedule.wiring.operands
    reads = np.flatnonzero(wiring.among(schedule.program.graph.parameters)[tensor] & ~np.isin(step, ints(but_by)))
    return reads[kinds_of(tensor[reads], schedule.step_stretches[step[reads]], schedule.blocks[step[reads]]).firsts]


def _work(
    schedule: Schedule, on_host: Holdings, kinds: tuple[str, ...], hardware: Hardware, devices: int
) -> Iterator[HostWork]:
    program, wiring = schedule.program, schedule.wiring
    sending = 1e9 / hardware.host_bandwidth
    touching = 1e9 / hardware.host_memory_bandwidth * min(devices, hardware.host_size)
    for port, _, _, _, category, item_bytes, _ in on_host:
        if category == "activations":  # Autograd's hooks copy them in the stream of the compute.
            for phase in ("forward", "backward"):
                yield HostWork(port, phase, item_bytes * sending, not program.software.runs_modules)
        elif category == "gradients":
            yield HostWork(port, "backward", item_bytes * sending)
    if "parameters" in kinds:
        # A weight that only an op which need not run reads again, such as a bias, is taken to come for free.
        reads = parameter_reads(schedule, unrun_steps(program, remade=()))
        names = picked(wiring.names, wiring.operands.tensor[reads])
        for name, phase in zip(names, picked(PASSES, wiring.phase[wiring.operands.step[reads]]), strict=True):
            yield HostWork(schedule.held(name), phase, program.types[name].item_bytes * sending)
    for (node, _, _), slot in schedule.steps_at(wiring.phase == UPDATE):
        gradient, weight = node.signature.operands[0].item_bytes, node.signature.results[0].item_bytes
        if "optimizer" in kinds:
            time = (gradient + 2 * node.attrs["state"] + weight) * touching + weight * sending
            yield HostWork(slot.operands[0], "update", time, can_hide=False)
        elif "parameters" in kinds:
            yield HostWork(slot.operands[0], "update", 2 * weight * sending, can_hide=False)
