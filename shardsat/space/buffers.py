"""The memory that it takes to move tensors beside compute, and the copies that the software keeps."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shardsat.base.arrays import highest, kinds_of, picked
from shardsat.rules.ops.definition import Trait
from shardsat.space.memory import ALWAYS, GRADIENTS, TEMPORARIES, Holding, Holdings
from shardsat.space.offload import Placed, parameter_reads
from shardsat.space.options import Options
from shardsat.space.timeline import SAVED, Schedule
from shardsat.step.program import Pass, Stretch
from shardsat.step.wiring import PASSES, STRETCHES, UPDATE


def buffer_terms(schedule: Schedule, placed: Placed, options: Options) -> Holdings:
    """They come on top of the formula's own terms."""
    terms, updates_here = placed.on_device, "optimizer" not in placed.kinds
    kept = [*_copies(schedule, updates_here), *_early_gradients(schedule, terms), *_gathered_experts(schedule)]
    kept += _around_uses(schedule, placed) if placed.kinds else ()
    kept += _for_overlapped_products(schedule) if options.tp_overlap else ()
    kept += _of_a_paired_layer(schedule, terms) if options.ep_overlap else ()
    if schedule.program.software.moves_layers:
        return Holdings.listed([*_layers_in_flight(schedule, terms), *kept])
    return Holdings.joined([_in_flight(schedule)] * (options.overlap == "auto") + [Holdings.listed(kept)])


def _for_overlapped_products(schedule: Schedule) -> Iterator[Holding]:
    """On each rank, buffers of the size in which its first linear layer reads its input."""
    wiring, program, (tensor, step, _) = schedule.wiring, schedule.program, schedule.wiring.operands
    is_weight, is_linear = wiring.among(schedule.weights)[tensor], np.zeros(len(wiring.phase), dtype=np.bool_)
    is_linear[step[is_weight]] = True
    ports = schedule.operand_ports[(is_linear & wiring.having(Trait.PRODUCT))[step] & ~is_weight]
    for port in ports[kinds_of(program.pipeline.owners[schedule.port_chunks[ports]]).firsts].tolist():
        size = program.software.overlap_buffers * program.types[schedule.names[port]].item_bytes
        yield Holding(port, ALWAYS, 0, schedule.horizon, "temporaries", size)


def _of_a_paired_layer(schedule: Schedule, terms: Holdings) -> Iterator[Holding]:
    """With no pipeline, the next microbatch goes through a layer before this one has freed any."""
    wiring = schedule.wiring
    if schedule.program.pipeline.ranks == 1 and len(routing := schedule.blocks[wiring.having(Trait.ROUTES)]):
        is_saved = (terms.start <= schedule.seed_point) & (schedule.seed_point < terms.end) & ~terms.is_resident
        for term in terms.only(is_saved & (schedule.blocks_at(schedule.port.origin[terms.port]) == routing.max())):
            yield term._replace(start=schedule.seed_point, end=schedule.update_point, category="temporaries")


def _in_flight(schedule: Schedule) -> Holdings:
    """To run beside compute, a weight is fetched during the product before, and a gradient sent during the next."""
    wiring, is_cut = schedule.wiring, schedule.program.pipeline.ranks > 1
    is_weight, is_gradient = (schedule.moving(wiring.among(each)) for each in (schedule.weights, schedule.gradients))
    chosen = (is_weight | is_gradient) & (schedule.move.phase != UPDATE)
    source, target, phase, point = (each[chosen] for each in schedule.move)
    # In a pipeline, the passes of one microbatch do not follow each other. So each gets a range of points of its own.
    shift = (
        (schedule.port_chunks[target] * len(STRETCHES) + schedule.stretches(phase, point)) * is_cut * schedule.horizon
    )
    products = (schedule.step_chunks[1] * len(STRETCHES) + schedule.step_stretches) * is_cut * schedule.horizon
    products += schedule.points
    products = np.sort(np.append(products[wiring.having(Trait.PRODUCT | Trait.EXPERTS)], [-1, np.iinfo(np.int64).max]))
    at = np.searchsorted(products, shift + point)
    before, after = products[at - 1] - shift, products[at] - shift
    is_fetched = is_weight[chosen] & (before >= 0) & (schedule.port.role[target] != SAVED)
    sent_until = np.where(is_gradient[chosen] & (after < schedule.horizon), after, point)
    fields = np.where(is_fetched, [target, source, before, point], [source, target, point + 1, sent_until + 1])
    port, twin, start, end = fields
    return Holdings.of(port, twin, start, end, TEMPORARIES, wiring.item_bytes[schedule.port.tensor[target]])


def _layers_in_flight(schedule: Schedule, terms: Holdings) -> Iterator[Holding]:
    """A block's weights are whole from the start of the block before it, and its gradients to the end of the next."""
    program, borders, gradients = schedule.program, _block_borders(schedule), schedule.gradients
    is_copied, first_reads = program.software.copies_layers, set[int]()
    if is_copied:
        first_reads, lasting = _reads_of_copies(schedule)
        yield from lasting
    ends = highest(len(schedule.names), terms.port, terms.end, 0)
    chosen = schedule.moving(schedule.wiring.among(schedule.weights | gradients)) & (schedule.move.phase != UPDATE)
    for source, target, phase, point in schedule.moves_at(chosen & (schedule.port.role[schedule.move.target] != SAVED)):
        name = schedule.names[target]
        own, item_bytes = (
            borders[schedule.chunks[target], schedule.stretch(phase, point)],
            program.types[name].item_bytes,
        )
        at = _block_with(point, own)
        start, end = own[max(0, at - 1)], own[min(at + 2, len(own) - 1)]
        if name in gradients:
            twin = ALWAYS if is_copied and name in program.trained else target
            yield Holding(source, twin, point + 1, end, "temporaries", item_bytes)
        elif not is_copied:
            yield Holding(target, source, start, point, "temporaries", item_bytes)
            yield Holding(target, source, max(point, ends.item(target)), own[at + 1], "temporaries", item_bytes)
        elif target in first_reads:
            yield Holding(target, ALWAYS, start, point, "temporaries", item_bytes)
            yield Holding(target, ALWAYS, point + 2, own[at + 1], "temporaries", item_bytes)


def _around_uses(schedule: Schedule, placed: Placed) -> Iterator[Holding]:
    """What the host holds is fetched during the block before its use, and is sent during the block after."""
    borders, (source, target, _, points) = _block_borders(schedule), schedule.move

    def around(term: Holding, phase: Pass, point: int, before: int, after: int) -> Holding:
        """From so many blocks before that of the point, to so many after."""
        own = borders[schedule.chunks[term.port], schedule.stretch(phase, point)]
        at = _block_with(point, own)
        start, end = min(point, own[max(0, at - before)]), max(point + 1, own[min(at + 1 + after, len(own) - 1)])
        return term._replace(start=start, end=end, category="temporaries")

    count, held = len(schedule.names), {each.port: each for each in placed.on_host if each.category == "weights"}
    first_use, arrival = -highest(count, source, -points, -schedule.horizon), highest(count, target, points)
    for term in placed.on_host:
        if term.category == "activations":
            yield around(term, "forward", term.start, 0, 1)._replace(start=term.start)
            yield around(term, "backward", first_use.item(term.port), 1, 0)._replace(end=term.end)
        elif term.category == "gradients":
            made = schedule.points.item(schedule.wiring.maker[schedule.port.tensor[term.port]])
            yield around(term, "backward", arrival.item(term.port), 0, 1)._replace(start=made)
    for read in parameter_reads(schedule).tolist() if held else ():
        name, step = schedule.wiring.names[schedule.wiring.operands.tensor[read]], schedule.wiring.operands.step[read]
        yield around(held[schedule.held(name)], PASSES[schedule.wiring.phase[step]], schedule.points.item(step), 1, 0)
    for (node, _, _), slot in schedule.steps_at((schedule.wiring.phase == UPDATE) & ("optimizer" not in placed.kinds)):
        if weight := held.get(schedule.held(schedule.program.trained[node.inputs[0]])):
            yield weight._replace(start=slot.point, end=slot.point + 2, category="temporaries")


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
    wiring, (tensor, step, _) = schedule.wiring, schedule.wiring.operands
    reads = np.flatnonzero(wiring.among(schedule.program.graph.parameters)[tensor])
    reads = reads[kinds_of(tensor[reads], wiring.phase[step[reads]], schedule.blocks[step[reads]]).firsts]
    names, phases = picked(wiring.names, tensor[reads]), picked(PASSES, wiring.phase[step[reads]])
    keys = zip(names, phases, schedule.blocks[step[reads]].tolist(), strict=True)
    return dict(zip(keys, schedule.operand_ports[reads].tolist(), strict=True))


def _block_borders(schedule: Schedule) -> dict[tuple[int, Stretch], list[int]]:
    """For each chunk and pass, the point after each block's last op, and before them that of the pass's first op."""
    chunk = np.stack(schedule.step_chunks, axis=1).ravel()
    phase, block, point = (np.repeat(each, 2) for each in (schedule.step_stretches, schedule.blocks, schedule.points))
    firsts, parts = kinds_of(chunk, phase, block)
    borders: dict[tuple[int, Stretch], list[int]] = {}
    for first, last in zip(firsts.tolist(), highest(len(firsts), parts, point).tolist(), strict=True):
        borders.setdefault((chunk.item(first), STRETCHES[phase[first]]), [point.item(first) + 1]).append(last + 1)
    return {key: sorted(own) for key, own in borders.items()}


def _block_with(point: int, borders: list[int]) -> int:
    """A move before the first op, or after the last, counts for the nearest block."""
    return min(max(0, bisect.bisect(borders, point) - 1), len(borders) - 2)


def _copies(schedule: Schedule, updates_here: bool) -> Iterator[Holding]:
    program, software, horizon = schedule.program, schedule.program.software, schedule.horizon
    for name, size in program.buffers.items():
        yield Holding(schedule.held(name), ALWAYS, 0, horizon, "temporaries", size)
    for (node, phase, _), slot in schedule.steps_at(
        ((schedule.wiring.phase == UPDATE) & updates_here) | schedule.wiring.having(Trait.SENDS)
    ):
        if phase == "update":
            state, start, own = slot.operands[0], schedule.update_point, node.signature.operands[0].item_bytes
            if software.repacks_gradients:
                weight = schedule.held(program.trained[node.inputs[0]])
                yield Holding(state, ALWAYS, start, horizon, "gradients", own)
                yield Holding(state, weight, start := start + 1, horizon, "temporaries", own)
            if software.narrow_weight_bytes and program.trained[node.inputs[0]] in program.narrowed:
                yield Holding(state, ALWAYS, 0, horizon, "temporaries", software.narrow_weight_bytes)
            in_a_pipeline = software.pipeline_update_bytes * (program.pipeline.ranks > 1)
            if size := max(software.update_copy_bytes(own), in_a_pipeline):
                yield Holding(state, ALWAYS, start, horizon, "temporaries", size)
        elif software.keeps_receive_buffers:
            size = program.microbatches * node.signature.results[0].item_bytes
            keeps_what_it_sent = phase == "backward" and program.pipeline.splits_backward
            for port in slot.results + slot.operands * keeps_what_it_sent:
                yield Holding(port, ALWAYS, 0, horizon, "temporaries", size)


def _early_gradients(schedule: Schedule, terms: Holdings) -> Iterator[Holding]:
    """Until a gradient is made, its room counts as that of its weight, if that is stored in shards."""
    if not (program := schedule.program).software.keeps_sharded_gradients:
        return
    reads = {name: port for (name, _, _), port in reversed(_first_reads(schedule).items())}
    for term in terms.only(terms.category == GRADIENTS):
        if (name := program.trained[schedule.names[term.port]]) in reads:
            yield term._replace(port=schedule.held(name), twin=reads[name], start=1, end=term.start)


def _gathered_experts(schedule: Schedule) -> Iterator[Holding]:
    """From the forward pass to their gradient, in the layers that are not recomputed."""
    if not (program := schedule.program).software.keeps_gathered_experts:
        return
    wiring, routes = schedule.wiring, schedule.wiring.where(lambda node: node.op == "dispatch")
    saving = {*schedule.blocks[routes].tolist()} - {*schedule.blocks[routes & wiring.making(program.remade)].tolist()}
    for (name, phase, block), port in _first_reads(schedule).items():
        if phase == "forward" and block in saving and (tensor := program.types[name]).rank > 2:
            start = schedule.points.item(wiring.operands.step[np.searchsorted(schedule.operand_ports, port)]) + 1
            gradient = wiring.numbers.get(f"{name}:grad")
            end = schedule.update_point if gradient is None else schedule.points.item(wiring.maker[gradient])
            yield Holding(port, schedule.held(name), start, end, "temporaries", tensor.item_bytes)
