"""What would make room when nothing fits. Each change is tried, and gets the peak of a real plan."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.graph.graph import Graph
from shardsat.planning.building import as_asked
from shardsat.plans.records import Remedy
from shardsat.space.options import OFFLOADED, Options
from shardsat.space.price import Price
from shardsat.space.problem import Problem
from shardsat.step.adapters import lora_of
from shardsat.step.fine_tuning import codes_of

Priced = tuple[Problem, Price]
_LEAST_SAVING = 0.02
_USUAL_RANK = 16


class Trial(NamedTuple):
    flags: str
    price: Callable[[], Priced | None]
    changes_results: bool = False


def of_options(graph: Graph, options: Options, price: Callable[[Graph, Options], Priced | None]) -> Iterator[Trial]:
    """Those that leave the training's results as they are come first."""

    def trial(flags: str, changes_results: bool, **changes: Any) -> Trial:
        own = replace(options, **changes)
        return Trial(flags, lambda: price(as_asked(graph, own), own), changes_results)

    has_lora, offloaded = bool(lora_of(graph)), OFFLOADED if options.offload == "auto" else options.offload
    options = replace(options, offload=offloaded)
    if options.train and options.loss != "chunked":
        yield trial("--loss chunked", False, loss="chunked")
    for kinds in (("optimizer",), OFFLOADED[:2], OFFLOADED) if options.train and options.objective == "time" else ():
        if set(kinds) > set(offloaded):
            yield trial(f"--offload {','.join(kinds)}", False, offload=kinds)
    if options.train and not has_lora:
        if options.optimizer in ("adam", "muon"):
            yield trial("--optimizer adam8bit", True, optimizer="adam8bit")
        if options.master_weights:
            yield trial("--no-master-weights", True, master_weights=False)
        adapters = {"lora": _USUAL_RANK, "master_weights": True}
        yield trial(f"--lora {_USUAL_RANK}", True, **adapters)
        yield trial(f"--lora {_USUAL_RANK} --base-dtype nf4", True, **adapters, base_dtype="nf4")
    elif not codes_of(graph):
        yield trial("--base-dtype nf4", True, base_dtype="nf4")


def tried(trials: Iterator[Trial], least: int, deadline: Deadline) -> list[Remedy]:
    """Those that fit, or that save memory beside the `least` peak without them."""
    found = []
    for flags, price, changes_results in trials:
        with contextlib.suppress(InputError, OutOfTime), warnings.catch_warnings(action="ignore", category=Notice):
            deadline.check()
            if priced := price():
                fits, peak = priced[1].fits(priced[0]), priced[1].peak
                if fits or peak < (1 - _LEAST_SAVING) * least:
                    found.append(Remedy(flags, peak, fits, changes_results, priced[1].on_host))
    return found
