"""A program as arrays of numbers. Equal layers have equal ops, so a question is put to one op of each form."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple, get_args

import numpy as np

from shardsat.base.arrays import NONE, borders_of, first_of_each, highest, ints, kinds_of, numbered, picked, spans
from shardsat.base.jit import Flags, Ints
from shardsat.rules.ops.definition import Node, Trait
from shardsat.sharding.tensor import TensorType
from shardsat.step.program import Pass, Program, Stretch

PASSES: tuple[Pass, ...] = get_args(Pass)
STRETCHES: tuple[Stretch, ...] = get_args(Stretch)
FORWARD, BACKWARD, UPDATE, WEIGHT = range(len(STRETCHES))


class Ends(NamedTuple):
    """The operands of all steps, or their results, end to end."""

    tensor: Ints
    step: Ints
    borders: Ints
    """Where each step's start."""

    def of(self, steps: Ints) -> Ints:
        return spans(self.borders[steps], self.borders[steps + 1] - self.borders[steps])

    @property
    def firsts(self) -> Ints:
        return self.borders[:-1]


class Wiring:
    """Of the program as it is now. Tensors are numbered in the order of its types."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.names = list(program.types)
        self.numbers = dict(zip(self.names, itertools.count()))
        nodes, phases, origins = (list(map(itemgetter(at), program.steps)) for at in range(3))
        self.phase = ints(map({phase: at for at, phase in enumerate(PASSES)}.__getitem__, phases))
        self.origin = ints(origins)
        firsts, self.form = kinds_of(ints(id(node.signature) for node in nodes))
        self.forms: list[Node] = picked(nodes, firsts)
        """One op with each signature."""
        self.operands = self._ends([node.inputs for node in nodes])
        self.results = self._ends([node.outputs for node in nodes])

    def _ends(self, names: list[tuple[str, ...]]) -> Ends:
        counts = ints(map(len, names))
        tensors = self.tensors(itertools.chain.from_iterable(names))
        return Ends(tensors, np.repeat(np.arange(len(names)), counts), borders_of(counts))

    def tensors(self, names: Iterable[str]) -> Ints:
        return ints(map(self.numbers.__getitem__, names))

    def among(self, names: Iterable[str]) -> Flags:
        """By tensor. Names that the program lacks are passed over."""
        flags = np.zeros(len(self.names) + 1, dtype=np.bool_)
        flags[ints(map(self.numbers.get, names, itertools.repeat(NONE)))] = True
        return flags[:-1]

    def making(self, names: Iterable[str]) -> Flags:
        """By step, whether its first result is one of them."""
        return self.among(names)[self.results.tensor[self.results.firsts]]

    def where(self, holds: Callable[[Node], object]) -> Flags:
        """By step. It must go by an op's name, attributes and signature alone."""
        return np.array([bool(holds(node)) for node in self.forms], dtype=np.bool_)[self.form]

    def having(self, trait: Trait) -> Flags:
        return self.where(lambda node: node.has(trait))

    @cached_property
    def types(self) -> tuple[list[TensorType], Ints]:
        """The distinct ones, and each tensor's."""
        return numbered(self._program.types.values())

    @cached_property
    def item_bytes(self) -> Ints:
        distinct, numbers = self.types
        return ints(each.item_bytes for each in distinct)[numbers]

    @cached_property
    def maker(self) -> Ints:
        """By tensor, the step that makes it, or NONE."""
        return highest(len(self.names), self.results.tensor, self.results.step)

    @cached_property
    def first_reader(self) -> Ints:
        return np.append(self.operands.step, NONE)[first_of_each(len(self.names), self.operands.tensor)]

    @cached_property
    def chunks(self) -> Ints:
        """The chunk that holds each tensor. A send goes with the later of its two chunks, in both passes."""
        program, sends = self._program, self.having(Trait.SENDS)
        own = np.searchsorted(program.chunk_starts, self.origin, side="right") - 1
        reading, making = (np.append(own - (sends & (self.phase == phase)), 0) for phase in (FORWARD, BACKWARD))
        chunks = np.where(self.maker == NONE, reading[self.first_reader], making[self.maker])
        if program.seed:
            chunks[self.numbers[program.seed]] = len(program.chunk_starts) - 1
        return chunks
