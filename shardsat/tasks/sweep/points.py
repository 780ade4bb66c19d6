"""What a worker of a sweep runs: one search under one memory limit, over all meshes or on one."""

import functools
import hashlib
import math
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

import msgspec

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.base.garbage import collecting_rarely
from shardsat.base.version import __version__
from shardsat.cost.hardware import Hardware
from shardsat.cost.model import REVISION
from shardsat.graph.graph import Graph
from shardsat.planning.job.search import JobSearch, MeshOutcome
from shardsat.planning.offloading import choices, with_best_offloading
from shardsat.planning.summary import from_units, in_units
from shardsat.plans.plan import Plan
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings, within_gap
from shardsat.space.options import Options

FORMAT = "shardsat.sweep-point/1"


class Point(msgspec.Struct, frozen=True):
    """`cut`: it cannot gain more than the gap. `refused`: the input does not suit the mesh, as `note` says."""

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
    schedule: str | None = None
    devices: int | None = None
    hardware: str | None = None
    step_dollars: float | None = None
    days: float | None = None
    dollars: float | None = None
    """These two are of the whole run."""


class Task(msgspec.Struct, frozen=True):
    """All that a search's result depends on."""

    graph: bytes
    hardware: dict[str, Any]
    options: dict[str, Any]
    where: int | str
    """The devices, or one mesh."""
    most_axes: int
    memory: int | None
    version: str = __version__
    cost_revision: int = REVISION

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:32]


class Finished(msgspec.Struct, frozen=True):
    key: str
    point: Point
    plan: msgspec.Raw = msgspec.Raw(b"null")
    format: str = FORMAT
    others: list[Point] = []
    """Those of further meshes, where the search covered several. The plan is the best of all."""


@functools.lru_cache(maxsize=1)
def _graph(text: bytes) -> Graph:
    return Graph.from_json(msgspec.json.decode(text))


def run_point(encoded: bytes) -> bytes:
    """From a Task to its Finished, both as JSON."""
    task = msgspec.json.decode(encoded, type=Task)
    if (task.version, task.cost_revision) != (__version__, REVISION):
        raise InputError(f"a worker has shardsat {__version__}, and this is {task.version}. Install the same on all.")
    try:
        with warnings.catch_warnings(action="ignore", category=Notice), collecting_rarely():
            plan, outcomes = _search(task)
    except InputError as error:
        if isinstance(task.where, int):
            raise
        return msgspec.json.encode(Finished(task.key, Point(task.where, task.memory, "refused", note=str(error))))
    first, *others = (_point(each, plan) for each in outcomes)
    return msgspec.json.encode(
        Finished(
            task.key,
            first,
            msgspec.Raw(msgspec.json.encode(None if plan.cost is None else plan.to_json())),
            others=others,
        )
    )


def _search(task: Task) -> tuple[Plan, list[MeshOutcome]]:
    hardware, where = Hardware.from_json(task.hardware), task.where if isinstance(task.where, int) else Mesh(task.where)
    options = Options.checked(hardware, **task.options, memory=task.memory)
    if isinstance(where, Mesh) and options.pipeline not in where.names:
        options = replace(options, pipeline=None)
    deadline, settings = (
        Deadline(options.time_limit),
        Settings(options.gap, options.threads, options.seed, without=frozenset(options.without)),
    )
    graph, by_mesh = _graph(task.graph), defaultdict[str, list[MeshOutcome]](list)

    def started(own: Options, until: Deadline, ceiling: float = math.inf) -> JobSearch:
        return JobSearch(graph, where, hardware, own, settings, until, plain_axes=task.most_axes, ceiling=ceiling)

    def search(own: Options, until: Deadline, ceiling: float) -> Plan:
        found = (job := started(own, until, ceiling)).plan()
        for outcome in job.by_mesh():
            by_mesh[f"{outcome.mesh} {bool(outcome.offer and outcome.offer.recipe)}"].append(outcome)
        return found

    with deadline.ending_on_interrupt():
        floor = functools.cache(lambda: started(replace(options, offload=()), deadline).even_bound())
        plan = replace(with_best_offloading(options, search, floor, deadline), search_seconds=deadline.elapsed)
    if deadline.interrupted:
        raise KeyboardInterrupt
    return plan, [_best_of(own, len(choices(options)), plan) for own in by_mesh.values()]


def _best_of(outcomes: list[MeshOutcome], searches: int, plan: Plan) -> MeshOutcome:
    """Of one mesh, in searches that offload different things. One that was never begun leaves only the plan's bound."""
    best = min(outcomes, key=lambda each: each.offer.cost if each.offer else math.inf)
    unsearched = from_units(plan.lower_bound or 0, plan.options.objective) if len(outcomes) < searches else math.inf
    return best._replace(bound=min(unsearched, *(each.bound for each in outcomes)))


def _point(outcome: MeshOutcome, best: Plan) -> Point:
    (mesh, bound, offer, refusal), options = outcome, best.options
    point = functools.partial(Point, str(mesh), options.memory)
    if offer is None and bound == math.inf:
        return point("refused", note=str(refusal)) if refusal else point("infeasible")
    bound = int(min(bound, offer.cost if offer else bound))
    least = in_units(bound, options.objective)
    if offer is None:
        is_cut = best.cost is not None and bound >= within_gap(from_units(best.cost, options.objective), options.gap)
        return point(
            "cut" if is_cut else "unknown", lower_bound=least, note="it cannot gain more than the gap" * is_cut
        )
    timed = replace(best, step_seconds=offer.time / 1e9)
    return point(
        "optimal" if bound == offer.cost else "feasible",
        cost=in_units(offer.cost, options.objective),
        lower_bound=least,
        gap=(offer.cost - bound) / max(1, offer.cost),
        step_seconds=timed.step_seconds,
        bytes_sent=offer.bytes_sent,
        peak_memory_bytes=offer.peak,
        note=f"the recipe {offer.recipe}" if offer.recipe else "",
        mfu=timed.mfu,
        tokens_per_second=timed.tokens_per_second,
        microbatches=offer.candidate.microbatches,
        interleave=offer.candidate.interleave,
        schedule=offer.candidate.order,
    )
