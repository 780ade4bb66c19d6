"""The merge over a whole step: each op in turn takes its operands as they come, and nothing is revisited."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from shardsat.greedy.choices import Choice, Chooser, new_dims
from shardsat.greedy.paddle.policies import Policy, policy_of
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.layout import ABSENT, Layout, Layouts
from shardsat.sharding.moves import reachable
from shardsat.space.problem import Problem
from shardsat.step.program import Step
from shardsat.step.recompute import unrun_steps


class Start(NamedTuple):
    """What a user of Paddle would annotate before the merge runs. Pins win over all of it."""

    sources: Mapping[str, Layout]
    """How ops see inputs and parameters. The others are seen replicated, and held as they end up being read."""
    before: Mapping[int, Callable[[Layout], Layout]] = {}
    """By operand port, a move made just before the op."""
    after: Mapping[str, Callable[[Layout], Layout]] = {}
    """By tensor, a move made as soon as it is computed."""
    fused: bool = False
    """Whether mesh axes that share a dim act as one axis, which no merge narrows."""
    remade: frozenset[str] = frozenset()
    """Where that is left to the plan, the tensors that are made again."""


class Flow(NamedTuple):
    layouts: dict[int, Layout]
    """By port: every op's but the updates' and the constants', and where each decided tensor is held."""
    repairs: int
    nanoseconds: int
    """Of computing those ops."""


class _Stop(NamedTuple):
    """What the walk needs of a step, whatever the start."""

    number: int
    step: Step
    operands: tuple[int, ...]
    results: tuple[int, ...]
    held: tuple[int, ...]
    kind: int
    """Equal for steps that choose alike when their operands arrive alike."""
    mirrors: tuple[int | None, ...]
    """For each operand of a backward op, the port of the forward pass whose splits it arrives with."""
    like: int | None
    """The forward operand whose splits a gradient takes on the dims that it makes anew."""
    passes_on: bool


class Walker:
    def __init__(self, problem: Problem, chooser: Chooser) -> None:
        self._problem = problem
        self._chooser = chooser
        schedule, program = problem.schedule, problem.schedule.program
        self._pinned = {port: fixed.layout for port, fixed in problem.fixed.items()}
        self._reduced = {*program.outputs, *program.trained}
        self._kinds: dict[Hashable, int] = {}
        self._last_read = {
            name: port
            for step, slot in zip(program.steps, schedule.slots, strict=True)
            if step.phase == "forward" and not step.node.has(Trait.SENDS)
            for name, port in zip(step.node.inputs, slot.operands, strict=True)
        }
        self._forward_ports = functools.cache(self._ports_around)
        self._stops = [self._stop(index) for index, step in enumerate(program.steps) if step.phase != "update"]
        self._choices: dict[Hashable, Choice] = {}
        self._unrun = functools.cache(lambda remade: unrun_steps(program, remade) if program.optional else set())

    def walk(self, start: Start, most_nanoseconds: float) -> Flow | None:
        """None if computing takes longer than that, or if the walk cannot make partial what is pinned so."""
        program, stages = self._problem.schedule.program, self._problem.schedule.stages
        layouts = {stages[name, "held"]: layout for name, layout in start.sources.items()} | self._pinned
        seen = {
            name: layouts.get(stages[name, "held"]) or Layout.replicated(program.types[name].rank)
            for name in program.graph.inputs + program.graph.parameters + ([program.seed] if program.seed else [])
        }
        repairs = nanoseconds = 0
        unrun = self._unrun(start.remade)
        for stop in self._stops:
            node = stop.step.node
            if stop.number in unrun:
                layouts.update(dict.fromkeys(stop.operands + stop.results + stop.held, ABSENT))
                seen.update(dict.fromkeys(node.outputs, ABSENT))
                continue
            arriving = self._arriving(stop, seen, layouts, start)
            like = None if stop.like is None else layouts[stop.like]
            key = (stop.kind, arriving, like, start.fused)
            choice = self._passing_on(node, arriving, start) if stop.passes_on else self._choices.get(key)
            if choice is None:
                choice = self._choices[key] = self._chooser.choose(node, _policy(stop.step, start), arriving, like)
            if self._pinned and (choice := self._obeying_pins(stop, arriving, choice)) is None:
                return None
            repairs += choice.repaired
            nanoseconds += choice.nanoseconds if arriving else 0
            if nanoseconds > most_nanoseconds:
                return None
            layouts.update(zip(stop.operands, choice.layouts, strict=False))
            for name, port, held, result in zip(
                node.outputs, stop.results, stop.held, choice.layouts[len(arriving) :], strict=True
            ):
                seen[name] = self._pinned.get(held) or self._held(name, result, start)
                if arriving:  # A constant is made as it is read, as dropout's mask follows its operand.
                    layouts[port], layouts[held] = result, seen[name]
        return Flow(layouts, repairs, nanoseconds)

    def _passing_on(self, node: Node, arriving: Layouts, start: Start) -> Choice:
        """Paddle has no rule for these ops, which leave a tensor as it comes."""
        if node.has(Trait.SENDS):
            return Choice((Layout(arriving[0].dims),) * 2, False, 0)
        layout = arriving[is_remade := node.inputs[0] in start.remade]
        return Choice((ABSENT, layout, layout) if is_remade else (layout, ABSENT, layout), False, 0)

    def _arriving(
        self, stop: _Stop, seen: Mapping[str, Layout], layouts: Mapping[int, Layout], start: Start
    ) -> Layouts:
        arriving = []
        for name, port, mirror in zip(stop.step.node.inputs, stop.operands, stop.mirrors, strict=True):
            layout = seen[name]
            if mirror in layouts and not layout.is_absent and (dims := layouts[mirror or 0].dims) != layout.dims:
                layout = layout._replace(dims=dims).reduced(sum(dims, ()))
            arriving.append(start.before[port](layout) if port in start.before else layout)
        return tuple(arriving)

    def _held(self, name: str, result: Layout, start: Start) -> Layout:
        held = start.after[name](result) if name in start.after else result
        return Layout(held.dims) if name in self._reduced else held

    def _obeying_pins(self, stop: _Stop, arriving: Layouts, choice: Choice) -> Choice | None:
        pins = tuple(map(self._pinned.get, stop.held))
        results = choice.layouts[len(arriving) :]
        if all(pin is None or reachable(result, pin) for result, pin in zip(results, pins, strict=True)):
            return choice
        return self._chooser.making(stop.step.node, arriving, pins)

    def _stop(self, index: int) -> _Stop:
        schedule = self._problem.schedule
        step, (operands, results, _) = schedule.program.steps[index], schedule.slots[index]
        node, mirrors, like = step.node, tuple[int | None, ...]([None] * len(operands)), None
        if step.phase == "backward":
            around = self._forward_ports(step.origin)
            originals = (schedule.program.remade.get(name, name) for name in node.inputs)
            mirrors = tuple(around.get(name, self._last_read.get(name)) for name in originals)
            if node.has(Trait.CHOOSES):
                mirrors = (self._last_read.get(node.inputs[0]),) * 2
            if around and new_dims(node.signature):
                shape, read = node.signature.results[0].shape, schedule.slots[step.origin].operands
                like = next((port for port in read if self._problem.type_at(port).shape == shape), None)
        kind = self._kinds.setdefault((node.signature, step.phase), len(self._kinds))
        held = tuple(schedule.stages[name, "held"] for name in node.outputs)
        return _Stop(index, step, operands, results, held, kind, mirrors, like, node.has(Trait.SENDS | Trait.CHOOSES))

    def _ports_around(self, origin: int) -> dict[str, int]:
        """As in Paddle, a gradient rule gets the forward op's layouts, and a result's gradient lies as the result."""
        schedule = self._problem.schedule
        step, slot = schedule.program.steps[origin], schedule.slots[origin]
        if step.phase != "forward":
            return {}
        grads = tuple(f"{name}:grad" for name in step.node.outputs)
        return dict(zip(step.node.inputs + step.node.outputs + grads, slot.ports + slot.results, strict=True))


def _policy(step: Step, start: Start) -> Policy:
    policy = policy_of(step.node, in_gradient=step.phase == "backward")
    return policy.fused() if start.fused else policy
