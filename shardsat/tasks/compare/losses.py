"""Where one plan costs more than another, op by op."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from shardsat.cost.model import Traffic
from shardsat.planning.mesh.solving import Found
from shardsat.planning.summary import in_units
from shardsat.rules.ops.definition import Node, Signature
from shardsat.sharding.layout import Layout
from shardsat.space.price import Price, RankPrice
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
    rank: int | None = None
    """Of a pipeline: the one on whose devices these ops run, and which adds most to the baseline's cost."""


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


def _links(schedule: Schedule) -> list[tuple[int, int]]:
    """From each port to the later ones that it feeds by a move or a view, the last first."""
    links = [(move.source, move.target) for move in schedule.moves if move.source < move.target]
    for step, slot in zip(schedule.program.steps, schedule.slots, strict=True):
        links += [(slot.operands[0], slot.results[0])] if step.node.signature.is_view else []
    return sorted(links, reverse=True)


class Accountant:
    """It shares out what a device spends among the forward ops, and sets other plans beside one."""

    def __init__(self, problem: Problem, plan: Found) -> None:
        self._problem, self._schedule, self._plan = problem, problem.schedule, plan
        self._makers, self._links = _makers(problem.schedule), _links(problem.schedule)
        self._origins: list[int] = problem.schedule.port.origin.tolist()
        self._forward_steps = sum(step.phase == "forward" for step in problem.schedule.program.steps)
        self._text = functools.cache(lambda strategy, count: str(OpStrategy(strategy[:count], strategy[count:])))
        self._of_the_plan = functools.cache(functools.partial(self.accounts, plan))

    def losses(self, baseline: Found) -> list[Loss]:
        """On one rank, the largest first. The baseline may win some of that back at other ops."""
        objective, ranks, steps = self._problem.objective, baseline.price.ranks, self._schedule.program.steps
        rank = self._rank_to_blame(baseline.price) if len(ranks) > 1 else 0
        groups: dict[tuple[Signature, OpChoice, OpChoice], list[Node]] = {}
        for index, chosen in self.accounts(baseline, rank).items():
            if chosen.cost > (better := self._of_the_plan(rank)[index]).cost:
                groups.setdefault((steps[index].node.signature, chosen, better), []).append(steps[index].node)

        def shown(choice: OpChoice) -> OpChoice:
            return OpChoice(choice.strategy, choice.collectives, in_units(int(choice.cost), objective))

        found, place = [], rank if len(ranks) > 1 else None
        for (_, chosen, better), nodes in groups.items():
            loss, names = int(chosen.cost - better.cost) * len(nodes), [node.outputs[0] for node in nodes]
            found.append(Loss(nodes[0].op, names, shown(chosen), shown(better), in_units(loss, objective), place))
        return sorted(found, key=lambda each: -each.loss)

    def accounts(self, found: Found, rank: int = 0) -> dict[int, OpChoice]:
        """By forward op of the rank, in nanoseconds or bytes.

        A reduction counts for the op that left the tensor partial, and any other move for the op that needs it.
        """
        problem, program, own = self._problem, self._schedule.program, found.price.ranks[rank]
        readers, steps = self._readers(found.layouts), program.steps
        costs: Counter[int] = Counter()
        collectives: dict[int, list[Transfer]] = {}
        for move, hop in own.hops:
            for_reader = hop.before.partial == hop.after.partial and move.phase != "update"
            payer = readers[move.target] if for_reader else self._makers[self._schedule.names[move.target]]
            costs[payer] += self._cost(hop.traffic)
            collectives.setdefault(payer, []).append(Transfer(move.phase, hop.collective.value, hop.axes))
        for index, traffic in own.exchanges:
            costs[steps[index].origin] += self._cost(traffic)
        for name, _, size in own.at_peak if problem.objective == "memory" else ():
            costs[self._makers[name]] += size
        if problem.objective == "time":
            for index, strategy in own.strategies.items():
                costs[steps[index].origin] += strategy.nanoseconds * program.repeats(steps[index].phase)
            costs.update(_waits(problem, own) if own.waiting else {})
        costs[self._forward_steps - 1] += costs[self._forward_steps]  # A scalar loss's gradient derives from no op.
        return {
            index: OpChoice(text, tuple(collectives.get(index, ())), costs[index])
            for index, strategy in own.strategies.items()
            if index < self._forward_steps
            for text in [self._text(strategy.layouts, len(steps[index].node.inputs))]
        }

    def _rank_to_blame(self, baseline: Price) -> int:
        """For time, the one that adds most to the baseline's critical path. Otherwise the one whose cost is its own."""
        if (objective := self._problem.objective) != "time":
            return int(np.argmax([each.peak if objective == "memory" else each.bytes_sent for each in baseline.ranks]))
        path, theirs, ours = baseline.simulated().critical_path, baseline.times, self._plan.price.times
        by_chunk = (path.passes * (theirs.passes - ours.passes)).sum(axis=1)
        by_rank = np.bincount(baseline.pipeline.owners, by_chunk) + path.updates * (theirs.updates - ours.updates)
        return int(by_rank.argmax())

    def _cost(self, traffic: Traffic) -> int:
        return {"time": traffic.nanoseconds, "bytes": traffic.bytes_sent}.get(self._problem.objective, 0)

    def _readers(self, layouts: Sequence[Layout]) -> list[int]:
        """For each port, the forward op that its layout is for: the first to read it unmoved, looking through views."""
        readers, served = self._origins.copy(), set()
        for source, target in self._links:
            if source not in served or layouts[source] == layouts[target]:
                readers[source] = readers[target]
                served.add(source)
        return readers
