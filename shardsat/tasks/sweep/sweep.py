"""The search of `plan --devices`, with a row for every mesh, under several limits of memory."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import as_asked, hardware_for, structure_of
from shardsat.planning.job.candidates import Candidates
from shardsat.plans.budget import Budget
from shardsat.plans.plan import Plan
from shardsat.sharding.mesh import MAX_DEVICES
from shardsat.solver.settings import checked_threads
from shardsat.space.options import KEYWORDS, Options, memory_limit
from shardsat.step.throughput import tokens
from shardsat.tasks.sweep.points import Finished, Point, Task
from shardsat.tasks.sweep.prices import Prices, prices_by_name
from shardsat.tasks.sweep.result import Sweep
from shardsat.tasks.sweep.store import Store
from shardsat.tasks.sweep.workers import Runner, dask_workers, local_workers

Memory = int | str | None
MAX_CLUSTERS = 256
_PARETO_STEPS, _PARETO_RATIO = 8, 0.85
_ORDER = ("optimal", "feasible", "cut", "unknown", "infeasible", "refused")


def sweep(
    graph: Graph,
    devices: int | Sequence[int],
    *,
    memory: Memory | Sequence[Memory] = "hardware",
    pareto: bool = False,
    max_axes: int = 3,
    cut: bool = True,
    folder: FilePath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    hardware: Hardware | FilePath | Sequence[Hardware | FilePath] = "h100",
    price: Prices = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Sweep:
    """Search as `plan` does with `devices` and its other keywords, and give a row for every mesh.

    A stage's mesh has up to `max_axes` axes, named m0, m1 and m2. Without `cut`, each mesh gets a search of its own.
    `pareto` adds ever tighter memory limits. `folder` keeps the finished searches, and gets the tables and the best
    plan. `progress` is given done and total.

    With several counts of `devices` or kinds of `hardware`, each pair is searched. `price` may then be by name.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"sweep needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    kinds = [
        Hardware.load(each) for each in ([hardware] if isinstance(hardware, Hardware | str | os.PathLike) else hardware)
    ]
    counts = [
        whole_number(each, "devices", most=MAX_DEVICES)
        for each in (devices if isinstance(devices, list | tuple | range) else [devices])
    ]
    kinds, counts, max_axes = (
        list(dict.fromkeys(kinds)),
        list(dict.fromkeys(counts)),
        whole_number(max_axes, "max_axes", most=4),
    )
    if not 0 < len(kinds) * len(counts) <= MAX_CLUSTERS or len({each.name for each in kinds}) < len(kinds):
        raise InputError(
            f"give 1 to {MAX_CLUSTERS} pairs of devices and hardware, and each hardware a name of its own."
        )
    prices, checked = prices_by_name(price, kinds), _checked_options(kinds[0], options)
    graph = as_asked(graph, checked)
    asked = [memory] if memory is None or isinstance(memory, str | int | float) else memory or ["hardware"]
    encoded = msgspec.json.encode(graph.to_json())
    clusters = [
        _cluster(graph, encoded, count, own, _checked_options(own, options), asked, max_axes, cut)
        for each in kinds
        for own in [hardware_for(each, checked.costs)]
        for count in counts
    ]
    store = Store(None if folder is None else Path(folder))
    count = checked_threads(None) if workers is None else whole_number(workers, "workers", most=1024)
    searches = sum(len(each.places) * len(each.limits) for each in clusters)
    total = searches + pareto * _PARETO_STEPS * sum(len(each.places) for each in clusters)
    with dask_workers(scheduler) if scheduler else local_workers(min(count, searches)) as runner:
        run = _Run(store, runner, progress, total)
        run.search([(each, limit) for each in clusters for limit in each.limits])
        for _ in range(_PARETO_STEPS * pareto):
            peaks = ((each, each.ranked(each.tightest)[0].peak_memory_bytes) for each in clusters)
            run.search([(each, int(peak * _PARETO_RATIO)) for each, peak in peaks if peak])
    steps = checked.tokens and -(-checked.tokens // (tokens(graph) or 1))
    points = [
        _with_costs(point, each, prices[each.name], steps)
        for each in clusters
        for limit in each.finished
        for point in each.ranked(limit)
    ]
    leading = min(clusters, key=lambda each: _rank(each.ranked(each.limits[0])[0]))
    best = leading.best_plan()
    best = best and replace(best, options=replace(best.options, tokens=checked.tokens, price=prices[leading.name]))
    found = Sweep(graph.name, counts[0], checked.objective, points, best, run.reused)
    if folder is not None:
        found.save(folder)
    return found


def _checked_options(hardware: Hardware, given: dict[str, Any]) -> Options:
    """With one thread each, searches give the same result anywhere."""
    known = [name for name in KEYWORDS if name not in ("memory", "target")]
    for name in given:
        if name not in known:
            raise InputError(f"a sweep takes no option {name!r}. {suggest(name, known)}")
    return Options.checked(hardware, True, **given | {"threads": given.get("threads") or 1})


@dataclass
class _Cluster:
    """A count of devices of one kind."""

    name: str
    devices: int
    template: Task
    places: list[int | str]
    limits: list[int | None]
    finished: dict[int | None, list[Finished]] = field(default_factory=dict)
    """By limit, from loose to tight, and then in the order of the places. So no worker's pace changes the table."""

    @property
    def tightest(self) -> int | None:
        return next(reversed(self.finished))

    def ranked(self, limit: int | None) -> list[Point]:
        return sorted((point for each in self.finished[limit] for point in (each.point, *each.others)), key=_rank)

    def best_plan(self) -> Plan | None:
        best = min(self.finished[self.limits[0]], key=lambda each: min(map(_rank, (each.point, *each.others))))
        return Plan.from_json(plan) if (plan := msgspec.json.decode(best.plan)) else None


def _cluster(
    graph: Graph,
    encoded: bytes,
    devices: int,
    hardware: Hardware,
    options: Options,
    memory: Sequence[Memory],
    max_axes: int,
    cut: bool,
) -> _Cluster:
    candidates = Candidates(structure_of(graph, devices, options), devices, options, max_axes)
    # A run's length changes no search, so finished ones serve any.
    keywords = {name: value for name, value in options.keywords().items() if name not in ("memory", "tokens")}
    places: list[int | str] = [devices] if cut else [str(mesh) for own in candidates.meshes.values() for mesh in own]
    keywords |= {} if cut or not options.train else {"pipeline": candidates.axis}
    limits = sorted(
        {memory_limit(each, hardware, options.costs) for each in memory},
        key=lambda each: -math.inf if each is None else -each,
    )
    return _Cluster(
        hardware.name, devices, Task(encoded, hardware.to_json(), keywords, devices, max_axes, None), places, limits
    )


def _with_costs(point: Point, cluster: _Cluster, price: float | None, steps: int | None) -> Point:
    point = structs.replace(point, devices=cluster.devices, hardware=cluster.name)
    if point.step_seconds is None:
        return point
    step, run = (Budget.of(each, point.step_seconds, cluster.devices, price) for each in (1, steps or 1))
    point = structs.replace(point, step_dollars=step.dollars)
    return structs.replace(point, days=run.days, dollars=run.dollars) if steps else point


@dataclass
class _Run:
    store: Store
    runner: Runner
    progress: Callable[[int, int], None] | None
    total: int
    reused: int = 0
    done: int = 0

    def search(self, wanted: list[tuple[_Cluster, int | None]]) -> None:
        """Each cluster under its limit."""
        tasks = [
            (cluster, structs.replace(cluster.template, where=place, memory=limit))
            for cluster, limit in wanted
            for place in cluster.places
        ]
        keys = [task.key for _, task in tasks]
        found = {key: kept for key in keys if (kept := self.store.get(key))}
        self.reused += len(found)
        self.done += len(found)
        missing = [msgspec.json.encode(task) for (_, task), key in zip(tasks, keys, strict=True) if key not in found]
        for finished in map(self.store.put, self.runner(missing)):
            found[finished.key], self.done = finished, self.done + 1
            if self.progress:
                self.progress(self.done, self.total)
        for (cluster, task), key in zip(tasks, keys, strict=True):
            cluster.finished.setdefault(task.memory, []).append(found[key])


def _rank(point: Point) -> tuple[float, ...]:
    return (0, point.cost) if point.cost is not None else (_ORDER.index(point.status), point.lower_bound or 0)
