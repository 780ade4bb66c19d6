"""The search of `plan --devices`, with a row for every mesh, under several limits of memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import hardware_for, structure_of
from shardsat.planning.job.candidates import Candidates
from shardsat.plans.plan import Plan
from shardsat.sharding.mesh import MAX_DEVICES
from shardsat.solver.settings import checked_threads
from shardsat.space.options import KEYWORDS, Options, memory_limit
from shardsat.tasks.sweep.points import Finished, Point, Task
from shardsat.tasks.sweep.result import Sweep
from shardsat.tasks.sweep.store import Store
from shardsat.tasks.sweep.workers import Runner, dask_workers, local_workers

Memory = int | str | None
_PARETO_STEPS, _PARETO_RATIO = 8, 0.85
_ORDER = ("optimal", "feasible", "cut", "unknown", "infeasible", "refused")


def sweep(
    graph: Graph,
    devices: int,
    *,
    memory: Memory | Sequence[Memory] = "hardware",
    pareto: bool = False,
    max_axes: int = 3,
    cut: bool = True,
    folder: FilePath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    hardware: Hardware | FilePath = "h100",
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Sweep:
    """Search as `plan` does with `devices` and its other keywords, and give a row for every mesh.

    A stage's mesh has up to `max_axes` axes, named m0, m1 and m2. Without `cut`, each mesh gets a search of its own.
    `pareto` adds ever tighter memory limits. `folder` keeps the finished searches, and gets the tables and the best
    plan. `progress` is given done and total.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"sweep needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    devices, hardware = whole_number(devices, "devices", most=MAX_DEVICES), Hardware.load(hardware)
    checked, max_axes = _checked_options(hardware, options), whole_number(max_axes, "max_axes", most=4)
    candidates = Candidates(structure_of(graph, devices, checked), devices, checked, max_axes)
    keywords = {name: value for name, value in checked.keywords().items() if name != "memory"}
    places: list[int | str] = [devices] if cut else [str(mesh) for own in candidates.meshes.values() for mesh in own]
    keywords |= {} if cut or not checked.train else {"pipeline": candidates.axis}
    hardware = hardware_for(hardware, checked.costs)
    asked = [memory] if memory is None or isinstance(memory, str | int | float) else memory or ["hardware"]
    limits = sorted(
        {memory_limit(each, hardware, checked.costs) for each in asked},
        key=lambda each: -math.inf if each is None else -each,
    )
    store = Store(None if folder is None else Path(folder))
    count = checked_threads(None) if workers is None else whole_number(workers, "workers", most=1024)
    template = Task(msgspec.json.encode(graph.to_json()), hardware.to_json(), keywords, devices, max_axes, None)
    with dask_workers(scheduler) if scheduler else local_workers(min(count, len(places) * len(limits))) as runner:
        run = _Run(template, places, store, runner, progress, len(places) * (len(limits) + pareto * _PARETO_STEPS))
        run.at_limits(limits)
        for _ in range(_PARETO_STEPS * pareto):
            if (peak := run.ranked(run.tightest)[0].peak_memory_bytes) is None:
                break
            run.at_limits([int(peak * _PARETO_RATIO)])
    points = [point for limit in run.finished for point in run.ranked(limit)]
    found = Sweep(graph.name, devices, checked.objective, points, run.best_plan(limits[0]), run.reused)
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
class _Run:
    template: Task
    places: list[int | str]
    store: Store
    runner: Runner
    progress: Callable[[int, int], None] | None
    total: int
    finished: dict[int | None, list[Finished]] = field(default_factory=dict)
    """By limit, from loose to tight, and then in the order of the places. So no worker's pace changes the table."""
    reused: int = 0
    done: int = 0

    @property
    def tightest(self) -> int | None:
        return next(reversed(self.finished))

    def at_limits(self, limits: list[int | None]) -> None:
        tasks = [structs.replace(self.template, where=place, memory=limit) for limit in limits for place in self.places]
        keys = [task.key for task in tasks]
        found = {key: kept for key in keys if (kept := self.store.get(key))}
        self.reused += len(found)
        self.done += len(found)
        missing = [msgspec.json.encode(task) for task, key in zip(tasks, keys, strict=True) if key not in found]
        for finished in map(self.store.put, self.runner(missing)):
            found[finished.key], self.done = finished, self.done + 1
            if self.progress:
                self.progress(self.done, self.total)
        for task, key in zip(tasks, keys, strict=True):
            self.finished.setdefault(task.memory, []).append(found[key])

    def ranked(self, limit: int | None) -> list[Point]:
        return sorted((point for each in self.finished[limit] for point in (each.point, *each.others)), key=_rank)

    def best_plan(self, limit: int | None) -> Plan | None:
        best = min(self.finished[limit], key=lambda each: min(map(_rank, (each.point, *each.others))))
        return Plan.from_json(plan) if (plan := msgspec.json.decode(best.plan)) else None


def _rank(point: Point) -> tuple[float, ...]:
    return (0, point.cost) if point.cost is not None else (_ORDER.index(point.status), point.lower_bound or 0)
