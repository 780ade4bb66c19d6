"""`--devices min`: the fewest devices on which a job fits, and what is known of the next smaller count."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

from msgspec import structs

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice
from shardsat.cost.hardware import Hardware
from shardsat.graph.graph import Graph
from shardsat.planning.building import structure_of
from shardsat.planning.job.crew import Crew
from shardsat.planning.job.relaxations import Relaxations
from shardsat.planning.offloading import choices
from shardsat.planning.summary import from_units, with_bound
from shardsat.plans.plan import Plan
from shardsat.plans.records import TooFew
from shardsat.sharding.mesh import MAX_DEVICES
from shardsat.space.options import Options

Search = Callable[[int, Deadline, bool], Plan]
"""On so many devices. With the flag, any plan that fits will do."""

# Of the time that is left, for deciding whether one count fits.
_FOR_A_COUNT = 0.3
_MOST_REFUSALS = 12


def device_counts(hardware: Hardware) -> Iterator[int]:
    """1, 2, 4 and so on up to a node, and then whole nodes."""
    node = hardware.devices_per_node
    yield from itertools.takewhile(lambda count: count < node, (2**power for power in itertools.count()))
    yield from range(node, MAX_DEVICES + 1, node)


def on_fewest_devices(
    graph: Graph, hardware: Hardware, options: Options, search: Search, deadline: Deadline, seconds: float
) -> Plan:
    """The plan on the count that fits is improved until the deadline has run for so many `seconds`."""
    lasting, below, refusals, undecided, skipped = _lasting_bytes(graph, hardware, options), None, 0, 0, 0
    for count in device_counts(hardware):
        if options.memory and (even := _even_share(lasting, count, hardware)) > options.memory:
            below = TooFew(count, "weights" if even < float("inf") else "host", int(min(even, lasting[-1][0] / count)))
            continue
        # While counts stay undecided, ever more of them are passed over, so that some plan is found in time.
        if skipped < 2**undecided - 2:
            below, skipped = TooFew(count, None), skipped + 1
            continue
        try:
            with deadline.part(_FOR_A_COUNT) as own, warnings.catch_warnings(action="ignore", category=Notice):
                first = search(count, own, True)
        except InputError:  # The options may suit only a larger count.
            if (refusals := refusals + 1) > _MOST_REFUSALS or not (
                options.target or options.pipeline or options.stages
            ):
                raise
            below = TooFew(count, "options")
            continue
        if first.cost is not None:
            return _with_too_few(_better(first, search, deadline, seconds - deadline.elapsed), below)
        below, skipped = TooFew(count, "bounds" if first.status == "infeasible" else None), 0
        undecided += first.status != "infeasible"
        if not deadline.remaining and (deadline.seconds or undecided > _MOST_REFUSALS or deadline.interrupted):
            return _with_too_few(replace(first, status="unknown"), below)
    raise InputError(f"the job fits no count of devices up to {MAX_DEVICES:,}. Raise --memory, or offload less.")


def _lasting_bytes(graph: Graph, hardware: Hardware, options: Options) -> list[tuple[float, float]]:
    """For each choice of what to offload: all the weights, gradients and state, on devices and on hosts."""
    found = []
    for kinds in choices(options):
        own = replace(options, offload=kinds, pipeline=None, microbatches=1, recompute="none")
        found.append(Relaxations(structure_of(graph, 1, own), hardware, own, 1, Crew()).even_memory(1, 1))
    return found


def _even_share(lasting: list[tuple[float, float]], count: int, hardware: Hardware) -> float:
    """The least that is left on a device. It is infinite if the hosts have no room for any of the choices."""
    return min(
        (own / count for own, rest in lasting if rest / count <= hardware.host_share(count)), default=float("inf")
    )


def _better(first: Plan, search: Search, deadline: Deadline, seconds: float) -> Plan:
    """The search in full, on the count that fits. It may be cut short before it gets as far."""
    if not deadline.remaining or seconds <= 0:
        return first
    with deadline.part(1 if seconds >= deadline.remaining else seconds / deadline.remaining) as own:
        best = search(first.mesh.devices, own, False)
    if best.cost is not None and best.cost <= (first.cost or 0):
        return best
    cost, bound = (from_units(each or 0, first.options.objective) for each in (first.cost, best.lower_bound))
    return with_bound(first, cost, min(cost, bound))


def _with_too_few(plan: Plan, below: TooFew | None) -> Plan:
    assert plan.searched
    return replace(plan, searched=structs.replace(plan.searched, too_few=below))
