"""The memory that a plan needs, found by following its buffers instead of by the formula."""

from tests.oracles import costs


def replayed_peak(problem, layouts):
    """A move between equal layouts and a view share their source's buffer. A buffer lives until it is last read."""
    schedule, program = problem.schedule, problem.schedule.program
    held = {name: port for (name, role), port in schedule.stages.items() if role == "held"}
    buffers, buffer_at = [], {}

    def size(port):
        return costs.local_bytes(program.types[schedule.ports[port].tensor], layouts[port], problem.mesh)

    def allocate(amount, start, end=None):
        buffers.append([amount, start, end or start])
        return buffers[-1]

    def read(port, point):
        buffer_at[port][2] = max(buffer_at[port][2], point)

    for name in dict.fromkeys([*program.graph.inputs, *program.graph.parameters, *program.trained]):
        buffer_at[held[name]] = allocate(size(held[name]), 0, schedule.horizon)
    if program.seed and held[program.seed] not in buffer_at:
        buffer_at[held[program.seed]] = allocate(size(held[program.seed]), schedule.seed_point, schedule.horizon)
    resident = set(buffer_at)
    destination = {move.source: move.target for move in schedule.moves}
    events = [(move.point, move, None) for move in schedule.moves]
    events += [(slot.point, slot, step) for slot, step in zip(schedule.slots, program.steps, strict=True)]
    for point, event, step in sorted(events, key=lambda each: each[0]):
        if step is None:
            source, target = event.source, event.target
            read(source, point)
            tensor = program.types[schedule.ports[target].tensor]
            routes = costs.moves_from(
                tensor, layouts[source], problem.mesh, problem.costs.hardware, problem.objective == "bytes"
            )
            allocate(routes[layouts[target]][2], point)
            original = held[schedule.ports[target].tensor]
            lasting = original in resident or schedule.ports[original].tensor in program.outputs
            if schedule.ports[target].role == "saved" and lasting and layouts[target] == layouts[original]:
                buffer_at[target] = buffer_at[original]
            elif target not in resident:
                buffer_at[target] = (
                    buffer_at[source] if layouts[source] == layouts[target] else allocate(size(target), point)
                )
            continue
        for port in event.operands:
            read(port, point)
        for port in event.results:
            if step.node.signature.is_view:
                buffer_at[port] = buffer_at[event.operands[0]]
            elif destination[port] in resident and layouts[destination[port]] == layouts[port]:
                buffer_at[port] = buffer_at[destination[port]]
            else:
                buffer_at[port] = allocate(size(port), point)
        if step.phase == "update" and step.node.attrs["optimizer"] == "adam":
            narrow = step.node.signature.operands[0].item_bytes == 2
            allocate(size(event.operands[0]) * (6 if narrow else 2), 0, schedule.horizon)
    for name in program.outputs:
        read(held[name], schedule.horizon)
    return max(sum(amount for amount, start, end in buffers if start <= at <= end) for at in range(schedule.horizon))
