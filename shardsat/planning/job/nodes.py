"""Best-first search over sets of plans, by bounds that get dearer and tighter."""

import enum
import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from shardsat.base.deadline import Deadline
from shardsat.planning.job.bounds import Bound, Estimate

# The most promising node is followed until its bound is this many times its estimate.
_AHEAD = 1.02
_MOST_TRIES = 4
USUAL_LOSS = 1.035
"""A plan is as good as was expected if its cutoff is at most this many times its node's bound."""
FIRST_GOAL = 0.97
"""The last few percent are the dearest to prove. If time is short, all bounds reach this share of the cutoff first."""


class Effort(enum.IntEnum):
    """What a node's next step takes. All nodes take their lighter steps before any takes a heavier one."""

    BOUND = enum.auto()
    PLAN = enum.auto()
    PLAN_WIDELY = enum.auto()
    SHORT_PROOF = enum.auto()
    ENUMERATE = enum.auto()
    LONG_PROOF = enum.auto()
    SPENT = enum.auto()


class Node(ABC):
    bound: Bound
    effort = Effort.BOUND
    estimate = Estimate()
    is_well_estimated = False
    """Whether its best plan is expected to cost about its estimate, and not merely no less."""
    handicap = 1.0
    """A factor on its bound or estimate when nodes compete to be planned, since some plans end further above."""
    has_plan = False
    """Whether its candidate has one."""
    is_warm = False
    """Whether its next step is a short one that needs the tables of the last."""

    @abstractmethod
    def refined(self, enough: float, deadline: Deadline) -> Iterable["Node"]:
        """Nodes that together cover its plans, itself among them or not. A bound need not rise above `enough`."""


class BestFirst:
    def __init__(
        self, roots: Iterable[Node], cutoff: Callable[[], float], gap: float, expected_loss: float = 0
    ) -> None:
        """A node whose bound has reached the `cutoff` is left alone. That never rises.

        A plan is expected to lie above its node's bound by that share of the gap.
        """
        self.nodes: dict[Node, None] = {}
        self._cutoff, self._serials = cutoff, itertools.count()
        self._worth_a_look = (1 + expected_loss * gap) * (1 - gap)
        self._promising: list[tuple[Estimate, int, Node]] = []
        """Light ones, until there is a plan. The sooner that is a good one, the less there is to prove."""
        self._light: list[tuple[float, int, Node]] = []
        """The others. By their bounds, so that the least of all rises as fast as it can."""
        self._heavy: list[tuple[Effort, float, int, Node]] = []
        self.has_plan = False
        """Whether it has one that is about as good as was expected, or has tried for long enough."""
        self.may_run_out = False
        """Whether time may not suffice to bring all bounds to the cutoff."""
        self.expected = math.inf
        """The least estimate that can be trusted."""
        self._heavy_steps, self._heavy_seconds = 0, 0.0
        self._least_planned = math.inf
        """Of the bounds of the nodes that have plans."""
        self._add(roots)

    @property
    def bound(self) -> float:
        """For all plans."""
        return min((each.bound.value for each in self.nodes), default=math.inf)

    @property
    def lowest(self) -> float:
        """Of the light nodes' bounds. They all lose their places by estimate."""
        self._next_light(0)
        return self._light[0][0] if self._light else math.inf

    @property
    def is_scouting(self) -> bool:
        return bool(self._promising) and self._promising[0][0].turn < math.inf

    def promises(self, share: float) -> bool:
        """Whether some node's estimate is below this share of the bound of the one that would be planned now."""
        return bool(self._promising and self._heavy) and self._promising[0][0].guess < share * self._heavy[0][1]

    def step(
        self, deadline: Deadline, is_late: bool = False, most: Effort = Effort.LONG_PROOF, ceiling: float = math.inf
    ) -> bool:
        """Refine one node, if one below the ceiling needs at most that effort. If it `is_late`, a plan comes first."""
        cutoff = self._cutoff()
        while self._heavy and self._heavy[0][-1].bound.value >= cutoff:
            heapq.heappop(self._heavy)
        enough = cutoff = min(cutoff, ceiling)
        heavy = self._heavy[0][-1] if self._heavy and self._heavy[0][-1].bound.value < cutoff else None
        if heavy and heavy.effort > most:
            enough, heavy = min(cutoff, *(each[-1].bound.value for each in self._heavy)), None
        elif heavy and heavy.effort is Effort.PLAN:
            # Planning is dear, so it waits until nothing promises to beat the plan that it is expected to get.
            enough = -math.inf if is_late and not self.has_plan else min(cutoff, self.enough_for(heavy.bound.value))
        if node := self._next_light(enough, is_waited_for=heavy is not None):
            if not self.has_plan and node.estimate.turn < math.inf:
                enough = min(enough, self.enough_for(self.expected))
            elif not self.has_plan:  # No more is proved than the plan that is expected would need.
                enough = min(
                    enough,
                    max(self.enough_for(self.expected), node.estimate.guess * _AHEAD, node.bound.value * _AHEAD + 1),
                )
            elif self.may_run_out and node.bound.value < cutoff * FIRST_GOAL - 1:
                enough = min(enough, cutoff * FIRST_GOAL)
            self._refine(node, enough, deadline, goes_on=self.has_plan)
        elif heavy:
            start = deadline.elapsed
            self._refine(heapq.heappop(self._heavy)[-1], cutoff, deadline)
            self._heavy_steps += 1
            self._heavy_seconds += deadline.elapsed - start
            self._least_planned = min(self._least_planned, heavy.bound.value if heavy.has_plan else math.inf)
            is_as_expected = self._cutoff() <= heavy.bound.value * USUAL_LOSS
            self.has_plan |= heavy.has_plan and (is_as_expected or self._heavy_steps >= _MOST_TRIES)
        return bool(node or heavy)

    def enough_for(self, bound: float) -> float:
        """The cutoff that a plan is expected to bring whose node has this bound."""
        return bound * self._worth_a_look

    def step_lightly(self, enough: float, deadline: Deadline) -> bool:
        """Bring the lowest light node up to what is enough, if it is below."""
        if is_due := self.lowest < enough:
            self._refine(heapq.heappop(self._light)[-1], enough, deadline, goes_on=True)
        return is_due

    def rank_by_estimates(self) -> None:
        """Again, as before there was a plan."""
        light, self._light = self._light, []
        self._add(node for *_, node in light)

    @contextmanager
    def only(self, is_chosen: Callable[[Node], bool]) -> Iterator[None]:
        """All other nodes wait meanwhile."""
        queues = self._queues
        chosen = {node for queue in queues for *_, node in queue if is_chosen(node)}
        waiting = [[entry for entry in queue if entry[-1] not in chosen] for queue in queues]
        self._promising, self._light, self._heavy = [], [], []
        self._add(entry[-1] for queue in queues for entry in queue if entry[-1] in chosen)
        try:
            yield
        finally:
            for queue, others in zip(self._queues, waiting, strict=True):
                queue += others
                heapq.heapify(queue)

    @property
    def _queues(self) -> tuple[list[Any], ...]:
        return self._promising, self._light, self._heavy

    def _next_light(self, enough: float, is_waited_for: bool = False) -> Node | None:
        """The first plan waits only for those whose estimates are below what is enough, and later ones for all."""
        is_first = is_waited_for and not self.has_plan
        while self._promising and (self.is_scouting or not (is_first and self._promising[0][0].guess >= enough)):
            _, serial, node = heapq.heappop(self._promising)
            if node.bound.value < enough and not self.has_plan:
                return node
            heapq.heappush(self._light, (node.bound.value, serial, node))
        if not is_first:
            return heapq.heappop(self._light)[-1] if self._light and self._light[0][0] < enough else None
        # Less may have been enough when these were put aside.
        for entry in (each for each in self._light if max(each[0], each[-1].estimate.guess) < enough):
            self._light.remove(entry)
            heapq.heapify(self._light)
            return entry[-1]
        return None

    def _refine(self, node: Node, enough: float, deadline: Deadline, goes_on: bool = False) -> None:
        """If time runs out on the way, the node still counts in the bound.

        It `goes_on` while its tables are at hand, unless it had no bound by which to wait for its turn.
        """
        goes_on, first, going = goes_on and node.bound.value > 0, node, [node]
        while going:
            parts = list((node := going.pop()).refined(enough, deadline))
            del self.nodes[node]
            for part in parts:
                is_short = part.effort is Effort.BOUND and part.bound.value < enough
                if goes_on and is_short and (part.is_warm or parts == [first]):
                    self.nodes[part] = None
                    going.append(part)
                else:
                    self._add([part])

    def _add(self, nodes: Iterable[Node]) -> None:
        for node in (each for each in nodes if each.bound.value < math.inf):
            self.nodes[node] = None
            self.expected = min(self.expected, node.estimate.guess if node.is_well_estimated else math.inf)
            if node.effort is Effort.BOUND:
                heapq.heappush(self._promising, (node.estimate, next(self._serials), node))
            elif node.effort is not Effort.SPENT:
                heapq.heappush(self._heavy, (node.effort, node.bound.value * node.handicap, next(self._serials), node))
