"""The merge over a whole step: each op in turn takes its operands as they come, and nothing is revisited.

The step is walked in stretches, each one block's ops in one pass. One that finds all as an earlier one did goes alike.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import NONE, highest, ints, looked_up, numbered, picked
from shardsat.base.jit import Flags, Ints
from shardsat.greedy.choices import Choice, Chooser, new_dims
from shardsat.greedy.local_costs import Palette
from shardsat.greedy.paddle.policies import Policy, policy_of
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.layout import ABSENT, Layout, Layouts
from shardsat.sharding.moves import reachable
from shardsat.space.problem import Problem
from shardsat.space.timeline import HELD, Schedule
from shardsat.step.program import Step
from shardsat.step.recompute import unrun_steps
from shardsat.step.wiring import BACKWARD, FORWARD, UPDATE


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
    layouts: Ints
    """By port, on the palette: every op's but the updates' and the constants', and where their results are held."""
    repairs: int
    nanoseconds: int
    """Of computing those ops."""


class _Stretch(NamedTuple):
    steps: slice
    operands: slice
    results: slice


class _Walked(NamedTuple):
    """How a stretch went. Layouts go by their numbers."""

    operands: Ints
    results: Ints
    """Three rows: as each is made, as it is held, and as its readers see it."""
    repairs: int
    nanoseconds: int
    annotated: list[tuple[bool, int, Layout, Layout]]
    """For each of the start's moves: whether it is a result's, the place of that or the operand, and its two ends."""


class Walker:
    def __init__(self, problem: Problem, chooser: Chooser, palette: Palette) -> None:
        self._problem = problem
        self._chooser = chooser
        self._palette = palette
        self._schedule = schedule = problem.schedule
        program, wiring = schedule.program, schedule.wiring
        self._pinned = {port: fixed.layout for port, fixed in problem.fixed.items()}
        tie = problem.seed_tie
        self._seed_follows = schedule.port.tensor[list(tie)].tolist() if tie and tie[1] not in self._pinned else None
        """The output and its gradient from outside, which is seen as the output is unless it is pinned."""
        self._reduced = {*program.outputs, *program.trained}
        self._held = schedule.free[HELD, wiring.results.tensor]
        self._mirrors, self._likes = _mirrors(schedule), _likes(schedule)
        count = np.count_nonzero(wiring.phase != UPDATE)
        opens = np.diff(schedule.blocks * UPDATE + wiring.phase, prepend=NONE)[:count] != 0
        borders = np.append(np.flatnonzero(opens), count)
        sides = (borders, wiring.operands.borders[borders], wiring.results.borders[borders])
        self._stretches = list(
            map(_Stretch, *(itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in sides))
        )
        own_start = wiring.results.borders[borders[np.searchsorted(borders, wiring.operands.step, side="right") - 1]]
        made_at = highest(len(wiring.names), wiring.results.tensor, np.arange(len(self._held)))
        self._made_inside = np.maximum(made_at[wiring.operands.tensor] - own_start, NONE)
        """By operand, which of its own stretch's results it is, or NONE."""
        self._choices: dict[Hashable, Choice] = {}
        self._walked: dict[Hashable, list[_Walked]] = defaultdict(list)
        self._unrun = functools.cache(self._unrun_steps)

    def _unrun_steps(self, remade: frozenset[str]) -> Flags:
        flags, program = np.zeros(len(self._schedule.points), dtype=np.bool_), self._schedule.program
        flags[ints(unrun_steps(program, remade) if program.optional else ())] = True
        return flags

    def walk(self, start: Start, most_nanoseconds: float) -> Flow | None:
        """None if computing takes longer than that, or if the walk cannot make partial what is pinned so."""
        schedule, (layouts, seen) = self._schedule, self._sources(start)
        read, made = schedule.wiring.operands.tensor, schedule.wiring.results.tensor
        by_step, by_operand, by_result = self._traits(start, layouts)
        repairs = nanoseconds = 0
        for stretch in self._stretches:
            steps, operands, results = stretch
            if self._seed_follows:
                output, seed = self._seed_follows
                seen[seed] = seen[output]
            around = seen[read[operands]], layouts[self._mirrors[operands]], layouts[self._likes[steps]]
            key = (
                start.fused,
                *(each.tobytes() for each in (by_step[steps], by_operand[operands], by_result[results], *around)),
            )
            walked = next((each for each in self._walked[key] if self._moves_alike(stretch, each, start)), None)
            if walked is None:
                if (walked := self._walk_through(stretch, start, *(self._palette.at(each) for each in around))) is None:
                    return None
                self._walked[key].append(walked)
            repairs, nanoseconds = repairs + walked.repairs, nanoseconds + walked.nanoseconds
            if nanoseconds > most_nanoseconds:
                return None
            layouts[schedule.operand_ports[operands]] = walked.operands
            layouts[schedule.result_ports[results]], layouts[self._held[results]], seen[made[results]] = walked.results
        return Flow(layouts[:-1], repairs, nanoseconds)

    def _sources(self, start: Start) -> tuple[Ints, Ints]:
        """The layouts by port, with one more that stays undecided; and by tensor, as readers see them."""
        schedule, program = self._schedule, self._schedule.program
        given = {schedule.held(name): layout for name, layout in start.sources.items()} | self._pinned
        layouts, seen = np.full(len(schedule.names) + 1, NONE), np.full(len(schedule.wiring.names), NONE)
        layouts[ints(given)] = self._palette.numbers(given.values())
        names = program.graph.inputs + program.graph.parameters + ([program.seed] if program.seed else [])
        seen[schedule.wiring.tensors(names)] = self._palette.numbers(
            given.get(schedule.held(name)) or Layout.replicated(program.types[name].rank) for name in names
        )
        return layouts, seen

    def _traits(self, start: Start, given: Ints) -> list[Ints]:
        """Rows by step, by operand and by result. They have all that the walk goes by and knows beforehand."""
        wiring, is_moved = self._schedule.wiring, np.zeros(len(given), dtype=np.bool_)
        is_moved[ints(start.before)] = True
        is_remade = wiring.among(start.remade)[wiring.operands.tensor]
        by_tensor = (wiring.among(each)[wiring.results.tensor] for each in (start.after, self._reduced))
        sides = (
            (wiring.form, wiring.phase, self._unrun(start.remade)),
            (self._made_inside, is_moved[self._schedule.operand_ports], is_remade),
            (given[self._held], *by_tensor),
        )
        return [np.stack(columns, axis=1) for columns in sides]

    def _moves_alike(self, stretch: _Stretch, walked: _Walked, start: Start) -> bool:
        names, operands, results = self._schedule.names, self._schedule.operand_ports, self._schedule.result_ports
        return all(
            (
                start.after[names[results[stretch.results.start + place]]]
                if is_result
                else start.before[operands.item(stretch.operands.start + place)]
            )(before)
            == after
            for is_result, place, before, after in walked.annotated
        )

    def _walk_through(self, stretch: _Stretch, start: Start, *around: list[Layout | None]) -> _Walked | None:
        (outside, mirrors, likes), schedule = around, self._schedule
        ports, inside = schedule.operand_ports[stretch.operands].tolist(), self._made_inside[stretch.operands].tolist()
        pins = list(map(self._pinned.get, self._held[stretch.results].tolist()))
        operands, results = list[Layout](), list[tuple[Layout | None, Layout | None, Layout]]()
        repairs, nanoseconds, annotated = 0, 0, []
        unrun = self._unrun(start.remade)[stretch.steps].tolist()
        for step, like, is_unrun in zip(schedule.program.steps[stretch.steps], likes, unrun, strict=True):
            node = step.node
            if is_unrun:
                operands += [ABSENT] * len(node.inputs)
                results += [(ABSENT, ABSENT, ABSENT)] * len(node.outputs)
                continue
            arriving = []
            for place in range(len(operands), len(operands) + len(node.inputs)):
                layout, mirror = outside[place] or results[inside[place]][-1], mirrors[place]
                if mirror and not layout.is_absent and mirror.dims != layout.dims:
                    layout = layout._replace(dims=mirror.dims).reduced(mirror.split_axes)
                if ports[place] in start.before:
                    annotated.append((False, place, layout, layout := start.before[ports[place]](layout)))
                arriving.append(layout)
            own_pins = tuple(pins[len(results) : len(results) + len(node.outputs)])
            if (choice := self._choice(step, tuple(arriving), like, own_pins, start)) is None:
                return None
            repairs += choice.repaired
            nanoseconds += choice.nanoseconds if arriving else 0
            operands += choice.layouts[: len(arriving)]
            for name, pin, result in zip(node.outputs, own_pins, choice.layouts[len(arriving) :], strict=True):
                held = result
                if name in start.after:
                    annotated.append((True, len(results), result, held := start.after[name](result)))
                held = pin or (Layout(held.dims) if name in self._reduced else held)
                # A constant is made as it is read, as dropout's mask follows its operand.
                results.append((result, held, held) if arriving else (None, pin, held))
        numbers = self._palette.numbers(itertools.chain(*results)).reshape(-1, 3).T
        return _Walked(self._palette.numbers(operands), numbers, repairs, nanoseconds, annotated)

    def _choice(
        self, step: Step, arriving: Layouts, like: Layout | None, pins: tuple[Layout | None, ...], start: Start
    ) -> Choice | None:
        node, key = step.node, (step.node.signature, step.phase, arriving, like, start.fused)
        if (choice := self._choices.get(key)) is None:
            if node.has(Trait.SENDS | Trait.CHOOSES):
                choice = _passing_on(node, arriving, start)
            else:
                choice = self._choices[key] = self._chooser.choose(node, _policy(step, start), arriving, like)
        results = zip(choice.layouts[len(arriving) :], pins, strict=True) if self._pinned else ()
        if all(pin is None or reachable(result, pin) for result, pin in results):
            return choice
        return self._chooser.making(node, arriving, pins)


def _passing_on(node: Node, arriving: Layouts, start: Start) -> Choice:
    """Paddle has no rule for these ops, which leave a tensor as it comes."""
    if node.has(Trait.SENDS):
        return Choice((Layout(arriving[0].dims),) * 2, False, 0)
    layout = arriving[is_remade := node.inputs[0] in start.remade]
    return Choice((ABSENT, layout, layout) if is_remade else (layout, ABSENT, layout), False, 0)


def _mirrors(schedule: Schedule) -> Ints:
    """For each operand of a backward op, the port of the forward pass whose splits it arrives with, or NONE.

    As in Paddle, a gradient rule gets the forward op's layouts, and a result's gradient lies as the result.
    """
    wiring, remade, (read, reader, _) = schedule.wiring, schedule.program.remade, schedule.wiring.operands
    (made, maker, _), is_forward = wiring.results, wiring.phase == FORWARD
    reads, makes = np.flatnonzero(is_forward[reader])[::-1], np.flatnonzero(is_forward[maker])
    gradients = ints(wiring.numbers.get(f"{name}:grad", NONE) for name in picked(wiring.names, made[makes]))
    originals = np.arange(len(wiring.names))
    originals[wiring.tensors(remade)] = wiring.tensors(remade.values())
    known = (
        np.concatenate([maker[makes], maker[makes], reader[reads]]),
        np.concatenate([gradients, made[makes], read[reads]]),
    )
    ports = np.concatenate([schedule.result_ports[makes], schedule.result_ports[makes], schedule.operand_ports[reads]])
    around = looked_up(known, ports, (wiring.origin[reader], originals[read]))
    reads = reads[~wiring.having(Trait.SENDS)[reader[reads]]]
    last_read = highest(len(wiring.names), read[reads], schedule.operand_ports[reads])
    mirrors = np.where(around == NONE, last_read[originals[read]], around)
    mirrors = np.where(wiring.having(Trait.CHOOSES)[reader], last_read[read[wiring.operands.borders[reader]]], mirrors)
    return np.where(wiring.phase[reader] == BACKWARD, mirrors, NONE)


def _likes(schedule: Schedule) -> Ints:
    """By step, the forward operand whose splits a gradient takes on the dims that it makes anew, or NONE."""
    wiring, (types, type_of), (read, reader, _) = schedule.wiring, schedule.wiring.types, schedule.wiring.operands
    shapes, reads = numbered(each.shape for each in types)[1][type_of], wiring.phase[reader] == FORWARD
    made = shapes[wiring.results.tensor[wiring.results.firsts]]
    likes = looked_up((reader[reads], shapes[read[reads]]), schedule.operand_ports[reads], (wiring.origin, made))
    return np.where((wiring.phase == BACKWARD) & wiring.where(lambda node: new_dims(node.signature)), likes, NONE)


def _policy(step: Step, start: Start) -> Policy:
    policy = policy_of(step.node, in_gradient=step.phase == "backward")
    return policy.fused() if start.fused else policy
