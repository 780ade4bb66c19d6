"""What a plan was asked for, checked once and stored with it."""

import math
import os
from typing import Literal, cast, get_args

import msgspec

from shardsat.cost.hardware import Hardware
from shardsat.errors import InputError, located, one_of, whole_number
from shardsat.graph.ops.update import OPTIMIZERS
from shardsat.space.pins import Pin
from shardsat.space.problem import Objective
from shardsat.units import parse_bytes

Encoding = Literal["auto", "direct", "table"]
_DEFAULT_MAX_THREADS = 8


class Options(msgspec.Struct, frozen=True):
    train: bool
    optimizer: str
    memory: int | None
    objective: Objective
    pins: list[str]
    co_shard: bool
    time_limit: float | None
    gap: float
    encoding: Encoding
    threads: int
    seed: int


def checked_options(
    hardware: Hardware,
    pins: list[Pin],
    *,
    train: bool,
    optimizer: str,
    memory: int | str | None,
    objective: str,
    co_shard: bool,
    time_limit: float | None,
    gap: float,
    encoding: str,
    threads: int | None,
    seed: int,
) -> Options:
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"the time limit is {time_limit}. Give 0 or more seconds.")
    if not 0 <= gap <= 1:
        raise InputError(f"the gap is {gap}. Give a share from 0 to 1, like 0.001 for 0.1%.")
    return Options(
        train=bool(train),
        optimizer=one_of(optimizer, OPTIMIZERS, "optimizer"),
        memory=_memory_limit(memory, hardware),
        objective=cast(Objective, one_of(objective, get_args(Objective), "objective")),
        pins=[str(pin) for pin in pins],
        co_shard=bool(co_shard),
        time_limit=None if time_limit is None or time_limit == math.inf else float(time_limit),
        gap=float(gap),
        encoding=cast(Encoding, one_of(encoding, get_args(Encoding), "encoding")),
        threads=_default_threads() if threads is None else whole_number(threads, "threads", most=1024),
        seed=whole_number(seed, "the seed", least=0, most=2**31 - 1),
    )


def _memory_limit(memory: int | str | None, hardware: Hardware) -> int | None:
    word = str(memory).strip().lower()
    if word in ("none", "hardware"):
        return None if word == "none" else hardware.memory_bytes
    with located("memory limit"):
        return parse_bytes(cast(int | str, memory))


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _DEFAULT_MAX_THREADS)
