"""What a plan is asked for. Each option is declared here, and its flag, its check and its key in the file follow."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from shardsat.base.errors import InputError, located, one_of, whole_number
from shardsat.base.files import convert
from shardsat.base.units import (
    format_bytes,
    parse_bytes,
    parse_count,
    parse_dollars,
    parse_seconds,
    parse_share,
    parse_tokens,
)
from shardsat.cost.hardware import Hardware
from shardsat.cost.precision import Precision, check_precision
from shardsat.cost.software import OWN, SOFTWARE, Kernels, Loss, Recompute, Software, kernels_for
from shardsat.pipeline.names import PLAIN, SCHEDULE_NAMES
from shardsat.rules.ops.quantised import CODE_BITS
from shardsat.rules.ops.update import OPTIMIZERS
from shardsat.sharding.tensor import FLOATS, parse_dtype
from shardsat.solver.settings import checked_gap, checked_seconds, checked_seed, checked_steps, checked_threads
from shardsat.space.pins import GivenPins, parse_pins
from shardsat.step.adapters import ALL_LINEAR

Objective = Literal["time", "bytes", "memory"]
Encoding = Literal["auto", "direct", "table"]
Costs = Literal["measured", "peak"]
Overlap = float | Literal["auto"]
Count = int | Literal["auto"]
Experts = Literal["all-to-all", "gather"]
Dispatcher = Literal["all-to-all", "deepep"]
TARGET_NAMES = tuple(name for name in SOFTWARE if name != OWN)
OFFLOADED = ("optimizer", "parameters", "activations")
SPEED_UPS: dict[str, Any] = {
    "tp_overlap": False,
    "ep_overlap": False,
    "dispatcher": "all-to-all",
    "ring_attention": False,
}
"""The options that hide or spare the activations' traffic, each as it is when it is off."""
MAX_MICROBATCHES = 2**16
_MAX_INTERLEAVE = _MAX_EXPERT_LOAD = 1024
_LONGEST_RUN = 10_000
_MAX_LORA_RANK = 2**14
_JOINERS = {"stages": "/", "offload": ",", "lora_targets": ","}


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
    by_costs: Mapping[Costs, Any] | None = None
    """What a default of None stands for, under each cost model."""
    by_search: tuple[Any, Any] | None = None
    """What a default of None stands for on a given mesh, and where the mesh is chosen."""
    by_software: bool = False
    """Whether a default of None stands for the software's own, where it has one."""


def option(default: Any, check: Callable[[Any], Any], help: str | None = None, **rest: Any) -> Any:
    return dataclasses.field(metadata={Declaration: Declaration(default, check, help, **rest)})


def choice(default: str | None, words: Iterable[str], what: str, help: str, **rest: Any) -> Any:
    return option(default, functools.partial(one_of, known=words, what=what), help, metavar="|".join(words), **rest)


def _memory(limit: int | str | None) -> int | str | None:
    """The word `hardware` is kept for `memory_limit`, which knows the hardware."""
    word = str(limit).strip().lower()
    if limit is None or word in ("none", "hardware"):
        return None if word == "none" else word
    with located("memory limit"):
        return parse_bytes(limit)


def memory_limit(given: int | str | None, hardware: Hardware, costs: Costs) -> int | None:
    if not isinstance(limit := _memory(given), str):
        return limit
    if costs == "peak":
        return hardware.nominal().memory_bytes
    return max(1, hardware.memory_bytes - int(hardware.reserved_share * hardware.memory_bytes))


def _pins(given: GivenPins) -> list[str]:
    return [str(pin) for pin in parse_pins(given)]


def _read_count(text: str) -> Count:
    return "auto" if text.strip().lower() == "auto" else parse_count(text)


def _count(what: str, most: int, given: int | str) -> Count:
    count = _read_count(given) if isinstance(given, str) else given
    return "auto" if count == "auto" else whole_number(count, what, most=most)


def _axis(name: str | int | None) -> str | None:
    return None if name is None else str(name).strip()


def parse_stages(given: str | Iterable[int] | None) -> tuple[int, ...] | None:
    with located("stages"):
        counts = _spelled_out(given) if isinstance(given, str) else given
        return None if counts is None else tuple(whole_number(each, "a chunk's layers", least=0) for each in counts)


def _spelled_out(stages: str) -> Iterator[int]:
    """`1x30` stands for thirty chunks of one layer."""
    for run in re.split(r"[/,\s]+", stages.strip()):
        layers, has_times, times = run.partition("x")
        chunks = whole_number(parse_count(times), "a run", most=_LONGEST_RUN) if has_times else 1
        yield from [parse_count(layers)] * chunks


def parse_schedule(name: str, others: Iterable[str] = ()) -> str:
    """Also as torch spells them, such as ZBVZeroBubble."""
    letters = re.sub(r"[\s_-]|^schedule|^interleaved|(?<=zbv)zerobubble", "", str(name).lower())
    known = {each.replace("-", ""): each for each in SCHEDULE_NAMES}
    return known.get(letters) or one_of(name, [*SCHEDULE_NAMES, *others], "schedule")


def _schedule(name: str) -> str:
    return parse_schedule(name, ["auto"])


def parse_dispatcher(name: str) -> str:
    letters = re.sub(r"[_-]", "", str(name).strip().lower())
    return {"alltoall": "all-to-all", "deepep": "deepep"}.get(letters) or one_of(
        name, get_args(Dispatcher), "dispatcher"
    )


def _target(name: str | None) -> str | None:
    return None if name is None else one_of(name, TARGET_NAMES, "target")


def _software(name: str | None) -> str:
    return OWN if name is None else one_of(name, SOFTWARE, "software")


def _buffers(size: int | str | None) -> int | None:
    with located("buffers"):
        return None if size is None else 0 if size in (0, "0") else parse_bytes(size)


def _optimizer(name: str) -> str:
    """Weight decay takes no further state, and next to no time."""
    letters = re.sub(r"(?<=adam)w|bnb|[\s_-]", "", str(name).lower())
    return letters if letters in OPTIMIZERS else one_of(name, OPTIMIZERS, "optimizer")


def _words(given: str | Iterable[str]) -> list[str]:
    """Also from a list as Python or JSON prints it."""
    text = given if isinstance(given, str) else ",".join(map(str, given))
    listed = re.sub(r"^\s*\[\s*['\"](.*)['\"]\s*\]\s*$", r"\1", text)
    return [word for word in re.split(r"(?:[\s'\"]|,(?!\d*\}))+", listed) if word]


def _lora(rank: int | None) -> int | None:
    return None if rank is None else whole_number(rank, "the adapters' rank", most=_MAX_LORA_RANK)


def _lora_targets(given: str | Iterable[str] | None) -> tuple[str, ...]:
    targets = [ALL_LINEAR if each.lower().replace("_", "-") == ALL_LINEAR else each for each in _words(given or "")]
    for target in targets:
        try:
            re.compile(target)
        except re.error as error:
            raise InputError(f"{target!r} is neither a name nor a regular expression ({error}). Try q_proj.") from None
    return tuple(targets) or (ALL_LINEAR,)


def _base_dtype(name: str | None) -> str | None:
    return None if name is None else one_of(name, CODE_BITS, "dtype for the base")


def _offload(given: str | Iterable[str] | None) -> tuple[str, ...] | Literal["auto"]:
    words = _words(given.replace("+", ",") if isinstance(given, str) else given or ())
    known = OFFLOADED if len(words) > 1 else (*OFFLOADED, "none", "auto")
    kinds = {one_of(re.sub(r"^(param|weight)s?$", "parameters", each), known, "kind to offload") for each in words}
    return "auto" if "auto" in kinds else tuple(each for each in OFFLOADED if each in kinds)


def _tokens(count: int | float | str | None) -> int | None:
    with located("tokens"):
        return None if count is None else parse_tokens(count)


def parse_price(dollars: float | str | None) -> float | None:
    with located("price"):
        return None if dollars is None else parse_dollars(dollars)


def _load(factor: float) -> float:
    if not 1 <= factor <= _MAX_EXPERT_LOAD:
        raise InputError(
            f"the experts' load is {factor}. Give a factor from 1, for an even load, to {_MAX_EXPERT_LOAD}."
        )
    return float(factor)


def _gradient_dtype(name: str | None) -> str | None:
    dtype = None if name is None else parse_dtype(name)
    if dtype not in (None, *FLOATS):
        raise InputError(f"gradients cannot be reduced in {name}. Choose from: {', '.join(sorted(FLOATS))}.")
    return dtype


def _precision(name: str | None) -> str | None:
    return None if name is None else one_of(str(name).replace("_", "-"), get_args(Precision), "precision")


def _read_overlap(text: str) -> str | float:
    return "auto" if text.strip().lower() == "auto" else parse_share(text)


def _overlap(given: float | str) -> Overlap:
    if isinstance(share := _read_overlap(given) if isinstance(given, str) else given, str):
        return "auto"
    if not 0 <= share <= 1:
        raise InputError(f"the overlap is {share}. Give a share from 0 to 1, like 0.8, or auto.")
    return float(share)


@dataclasses.dataclass(frozen=True)
class Options:
    train: bool = option(False, bool, "Plan forward, backward and the optimizer's update.")
    optimizer: str = option("adam", _optimizer, "Whose state to hold in training.", metavar="|".join(OPTIMIZERS))
    master_weights: bool = option(
        None, bool, "Keep a 32-bit copy and 32-bit state of what is trained. Default: the software's.",
        training_only=True, by_software=True,
    )  # fmt: skip
    lora: int | None = option(
        None, _lora, "Freeze the model, and train adapters of this rank.",
        metavar="RANK", read=parse_count, training_only=True,
    )  # fmt: skip
    lora_targets: tuple[str, ...] = option(
        None, _lora_targets, f"The layers that get them, as PEFT names them: q_proj,v_proj. Default: {ALL_LINEAR}.",
        metavar="NAMES", training_only=True,
    )  # fmt: skip
    base_dtype: str | None = option(
        None, _base_dtype, "How the layers' frozen linear weights are stored.", metavar="|".join(CODE_BITS)
    )
    offload: tuple[str, ...] | Literal["auto"] = option(
        "none", _offload, f"What the host holds: {', '.join(OFFLOADED)}, or what the search chooses.",
        metavar="none|auto|KINDS", training_only=True,
    )  # fmt: skip
    recompute: Recompute = choice(
        None, get_args(Recompute), "way to recompute",
        "What the backward pass computes again: the cheap ops, those and attention, each whole block, or what the "
        "solver chooses. Default: none, or auto with --devices.",
        training_only=True, by_search=("none", "auto"),
    )  # fmt: skip
    microbatches: Count = option(
        None, functools.partial(_count, "microbatches", MAX_MICROBATCHES),
        "Cut the batch into this many, and add up their gradients. Default: 1, or auto with --devices.",
        metavar="N|auto", read=_read_count, training_only=True, by_search=(1, "auto"),
    )  # fmt: skip
    pipeline: str | None = option(
        None, _axis, "The mesh axis that holds a pipeline's stages. With --devices, how many ranks it has.",
        metavar="AXIS", training_only=True,
    )  # fmt: skip
    interleave: Count = option(
        None, functools.partial(_count, "interleave", _MAX_INTERLEAVE),
        "Chunks for each rank of the pipeline. Default: 1, or auto with --devices.",
        metavar="N|auto", read=_read_count, training_only=True, by_search=(1, "auto"),
    )  # fmt: skip
    schedule: str = option(
        None, _schedule, "The order of a pipeline's passes. Default: 1f1b, or auto with --devices.",
        metavar="|".join([*SCHEDULE_NAMES, "auto"]), training_only=True, by_search=(PLAIN, "auto"),
    )  # fmt: skip
    stages: tuple[int, ...] | None = option(
        None, parse_stages, "The layers in each chunk of the pipeline. Default: the search chooses.",
        metavar="7/8/8/7", training_only=True,
    )  # fmt: skip
    reduce_dtype: str | None = option(
        None, _gradient_dtype, "Of the weights' gradients. Default: the weights' own, or the software's.",
        metavar="DTYPE", training_only=True, by_software=True,
    )  # fmt: skip
    loss: Loss = choice(
        None, get_args(Loss), "kind of loss", "A chunked loss never holds all the logits. Default: the software's.",
        training_only=True, by_software=True,
    )  # fmt: skip
    precision: Precision | None = option(
        None, _precision, "The format of the products inside the layers. Default: the dtype.",
        metavar="|".join(get_args(Precision)),
    )  # fmt: skip
    costs: Costs = choice("measured", get_args(Costs), "cost model", "Prices fitted to measurements, or peak rates.")
    overlap: Overlap = option(
        None, _overlap, "How much traffic of weights and gradients compute hides. Default: auto, or 0 at peak costs.",
        metavar="auto|SHARE", read=_read_overlap, by_costs={"measured": "auto", "peak": 0.0},
    )  # fmt: skip
    tp_overlap: bool = option(
        None, bool, "Run tensor-parallel traffic beside compute. Default: where the --target can."
    )
    ep_overlap: bool = option(
        None, bool, "Run the experts' traffic beside another microbatch's compute. Default: where the --target can.",
        training_only=True,
    )  # fmt: skip
    dispatcher: Dispatcher = option(
        None, lambda name: parse_dispatcher(name or "all-to-all"),
        "deepep sends a token once to each node that needs it. Default: all-to-all, or deepep where the --target can.",
        metavar="|".join(get_args(Dispatcher)),
    )  # fmt: skip
    cuda_graphs: bool = option(False, bool, "The step is captured or compiled whole, so no kernel waits for the host.")
    kernels: Kernels = choice(
        None, get_args(Kernels), "kind of kernels",
        "Whether chains of cheap ops run as one kernel. Default: the software's, or eager at peak costs.",
        by_costs={"measured": "fused", "peak": "eager"}, by_software=True,
    )  # fmt: skip
    experts: Experts = choice(
        None, get_args(Experts), "way to run experts",
        "Whether tokens may be sent to their experts. Default: all-to-all, or gather at peak costs.",
        by_costs={"measured": "all-to-all", "peak": "gather"},
    )  # fmt: skip
    expert_load: float = option(
        1.0, _load, "Price each expert at this many times an even share of the tokens.",
        metavar="FACTOR", read=parse_share,
    )  # fmt: skip
    pad: bool = option(
        None, bool,
        "Pad the vocabulary, and weights that are stored in shards, so that they divide. Default: with --devices.",
        by_search=(False, True),
    )  # fmt: skip
    target: str | None = option(
        None, _target, "Search only what this framework can run.", metavar="|".join(TARGET_NAMES), training_only=True
    )
    software: str = option(
        None, _software, "Whose kernels, copies and buffers to price. Default: the target's, or our torch back end's.",
        metavar="|".join(SOFTWARE), training_only=True,
    )  # fmt: skip
    buffers: int | None = option(
        None, _buffers, "What the software sets aside for its collectives. Default: as under the exported settings.",
        metavar="SIZE", training_only=True,
    )  # fmt: skip
    memory: int | None = option("hardware", _memory, "Limit per device: 40GiB, 40GB, bytes or none.", metavar="SIZE")
    tokens: int | None = option(
        None, _tokens, "The run's length, like 15T or 300B, for its days.", metavar="N", training_only=True
    )
    price: float | None = option(None, parse_price, "Of one device for an hour.", metavar="DOLLARS")
    objective: Objective = choice("time", get_args(Objective), "objective", "What to minimise.")
    pins: list[str] = option((), _pins)
    co_shard: bool = option(False, bool, "Let one tensor dim take several mesh axes.")
    tie_layers: bool = option(False, bool, "Give equal layers the same layouts.")
    time_limit: float | None = option(
        60.0, checked_seconds, "For importing the model, and for the search.",
        metavar="SECONDS", read=parse_seconds,
    )  # fmt: skip
    gap: float = option(
        None, checked_gap,
        "Stop within this share of the bound. 0 asks for a proof. Default: 0.1%, or 1% with --devices.",
        metavar="SHARE", read=parse_share, by_search=(0.001, 0.01),
    )  # fmt: skip
    encoding: Encoding = choice("auto", get_args(Encoding), "encoding", "How to put the problem to the solver.")
    without: tuple[str, ...] = option((), checked_steps, "Switch a step of the search off.", metavar="STEP")
    threads: int = option(
        None, checked_threads, "For the search. Default: the cores, up to 8.", metavar="N", read=parse_count
    )
    seed: int = option(0, checked_seed, "For CP-SAT.", metavar="N", read=parse_count)
    recompute_layers: int | None = option(None, lambda count: count and whole_number(count, "recompute_layers"))
    """Only a recipe says it."""
    position_groups: int = option(1, lambda count: whole_number(count, "position_groups"))
    """Into how many the experts' queues cut a sequence at least. Only a recipe says it."""
    ring_attention: bool = option(False, bool)
    """Whether attention's keys travel beside compute. Only a recipe says it."""
    queue_devices: int | None = option(None, lambda count: count and whole_number(count, "queue_devices"))
    """For how many the experts' queues are cut into groups, if not for those of one stage. Only a file says it."""
    constrained: bool = option(False, bool)
    """Whether the user added constraints in Python, which no file can hold."""

    @staticmethod
    def checked(hardware: Hardware, chooses_mesh: bool = False, **given: Any) -> "Options":
        """Those that are not given have their defaults."""
        costs = DECLARED["costs"].check(given.get("costs", DEFAULTS["costs"]))
        target = _target(given.get("target"))
        named = _software(given.get("software") or target if given.get("train") else given.get("software"))
        software, values = _with_its_defaults(named, given.get("lora"), given.get("master_weights")), {}
        for name, value in (DEFAULTS | given | {"software": named}).items():
            declared = DECLARED[name]
            value = getattr(software, name) if value is None and declared.by_software else value
            applies = bool(given.get("train")) or not declared.training_only
            values[name] = _checked(declared, value, costs, chooses_mesh and applies)
            usual = getattr(Software(), name) if declared.by_software else declared.default
            if not applies and values[name] != _checked(declared, usual, costs):
                raise InputError(f"--{name.replace('_', '-')} is for training. Add --train, or leave it out.")
        if not values["lora"] and values["lora_targets"] != (ALL_LINEAR,):
            raise InputError("--lora-targets says where adapters go. Add --lora RANK, or leave it out.")
        if values["offload"] and values["objective"] != "time":
            raise InputError("--offload trades time for memory, so it needs --objective time. Leave one out.")
        values["memory"] = memory_limit(values["memory"], hardware, costs)
        check_precision(values["precision"], hardware)
        values["co_shard"] |= chooses_mesh
        if values["schedule"] != "auto":
            from shardsat.pipeline.schedules import SCHEDULES

            schedule = SCHEDULES[values["schedule"]]
            needed = {"interleave": schedule.only_interleave, "kernels": kernels_for(schedule.name, software)}
            values |= {name: own for name, own in needed.items() if own and given.get(name) is None}
        if target and chooses_mesh:
            values |= _offered(software, hardware, given, values["kernels"])
        return Options(**values)

    @staticmethod
    def from_json(data: object, hardware: Hardware) -> "Options":
        return Options.checked(hardware, **vars(convert(data, Options)))

    def beyond_software(self) -> dict[str, Any]:
        """The choices that are not the software's defaults, and so are the user's."""
        software = _with_its_defaults(self.software, self.lora, self.master_weights)
        return {
            name: getattr(self, name)
            for name, declared in DECLARED.items()
            if declared.by_software and getattr(self, name) != _checked(declared, getattr(software, name), self.costs)
        }

    def under(self, software: str) -> dict[str, Any]:
        """The keywords that ask the same of other software."""
        unsaid = {name: None for name, declared in DECLARED.items() if declared.by_software}
        return self.keywords() | unsaid | self.beyond_software() | {"software": software, "buffers": None}

    def keywords(self) -> dict[str, Any]:
        """For `plan`, to ask the same again."""
        if self.constrained:
            raise InputError("the plan was made under constraints in Python, which it lacks. Call plan with them.")
        return {name: getattr(self, name) for name in KEYWORDS}


def _with_its_defaults(name: str, lora: int | None, master_weights: bool | None) -> Software:
    """PEFT's adapters have 32 bits. Software with no master copies gets them by holding 32 bits, gradients too."""
    software = SOFTWARE[name]
    if lora:
        return software._replace(master_weights=True)
    return software._replace(reduce_dtype="f32") if master_weights and not software.master_weights else software


def flag_words(name: str, value: Any) -> Iterator[str]:
    """That give an option this value on the command line."""
    flag = "--pin" if name == "pins" else f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        yield flag if value else f"--no-{flag[2:]}"
    elif name in _JOINERS and not isinstance(value, str):
        yield from (flag, _JOINERS[name].join(map(str, value)) or "none")
    elif name == "memory" and value and parse_bytes(short := format_bytes(value).replace(".00", "")) == value:
        yield from (flag, short.replace(" ", ""))
    else:
        for each in value if isinstance(value, list | tuple) else ["none" if value is None else value]:
            yield from (flag, str(each).removesuffix(".0") if isinstance(each, float) else str(each))


def switched_on(options: Options) -> list[str]:
    return [name for name, off in SPEED_UPS.items() if getattr(options, name) != off]


def without_speed_ups(options: Options) -> Options:
    return dataclasses.replace(options, **SPEED_UPS)


def _offered(software: Software, hardware: Hardware, given: Mapping[str, Any], kernels: Kernels) -> dict[str, Any]:
    """The speed-ups that a search may use where they suit a recipe, unless the user has ruled them out."""
    offers: dict[str, Any] = {"tp_overlap": kernels == "fused", "ep_overlap": True, "ring_attention": True}
    offers |= {"dispatcher": "deepep"} if hardware.runs_deepep else {}
    return {name: value for name, value in offers.items() if name in software.speed_ups and given.get(name) is None}


def _checked(declared: Declaration, value: Any, costs: Costs, chooses_mesh: bool = False) -> Any:
    if value is None and declared.by_costs:
        value = declared.by_costs[costs]
    if value is None and declared.by_search:
        value = declared.by_search[chooses_mesh]
    return declared.check(value)


DECLARED: dict[str, Declaration] = {each.name: each.metadata[Declaration] for each in dataclasses.fields(Options)}
DEFAULTS = {name: declared.default for name, declared in DECLARED.items()}
_UNASKED = ("recompute_layers", "position_groups", "ring_attention", "queue_devices", "constrained")
KEYWORDS = [name for name in DECLARED if name not in _UNASKED]
"""The options that `plan` takes by these names."""
