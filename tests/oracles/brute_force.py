"""Every plan of a tiny problem, priced. It takes the statement of the problem, and none of the code that solves it.

Under measured costs it also takes the time of one op, and there and in a pipeline that of one hop,
which tests/cost judges.
"""

import functools
import itertools
import re
from collections import defaultdict

import numpy as np

from shardsat import Layout
from shardsat.cost.model import Packing
from shardsat.sharding.layout import ABSENT
from shardsat.sharding.moves import Collective
from tests.oracles import costs, schedules

REDUCTIONS = ("sum", "avg", "max", "min")


class TooMany(Exception):
    pass


def every_plan(problem, ties=(), most=300_000):
    """Arrays of time, bytes sent and peak memory, with an entry for each plan that keeps the pins.

    `ties` has pairs of ports that must lie alike. In a pipeline the time is the schedule's, and each other figure
    is that of the rank where it is highest.
    """
    schedule, mesh, hardware = problem.schedule, problem.mesh, problem.costs.hardware
    program = schedule.program
    by_bytes = problem.objective == "bytes"
    measured = problem.costs.has_buckets
    variables = _variables(problem)
    variable_of = {port: (index, at) for index, (ports, _) in enumerate(variables) for at, port in enumerate(ports)}

    def tensor(port):
        return program.types[schedule.ports[port].tensor]

    def options(port):
        index, at = variable_of[port]
        return [choice[at] for choice in variables[index][1]]

    def lookup(function, plans, *ports):
        table = np.zeros([len(options(port)) for port in ports], dtype=np.int64)
        for cell in np.ndindex(*table.shape):
            table[cell] = function(*(options(port)[choice] for port, choice in zip(ports, cell, strict=True)))
        return table[tuple(plans[:, variable_of[port][0]] for port in ports)]

    def routes(port, source):
        return {ABSENT: (0, 0, 0)} | ({} if source == ABSENT else present_routes(port, source))

    def present_routes(port, source):
        name = schedule.ports[port].tensor
        is_weight = _is_weight_or_its_gradient(program, name)
        hop = _measured_hop(problem.costs, is_weight) if measured or problem.costs.pipeline else None
        found = costs.moves_from(tensor(port), source, mesh, hardware, by_bytes, hop)
        if name not in program.unwritten:
            return found

        def spill(layout):
            return problem.costs.memory_time(costs.local_bytes(tensor(port), layout, mesh))

        return {
            to: (time + bool(sent) * (spill(source) + spill(to)), sent, room)
            for to, (time, sent, room) in found.items()
        }

    def compute_time(signature, layouts):
        if layouts[-1] == ABSENT:
            return 0
        if measured:
            return problem.costs.strategy(signature, layouts).nanoseconds
        return costs.compute_time(signature, layouts, mesh, hardware)

    links = [(s, t, lambda a, b, t=t: b in routes(t, a)) for s, t, _, _ in schedule.moves]
    if program.seed:
        output, seed = (schedule.stages[name, "held"] for name in (program.outputs[0], program.seed))
        links.append((output, seed, lambda a, b: b == Layout(a.dims)))
    links += [(first, second, lambda a, b: a == b) for first, second in (*ties, *_copies(schedule))]
    links += [(first, second, lambda a, b: b == Layout(a.dims)) for first, second in _there_and_back(schedule)]
    plans = np.zeros((1, 0), dtype=np.int16)
    for index, (_, choices) in enumerate(variables):
        if len(plans) * len(choices) > 4 * most:
            raise TooMany
        plans = np.column_stack(
            [plans.repeat(len(choices), 0), np.tile(np.arange(len(choices), dtype=np.int16), len(plans))]
        )
        for first, second, allowed in links:
            if max(variable_of[first][0], variable_of[second][0]) == index:
                plans = plans[lookup(allowed, plans, first, second) == 1]
    if len(plans) > most:
        raise TooMany

    ranks = [_Rank(problem, rank) for rank in range(program.pipeline.ranks)]
    chunk_of = schedule.chunks
    rank_of = {chunk: rank for at, rank in enumerate(ranks) for chunk in schedules.chunks_of(program.pipeline, at)}
    memory = np.zeros((len(program.chunk_starts), schedule.horizon, len(plans)), dtype=np.int64)
    resident, saved, pending = np.zeros((3, len(memory), len(plans)), dtype=np.int64)
    points = defaultdict(list)

    def size_at(port):
        return lookup(lambda a: 0 if a == ABSENT else costs.local_bytes(tensor(port), a, mesh), plans, port)

    for (node, phase, _), slot in zip(program.steps, schedule.slots, strict=True):
        index = variable_of[slot.ports[0]][0]
        times = [compute_time(node.signature, each) for each in variables[index][1]]
        chunks = [chunk_of[slot.ports[0]], chunk_of[slot.ports[-1]]]
        launched = [node.signature.launches * (each[-1] != ABSENT) for each in variables[index][1]]
        rank, phase = rank_of[chunks[0]], "weight" if node.outputs[0] in program.deferred else phase
        rank.add(chunks[0], "compute", phase, np.array(times, dtype=np.int64)[plans[:, index]])
        rank.launch(chunks[0], phase, problem.streams.launch_time * np.array(launched)[plans[:, index]])
        for chunk in chunks:
            points[chunk, phase].append(slot.point)
        if peers := 1 if node.op == "send" else node.attrs.get("copies", 1) - 1:
            sizes, at = np.unique(size_at(slot.ports[0]), return_inverse=True)
            axis = (problem.costs.pipeline,)
            once = np.array([problem.costs.traffic(Collective.PERMUTE, axis, int(size))[0] for size in sizes])[at]
            for chunk in chunks if node.op == "send" else chunks[:1]:
                rank_of[chunk].add(chunk, "exposed", phase, -(-once // 2) if node.op == "send" else once * peers)
            rank.send(phase, sizes[at] * peers)
    for source, target, phase, point in schedule.moves:
        once, once_sent, scratch = (
            lookup(lambda a, b, t=target, k=part: routes(t, a).get(b, (0, 0, 0))[k], plans, source, target)
            for part in range(3)
        )
        name, rank = schedule.ports[target].tensor, rank_of[chunk_of[target]]
        phase = "weight" if phase == "backward" and point >= schedule.weight_point else phase
        if problem.overlap == "auto" and phase == "update":
            rank.add(chunk_of[target], "once", "backward" if name in program.trained else "forward", once)
        elif not _is_weight_or_its_gradient(program, name):
            rank.add(chunk_of[target], "tensor" if problem.streams.hidden[0] else "exposed", phase, once)
        elif problem.overlap == "auto":
            rank.add(chunk_of[target], "traffic", phase, once)
        else:
            rank.add(chunk_of[target], "exposed", phase, once - once * round(100 * problem.overlap) // 100)
        rank.send(phase, once_sent)
        memory[chunk_of[target], point] += scratch
        points[chunk_of[target], phase].append(point)
    for port, twin, start, end, category, item_bytes, per in problem.holdings:
        size = -(-size_at(port) // tensor(port).item_bytes // per) * item_bytes
        size = size * (1 if twin < 0 else lookup(lambda a, b: a != b, plans, port, twin))
        chunk = chunk_of[port]
        if len(ranks) > 1 and category in ("weights", "gradients", "optimizer"):
            resident[chunk] += size
            continue
        memory[chunk, start:end] += size
        turn = max(points[chunk, "forward"], default=0)
        back = min(points[chunk, "backward"] + points[chunk, "weight"], default=schedule.horizon)
        pending[chunk] += size * (start < schedule.weight_point and end > min(points[chunk, "weight"], default=np.inf))
        saved[chunk] += size * (start <= turn + (schedule.ports[port].role == "saved") and end > back)
    is_cut = len(ranks) > 1
    peaks = _replayed_peaks(program, points, memory, resident, saved, pending) if is_cut else [memory[0].max(axis=0)]
    figures = {"time": _step_times(program, ranks), "bytes": [each.sent for each in ranks], "memory": peaks}
    return {
        name: functools.reduce(np.maximum, own, np.zeros(len(plans), dtype=np.int64)) for name, own in figures.items()
    }


class _Rank:
    """Adds up times. Nine tenths of a pass's compute run beside the host's work, and beside a share of some traffic."""

    def __init__(self, problem, number):
        self.program = problem.schedule.program
        self.chunks = schedules.chunks_of(self.program.pipeline, number)
        self.once_a_step = self.sent = 0
        self.passes, self.beside, self.host_behind = defaultdict(int), defaultdict(int), defaultdict(int)

    def add(self, chunk, stream, phase, once):
        tenths = {"exposed": 0, "tensor": 5}.get(stream, 9) * (phase != "update")
        beside = once * tenths // 10
        self.beside[phase.replace("weight", "backward"), stream.replace("tensor", "traffic")] += beside
        self.host_behind[chunk, phase] -= beside * (stream == "compute")
        if phase == "update" or stream == "once":
            self.once_a_step += once - beside
        else:
            self.passes[chunk, phase] += once if stream == "compute" else once - beside

    def launch(self, chunk, phase, time):
        self.host_behind[chunk, phase] += time * (phase != "update")

    def send(self, phase, size):
        self.sent += size * (1 if phase == "update" else self.program.microbatches)

    def excess(self, phase, *streams):
        own = (
            time for (_, stretch), time in self.host_behind.items() if stretch.replace("weight", "backward") == phase
        )
        hiding = self.beside[phase, "compute"] + sum(np.maximum(0, each) for each in own)
        return np.maximum(0, sum(self.beside[phase, each] for each in streams) - hiding)

    def pass_time(self, chunk, phase):
        """The rank's chunks share its excess, and the later ones get the odd nanoseconds."""
        share, odd = np.divmod(self.excess(phase, "traffic"), len(self.chunks))
        share = share + (len(self.chunks) - self.chunks.index(chunk) <= odd)
        return self.passes[chunk, phase] + np.maximum(0, self.host_behind.get((chunk, phase), 0)) + share

    def update_time(self):
        further = (
            self.excess(each, "traffic", "once") - self.excess(each, "traffic") for each in ("forward", "backward")
        )
        return self.once_a_step + sum(further)


def _step_times(program, ranks):
    rank_of = {chunk: rank for rank in ranks for chunk in rank.chunks}
    ends = schedules.finishing_times(program.pipeline, lambda chunk, phase: rank_of[chunk].pass_time(chunk, phase))
    return [end + rank.update_time() for end, rank in zip(ends, ranks, strict=True)]


def _replayed_peaks(program, points, memory, resident, saved, pending):
    """By rank, through every pass of every microbatch, and then the update."""
    for rank in range(program.pipeline.ranks):
        chunks = schedules.chunks_of(program.pipeline, rank)
        held = peak = resident[chunks].sum(axis=0)
        for chunk, phase, *_ in schedules.passes(program.pipeline, rank) + [(each, "update") for each in chunks]:
            held = held - saved[chunk] * (phase == "backward") - pending[chunk] * (phase == "weight")
            if own := points[chunk, phase]:
                peak = np.maximum(peak, held + memory[chunk, min(own) : max(own) + 1].max(axis=0))
            held = held + saved[chunk] * (phase == "forward") + pending[chunk] * (phase == "backward")
        yield peak


def _copies(schedule):
    for copy, name in schedule.program.copies.items():
        if name in schedule.program.graph.parameters:
            yield schedule.stages[name, "held"], schedule.stages[copy, "held"]
        if {name, copy} <= schedule.state_ports.keys():
            yield schedule.state_ports[name], schedule.state_ports[copy]


def _there_and_back(schedule):
    """A gradient returns over a cut split as its tensor went."""
    sends = [
        (step, slot)
        for step, slot in zip(schedule.program.steps, schedule.slots, strict=True)
        if step.node.op == "send"
    ]
    for (there, first), (back, second) in itertools.combinations(sends, 2):
        if there.origin == back.origin:
            yield first.operands[0], second.operands[0]


@functools.cache
def _measured_hop(model, bucketed):
    return lambda kind, axes, size: tuple(model.traffic(Collective(kind), axes, size, Packing(bucketed)))


def _is_weight_or_its_gradient(program, name):
    """Views and casts of a weight count as it, and so do the terms that go into its gradient and nowhere else."""
    maker = {made: step for step in program.steps for made in step.node.outputs}

    def is_weight(name):
        if name not in maker:
            return name in program.graph.parameters
        node = maker[name].node
        return (node.signature.is_view or node.op == "cast") and is_weight(node.inputs[0])

    def is_term(name):
        if name in program.trained:
            return True
        readers = [step.node for step in program.steps if name in step.node.inputs]
        if not readers or name in program.outputs or name not in maker or maker[name].phase != "backward":
            return False
        return all(
            (node.signature.is_view or node.op in ("add", "accumulate", "cast", "scale"))
            and program.types[name].elements <= program.types[node.outputs[0]].elements
            and is_term(node.outputs[0])
            for node in readers
        )

    return is_weight(name) or is_term(name)


def ties_by_name(schedule):
    """For a graph whose layers' names differ only in their digits: the ports of equal ops, results and weights."""
    program, alike = schedule.program, {}
    made = {name for step in program.steps for name in step.node.outputs}
    for step, slot in zip(program.steps, schedule.slots, strict=True):
        for at, port in enumerate(slot.ports):
            alike.setdefault((re.sub(r"\d", "", step.node.outputs[0]), at), []).append(port)
    for (name, role), port in schedule.stages.items():
        if name in made or name in program.graph.parameters:
            alike.setdefault((re.sub(r"\d", "", name), role), []).append(port)
    return [pair for ports in alike.values() for pair in itertools.pairwise(ports)]


def _variables(problem):
    """(ports, choices), where a choice has a layout for each port. Any reduction may be tried anywhere."""
    schedule, program = problem.schedule, problem.schedule.program
    boundary = {*program.graph.inputs, *program.graph.parameters, *program.outputs, program.seed}
    variables = []
    for (name, role), port in schedule.stages.items():
        reductions = () if role == "held" and name in boundary and port not in problem.fixed else REDUCTIONS
        layouts = costs.layouts(program.types[name].shape, problem.mesh, problem.co_shard, reductions)
        may_lack = program.optional and (name in program.optional or role in ("saved", "backward"))
        variables.append(((port,), [(layout,) for layout in (*layouts, *[ABSENT] * bool(may_lack))]))
    for step, slot in zip(program.steps, schedule.slots, strict=True):
        choices = list(costs.strategies(step.node.signature.rule, problem.mesh, problem.co_shard, REDUCTIONS))
        if step.node.op == "either":
            choices = [each for own, _, _ in choices for each in ((own, ABSENT, own), (ABSENT, own, own))]
        variables.append(
            (slot.ports, choices + [(ABSENT,) * len(slot.ports)] * (step.node.outputs[0] in program.optional))
        )

    def keeps_pins(ports, choice):
        return all(
            problem.fixed[p].layout == layout for p, layout in zip(ports, choice, strict=True) if p in problem.fixed
        )

    kept = [(ports, [choice for choice in choices if keeps_pins(ports, choice)]) for ports, choices in variables]
    return sorted(kept, key=lambda variable: variable[0][0])
