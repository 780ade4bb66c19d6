"""The memory that a plan needs, found by following its buffers instead of by the formula."""

from tests.oracles import costs


def replayed_peak(problem, layouts):
    """A move between equal layouts and a view share their source's buffer. A buffer lives until it is last read."""
    schedule, program = problem.schedule, problem.schedule.program
    held = {name: port for (name, role), port in schedule.stages.items() if role == "held"}
    buffers, buffer_at = [], {}

    def size(port):
        return costs.local_bytes(program.types[schedule.ports[port].tensor], layouts[port], problem.mesh)

    def allocate(amount, start, end=None, needs=()):
        buffers.append([amount, start, end or start, needs])
        return buffers[-1]

    def read(port, point):
        touch(buffer_at[port], point)

    def touch(buffer, point):
        buffer[2] = max(buffer[2], point)
        for needed in buffer[3]:
            touch(needed, point)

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
            stops = [
                hop.after
                for hop in problem.router.route(problem.cargo_at(target), layouts[source], layouts[target]).hops
            ]
            passed = [costs.local_bytes(tensor, stop, problem.mesh) for stop in stops[:-1]]
            allocate(max((sum(passed[at : at + 2]) for at in range(len(passed))), default=0), point)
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
            elif schedule.ports[port].tensor in program.unwritten:  # Reading it means computing it from the operands.
                buffer_at[port] = allocate(0, point, needs=[buffer_at[each] for each in event.operands])
            elif destination[port] in resident and layouts[destination[port]] == layouts[port]:
                buffer_at[port] = buffer_at[destination[port]]
            else:
                buffer_at[port] = allocate(size(port), point)
        if step.phase == "update" and step.node.attrs["optimizer"] == "adam":
            narrow = step.node.signature.operands[0].item_bytes == 2
            allocate(size(event.operands[0]) * (6 if narrow else 2), 0, schedule.horizon)
    for name in program.outputs:
        read(held[name], schedule.horizon)
    return max(sum(amount for amount, start, end, _ in buffers if start <= at <= end) for at in range(schedule.horizon))
