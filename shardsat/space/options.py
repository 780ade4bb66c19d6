"""What a plan is asked for. Each option is declared here, and its flag, its check and its key in the file follow."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, get_args

from shardsat.base.errors import InputError, located, one_of, whole_number
from shardsat.base.files import convert
from shardsat.base.units import parse_bytes, parse_count, parse_seconds, parse_share
from shardsat.cost.hardware import Hardware
from shardsat.rules.ops.update import OPTIMIZERS
from shardsat.sharding.tensor import FLOATS, parse_dtype
from shardsat.solver.settings import checked_gap, checked_seconds, checked_seed, checked_steps, checked_threads
from shardsat.space.pins import GivenPins, parse_pins
from shardsat.step.program import Recompute

Objective = Literal["time", "bytes", "memory"]
Encoding = Literal["auto", "direct", "table"]
MAX_MICROBATCHES = 2**16


class Declaration(NamedTuple):
    default: Any
    check: Callable[[Any], Any]
    """From a value as it was given to the one that is stored. Raises InputError."""
    help: str | None = None
    """With none, the option has no flag of its own."""
    metavar: str | None = None
    read: Callable[[str], Any] | None = None
    """From a flag's text to a value, unless `check` takes text."""
    training_only: bool = False
    required: bool = False
    """Whether every plan file has it. In a file that lacks another option, that one has its default."""


def option(default: Any, check: Callable[[Any], Any], help: str | None = None, **rest: Any) -> Any:
    return dataclasses.field(metadata={Declaration: Declaration(default, check, help, **rest)})


def choice(default: str, words: Iterable[str], what: str, help: str, **rest: Any) -> Any:
    return option(default, functools.partial(one_of, known=words, what=what), help, metavar="|".join(words), **rest)


def _memory(limit: int | str | None) -> int | str | None:
    """The word `hardware` is kept for `memory_limit`, which knows the hardware."""
    word = str(limit).strip().lower()
    if limit is None or word in ("none", "hardware"):
        return None if word == "none" else word
    with located("memory limit"):
        return parse_bytes(limit)


def memory_limit(given: int | str | None, hardware: Hardware) -> int | None:
    limit = _memory(given)
    return hardware.memory_bytes if isinstance(limit, str) else limit


def _pins(given: GivenPins) -> list[str]:
    return [str(pin) for pin in parse_pins(given)]


def _microbatches(count: int) -> int:
    return whole_number(count, "microbatches", most=MAX_MICROBATCHES)


def _gradient_dtype(name: str | None) -> str | None:
    dtype = None if name is None else parse_dtype(name)
    if dtype not in (None, *FLOATS):
        raise InputError(f"gradients cannot be reduced in {name}. Choose from: {', '.join(sorted(FLOATS))}.")
    return dtype


def _overlap(share: float) -> float:
    if not 0 <= share <= 1:
        raise InputError(f"the overlap is {share}. Give a share from 0 to 1, like 0.8.")
    return float(share)


@dataclasses.dataclass(frozen=True)
class Options:
    train: bool = option(False, bool, "Plan forward, backward and the optimizer's update.", required=True)
    optimizer: str = choice("adam", OPTIMIZERS, "optimizer", "Whose state to hold in training.", required=True)
    recompute: Recompute = choice(
        "none", get_args(Recompute), "way to recompute", "Compute each block's activations again.", training_only=True
    )
    microbatches: int = option(
        1, _microbatches, "Cut the batch into this many, and add up their gradients.",
        metavar="N", read=parse_count, training_only=True,
    )  # fmt: skip
    reduce_dtype: str | None = option(
        None, _gradient_dtype, "Of the weights' gradients. Default: the weights' own.",
        metavar="DTYPE", training_only=True,
    )  # fmt: skip
    overlap: float = option(
        0.0, _overlap, "The share of weight and gradient traffic that compute hides.", metavar="SHARE", read=parse_share
    )
    memory: int | None = option(
        "hardware", _memory, "Limit per device: 40GiB, 40GB, bytes or none.", metavar="SIZE", required=True
    )
    objective: Objective = choice("time", get_args(Objective), "objective", "What to minimise.", required=True)
    pins: list[str] = option((), _pins, required=True)
    co_shard: bool = option(False, bool, "Let one tensor dim take several mesh axes.", required=True)
    tie_layers: bool = option(False, bool, "Give equal layers the same layouts.")
    time_limit: float | None = option(
        60.0, checked_seconds, "For building the problem and solving it.",
        metavar="SECONDS", read=parse_seconds, required=True,
    )  # fmt: skip
    gap: float = option(
        0.001, checked_gap, "Stop within this share of the bound. 0 asks for a proof.",
        metavar="SHARE", read=parse_share, required=True,
    )  # fmt: skip
    encoding: Encoding = choice(
        "auto", get_args(Encoding), "encoding", "How to put the problem to the solver.", required=True
    )
    without: tuple[str, ...] = option((), checked_steps, "Switch a step of the search off.", metavar="STEP")
    threads: int = option(
        None, checked_threads, "For CP-SAT. Default: the cores, up to 8.", metavar="N", read=parse_count, required=True
    )
    seed: int = option(0, checked_seed, "For CP-SAT.", metavar="N", read=parse_count, required=True)
    constrained: bool = option(False, bool)
    """Whether the user added constraints in Python, which no file can hold."""

    @staticmethod
    def checked(hardware: Hardware, **given: Any) -> "Options":
        """Those that are not given have their defaults."""
        values = {name: DECLARED[name].check(value) for name, value in (DEFAULTS | given).items()}
        for name, declared in DECLARED.items():
            if declared.training_only and not values["train"] and values[name] != declared.default:
                raise InputError(f"--{name.replace('_', '-')} is for training. Add --train, or leave it out.")
        values["memory"] = memory_limit(values["memory"], hardware)
        return Options(**values)

    @staticmethod
    def from_json(data: object, hardware: Hardware) -> "Options":
        optional = {name: declared.default for name, declared in DECLARED.items() if not declared.required}
        return Options.checked(hardware, **vars(convert(optional | convert(data, dict[str, Any]), Options)))

    def keywords(self) -> dict[str, Any]:
        """For `plan`, to ask the same again."""
        if self.constrained:
            raise InputError("the plan was made under constraints in Python, which it lacks. Call plan with them.")
        return {name: getattr(self, name) for name in KEYWORDS}


DECLARED: dict[str, Declaration] = {each.name: each.metadata[Declaration] for each in dataclasses.fields(Options)}
DEFAULTS = {name: declared.default for name, declared in DECLARED.items()}
KEYWORDS = [name for name in DECLARED if name != "constrained"]
"""The options that `plan` takes by these names."""
