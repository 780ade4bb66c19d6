"""What a plan was asked for, checked once and stored with it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import msgspec

from shardsat.base.errors import InputError, located, one_of, whole_number
from shardsat.base.units import parse_bytes
from shardsat.cost.hardware import Hardware
from shardsat.rules.ops.update import OPTIMIZERS
from shardsat.sharding.tensor import FLOATS, parse_dtype
from shardsat.solver.settings import STEPS, checked_seconds, checked_settings
from shardsat.space.pins import Pin
from shardsat.space.problem import Objective
from shardsat.step.recompute import RECOMPUTE

Encoding = Literal["auto", "direct", "table"]
MAX_MICROBATCHES = 2**16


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
    recompute: str = "none"
    microbatches: int = 1
    reduce_dtype: str | None = None
    overlap: float = 0.0
    tie_layers: bool = False
    without: tuple[str, ...] = ()
    constrained: bool = False
    """Whether the user added constraints in Python, which no file can hold."""

    def keywords(self) -> dict[str, Any]:
        """For `plan`, to ask the same again."""
        if self.constrained:
            raise InputError("the plan was made under constraints in Python, which it lacks. Call plan with them.")
        return {name: value for name, value in msgspec.structs.asdict(self).items() if name != "constrained"}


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
    recompute: str = "none",
    microbatches: int = 1,
    reduce_dtype: str | None = None,
    overlap: float = 0.0,
    tie_layers: bool = False,
    without: Sequence[str] = (),
    constrained: bool = False,
) -> Options:
    seconds, settings = checked_seconds(time_limit), checked_settings(gap, threads, seed)
    if not 0 <= overlap <= 1:
        raise InputError(f"the overlap is {overlap}. Give a share from 0 to 1, like 0.8.")
    options = Options(
        train=bool(train),
        optimizer=one_of(optimizer, OPTIMIZERS, "optimizer"),
        memory=memory_limit(memory, hardware),
        objective=cast(Objective, one_of(objective, get_args(Objective), "objective")),
        pins=[str(pin) for pin in pins],
        co_shard=bool(co_shard),
        time_limit=None if seconds == math.inf else seconds,
        gap=settings.gap,
        encoding=cast(Encoding, one_of(encoding, get_args(Encoding), "encoding")),
        threads=settings.threads,
        seed=settings.seed,
        recompute=one_of(recompute, RECOMPUTE, "way to recompute"),
        microbatches=whole_number(microbatches, "microbatches", most=MAX_MICROBATCHES),
        reduce_dtype=None if reduce_dtype is None else parse_dtype(reduce_dtype),
        overlap=float(overlap),
        tie_layers=bool(tie_layers),
        without=tuple(
            sorted({one_of(step, STEPS, "step") for step in ([without] if isinstance(without, str) else without or ())})
        ),
        constrained=constrained,
    )
    if options.reduce_dtype not in (None, *FLOATS):
        raise InputError(f"gradients cannot be reduced in {reduce_dtype}. Choose from: {', '.join(sorted(FLOATS))}.")
    in_training = {
        "recompute": options.recompute != "none",
        "microbatches": microbatches > 1,
        "reduce-dtype": reduce_dtype,
    }
    for flag, given in in_training.items():
        if given and not train:
            raise InputError(f"--{flag} is for training. Add --train, or leave it out.")
    return options


def memory_limit(memory: int | str | None, hardware: Hardware) -> int | None:
    word = str(memory).strip().lower()
    if word in ("none", "hardware"):
        return None if word == "none" else hardware.memory_bytes
    with located("memory limit"):
        return parse_bytes(cast(int | str, memory))
