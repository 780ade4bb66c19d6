"""Planning every mesh shape.

Points run in waves, and a wave is cut by the best cost of the waves before it alone. So the table does not depend
on which worker finishes first, and a resumed sweep asks for exactly the points that it has kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from shardsat.base.errors import InputError, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import build_problem, forward_pass, hardware_for, pipeline_axis
from shardsat.planning.job.candidates import depths, meshes_of
from shardsat.plans.plan import Plan
from shardsat.sharding.mesh import MAX_DEVICES, Mesh
from shardsat.solver.settings import checked_threads
from shardsat.space.options import KEYWORDS, Options, memory_limit
from shardsat.step.layers import pipeline_blocks
from shardsat.tasks.sweep.points import Point, Task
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
    """Plan `graph` on every mesh of `devices` with up to `max_axes` axes, named m0, m1 and m2. Takes `plan`'s keywords.

    With `pipeline="auto"`, each mesh may have a pipeline's axis besides.
    `pareto` adds ever tighter memory limits. With `cut`, a mesh is dropped once its bound is above another's cost.
    `folder` keeps the finished points and gets the tables and the best plan. `progress` is given done and total.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"sweep needs a Graph, not {graph!r}. Build one, or get one from load_model or from_torch.")
    devices, hardware = whole_number(devices, "devices", most=MAX_DEVICES), Hardware.load(hardware)
    checked = _checked_options(graph, hardware, options)
    axis, meshes = _meshes(graph, devices, whole_number(max_axes, "max_axes", most=4), checked)
    keywords = {name: value for name, value in checked.keywords().items() if name != "memory"} | {"pipeline": axis}
    hardware = hardware_for(hardware, checked.costs)
    asked = [memory] if memory is None or isinstance(memory, str | int | float) else memory or ["hardware"]
    limits = sorted(
        {memory_limit(each, hardware, checked.costs) for each in asked},
        key=lambda each: -math.inf if each is None else -each,
    )
    store = Store(None if folder is None else Path(folder))
    count = checked_threads(None) if workers is None else whole_number(workers, "workers", most=1024)
    with dask_workers(scheduler) if scheduler else local_workers(count) as runner:
        template = Task(msgspec.json.encode(graph.to_json()), hardware.to_json(), keywords, "", None, None)
        run = _Run(template, meshes, store, runner, cut, progress)
        run.total = len(meshes) * (len(limits) + pareto * _PARETO_STEPS)
        for limit in limits:
            run.at_limit(limit)
        for _ in range(_PARETO_STEPS * pareto):
            if not (leader := run.leader(run.points[-1].memory)):
                break
            run.at_limit(int((leader.peak_memory_bytes or 0) * _PARETO_RATIO))
    found = Sweep(graph.name, devices, checked.objective, run.ranked(), run.best_plan(limits[0]), run.reused)
    if folder is not None:
        found.save(folder)
    return found


def _meshes(graph: Graph, devices: int, max_axes: int, options: Options) -> tuple[str | None, list[Mesh]]:
    """With the name of the pipeline's axis, which is further to `max_axes`."""
    if options.pipeline is None:
        return None, meshes_of(devices, 1, max_axes)
    axis, sizes = depths(devices, len(pipeline_blocks(forward_pass(graph, devices, options)).starts), options)
    return axis, [mesh for ranks in sizes for mesh in meshes_of(devices, ranks, max_axes, axis)]


def _checked_options(graph: Graph, hardware: Hardware, given: dict[str, Any]) -> Options:
    """What is wrong on every mesh is an error here. With one thread each, points give the same result anywhere."""
    known = [name for name in KEYWORDS if name not in ("memory", "target")]
    for name in given:
        if name not in known:
            raise InputError(f"a sweep takes no option {name!r}. {suggest(name, known)}")
    options = Options.checked(hardware, False, **given | {"threads": given.get("threads") or 1})
    if options.pipeline is None:
        pipeline_axis(Mesh([1]), options)
    count = 1 if options.microbatches == "auto" else options.microbatches
    plain = replace(options, pins=[], pipeline=None, interleave=1, stages=None, microbatches=count)
    build_problem(graph, Mesh([1]), hardware, plain)
    return options


class _Run:
    def __init__(
        self,
        template: Task,
        meshes: list[Mesh],
        store: Store,
        runner: Runner,
        cut: bool,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._template = template
        self._meshes = meshes
        self._store = store
        self._runner = runner
        self._cut = cut
        self._progress = progress
        self._keys: dict[tuple[str, int | None], str] = {}
        self.points: list[Point] = []
        self.total = self.reused = 0

    def leader(self, limit: int | None) -> Point | None:
        return next((each for each in self.ranked() if each.memory == limit and each.cost is not None), None)

    def ranked(self) -> list[Point]:
        place = {str(mesh): index for index, mesh in enumerate(self._meshes)}

        def rank(point: Point) -> tuple[float, ...]:
            limit, cost = (math.inf if each is None else each for each in (point.memory, point.cost))
            return -limit, cost, point.cost is None and _ORDER.index(point.status), place[point.mesh]

        return sorted(self.points, key=rank)

    def best_plan(self, limit: int | None) -> Plan | None:
        leader = self.leader(limit)
        kept = leader and self._store.get(self._keys[leader.mesh, limit])
        return Plan.from_json(msgspec.json.decode(kept.plan)) if kept else None

    def at_limit(self, limit: int | None) -> None:
        """Limits come from loose to tight, so what was proved of a mesh before still holds."""
        before = {each.mesh: each for each in self.points}
        for wave in sorted(set(map(self._wave, self._meshes))):
            leader = self.leader(limit) if self._cut else None
            cutoff, tasks = leader.cost if leader else None, []
            for mesh in (str(mesh) for mesh in self._meshes if self._wave(mesh) == wave):
                task = msgspec.structs.replace(self._template, mesh=mesh, memory=limit, cutoff=cutoff)
                self._keys[mesh, limit] = task.key
                if implied := mesh in before and _implied(before[mesh], limit, cutoff):
                    self._add(implied)
                elif kept := self._store.get(task.key):
                    self.reused += 1
                    self._add(kept.point)
                else:
                    tasks.append(msgspec.json.encode(task))
            for result in self._runner(tasks):
                self._add(self._store.put(result).point)

    def _wave(self, mesh: Mesh) -> tuple[int, bool]:
        """Meshes that are quick to plan come first."""
        return max(2, len(mesh.names)), self._template.options["pipeline"] in mesh.names

    def _add(self, point: Point) -> None:
        self.points.append(point)
        if self._progress:
            self._progress(len(self.points), self.total)


def _implied(looser: Point, limit: int | None, cutoff: float | None) -> Point | None:
    fits = looser.peak_memory_bytes is not None and limit is not None and looser.peak_memory_bytes <= limit
    is_beaten = looser.status == "cut" and cutoff is not None and (looser.lower_bound or 0) >= cutoff
    return (
        msgspec.structs.replace(looser, memory=limit)
        if fits or is_beaten or looser.status in ("infeasible", "refused")
        else None
    )
