"""LoRA's adapters in a graph, known by the names that PEFT gives them."""

import re
from typing import NamedTuple

from shardsat.graph.graph import Graph

ALL_LINEAR = "all-linear"
_ADAPTER = re.compile(r"(.+)\.lora_([AB])\.[^.]+\.weight(@\d+)?")


class Adapter(NamedTuple):
    module: str
    narrows: bool
    """Whether it is the first of the two, which leads down to the rank."""


class Lora(NamedTuple):
    rank: int
    """The highest, if they differ."""
    modules: tuple[str, ...]


def adapter_named(parameter: str) -> Adapter | None:
    found = _ADAPTER.fullmatch(parameter)
    return Adapter(found[1], found[2] == "A") if found else None


def module_of(parameter: str) -> str:
    """The linear layer that has this weight or this adapter."""
    if adapter := adapter_named(parameter):
        return adapter.module
    return re.sub(r"(\.base_layer)?[./](weight|kernel)(@\d+)?$", "", parameter)


def lora_of(graph: Graph) -> Lora | None:
    firsts = {name: found.module for name in graph.parameters if (found := adapter_named(name)) and found.narrows}
    return Lora(max(graph.types[name].shape[0] for name in firsts), tuple(firsts.values())) if firsts else None


def is_target(module: str, target: str) -> bool:
    """As in PEFT, a target is the end of a module's name, or a regular expression for all of it."""
    if re.fullmatch(r"[\w./-]+", target):
        return module == target or module.endswith((f".{target}", f"/{target}"))
    return bool(re.fullmatch(target, module))
