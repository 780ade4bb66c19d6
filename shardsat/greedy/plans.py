"""Whole plans made by the greedy merge, from each of the starts that a user might give it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import ints, picked
from shardsat.base.deadline import Deadline
from shardsat.greedy.choices import Chooser
from shardsat.greedy.local_costs import IMPOSSIBLE, LocalCosts, Palette
from shardsat.greedy.roles import Roles, Storage, name_of, standard_roles, standard_storages
from shardsat.greedy.staging import Stager
from shardsat.greedy.starts import Spreader, Starts
from shardsat.greedy.walk import Start, Walker
from shardsat.rules.ops.definition import Trait
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.tensor import Shape
from shardsat.space.problem import Problem
from shardsat.space.ties import copy_ties
from shardsat.space.timeline import HELD, SAVED, Schedule
from shardsat.step.adapters import adapter_named
from shardsat.step.recompute import cheap_results
from shardsat.step.wiring import UPDATE

_RECOMPUTING = {"none": "", "selective": ", selective recomputation", "block": ", blocks recomputed"}


class GreedyPlan(NamedTuple):
    name: str
    layouts: list[Layout]
    """One for each port of the schedule."""
    repairs: int
    least_cost: int
    """No more than its price by the objective, and known without pricing it."""


class _Kept(NamedTuple):
    """How a parameter is kept. What is None is left to the stages."""

    state: Layout
    grad: Layout
    held: Layout | None = None
    saved: Layout | None = None


class _Style(NamedTuple):
    storing: Callable[[str, Layout, Layout], _Kept]
    """From a parameter, the layout in which the merge would hold it, and that in which its gradient is computed."""
    regathers: bool = False
    """Whether activations are saved as they are held, where a gathered copy could be kept instead."""


class Baselines:
    """Each plan lies in the problem's space and obeys its pins. None is cut short by the deadline."""

    def __init__(self, problem: Problem, deadline: Deadline) -> None:
        self.ceiling = math.inf
        """A plan that is seen to cost more than this by the objective is dropped half made."""
        self._problem = problem
        self._costs = LocalCosts(problem)
        self._palette = Palette()
        self._walker = Walker(problem, Chooser(problem, self._costs, deadline), self._palette)
        self._stager = Stager(problem, self._costs, self._palette)
        self.starts = Starts(problem)
        self._pinned = {port: fixed.layout for port, fixed in problem.fixed.items()}
        schedule, program = problem.schedule, problem.schedule.program
        self._is_hideable = schedule.wiring.among(problem.weights_and_gradients)
        if any(problem.streams.hidden):
            self._is_hideable |= np.array(problem.streams.hidden)[schedule.purposes] > 0
        self._is_settled = ~(
            self._is_hideable | schedule.wiring.among(schedule.names[at] for at in problem.seed_tie or ())
        )
        """By tensor, whether no style can make its moves cheaper, and no compute can hide them."""
        made = schedule.wiring.results.tensor
        is_gradient = schedule.wiring.among(program.trained)[made]
        gradients = picked(schedule.wiring.names, made[is_gradient])
        self._gradient_ports = dict(
            zip(map(program.trained.get, gradients), schedule.result_ports[is_gradient].tolist(), strict=True)
        )
        self._updates = [
            (node.signature, slot.ports, schedule.held(program.trained[node.inputs[0]]))
            for (node, _, _), slot in schedule.steps_at(schedule.wiring.phase == UPDATE)
        ]

    def unaided(self, enough: Callable[[], bool] = lambda: False) -> Iterator[GreedyPlan]:
        """From every start in the plan space that needs no sight of another plan, until there have been `enough`."""
        for recompute in ("none", "selective", "block") if self._problem.schedule.program.optional else ("none",):
            for roles in standard_roles(self._problem.mesh, self.starts.weights.queued_experts):
                if enough():
                    return
                if self._problem.co_shard or not roles.needs_co_sharding:
                    yield from self.from_roles(roles, recompute=recompute)
            name = ("pins" if self._pinned else "replicated") + _RECOMPUTING[recompute]
            yield from self._plans(Start({}, remade=self._remade(recompute)), {name: _Style(_as_read)})

    def from_roles(
        self, roles: Roles, storages: Sequence[Storage] = (), recompute: str = "none"
    ) -> Iterator[GreedyPlan]:
        """The ways to store the parameters share one walk: a sharded weight is gathered before the merge sees it.

        `recompute` counts where the problem leaves that to the plan.
        """
        program = self._problem.schedule.program
        if not storages:
            storages = standard_storages(roles, bool(program.trained)) if program.graph.parameters else [Storage()]
        styles = {
            name_of(roles, each) + _RECOMPUTING[recompute]: _Style(self._zero(each), each.regathers)
            for each in storages
        }
        return self._plans(self.starts.start(roles)._replace(remade=self._remade(recompute)), styles)

    def _remade(self, recompute: str) -> frozenset[str]:
        program = self._problem.schedule.program
        if recompute == "none":
            return frozenset()
        return frozenset(
            program.remade.values() if recompute == "block" else cheap_results(program, with_attention=True)
        )

    def _zero(self, storage: Storage) -> Callable[[str, Layout, Layout], _Kept]:
        """A gradient adds up as it is computed, and is reduced once a step, but over the axes that shard it."""
        types, spreader = self._problem.schedule.program.types, Spreader(self._problem.mesh, self._problem.co_shard)
        software = self._problem.schedule.program.software

        @functools.cache
        def kept(shape: Shape, shards: Axes, used: Layout, computed: Layout) -> _Kept:
            whole_first = sorted(range(len(shape)), key=lambda dim: bool(used.dims[dim]))
            gradient = computed._replace(dims=used.dims).reduced(used.split_axes)
            sharded = spreader.spread(gradient, shape, shards if storage.zero else (), whole_first)
            state = Layout(sharded.dims)
            weight = state if storage.zero == 3 else None
            return _Kept(state, sharded if storage.zero >= 2 else gradient, weight, weight)

        def storing(name: str, used: Layout, computed: Layout) -> _Kept:
            shards = storage.shards + (storage.expert_shards if name in self.starts.weights.experts else ())
            shards = () if software.keeps_adapters_whole and adapter_named(name) else shards
            return kept(types[name].shape, shards, used, computed)

        return storing

    def from_plan(self, name: str, layouts: Sequence[Layout]) -> Iterator[GreedyPlan]:
        """Inputs, weights and their state lie as in another plan, so that only the merge makes a difference."""
        schedule, graph = self._problem.schedule, self._problem.schedule.program.graph

        def held(source: str) -> Layout:
            return layouts[schedule.stages[source, "held"]]

        def storing(parameter: str, *_: Layout) -> _Kept:
            state = layouts[schedule.state_ports.get(parameter, schedule.stages[parameter, "held"])]
            grad, saved = (schedule.stages.get(key) for key in ((f"{parameter}:grad", "held"), (parameter, "saved")))
            reduced_grad = state if grad is None or layouts[grad].partial else layouts[grad]
            return _Kept(
                state,
                reduced_grad,
                held(parameter),
                None if saved is None or layouts[saved].is_absent else layouts[saved],
            )

        # Slicing is free, so a plan may well hold whole what it reads split. The merge needs to see the split.
        read = {
            tensor: layouts[port]
            for step, slot in reversed(list(zip(schedule.program.steps, schedule.slots, strict=True)))
            for tensor, port in zip(step.node.inputs, slot.operands, strict=True)
        }
        remade = frozenset(
            step.node.inputs[0]
            for step, slot in zip(schedule.program.steps, schedule.slots, strict=True)
            if step.node.has(Trait.CHOOSES) and layouts[slot.operands[0]].is_absent
        )
        sources = {source: read.get(source, held(source)) for source in graph.inputs + graph.parameters}
        start = Start(sources, after=_after_lookups(schedule, layouts), remade=remade)
        return self._plans(start, {name: _Style(storing)})

    def _plans(self, start: Start, styles: Mapping[str, _Style]) -> Iterator[GreedyPlan]:
        is_timed = self._problem.objective == "time"
        flow = self._walker.walk(start, self.ceiling * self._costs.ranks if is_timed else math.inf)
        if flow is None:
            return
        first = self._stager.stage(flow.layouts)
        least = flow.nanoseconds + first.cost(self._is_settled)
        for name, style in styles.items():
            if self._costs.least_price(least) > self.ceiling:
                return
            wishes, decided = self._wishes(first.layouts, style) | self._pinned, flow.layouts.copy()
            wishes |= self._tied(wishes, first.layouts)
            decided[ints(wishes)] = self._palette.numbers(wishes.values())
            staged = self._stager.stage(decided)
            updating, returning = self._finish_updates(layouts := staged.layouts)
            hideable = returning + staged.cost(self._is_hideable)
            total = flow.nanoseconds + staged.cost() + updating + returning
            if total < IMPOSSIBLE and keeps_pins_and_ties(self._problem, layouts):
                yield GreedyPlan(
                    name, layouts, flow.repairs, self._costs.least_price(total, hideable, flow.nanoseconds)
                )

    def _wishes(self, layouts: Sequence[Layout], style: _Style) -> dict[int, Layout]:
        schedule = self._problem.schedule
        wishes: dict[int | None, Layout | None] = {}
        if style.regathers:
            pairs = schedule.free[[SAVED, HELD]][:, schedule.port.tensor[schedule.port.role == SAVED]]
            copies = zip(pairs[0].tolist(), picked(layouts, pairs[1]), strict=True)
            wishes |= {port: held for port, held in copies if not (held.partial or layouts[port].is_absent)}
        for name in schedule.program.graph.parameters:
            held = schedule.held(name)
            computed = self._gradient_ports.get(name)
            storage = style.storing(name, layouts[held], layouts[held if computed is None else computed])
            wishes[held] = storage.held or layouts[held]
            if (saved := schedule.stage(name, "saved")) is not None and not layouts[saved].is_absent:
                wishes[saved] = storage.saved
            wishes[schedule.stage(f"{name}:grad", "held")] = storage.grad
            wishes[schedule.state_ports.get(name)] = storage.state
        for first, second in copy_ties(schedule):
            wishes[second] = wishes[first]
        return {port: wish for port, wish in wishes.items() if port is not None and wish is not None}

    def _tied(self, decided: Mapping[int, Layout], layouts: Sequence[Layout]) -> dict[int, Layout]:
        """A gradient from outside lies as the output does. If only the gradient is pinned, the output follows."""
        if self._problem.seed_tie is None:
            return {}
        output, seed = self._problem.seed_tie
        follows = seed in self._pinned and output not in self._pinned
        layout = Layout(decided[seed].dims) if follows else decided.get(output, layouts[output])
        return {output: layout, seed: Layout(layout.dims)}

    def _finish_updates(self, layouts: list[Layout]) -> tuple[int, int]:
        """Give each weight's change its state's layout. Returns the cost of the updates, and that of the moves back."""
        updating = returning = 0
        for signature, (state, change), held in self._updates:
            layout = layouts[change] = layouts[state]
            updating += self._costs.compute(signature, (layout, layout))
            returning += self._costs.move(self._problem.cargo_at(held), layout, layouts[held])
        return updating, returning


def _after_lookups(schedule: Schedule, layouts: Sequence[Layout]) -> dict[str, Callable[[Layout], Layout]]:
    """Embedded tokens are a model's real input, so they start as the plan's first product reads that shape.

    A plan often looks up all tokens by a slice of the table, and a merge would never split the batch after that.
    """
    entering: dict[Shape, Layout] = {}
    after = {}
    for (node, phase, _), slot in reversed(list(zip(schedule.program.steps, schedule.slots, strict=True))):
        if phase == "forward" and node.has(Trait.PRODUCT):
            entering |= {
                each.shape: layouts[port] for each, port in zip(node.signature.operands, slot.operands, strict=True)
            }
        elif node.op == "embedding" and (layout := entering.get(node.signature.results[0].shape)):
            after[node.outputs[0]] = _moving_to(Layout(layout.dims))
    return after


def _moving_to(target: Layout) -> Callable[[Layout], Layout]:
    return lambda _: target


def keeps_pins_and_ties(problem: Problem, layouts: Sequence[Layout]) -> bool:
    return all(layouts[port] == fixed.layout for port, fixed in problem.fixed.items()) and all(
        layouts[tie.second] == tie.wanted(layouts[tie.first]) for tie in problem.ties
    )


def _as_read(name: str, layout: Layout, _: Layout) -> _Kept:
    return _Kept(Layout(layout.dims), Layout(layout.dims))
