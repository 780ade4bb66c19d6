"""How two plans differ."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardsat.planning.reopen import need_layouts
from shardsat.plans.plan import Plan

Pair = tuple[Any, Any]

_FIGURES = (
    "step_seconds",
    "compute_seconds",
    "communication_seconds",
    "mfu",
    "tokens_per_second",
    "bytes_sent",
    "peak_memory_bytes",
)


@dataclass(frozen=True)
class Difference:
    """Each entry has the first plan's value and then the second's. Only `figures` lists what is the same too."""

    asked: dict[str, Pair]
    """The model, the mesh, the hardware and the options."""
    figures: dict[str, Pair]
    tensors: dict[str, Pair]
    """Layouts as text, and None where a plan lacks the tensor."""
    parameters: list[str]
    ops: int | None
    """How many ops run by another strategy, if both plans have the same ones."""
    collectives: dict[str, Pair]
    """By kind and axes, how many there are and the bytes that they send. In a pipeline, on the slowest rank."""
    stages: dict[int, Pair] = field(default_factory=dict)
    """By rank of the pipeline."""
    recomputed: dict[str, Pair] = field(default_factory=dict)
    """By tensor, whether each plan makes it again."""

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return {key: value for key, value in found.items() if key != "parameters"}


def diff(first: Plan, second: Plan) -> Difference:
    """What was asked, what it costs, and which layouts and collectives changed."""
    plans = need_layouts(first), need_layouts(second)
    asked = _changed(*map(_asked, plans))
    if "model" not in asked and first.graph.to_json() != second.graph.to_json():
        asked["model"] = (repr(first.graph), "the same name, with other ops or sizes")
    ops = None
    if [op.outputs for op in first.ops] == [op.outputs for op in second.ops]:
        ops = sum(own != other for own, other in zip(first.ops, second.ops, strict=True))
    figures = {key: (getattr(first, key), getattr(second, key)) for key in _FIGURES}
    if first.pipeline or second.pipeline:
        one, other = (plan.pipeline.bubble_seconds if plan.pipeline else 0.0 for plan in plans)
        figures["bubble_seconds"] = one, other
    remade = _changed(*(dict.fromkeys(plan.recomputed or (), True) for plan in plans))
    return Difference(
        asked=asked,
        figures=figures,
        tensors=_changed(*({name: str(layout) for name, layout in plan.tensors.items()} for plan in plans)),
        parameters=list(dict.fromkeys(first.graph.parameters + second.graph.parameters)),
        ops=ops,
        collectives=_changed(*map(_collectives, plans)),
        stages=_changed(*(dict(enumerate(plan.pipeline.stages if plan.pipeline else ())) for plan in plans)),
        recomputed={name: (bool(one), bool(other)) for name, (one, other) in remade.items()},
    )


def _changed(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Pair]:
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}


def _asked(plan: Plan) -> dict[str, Any]:
    hardware = {f"hardware {key}": value for key, value in plan.hardware.to_json().items()}
    return {"model": repr(plan.graph), "mesh": str(plan.mesh), **hardware, **vars(plan.options)}


def _collectives(plan: Plan) -> dict[str, tuple[int, int]]:
    runs: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    for each in (each for each in plan.collectives if each.rank == plan.slowest_rank):
        runs[key := f"{each.kind}({'*'.join(each.axes)})"] += each.repeats
        sent[key] += each.bytes_sent
    return {key: (runs[key], sent[key]) for key in runs}
