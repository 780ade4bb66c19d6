"""The memory formula: a list of terms, each with a fixed interval and at most two layouts to depend on.

A move between equal layouts makes no copy. So while a port's source is alive, the port counts only if the
two differ; once the source is gone, it counts in full. The scratch space of moves comes on top (see routes).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shardsat.base.arrays import NONE, highest, ints, pass_on, picked
from shardsat.base.jit import Flags, Ints
from shardsat.cost.optimizers import elements_for_a_further_byte
from shardsat.rules.ops.definition import Trait
from shardsat.space.timeline import HELD, OPERAND, RESULT, SAVED, Schedule, Slot
from shardsat.step.program import Pass
from shardsat.step.wiring import BACKWARD, UPDATE

Category = Literal["weights", "gradients", "optimizer", "activations", "temporaries"]
CATEGORIES: tuple[Category, ...] = get_args(Category)
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, TEMPORARIES = range(len(CATEGORIES))
ALWAYS = -1


class Holding(NamedTuple):
    """`item_bytes` `per` so many local elements at `port`, over points [start, end), unless `twin` lies alike."""

    port: int
    twin: int
    start: int
    end: int
    category: Category
    item_bytes: int
    per: int = 1

    def size(self, elements: Any) -> Any:
        """For one count of local elements, or an array of them."""
        return -(-elements // self.per) * self.item_bytes

    @property
    def is_resident(self) -> bool:
        """Whether it is there once for the whole step, and not for each microbatch."""
        return self.start == 0 and self.category != "activations"


class Holdings:
    """Many of them, with an array for each field. They can be read as a list too."""

    def __init__(self, columns: Ints) -> None:
        self.columns = columns
        self.port, self.twin, self.start, self.end, self.category, self.item_bytes, self.per = columns

    @staticmethod
    def of(port: Any, twin: Any, start: Any, end: Any, category: Any, item_bytes: Any, per: Any = 1) -> "Holdings":
        """From numbers and arrays that broadcast together, less those that last no time."""
        fields = np.broadcast_arrays(port, twin, start, end, category, item_bytes, per)
        lasts = fields[2] < fields[3]
        return Holdings(np.array([each[lasts] for each in fields], dtype=np.int64))

    @staticmethod
    def listed(holdings: Iterable[Holding]) -> "Holdings":
        rows = [(*each[:4], CATEGORIES.index(each.category), *each[5:]) for each in holdings]
        return Holdings.of(*np.array(rows, dtype=np.int64).reshape(-1, len(Holding._fields)).T)

    @staticmethod
    def joined(parts: Iterable["Holdings"]) -> "Holdings":
        return Holdings(np.concatenate([each.columns for each in parts], axis=1))

    def only(self, chosen: Ints | Flags) -> "Holdings":
        return Holdings(self.columns[:, chosen])

    @property
    def is_resident(self) -> Flags:
        flags: Flags = (self.start == 0) & (self.category != ACTIVATIONS)
        return flags

    @cached_property
    def _rows(self) -> list[Holding]:
        port, twin, start, end, _, item_bytes, per = self.columns.tolist()
        return list(map(Holding, port, twin, start, end, picked(CATEGORIES, self.category), item_bytes, per))

    def __iter__(self) -> Iterator[Holding]:
        return iter(self._rows)

    def __getitem__(self, index: int) -> Holding:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self.port)


def memory_terms(schedule: Schedule) -> Holdings:
    return _Ledger(schedule).terms()


class _Ledger:
    """Its arrays are by port."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        program, wiring, count = schedule.program, schedule.wiring, len(schedule.port.tensor)
        self._resident = np.full(count, NONE)
        """The category of a port whose buffer is there before anything is computed into it, and stays to the end."""
        for names, category in self._resident_groups():
            self._resident[schedule.free[HELD, wiring.tensors(names)]] = category
        self._is_lasting = self._resident != NONE
        self._is_lasting[schedule.free[HELD, wiring.tensors(program.outputs)]] = True
        self._source, self._start = np.full(count, ALWAYS), np.zeros(count, dtype=np.int64)
        self._end = highest(count, schedule.move.source, schedule.move.point + 1, 0)
        self._is_view = np.zeros(count, dtype=np.bool_)
        self._is_unwritten = wiring.among(program.unwritten)
        """By tensor."""
        self._within = np.full(count, NONE)
        """For each result that stays inside a fused kernel, or that is one of its op's operands: that op."""
        item_bytes, own = wiring.item_bytes.copy(), {name: size for name, size in program.held_bytes.items() if size}
        item_bytes[wiring.tensors(own)] = ints(own.values())
        self._item_bytes = item_bytes[schedule.port.tensor]
        saved = schedule.free[SAVED, wiring.tensors(program.saved_bytes)]
        self._item_bytes[saved[saved != NONE]] = ints(program.saved_bytes.values())[saved != NONE]
        self._link_ports()
        self._gather_sends()
        if program.software.runs_modules:
            self._free_as_autograd_does()
        if program.software.splits_under_autograd and program.pipeline.splits_backward:
            self._keep_for_the_second_half()
        self._extend_lives()

    def _resident_groups(self) -> list[tuple[list[str], int]]:
        program = self._schedule.program
        return [
            (program.graph.inputs + ([program.seed] if program.seed else []), ACTIVATIONS),
            (program.graph.parameters, WEIGHTS),
            (list(program.trained), GRADIENTS),
        ]

    def _link_ports(self) -> None:
        schedule, operands, results = self._schedule, self._schedule.wiring.operands, self._schedule.wiring.results
        source, target, _, point = (each[self._resident[schedule.move.target] == NONE] for each in schedule.move)
        self._source[target], self._start[target] = source, point
        self._end[target] = np.maximum(self._end[target], point + 1)
        self._end[schedule.operand_ports] = schedule.points[operands.step] + 1
        self._start[schedule.result_ports] = schedule.points[results.step]
        chooses = schedule.wiring.having(Trait.CHOOSES)
        is_view = schedule.wiring.where(lambda node: node.signature.is_view) & ~chooses
        views = schedule.result_ports[results.firsts[is_view]]
        self._is_view[views], self._source[views] = True, schedule.operand_ports[operands.firsts[is_view]]
        within = chooses[results.step] | (self._is_unwritten[results.tensor] & ~is_view[results.step])
        self._within[schedule.result_ports[within]] = results.step[within]
        self._end[self._is_lasting] = schedule.horizon

    def _gather_sends(self) -> None:
        """All that crosses a cut of the pipeline goes at once."""
        at_cut: dict[tuple[int, Pass], list[Slot]] = defaultdict(list)
        for step, slot in self._schedule.steps_at(self._schedule.wiring.having(Trait.SENDS)):
            at_cut[self._schedule.chunks[slot.operands[0]], step.phase].append(slot)
        for slots in at_cut.values():
            for (operand,), (result,), _ in slots:
                self._end[operand], self._start[result] = slots[-1].point + 1, slots[0].point

    def _free_as_autograd_does(self) -> None:
        """An op's gradients are one call, which holds all that it reads to its end. A loss is several calls."""
        schedule, program, wiring = self._schedule, self._schedule.program, self._schedule.wiring
        calls = (wiring.phase == BACKWARD) & ~wiring.making(program.remade)
        last_points = highest(len(calls) + 1, wiring.origin[calls], schedule.points[calls])
        of_the_loss = wiring.among(program.logits.tensors if program.logits else ())
        read = calls[wiring.operands.step] & ~of_the_loss[wiring.operands.tensor]
        self._end[schedule.operand_ports[read]] = last_points[wiring.origin[wiring.operands.step[read]]] + 1
        # Checkpointing makes a frozen embedding's result ask for a gradient, and autograd holds on to such a leaf.
        for (node, _, _), _ in schedule.steps_at(wiring.having(Trait.LOOKUP) & bool(program.rewritten)):
            if set(node.inputs) & set(program.graph.parameters) - program.graph.requires_grad:
                self._end[schedule.held(node.outputs[0])] = schedule.update_point

    def _keep_for_the_second_half(self) -> None:
        """Autograd keeps its graph, with all that was saved, and the gradient that reached each op with a weight."""
        schedule, wiring = self._schedule, self._schedule.wiring
        kept = (schedule.port.role == SAVED) & ~wiring.among(schedule.weights)[schedule.port.tensor]
        is_activation = ~wiring.among(schedule.gradients)[wiring.operands.tensor]
        kept[schedule.operand_ports[wiring.making(schedule.gradients)[wiring.operands.step] & is_activation]] = True
        kept &= schedule.port_chunks > 0
        last = wiring.phase == BACKWARD
        ends = highest(schedule.program.pipeline.chunks, schedule.step_chunks[0][last], schedule.points[last] + 1)
        self._end[kept] = np.maximum(self._end, ends[schedule.port_chunks])[kept]

    def _extend_lives(self) -> None:
        """A port that may be sharing older memory cannot hand it on: it lives as long as those that it feeds."""
        schedule, operands, role = self._schedule, self._schedule.wiring.operands, self._schedule.port.role
        lends = (self._is_lasting | self._is_view | (self._within != NONE)).astype(np.int64)
        fed = np.flatnonzero(self._source != ALWAYS)
        pass_on(lends, self._source[fed], fed)
        keeps = (lends[self._source[fed]] > 0) | (role[fed] == OPERAND) | self._is_view[fed]
        fed, inside = fed[keeps & (role[fed] != SAVED)], np.flatnonzero(self._within != NONE)
        later = np.append(fed, np.repeat(inside, np.diff(operands.borders)[self._within[inside]]))
        earlier = np.append(self._source[fed], schedule.operand_ports[operands.of(self._within[inside])])
        order = np.argsort(later, kind="stable")[::-1]
        pass_on(self._end, later[order], earlier[order])

    def terms(self) -> Holdings:
        schedule, (source, target, _, point) = self._schedule, self._schedule.move
        written = schedule.moving(self._is_unwritten)  # To be moved, it is written after all.
        # A moved term cannot land in the sum that it joins.
        joining = (self._resident[target] == GRADIENTS) & (schedule.program.microbatches > 1)
        return Holdings.joined(
            [
                self._of_ports(),
                self._holding(source[written], target[written], point[written], point[written] + 1, TEMPORARIES),
                self._holding(target[joining], source[joining], point[joining], point[joining] + 1, TEMPORARIES),
                Holdings.listed([*self._of_updates(), *self._of_the_loss()]),
            ]
        )

    def _of_ports(self) -> Holdings:
        """Two terms for each: while its source is there too, and after."""
        schedule, (tensor, role, _) = self._schedule, self._schedule.port
        is_resident, is_result, held = self._resident != NONE, role == RESULT, schedule.free[HELD, tensor]
        lands = is_resident[schedule.move.target]
        written_into = highest(len(role), schedule.move.source[lands], schedule.move.target[lands], ALWAYS)
        is_repacked = (self._resident == GRADIENTS) & schedule.program.software.repacks_gradients
        start, end = self._late_arrivals(lands), np.where(is_repacked, schedule.update_point + 1, self._end)
        alone_from = np.where(is_resident | is_result, start, np.minimum(end, self._end[self._source]))
        twin = np.where(is_result, written_into, np.where((role == SAVED) & self._is_lasting[held], held, ALWAYS))
        category = np.where(is_resident, self._resident, np.where(twin == ALWAYS, ACTIVATIONS, TEMPORARIES))
        ports = np.flatnonzero(~self._is_view & (self._within == NONE))
        pairs = (self._source, twin), (start, alone_from), (alone_from, end), (0 * role + TEMPORARIES, category)
        return self._holding(ports[:, None], *(np.stack([one[ports], other[ports]], axis=1) for one, other in pairs))

    def _late_arrivals(self, lands: Flags) -> Ints:
        """The ports' starts. Some resident ones need no room at the start of the step."""
        schedule, program, start = self._schedule, self._schedule.program, self._start.copy()
        if program.microbatches == 1 and program.seed and program.seed not in program.trained:
            start[schedule.held(program.seed)] = schedule.seed_point
        if program.microbatches == program.pipeline.ranks == 1 and program.software.frees_gradients:
            late = lands & (self._resident[schedule.move.target] == GRADIENTS)
            start[schedule.move.target[late]] = self._start[schedule.move.source[late]]
        return start

    def _of_updates(self) -> Iterator[Holding]:
        schedule = self._schedule
        for (node, _, _), ((state,), _, _) in schedule.steps_at(schedule.wiring.phase == UPDATE):
            yield Holding(state, ALWAYS, 0, schedule.horizon, "optimizer", node.attrs["state"])
            if per := elements_for_a_further_byte(node.attrs["optimizer"], node.signature.results[0]):
                yield Holding(state, ALWAYS, 0, schedule.horizon, "optimizer", 1, per)
            if node.signature.peers:  # The sum over a weight's copies is made whenever the first is updated.
                yield self._temporary(state, schedule.update_point, schedule.horizon)

    def _of_the_loss(self) -> Iterator[Holding]:
        schedule, program, wiring = self._schedule, self._schedule.program, self._schedule.wiring
        if (logits := program.logits) is None:
            return
        if logits.is_chunked:  # Each chunk's term of the last weight's gradient is made beside their sum.
            terms = (wiring.origin == logits.origin) & wiring.having(Trait.PRODUCT) & wiring.making(schedule.gradients)
            for _, (_, (port, *_), point) in schedule.steps_at(terms):
                yield self._temporary(port, point, point + 1)
        elif size := program.software.saved_logit_bytes:
            inside = [slot for _, slot in schedule.steps_at(wiring.making(logits.tensors & program.unwritten))]
            if inside:
                yield Holding(inside[0].results[0], ALWAYS, inside[0].point, inside[-1].point + 1, "activations", size)

    def _temporary(self, port: int, start: int, end: int) -> Holding:
        return Holding(port, ALWAYS, start, end, "temporaries", self._item_bytes.item(port))

    def _holding(self, ports: Ints, *fields: Ints | int) -> Holdings:
        twin, start, end, category = fields
        return Holdings.of(ports, twin, start, end, category, self._item_bytes[ports])
