"""What would make room when nothing fits. Each change is tried, and gets the peak of a real plan."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError, Notice
from shardsat.graph.graph import Graph
from shardsat.planning.building import as_asked
from shardsat.plans.records import Remedy
from shardsat.space.options import OFFLOADED, Options, flag_words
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


class OtherOptions(NamedTuple):
    flags: str
    changes: dict[str, Any]
    changes_results: bool

    @staticmethod
    def of(changes: dict[str, Any], changes_results: bool) -> "OtherOptions":
        return OtherOptions(
            " ".join(word for each in changes.items() for word in flag_words(*each)), changes, changes_results
        )


def leaner_options(graph: Graph, options: Options) -> Iterator[OtherOptions]:
    """Those that leave the training's results as they are come first."""
    if options.train and options.loss != "chunked":
        yield OtherOptions.of({"loss": "chunked"}, False)
    for kinds in (("optimizer",), OFFLOADED[:2], OFFLOADED) if options.train and options.objective == "time" else ():
        if set(kinds) > set(options.offload):
            yield OtherOptions.of({"offload": kinds}, False)
    if options.train and not lora_of(graph):
        if options.optimizer in ("adam", "muon"):
            yield OtherOptions.of({"optimizer": "adam8bit"}, True)
        if options.master_weights:
            yield OtherOptions.of({"master_weights": False}, True)
        adapters: dict[str, Any] = {"lora": _USUAL_RANK}
        for changes in (adapters, adapters | {"base_dtype": "nf4"}):
            yield OtherOptions.of(changes, True)._replace(changes=changes | {"master_weights": True})
    elif not codes_of(graph):
        yield OtherOptions.of({"base_dtype": "nf4"}, True)


def of_options(graph: Graph, options: Options, price: Callable[[Graph, Options], Priced | None]) -> Iterator[Trial]:
    def priced(changes: dict[str, Any]) -> Priced | None:
        own = replace(options, **changes)
        return price(as_asked(graph, own), own)

    for flags, changes, changes_results in leaner_options(graph, options):
        yield Trial(flags, functools.partial(priced, changes), changes_results)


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
