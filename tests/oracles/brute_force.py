"""Every plan of a tiny problem, priced. It takes the statement of the problem, and none of the code that solves it.

Under measured costs it also takes the time of one op and of one hop, which tests/cost judges.
"""

import functools
import itertools
import re
from collections import defaultdict

import numpy as np

from shardsat import Layout
from shardsat.sharding.moves import Collective
from tests.oracles import costs

REDUCTIONS = ("sum", "avg", "max", "min")


class TooMany(Exception):
    pass


def every_plan(problem, ties=(), most=300_000):
    """Arrays of time, bytes sent and peak memory, with an entry for each plan that keeps the pins.

    `ties` has pairs of ports that must lie alike.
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
        name = schedule.ports[port].tensor
        hop = _measured_hop(problem.costs, _is_weight_or_its_gradient(program, name)) if measured else None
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
        if measured:
            return problem.costs.strategy(signature, layouts).nanoseconds
        return costs.compute_time(signature, layouts, mesh, hardware)

    def repeats(phase):
        return 1 if phase == "update" else program.microbatches

    links = [(s, t, lambda a, b, t=t: b in routes(t, a)) for s, t, _, _ in schedule.moves]
    if program.seed:
        output, seed = (schedule.stages[name, "held"] for name in (program.outputs[0], program.seed))
        links.append((output, seed, lambda a, b: b == Layout(a.dims)))
    links += [(first, second, lambda a, b: a == b) for first, second in ties]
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

    time, sent = np.zeros((2, len(plans)), dtype=np.int64)
    memory = np.zeros((schedule.horizon, len(plans)), dtype=np.int64)
    # What may run side by side: each pass's compute, its traffic, and the traffic that runs once a step beside it.
    compute, traffic, once_a_step = (defaultdict(int) for _ in range(3))
    for step, slot in zip(program.steps, schedule.slots, strict=True):
        index = variable_of[slot.ports[0]][0]
        times = [compute_time(step.node.signature, each) for each in variables[index][1]]
        once = np.array(times, dtype=np.int64)[plans[:, index]]
        time += once * repeats(step.phase)
        compute[step.phase] += once * 9 // 10
    for source, target, phase, point in schedule.moves:
        once, once_sent, scratch = (
            lookup(lambda a, b, t=target, k=part: routes(t, a).get(b, (0, 0, 0))[k], plans, source, target)
            for part in range(3)
        )
        name = schedule.ports[target].tensor
        if problem.overlap == "auto" and phase == "update":
            once_a_step["backward" if name in program.trained else "forward"] += once * 9 // 10
        elif problem.overlap == "auto" and _is_weight_or_its_gradient(program, name):
            traffic[phase] += once * 9 // 10
        elif _is_weight_or_its_gradient(program, name):
            once = once - once * round(100 * problem.overlap) // 100
        time += once * repeats(phase)
        sent += once_sent * repeats(phase)
        memory[point] += scratch
    for phase in ("forward", "backward"):
        time -= np.minimum(compute[phase], traffic[phase]) * (program.microbatches - 1)
        time -= np.minimum(compute[phase], traffic[phase] + once_a_step[phase])
    for port, twin, start, end, _, item_bytes in problem.holdings:
        size = lookup(lambda a, p=port: costs.local_bytes(tensor(p), a, mesh) // tensor(p).item_bytes, plans, port)
        memory[start:end] += size * item_bytes * (1 if twin < 0 else lookup(lambda a, b: a != b, plans, port, twin))
    return {"time": time, "bytes": sent, "memory": memory.max(axis=0)}


@functools.cache
def _measured_hop(model, bucketed):
    return lambda kind, axes, size: tuple(model.traffic(Collective(kind), axes, size, bucketed))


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
        variables.append(((port,), [(layout,) for layout in layouts]))
    for step, slot in zip(program.steps, schedule.slots, strict=True):
        variables.append(
            (slot.ports, costs.strategies(step.node.signature.rule, problem.mesh, problem.co_shard, REDUCTIONS))
        )

    def keeps_pins(ports, choice):
        return all(
            problem.fixed[p].layout == layout for p, layout in zip(ports, choice, strict=True) if p in problem.fixed
        )

    kept = [(ports, [choice for choice in choices if keeps_pins(ports, choice)]) for ports, choices in variables]
    return sorted(kept, key=lambda variable: variable[0][0])
