"""A layout as engineers say it: `dp=16,tp=8,zero=1,sp`."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from shardsat.base.errors import InputError, located, one_of, whole_number
from shardsat.base.units import parse_count
from shardsat.cost.software import Recompute
from shardsat.greedy.roles import Roles, Storage
from shardsat.pipeline.names import PLAIN
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.pipeline.schedules import SCHEDULES
from shardsat.recipes.axes import Axis, mesh_of, stage_axes
from shardsat.sharding.mesh import MAX_DEVICES, Mesh, divisors
from shardsat.space.options import parse_dispatcher, parse_schedule, parse_stages
from shardsat.step.structure import ModelStructure

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SWITCHED = ("sp", "whole_vocab", "tp_overlap", "ep_overlap")
_OTHER_NAMES = {
    **{f"{word}_parallel": f"{word[0]}p" for word in ("data", "tensor", "pipeline", "context", "expert", "sequence")},
    "expert_tensor_parallel": "etp",
    "mp": "tp",
    "vpp": "interleave",
    "mbs": "micro_batch",
    "microbatch": "micro_batch",
}
_CONTEXT_WAYS = ("heads", "keys", "ring")


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """`Recipe("dp=16,tp=8,zero=1,sp")`, or `Recipe(dp=16, tp=8, zero=1, sp=True)`."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """The experts are shared out among this many of a stage's devices."""
    etp: int | None = None
    """Each expert is split over this many. By default that is `tp`, less those of its devices that `ep` needs."""
    zero: int = 0
    zero_group: int | None = None
    """The devices that ZeRO shards over. By default all `dp * cp`; fewer is hybrid sharding."""
    sp: bool = False
    micro_batch: int | None = None
    """Sequences for each replica and pass. By default all of its share."""
    recompute: Recompute | None = None
    recompute_layers: int | None = None
    """With whole layers recomputed, only the first so many of each chunk are."""
    interleave: int = 1
    schedule: str | None = None
    """By default it is 1F1B."""
    stages: tuple[int, ...] | None = None
    """The layers in each chunk. By default they are as even as possible."""
    cp_by: str | None = None
    """`keys` gathers attention's keys, and `ring` passes them round beside compute. `heads` swaps positions for
    heads, and is the default where they divide."""
    whole_vocab: bool = False
    """Whether tensor parallelism leaves the embedding, the output layer and the loss whole."""
    dispatcher: str | None = None
    """By default it is `all-to-all`. `deepep` sends a token once to each node that needs it."""
    tp_overlap: bool = False
    ep_overlap: bool = False

    def __init__(self, text: "str | Recipe" = "", /, **named: Any) -> None:
        with located(f"recipe {text or named!r}"):
            for key, value in {**_entries(str(text)), **named}.items():
                key = one_of(key, _KEYS, "key")
                if value is not None:
                    object.__setattr__(self, key, _value(key, value))
            if self.devices > MAX_DEVICES:
                raise InputError(f"it has {self.devices} devices, and may have at most {MAX_DEVICES}.")
            self._check_zero_group()
            if self.recompute_layers and self.recompute != "block":
                raise InputError("recompute_layers counts layers that are recomputed whole. Add recompute=full.")
            self._settle_chunks()

    def _settle_chunks(self) -> None:
        given = {"stages": len(self.stages or ()) > 1, "schedule": self.schedule not in (None, PLAIN)}
        for key in filter((given | {"interleave": self.interleave > 1}).get, [*given, "interleave"] * (self.pp == 1)):
            raise InputError(f"{key} needs a pipeline. Add pp=2 or more.")
        if self.stages and self.interleave == 1 and len(self.stages) % self.pp == 0:
            object.__setattr__(self, "interleave", len(self.stages) // self.pp)
        if needed := SCHEDULES[self.schedule or PLAIN].only_interleave:
            if self.interleave not in (1, needed):
                raise InputError(f"{self.schedule} gives each rank {needed} chunks, not {self.interleave}. Change one.")
            object.__setattr__(self, "interleave", needed)

    def _check_zero_group(self) -> None:
        allowed = [self.cp * count for count in divisors(self.dp)]
        if self.zero_group not in (None, *allowed):
            nearest = min(allowed, key=lambda each: _distance(each, self.zero_group or 1))
            raise InputError(
                f"zero_group is {self.zero_group}, and must be cp={self.cp} times a divisor of dp={self.dp}. "
                f"The nearest that is, is zero_group={nearest}."
            )
        if self.zero_group and not self.zero:
            raise InputError(f"zero_group is {self.zero_group}, but nothing is sharded. Add zero=1, 2 or 3.")

    @property
    def devices(self) -> int:
        return self.dp * self.cp * self.tp * self.pp

    def changed(self, **values: Any) -> "Recipe":
        """A copy with other values, which are taken as they are."""
        other = object.__new__(Recipe)
        vars(other).update(vars(self), **values)
        return other

    def under(self, schedule: PipelineSchedule) -> "Recipe":
        return self.changed(interleave=schedule.interleave, schedule=None if schedule.name == PLAIN else schedule.name)

    def pipeline(self, batch: int) -> PipelineSchedule:
        return SCHEDULES[self.schedule or PLAIN](self.pp, self.interleave, self.microbatches(batch))

    @property
    def speed_ups(self) -> dict[str, Any]:
        """The options of that kind which it switches on."""
        switches = {
            "tp_overlap": self.tp_overlap,
            "ep_overlap": self.ep_overlap,
            "ring_attention": self.cp_by == "ring",
        }
        return {key: True for key, is_on in switches.items() if is_on} | (
            {"dispatcher": self.dispatcher} if self.dispatcher else {}
        )

    def context_way(self, key_heads: int) -> str:
        return self.cp_by or ("keys" if key_heads % (self.cp * self.tp) else "heads")

    @property
    def regathers(self) -> bool:
        """Sequence parallelism saves a layer's inputs split, and gathers them again. So does a ring with the keys."""
        return (self.sp and self.tp > 1) or self.cp_by == "ring"

    @property
    def shards(self) -> int:
        """How many of the data-parallel devices ZeRO shards over."""
        return (self.zero_group or self.dp * self.cp) // self.cp

    @property
    def expert_tp(self) -> int:
        needed = self.ep // math.gcd(self.ep, self.shards * self.cp)
        return self.etp or self.tp // math.gcd(self.tp, needed)

    @property
    def effective_zero(self) -> int:
        """It is 0 where nothing can be sharded. The experts may have copies to shard over when no other weight has."""
        return self.zero if self.shards * self.cp > 1 or self.tp > self.ep * self.expert_tp else 0

    @property
    def position_groups(self) -> int:
        """Into how many pieces it cuts a sequence."""
        return self.cp * (self.tp if self.sp else 1)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those of a stage."""
        return stage_axes(self.dp // self.shards, self.shards, self.cp, self.tp, self.ep, self.expert_tp)

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.pp, self.axes)

    @property
    def roles(self) -> Roles:
        return Roles(
            data=self._named("replica", "dp"),
            tensor=self._named("tp"),
            sequence=self.sp and self.tp > 1,
            context=self._named("cp"),
            experts=self._named("ep"),
            expert_tensor=self._named("etp"),
            gathers_keys=self.cp_by in ("keys", "ring"),
            whole_vocabulary=self.whole_vocab,
        )

    @property
    def storage(self) -> Storage:
        return Storage(self.zero, self._named("dp", "cp"), self.regathers, expert_shards=self._named("tp"))

    def _named(self, *degrees: str) -> tuple[str, ...]:
        return tuple(each.name for each in self.axes if each.degree in degrees or each.in_experts in degrees)

    def microbatches(self, batch: int) -> int:
        return batch // self.dp // self.micro_batch if self.micro_batch else 1

    def check(self, model: ModelStructure, devices: int | None = None) -> None:
        """Raises InputError, with the nearest recipe that would work, unless this one divides the sizes."""
        if devices is not None and devices != self.devices:
            degrees = {"dp": self.dp, "cp": self.cp, "tp": self.tp} | ({"pp": self.pp} if self.pp > 1 else {})
            product = f"{' x '.join(degrees)} is {' x '.join(map(str, degrees.values()))} = {self.devices}"
            fault = f"{product}, and there are {devices} devices"
        elif (fault := next(self.faults(model), "")) == "":
            return
        nearest = self._nearest(model, devices or self.devices)
        remedy = f"The nearest that works is '{nearest}'." if nearest else "None works on this many devices: use fewer."
        raise InputError(f"recipe '{self}': {fault}. {remedy}")

    def faults(self, model: ModelStructure) -> Iterator[str]:
        if model.key_heads % self.tp:
            yield f"tp={self.tp} does not divide the {model.key_heads} key heads"
        if model.batch % self.dp:
            yield f"dp={self.dp} does not divide the batch of {model.batch}"
        if model.seq % (pieces := self.position_groups):
            yield f"the sequence of {model.seq} does not divide into {'cp x tp' if self.sp else 'cp'} = {pieces} pieces"
        if self.micro_batch and model.batch // self.dp % self.micro_batch:
            yield f"micro_batch={self.micro_batch} does not divide a replica's {model.batch // self.dp} sequences"
        if self.cp_by == "heads" and model.key_heads % (self.cp * self.tp):
            yield f"cp x tp = {self.cp * self.tp} does not divide the {model.key_heads} key heads"
        if self.ep > 1 and not model.experts:
            yield f"ep={self.ep} splits experts, and the model has none"
        if model.experts % self.ep:
            yield f"ep={self.ep} does not divide the {model.experts} experts"
        if self.etp not in (None, self.tp) and not model.experts:
            yield f"etp={self.etp} splits experts, and the model has none"
        if (group := self.shards * self.cp * self.tp) % (self.ep * self.expert_tp):
            sharers = f"{'zero_group x tp' if self.zero_group else 'dp x cp x tp'} = {group}"
            yield f"ep x etp = {self.ep} x {self.expert_tp} does not divide {sharers}"
        if self.pp > 1 and self.pp * self.interleave > (blocks := len(model.blocks.starts)):
            yield f"pp x interleave is {self.pp * self.interleave}, and the model has only {blocks} blocks to cut"
        if self.micro_batch and (fault := self.pipeline(model.batch).fault):
            yield fault
        if self.cp_by == "ring" and not model.key_heads:
            yield "cp_by=ring needs attention that is one kernel"
        for key in filter(self.speed_ups.get, ("ep_overlap", "dispatcher") * (not model.experts)):
            yield f"{key} is for experts, and the model has none"

    def _nearest(self, model: ModelStructure, devices: int) -> "Recipe | None":
        """On that many devices. It keeps tp, cp and pp as well as it can."""
        options = []
        for pp in divisors(devices) if self.pp > 1 else [1]:
            for tp in divisors(devices // pp):
                for cp in divisors(devices // pp // tp):
                    option = self._with_degrees(model, devices // pp // tp // cp, tp, cp, pp)
                    options += [] if any(option.faults(model)) else [option]

        def distance(other: Recipe) -> float:
            return sum(_distance(getattr(other, key), getattr(self, key)) for key in ("tp", "cp", "pp"))

        return min(options, key=distance, default=None)

    def _with_degrees(self, model: ModelStructure, dp: int, tp: int, cp: int, pp: int) -> "Recipe":
        shares = divisors(max(1, model.batch // dp))
        micro_batch = self.micro_batch and min(shares, key=lambda size: _distance(size, self.micro_batch or 1))
        group = self.zero_group and cp * math.gcd(dp, self.zero_group // self.cp)
        resized = dataclasses.replace(
            self.pipeline(model.batch), ranks=pp, microbatches=shares[-1] // (micro_batch or 1)
        )
        interleaves = 1 < pp <= len(model.blocks.starts) / self.interleave and not resized.fault
        changed: dict[str, Any] = {"dp": dp, "tp": tp, "cp": cp, "pp": pp, "micro_batch": micro_batch}
        changed |= {"zero_group": group, "etp": None}
        if model.experts and self.etp:
            changed["etp"] = math.gcd(self.etp, (group or dp * cp) * tp)
        changed["ep"] = math.gcd(self.ep, model.experts or 1, (group or dp * cp) * tp // (changed["etp"] or 1))
        changed |= {} if interleaves and pp == self.pp else {"interleave": 1, "schedule": None, "stages": None}
        changed |= {} if model.experts else {"ep_overlap": False, "dispatcher": None}
        changed |= {} if model.key_heads else {"cp_by": None}
        return Recipe(**vars(self) | changed)

    def __str__(self) -> str:
        given = {
            each.name: value for each in dataclasses.fields(self) if (value := getattr(self, each.name)) != each.default
        }
        given |= {"stages": "/".join(map(str, self.stages))} if self.stages else {}
        return ",".join(key if value is True else f"{key}={value}" for key, value in given.items()) or "dp=1"


_KEYS = [each.name for each in dataclasses.fields(Recipe)]


def _entries(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in (
        re.split(r"[,;+\s]+", re.sub(r"\s*[=:]\s*", "=", text.lower().strip().strip(",;"))) if text.strip() else ()
    ):
        joined = re.fullmatch(r"([a-z]+)-?(\d+)", entry)
        key, equals, value = (joined[1], "=", joined[2]) if joined else entry.partition("=")
        key = re.sub(r"_(size|degree|stage)$", "", key.replace("-", "_")).replace("_model_", "_")
        if (key := _OTHER_NAMES.get(key, key)) in found:
            raise InputError(f"{key} appears twice. Give it once.")
        if not equals and key not in _SWITCHED:
            raise InputError(f"cannot read {entry!r}. Write a recipe like dp=16,tp=8,zero=1,sp.")
        found[key] = value if equals else "true"
    return found


def _value(key: str, given: Any) -> Any:
    if key in _SWITCHED:
        return _SWITCHES[one_of(given, _SWITCHES, f"value of {key}")]
    if key == "stages":
        return parse_stages(given)
    if key == "schedule":
        return parse_schedule(given)
    if key == "dispatcher":
        return parse_dispatcher(given)
    if key == "cp_by":
        return one_of(given, _CONTEXT_WAYS, "way to split attention")
    if key == "recompute":
        word = one_of(given, ["none", "cheap", "selective", "block", "full"], "way to recompute")
        return "block" if word == "full" else word
    with located(key):
        number = parse_count(given) if isinstance(given, str) else given
    return whole_number(number, key, least=0, most=3) if key == "zero" else whole_number(number, key, most=MAX_DEVICES)


def _distance(one: int, other: int) -> float:
    return abs(math.log(one / other))
