"""The memory that it takes to move tensors beside compute, and the copies that the software keeps."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator

from shardsat.rules.ops.definition import Trait
from shardsat.space.memory import ALWAYS, Holding
from shardsat.space.timeline import Schedule
from shardsat.step.layers import block_starts
from shardsat.step.program import Pass


def buffer_terms(schedule: Schedule, terms: list[Holding], overlapped: bool) -> list[Holding]:
    """They come on top of the formula's own `terms`."""
    moves_layers = schedule.program.software.moves_layers
    moving = _layers_in_flight(schedule, terms) if moves_layers else _in_flight(schedule) if overlapped else ()
    kept = (*_copies(schedule), *_early_gradients(schedule, terms), *_gathered_experts(schedule))
    return [each for each in (*moving, *kept) if each.start < each.end]


def _run_of(schedule: Schedule, port: int, phase: Pass) -> Hashable:
    """In a pipeline, the passes of one microbatch do not follow each other."""
    return (schedule.chunks[port], phase) if schedule.program.pipeline.ranks > 1 else None


def _in_flight(schedule: Schedule) -> Iterator[Holding]:
    """To run beside compute, a weight is fetched during the product before, and a gradient sent during the next."""
    program = schedule.program
    weights, gradients = program.weight_like(), program.gradient_like()
    products_in: dict[Hashable, list[int]] = defaultdict(list)
    for (node, phase, _), slot in zip(program.steps, schedule.slots, strict=True):
        if node.has(Trait.PRODUCT | Trait.EXPERTS):
            products_in[_run_of(schedule, slot.results[0], phase)].append(slot.point)
    for source, target, phase, point in schedule.moves:
        name, products = schedule.ports[target].tensor, products_in[_run_of(schedule, target, phase)]
        at, item_bytes = bisect.bisect(products, point), program.types[name].item_bytes
        if phase != "update" and name in weights and at > 0 and schedule.ports[target].role != "saved":
            yield Holding(target, source, products[at - 1], point, "temporaries", item_bytes)
        elif phase != "update" and name in gradients and at < len(products):
            yield Holding(source, target, point + 1, products[at] + 1, "temporaries", item_bytes)


def _layers_in_flight(schedule: Schedule, terms: list[Holding]) -> Iterator[Holding]:
    """A block's weights are whole from the start of the block before it, and its gradients to the end of the next."""
    program, borders = schedule.program, _block_borders(schedule)
    weights, gradients = program.weight_like(), program.gradient_like()
    is_copied, first_reads = program.software.copies_layers, set[int]()
    if is_copied:
        first_reads, lasting = _reads_of_copies(schedule)
        yield from lasting
    ends: dict[int, int] = defaultdict(int)
    for term in terms:
        ends[term.port] = max(ends[term.port], term.end)
    for source, target, phase, point in schedule.moves:
        name, role, _ = schedule.ports[target]
        if phase == "update" or role == "saved" or not (name in weights or name in gradients):
            continue
        own, item_bytes = borders[_run_of(schedule, target, phase), phase], program.types[name].item_bytes
        at = min(max(0, bisect.bisect(own, point) - 1), len(own) - 2)
        start, end = own[max(0, at - 1)], own[min(at + 2, len(own) - 1)]
        if name in gradients:
            twin = ALWAYS if is_copied and name in program.trained else target
            yield Holding(source, twin, point + 1, end, "temporaries", item_bytes)
        elif not is_copied:
            yield Holding(target, source, start, point, "temporaries", item_bytes)
            yield Holding(target, source, max(point, ends[target]), own[at + 1], "temporaries", item_bytes)
        elif target in first_reads:
            yield Holding(target, ALWAYS, start, point, "temporaries", item_bytes)
            yield Holding(target, ALWAYS, point + 2, own[at + 1], "temporaries", item_bytes)


def _reads_of_copies(schedule: Schedule) -> tuple[set[int], list[Holding]]:
    """The ports at which blocks first read their weights.

    A weight that several blocks read stays whole instead, and so does the buffer that it was gathered into.
    """
    reads, blocks = _first_reads(schedule), defaultdict[str, list[int]](list)
    for (name, phase, _), port in reads.items():
        blocks[name] += [port] * (phase == "forward")
    tied = {name: ports[0] for name, ports in blocks.items() if len(ports) > 1}
    lasting = [
        Holding(port, ALWAYS, 1, schedule.update_point, "temporaries", 2 * schedule.program.types[name].item_bytes)
        for name, port in tied.items()
    ]
    return {port for (name, _, _), port in reads.items() if name not in tied}, lasting


def _first_reads(schedule: Schedule) -> dict[tuple[str, Pass, int], int]:
    """For each parameter, pass and block, the port at which an op first reads it."""
    program, starts, found = schedule.program, block_starts(schedule.program), dict[tuple[str, Pass, int], int]()
    parameters = set(program.graph.parameters)
    for (node, phase, origin), slot in zip(program.steps, schedule.slots, strict=True):
        for name, port in zip(node.inputs, slot.operands, strict=True):
            if name in parameters:
                found.setdefault((name, phase, bisect.bisect(starts, origin)), port)
    return found


def _block_borders(schedule: Schedule) -> dict[tuple[Hashable, Pass], list[int]]:
    """For each pass, the point after each block's last op, and before them that of the pass's first op."""
    program, starts = schedule.program, block_starts(schedule.program)
    points: dict[tuple[Hashable, Pass], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (_, phase, origin), slot in zip(program.steps, schedule.slots, strict=True):
        for port in {slot.ports[0], slot.ports[-1]}:
            points[_run_of(schedule, port, phase), phase][bisect.bisect(starts, origin)].append(slot.point)
    return {
        key: sorted([min(each[0] for each in blocks.values()) + 1, *(each[-1] + 1 for each in blocks.values())])
        for key, blocks in points.items()
    }


def _copies(schedule: Schedule) -> Iterator[Holding]:
    program, software, horizon = schedule.program, schedule.program.software, schedule.horizon
    for name, size in program.buffers.items():
        yield Holding(schedule.stages[name, "held"], ALWAYS, 0, horizon, "temporaries", size)
    for (node, phase, _), slot in zip(program.steps, schedule.slots, strict=True):
        if phase == "update":
            state, start, own = slot.operands[0], schedule.update_point, node.signature.operands[0].item_bytes
            if software.repacks_gradients:
                weight = schedule.stages[program.trained[node.inputs[0]], "held"]
                yield Holding(state, ALWAYS, start, horizon, "gradients", own)
                yield Holding(state, weight, start := start + 1, horizon, "temporaries", own)
            in_a_pipeline = software.pipeline_update_bytes * (program.pipeline.ranks > 1)
            if size := max(software.update_bytes * (own < 4), in_a_pipeline):
                yield Holding(state, ALWAYS, start, horizon, "temporaries", size)
        elif node.has(Trait.SENDS) and software.keeps_receive_buffers:
            size = program.microbatches * node.signature.results[0].item_bytes
            yield Holding(slot.results[0], ALWAYS, 0, horizon, "temporaries", size)


def _early_gradients(schedule: Schedule, terms: list[Holding]) -> Iterator[Holding]:
    """Until a gradient is made, its room counts as that of its weight, if that is stored in shards."""
    if not (program := schedule.program).software.keeps_sharded_gradients:
        return
    reads = {name: port for (name, _, _), port in reversed(_first_reads(schedule).items())}
    for term in (each for each in terms if each.category == "gradients"):
        if (name := program.trained[schedule.ports[term.port].tensor]) in reads:
            yield term._replace(port=schedule.stages[name, "held"], twin=reads[name], start=1, end=term.start)


def _gathered_experts(schedule: Schedule) -> Iterator[Holding]:
    """From the forward pass to their gradient, in the layers that are not recomputed."""
    if not (program := schedule.program).software.keeps_gathered_experts:
        return
    starts, steps = block_starts(program), list(zip(program.steps, schedule.slots, strict=True))
    redone = {origin for (node, _, origin), _ in steps if node.op == "dispatch" and node.outputs[0] in program.remade}
    routing = {bisect.bisect(starts, origin) for (node, _, origin), _ in steps if node.op == "dispatch"}
    saving = routing - {bisect.bisect(starts, origin) for origin in redone}
    points = {port: slot.point for _, slot in steps for port in slot.ports}
    done = {node.outputs[0]: slot.point for (node, _, _), slot in steps}
    for (name, phase, block), port in _first_reads(schedule).items():
        if phase == "forward" and block in saving and (tensor := program.types[name]).rank > 2:
            span = points[port] + 1, done.get(f"{name}:grad", schedule.update_point)
            yield Holding(port, schedule.stages[name, "held"], *span, "temporaries", tensor.item_bytes)
