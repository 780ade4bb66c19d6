"""Where one plan costs more than another, op by op."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import msgspec

from shardsat.planning.mesh.solving import Found
from shardsat.planning.summary import in_units
from shardsat.rules.ops.definition import Node, Signature
from shardsat.sharding.layout import Layout
from shardsat.space.price import RankPrice
from shardsat.space.problem import Problem
from shardsat.space.timeline import Schedule
from shardsat.tasks.strategies import OpStrategy


class Transfer(msgspec.Struct, frozen=True, rename={"phase": "pass"}):
    phase: str
    kind: str
    axes: tuple[str, ...]


class OpChoice(msgspec.Struct, frozen=True):
    """How one plan runs a forward op. `cost` includes its gradient, and the collectives that both call for."""

    strategy: str
    collectives: tuple[Transfer, ...]
    cost: int | float


class Loss(msgspec.Struct, frozen=True):
    """Ops that a baseline runs alike, and that the plan runs alike for less. `loss` is over all of them."""

    op: str
    tensors: list[str]
    """Each op's first result."""
    chosen: OpChoice
    better: OpChoice
    loss: int | float


def losses(problem: Problem, baseline: list[OpChoice], plan: list[OpChoice]) -> list[Loss]:
    """From two plans' accounts, the largest first. The baseline may win some of it back at other ops."""
    groups: dict[tuple[Signature, OpChoice, OpChoice], list[Node]] = {}
    for step, chosen, better in zip(problem.schedule.program.steps, baseline, plan, strict=False):
        if chosen.cost > better.cost:
            groups.setdefault((step.node.signature, chosen, better), []).append(step.node)

    def shown(choice: OpChoice) -> OpChoice:
        return OpChoice(choice.strategy, choice.collectives, in_units(int(choice.cost), problem.objective))

    found = []
    for (_, chosen, better), nodes in groups.items():
        loss = in_units(int(chosen.cost - better.cost) * len(nodes), problem.objective)
        found.append(Loss(nodes[0].op, [node.outputs[0] for node in nodes], shown(chosen), shown(better), loss))
    return sorted(found, key=lambda each: -each.loss)


def _waits(problem: Problem, rank: RankPrice) -> dict[int, int]:
    """What the rank waits for the host, shared among the forward ops by the kernels that derive from them."""
    launching: Counter[int] = Counter()
    for index, strategy in rank.strategies.items():
        node, phase, origin = problem.schedule.program.steps[index]
        launching[origin] += problem.launching(node.signature, strategy, phase)
    ends = [rank.waiting * each // launching.total() for each in itertools.accumulate(launching.values(), initial=0)]
    return {origin: end - start for origin, (start, end) in zip(launching, itertools.pairwise(ends), strict=True)}


def _makers(schedule: Schedule) -> dict[str, int]:
    """For each tensor, the forward op that makes it, or whose gradient does, or that first reads it."""
    makers = {name: schedule.ports[port].origin for (name, role), port in schedule.stages.items() if role == "held"}
    for node, _, origin in schedule.program.steps:
        makers |= dict.fromkeys(node.outputs, makers[node.inputs[0]] if node.signature.is_view else origin)
    return makers


def _readers(schedule: Schedule, layouts: Sequence[Layout]) -> list[int]:
    """For each port, the forward op that its layout is for: the first to read it unmoved, looking through views."""
    links = [(move.source, move.target) for move in schedule.moves if move.source < move.target]
    for step, slot in zip(schedule.program.steps, schedule.slots, strict=True):
        links += [(slot.operands[0], slot.results[0])] if step.node.signature.is_view else []
    readers, served = [port.origin for port in schedule.ports], set()
    for source, target in sorted(links, reverse=True):
        if source not in served or layouts[source] == layouts[target]:
            readers[source] = readers[target]
            served.add(source)
    return readers


def accounts(problem: Problem, found: Found) -> list[OpChoice]:
    """One for each forward op, in nanoseconds or bytes.

    A reduction counts for the op that left the tensor partial, and any other move for the op that needs it.
    """
    schedule, layouts = problem.schedule, found.layouts
    # In a pipeline, each op counts as it does on its own rank.
    ranks = [found.price.fullest] if problem.objective == "memory" else found.price.ranks
    makers, readers = _makers(schedule), _readers(schedule, layouts)
    text_of = functools.cache(lambda strategy, count: str(OpStrategy(strategy[:count], strategy[count:])))
    costs: Counter[int] = Counter()
    collectives: dict[int, list[Transfer]] = {}
    for move, hop in (each for rank in ranks for each in rank.hops):
        for_reader = hop.before.partial == hop.after.partial and move.phase != "update"
        payer = readers[move.target] if for_reader else makers[schedule.ports[move.target].tensor]
        costs[payer] += {"time": hop.traffic.nanoseconds, "bytes": hop.traffic.bytes_sent}.get(problem.objective, 0)
        collectives.setdefault(payer, []).append(Transfer(move.phase, hop.collective.value, hop.axes))
    for name, _, size in ranks[0].at_peak if problem.objective == "memory" else ():
        costs[makers[name]] += size
    texts = []
    strategies = {index: each for rank in found.price.ranks for index, each in rank.strategies.items()}
    for index, (node, phase, origin) in enumerate(schedule.program.steps):
        if problem.objective == "time":
            costs[origin] += strategies[index].nanoseconds * schedule.program.repeats(phase)
        texts += [text_of(strategies[index].layouts, len(node.inputs))] if phase == "forward" else []
    for index, traffic in (each for rank in ranks for each in rank.exchanges):
        origin = schedule.program.steps[index].origin
        costs[origin] += {"time": traffic.nanoseconds, "bytes": traffic.bytes_sent}.get(problem.objective, 0)
    for rank in (each for each in ranks if each.waiting and problem.objective == "time"):
        costs.update(_waits(problem, rank))
    costs[len(texts) - 1] += costs[len(texts)]  # The gradient of a scalar loss derives from no op.
    return [OpChoice(text, tuple(collectives.get(index, ())), costs[index]) for index, text in enumerate(texts)]
