"""One point of a sweep: a mesh under a memory limit. This is what workers run."""

import functools
import hashlib
import warnings
from dataclasses import replace
from typing import Any, Literal

import msgspec

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.base.version import __version__
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.job.whole_job import WholeJob
from shardsat.planning.planner import plan
from shardsat.planning.summary import from_units
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings
from shardsat.space.options import KEYWORDS, Options

FORMAT = "shardsat.sweep-point/1"


class Point(msgspec.Struct, frozen=True):
    """`cut`: its bound is above another mesh's cost. `refused`: the input does not suit the mesh, as `note` says."""

    mesh: str
    memory: int | None
    status: Literal["optimal", "feasible", "cut", "infeasible", "unknown", "refused"]
    cost: int | float | None = None
    lower_bound: int | float | None = None
    gap: float | None = None
    step_seconds: float | None = None
    bytes_sent: int | None = None
    peak_memory_bytes: int | None = None
    note: str = ""
    mfu: float | None = None
    tokens_per_second: float | None = None
    microbatches: int | None = None
    interleave: int | None = None


class Task(msgspec.Struct, frozen=True):
    """All that a point's result depends on."""

    graph: bytes
    hardware: dict[str, Any]
    options: dict[str, Any]
    mesh: str
    memory: int | None
    cutoff: int | float | None
    version: str = __version__

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:32]


class Finished(msgspec.Struct, frozen=True):
    key: str
    point: Point
    plan: msgspec.Raw = msgspec.Raw(b"null")
    format: str = FORMAT


class _Hopeless(Exception):
    pass


@functools.lru_cache(maxsize=1)
def _graph(text: bytes) -> Graph:
    return Graph.from_json(msgspec.json.decode(text))


def _is_dearer(graph: Graph, mesh: Mesh, given: dict[str, Any], cutoff: float) -> bool:
    """By the outer search's bounds, which take far less time than building the problem."""
    hardware = given["hardware"]
    options = Options.checked(hardware, False, **{name: given[name] for name in KEYWORDS if name in given})
    if options.objective != "time" or options.pins:
        return False
    job = WholeJob(
        graph, mesh, hardware, replace(options, encoding="auto"), Settings(options.gap), Deadline(options.time_limit)
    )
    return job.is_dearer_than(from_units(cutoff, "time"))


def run_point(encoded: bytes) -> bytes:
    """From a Task to its Finished, both as JSON."""
    task = msgspec.json.decode(encoded, type=Task)
    if task.version != __version__:
        raise InputError(f"a worker has shardsat {__version__}, and this is {task.version}. Install the same on all.")

    def watch(_: float | None, bound: float) -> None:
        if task.cutoff is not None and bound > task.cutoff:
            raise _Hopeless

    def finished(status: Any, **figures: Any) -> Finished:
        return Finished(task.key, Point(task.mesh, task.memory, status, **figures))

    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            given = {"hardware": Hardware.from_json(task.hardware), "memory": task.memory, **task.options}
            if given.get("pipeline") not in (mesh := Mesh(task.mesh)).names:
                given["pipeline"] = None
            if task.cutoff is not None and _is_dearer(_graph(task.graph), mesh, given, task.cutoff):
                raise _Hopeless
            result = plan(_graph(task.graph), mesh, diagnose=False, progress=watch, **given)
        if result.interrupted:
            raise KeyboardInterrupt
        watch(None, result.lower_bound or 0)
    except _Hopeless:
        return msgspec.json.encode(finished("cut", lower_bound=task.cutoff, note="its bound is above another's cost"))
    except InputError as error:
        return msgspec.json.encode(finished("refused", note=str(error)))
    figures = (
        "cost",
        "lower_bound",
        "gap",
        "step_seconds",
        "bytes_sent",
        "peak_memory_bytes",
        "mfu",
        "tokens_per_second",
    )
    done = finished(result.status, **{name: getattr(result, name) for name in figures})
    if result.cost is not None:
        chosen = {"microbatches": result.options.microbatches, "interleave": result.options.interleave}
        done = msgspec.structs.replace(done, point=msgspec.structs.replace(done.point, **chosen))
        done = msgspec.structs.replace(done, plan=msgspec.Raw(msgspec.json.encode(result.to_json())))
    return msgspec.json.encode(done)
