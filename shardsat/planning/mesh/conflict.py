"""Why a problem has no plan: a minimal set of the user's pins and limits, and what would make room."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from msgspec import structs

from shardsat.base.deadline import Deadline, OutOfTime
from shardsat.base.errors import InputError
from shardsat.encodings.direct import DirectEncoding
from shardsat.graph.graph import Graph
from shardsat.planning.building import build_problem
from shardsat.planning.mesh.objectives import leanest_plan
from shardsat.planning.mesh.search import solve_again
from shardsat.planning.mesh.solving import Found, best_baseline, is_small
from shardsat.planning.remedies import Priced, Trial, of_options, tried
from shardsat.plans.plan import Plan
from shardsat.plans.records import Reason, TensorBytes
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings
from shardsat.space.options import Options
from shardsat.space.pins import Pin, parse_pins, resolve_pins
from shardsat.space.price import Price
from shardsat.space.problem import Problem

_LARGEST_TENSORS = 5
_TIED = "tie_layers"

Member = Pin | str


def explain_infeasible(asked: Plan, problem: Problem, settings: Settings, deadline: Deadline) -> Reason:
    """The conflict is always a proved one. Where time runs out, it may name more than it needs to, and says so."""
    finder = _Finder(problem, parse_pins(asked.options.pins), settings._replace(report=None), deadline)
    leanest = leanest_plan(problem, settings, deadline)
    members = finder.shrink(memory_is_cause=not leanest.infeasible)
    reason = Reason([str(member) for member in members], minimal=finder.all_decided)
    if leanest.found is None or finder.limit not in members:
        return reason
    reason = with_leanest(reason, leanest.found.price, max(leanest.bound, (problem.memory_limit or 0) + 1))
    return structs.replace(
        reason, remedies=tried(_trials(asked, settings, deadline), leanest.found.price.peak, deadline)
    )


def with_leanest(reason: Reason, leanest: Price, bound: int) -> Reason:
    sizes: Counter[str] = Counter()
    for name, _, size in leanest.fullest.named_at_peak:
        sizes[name] += size
    return structs.replace(
        reason,
        least_memory_bytes=leanest.peak,
        least_memory_bound=bound,
        largest_tensors=[TensorBytes(name, size) for name, size in sizes.most_common(_LARGEST_TENSORS)],
        fullest_rank=leanest.ranks.index(leanest.fullest) if len(leanest.ranks) > 1 else None,
    )


class _Finder:
    def __init__(self, problem: Problem, pins: list[Pin], settings: Settings, deadline: Deadline) -> None:
        self._problem = problem
        self._pins = list(dict.fromkeys(pins[::-1]))[::-1]
        self._settings = settings if is_small(problem) else settings._replace(rounds=2)
        self._deadline = deadline
        self.limit = f"memory={problem.memory_limit}"
        self.all_decided = True

    def shrink(self, memory_is_cause: bool) -> list[Member]:
        problem = self._problem
        members: list[Member] = [*self._pins, *[_TIED] * problem.tie_layers]
        members += [self.limit] * (memory_is_cause and problem.memory_limit is not None)
        # A pin that makes an input partial allows plans too, so dropping it early could make up a new conflict.
        allowing = [pin for pin in self._pins if pin.layout.partial]
        if is_small(problem) and (core := self._core(members)) is not None:
            kept = [member for member in members if member in core or member in allowing]
            members = kept if self._is_infeasible(kept) else members
        members = self._drop(members, lambda member: member not in allowing and member != self.limit)
        # Dropping a pin can uncover an earlier one, so one pass may not be enough.
        while True:
            self.all_decided, before = True, members
            members = self._drop(members, lambda member: member != self.limit or bool(allowing), batch=1)
            if members == before:
                return members

    def _drop(self, members: list[Member], may_go: Callable[[Member], bool], batch: int | None = None) -> list[Member]:
        """In ever smaller batches, for as long as the rest is still proved infeasible."""
        size = batch or len(members)
        while size > (0 if batch else 1):
            loose = [member for member in members if may_go(member)]
            for dropped in [loose[start : start + size] for start in range(0, len(loose), size)]:
                rest = [member for member in members if member not in dropped]
                members = rest if self._is_infeasible(rest) else members
            size //= 2
        return members

    def _with(self, members: list[Member]) -> Problem:
        problem, pins = self._problem, [member for member in members if isinstance(member, Pin)]
        return replace(
            problem,
            fixed=resolve_pins(pins, problem.schedule, problem.mesh),
            memory_limit=problem.memory_limit if self.limit in members else None,
            tie_layers=_TIED in members,
        )

    def _is_infeasible(self, members: list[Member]) -> bool:
        try:
            solved = solve_again(self._with(members), self._settings._replace(gap=1), self._deadline)
        except InputError:  # A glob that does not fit a tensor, now that the later pin for that one is gone.
            return False
        self.all_decided &= solved.infeasible or solved.found is not None
        return solved.infeasible

    def _core(self, members: list[Member]) -> list[Member] | None:
        """CP-SAT's own account of which assumptions it needed."""
        with contextlib.suppress(OutOfTime, InputError):
            core = DirectEncoding(self._with(members), self._deadline, loose=True).core()
            if core is not None:
                return [member for member in members if not isinstance(member, Pin) or member in core]
        return None


def _trials(asked: Plan, settings: Settings, deadline: Deadline) -> Iterator[Trial]:
    options, mesh = asked.options, asked.mesh

    def price(graph: Graph, own: Options, on: Mesh = mesh) -> Priced | None:
        found = _lean_enough(problem := build_problem(graph, on, asked.hardware, own), settings, deadline)
        return found and (problem, found.price)

    if options.train and options.recompute == "none":
        yield Trial("--recompute block", lambda: price(asked.graph, replace(options, recompute="block")))
    doubled = Mesh({axis: size * 2 if axis == mesh.names[0] else size for axis, size in mesh.to_json().items()})
    yield Trial(f"--mesh {doubled}", lambda: price(asked.graph, options, doubled))
    if not options.co_shard and len(mesh.splitting_axes) > 1:
        yield Trial("--co-shard", lambda: price(asked.graph, replace(options, co_shard=True)))
    yield from of_options(asked.graph, options, price)


def _lean_enough(problem: Problem, settings: Settings, deadline: Deadline) -> Found | None:
    """A plan that fits, or else a lean one. The very leanest of a large graph would take too long to find."""
    if is_small(problem):
        return leanest_plan(problem, settings, deadline).found
    fitting = solve_again(problem, settings._replace(gap=1, rounds=0, report=None), deadline).found
    return fitting or best_baseline(replace(problem, objective="memory", memory_limit=None), deadline)
