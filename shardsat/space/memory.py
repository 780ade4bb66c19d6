"""The memory formula: a list of terms, each with a fixed interval and at most two layouts to depend on.

A move between equal layouts makes no copy. So while a port's source is alive, the port counts only if the
two differ; once the source is gone, it counts in full. The scratch space of moves comes on top (see routes).
"""

from collections import defaultdict
from typing import Literal, NamedTuple

from shardsat.rules.ops.definition import Trait
from shardsat.space.timeline import Schedule, Slot
from shardsat.step.program import Pass

Category = Literal["weights", "gradients", "optimizer", "activations", "temporaries"]
ALWAYS = -1


class Holding(NamedTuple):
    """`item_bytes` for each local element at `port`, over points [start, end), unless `twin` has the same layout."""

    port: int
    twin: int
    start: int
    end: int
    category: Category
    item_bytes: int

    @property
    def is_resident(self) -> bool:
        """Whether it is there once for the whole step, and not for each microbatch."""
        return self.start == 0 and self.category != "activations"


def memory_terms(schedule: Schedule) -> list[Holding]:
    return _Ledger(schedule).terms()


class _Ledger:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        program, count = schedule.program, len(schedule.ports)
        self._terms: list[Holding] = []
        self._resident: dict[int, Category] = {
            schedule.stages[name, "held"]: category for names, category in self._resident_groups() for name in names
        }
        """Ports whose buffer is there before anything is computed into it, and stays to the end."""
        self._lasting = {*self._resident, *(schedule.stages[name, "held"] for name in program.outputs)}
        self._source = [ALWAYS] * count
        self._start = [0] * count
        self._end = [0] * count
        self._views: set[int] = set()
        self._unwritten: dict[int, tuple[int, ...]] = {}
        """For each result that stays inside a fused kernel, or that is one of its op's operands: those operands."""
        self._link_ports()
        self._gather_sends()
        if program.software.runs_modules:
            self._free_as_autograd_does()
        self._extend_lives()

    def _resident_groups(self) -> list[tuple[list[str], Category]]:
        program = self._schedule.program
        return [
            (program.graph.inputs + ([program.seed] if program.seed else []), "activations"),
            (program.graph.parameters, "weights"),
            (list(program.trained), "gradients"),
        ]

    def _link_ports(self) -> None:
        schedule = self._schedule
        for source, target, _, point in schedule.moves:
            self._end[source] = max(self._end[source], point + 1)
            if target not in self._resident:
                self._source[target], self._start[target], self._end[target] = source, point, point + 1
        for step, slot in zip(schedule.program.steps, schedule.slots, strict=True):
            for port in slot.operands:
                self._end[port] = slot.point + 1
            for port in slot.results:
                self._start[port] = slot.point
            if step.node.has(Trait.CHOOSES):
                self._unwritten[slot.results[0]] = slot.operands
            elif step.node.signature.is_view:
                self._views.add(slot.results[0])
                self._source[slot.results[0]] = slot.operands[0]
            else:
                results = zip(step.node.outputs, slot.results, strict=True)
                self._unwritten |= {port: slot.operands for name, port in results if name in schedule.program.unwritten}
        for port in self._lasting:
            self._end[port] = schedule.horizon

    def _gather_sends(self) -> None:
        """All that crosses a cut of the pipeline goes at once."""
        at_cut: dict[tuple[int, Pass], list[Slot]] = defaultdict(list)
        for step, slot in zip(self._schedule.program.steps, self._schedule.slots, strict=True):
            if step.node.has(Trait.SENDS):
                at_cut[self._schedule.chunks[slot.operands[0]], step.phase].append(slot)
        for slots in at_cut.values():
            for (operand,), (result,), _ in slots:
                self._end[operand], self._start[result] = slots[-1].point + 1, slots[0].point

    def _free_as_autograd_does(self) -> None:
        """An op's gradients are one call, which holds all that it reads to its end. A loss is several calls."""
        schedule, program = self._schedule, self._schedule.program
        calls: dict[int, list[Slot]] = defaultdict(list)
        for (node, phase, origin), slot in zip(program.steps, schedule.slots, strict=True):
            if phase == "backward" and node.outputs[0] not in program.remade:
                calls[origin].append(slot)
        of_the_loss = program.logits.tensors if program.logits else ()
        for slots in calls.values():
            for port in (port for slot in slots for port in slot.operands):
                if schedule.ports[port].tensor not in of_the_loss:
                    self._end[port] = slots[-1].point + 1

    def _extend_lives(self) -> None:
        """A port that may be sharing older memory cannot hand it on: it lives as long as those that it feeds."""
        ports = self._schedule.ports
        lends = [False] * len(ports)
        for port, source in enumerate(self._source):
            owns_nothing = port in self._views or port in self._unwritten
            lends[port] = port in self._lasting or owns_nothing or (source != ALWAYS and lends[source])
        for port in reversed(range(len(ports))):
            source, role = self._source[port], ports[port].role
            if source != ALWAYS and role != "saved" and (lends[source] or role == "operand" or port in self._views):
                self._end[source] = max(self._end[source], self._end[port])
            for operand in self._unwritten.get(port, ()):
                self._end[operand] = max(self._end[operand], self._end[port])

    def terms(self) -> list[Holding]:
        schedule, program = self._schedule, self._schedule.program
        written_into = {move.source: move.target for move in schedule.moves if move.target in self._resident}
        arrivals = self._late_arrivals(written_into)
        for port, (name, role, _) in enumerate(schedule.ports):
            source, start, end = self._source[port], self._start[port], self._end[port]
            if port in self._resident:
                is_repacked = program.software.repacks_gradients and self._resident[port] == "gradients"
                end = schedule.update_point + 1 if is_repacked else end
                self._hold(port, ALWAYS, arrivals.get(port, 0), end, self._resident[port])
            elif port in self._views or port in self._unwritten:
                continue
            elif role == "result":
                twin = written_into.get(port, ALWAYS)
                self._hold(port, twin, start, end, "activations" if twin == ALWAYS else "temporaries")
            else:
                alone_from = min(end, self._end[source])
                self._hold(port, source, start, alone_from, "temporaries")
                held = schedule.stages[name, "held"]
                if role == "saved" and held in self._lasting:
                    self._hold(port, held, alone_from, end, "temporaries")
                else:
                    self._hold(port, ALWAYS, alone_from, end, "activations")
        for move in schedule.moves:
            if schedule.ports[move.source].tensor in program.unwritten:  # To be moved, it is written after all.
                self._hold(move.source, move.target, move.point, move.point + 1, "temporaries")
        for move in schedule.moves if program.microbatches > 1 else ():
            if self._resident.get(move.target) == "gradients":  # A moved term cannot land in the sum that it joins.
                self._hold(move.target, move.source, move.point, move.point + 1, "temporaries")
        for step, slot in zip(program.steps, schedule.slots, strict=True):
            if step.phase == "update":
                item_bytes = step.node.attrs["state"]
                self._terms.append(Holding(slot.operands[0], ALWAYS, 0, schedule.horizon, "optimizer", item_bytes))
                if step.node.signature.peers:  # The sum over a weight's copies is made whenever the first is updated.
                    self._hold(slot.operands[0], ALWAYS, schedule.update_point, schedule.horizon, "temporaries")
        self._hold_for_the_loss()
        return self._terms

    def _late_arrivals(self, written_into: dict[int, int]) -> dict[int, int]:
        """The resident ports that need no room at the start of the step, each with the point from which it does."""
        schedule, program, found = self._schedule, self._schedule.program, {}
        if program.microbatches == 1 and program.seed and program.seed not in program.trained:
            found[schedule.stages[program.seed, "held"]] = schedule.seed_point
        if program.microbatches == program.pipeline.ranks == 1 and program.software.frees_gradients:
            found |= {held: self._start[at] for at, held in written_into.items() if self._resident[held] == "gradients"}
        return found

    def _hold_for_the_loss(self) -> None:
        program = self._schedule.program
        if (logits := program.logits) is None:
            return
        steps = [pair for pair in zip(program.steps, self._schedule.slots, strict=True) if pair[0].phase != "update"]
        if logits.is_chunked:  # Each chunk's term of the last weight's gradient is made beside their sum.
            gradients = program.gradient_like()
            for (node, _, origin), (_, (port, *_), point) in steps:
                if origin == logits.origin and node.has(Trait.PRODUCT) and node.outputs[0] in gradients:
                    self._hold(port, ALWAYS, point, point + 1, "temporaries")
        elif size := program.software.saved_logit_bytes:
            unwritten = logits.tensors & program.unwritten
            inside = [slot for step, slot in steps if step.node.outputs[0] in unwritten]
            if inside:
                span = inside[0].point, inside[-1].point + 1
                self._terms.append(Holding(inside[0].results[0], ALWAYS, *span, "activations", size))

    def _hold(self, port: int, twin: int, start: int, end: int, category: Category) -> None:
        if start < end:
            program, name = self._schedule.program, self._schedule.ports[port].tensor
            item_bytes = program.held_bytes.get(name) or program.types[name].item_bytes
            self._terms.append(Holding(port, twin, start, end, category, item_bytes))
