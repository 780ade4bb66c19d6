"""Cutting a forward pass into the chunks of a pipeline, so that each tensor belongs to one chunk.

What a later chunk reads is sent on from chunk to chunk. Some things are not worth sending: a chunk gets the inputs
that it reads, holds a copy of each weight that it reads, and makes for itself what depends on no weight, like a mask.
"""

import bisect
import copy
from collections import defaultdict
from dataclasses import replace

from shardsat.graph.builder import make_node, unused_name
from shardsat.pipeline.schedule import PipelineSchedule
from shardsat.rules.ops.definition import Node
from shardsat.step.layers import Blocks
from shardsat.step.partition import chunk_starts
from shardsat.step.program import Program, Step


def cut(program: Program, blocks: Blocks, pipeline: PipelineSchedule, stages: tuple[int, ...]) -> Program:
    chunked = _Cutter(program, chunk_starts(blocks, pipeline, stages)).run(blocks)
    return replace(chunked, pipeline=pipeline, stages=stages)


def readers(program: Program, starts: list[int], local: set[str]) -> tuple[dict[str, set[int]], list[set[int]]]:
    """With chunks from these starts: for each tensor the chunks that read it, and for each op those that run it."""
    reading: dict[str, set[int]] = defaultdict(set)
    running, outputs = [], set(program.outputs)
    for node, phase, origin in reversed(program.steps):
        if phase == "forward":
            chunks = {bisect.bisect(starts, origin) - 1}
            if node.outputs[0] in local:
                wanted = {chunk for name in node.outputs for chunk in reading[name]}
                chunks = wanted if wanted and outputs.isdisjoint(node.outputs) else wanted | chunks
            running.append(chunks)
            for name in node.inputs:
                reading[name] |= chunks
    return reading, running[::-1]


class _Cutter:
    def __init__(self, whole: Program, starts: list[int]) -> None:
        self._whole = whole
        self._starts = starts
        self._local = whole.locally_made()
        self._reading, self._running = readers(whole, starts, self._local)
        self._sources: dict[int, list[str]] = defaultdict(list)
        """By chunk, the inputs and parameters that it reads."""
        for name in whole.graph.inputs + whole.graph.parameters:
            for chunk in self._reading[name]:
                self._sources[chunk].append(name)
        graph = copy.copy(whole.graph)
        graph.types, graph.requires_grad = dict(graph.types), set(graph.requires_grad)
        graph.inputs, graph.parameters = list(graph.inputs), list(graph.parameters)
        self._program = replace(whole, graph=graph, types=dict(whole.types), steps=[], chunk_starts=[], copies={})
        self._names: dict[str, str] = {}
        """Each tensor's name in the latest chunk that has it."""
        self._unspent: list[str] = []
        """The tensors so far that a later chunk may have to be sent."""

    def run(self, blocks: Blocks) -> Program:
        program, borders = self._program, []
        by_chunk: dict[int, list[int]] = defaultdict(list)
        for index, chunks in enumerate(self._running):
            for chunk in chunks:
                by_chunk[chunk].append(index)
        for chunk, start in enumerate(self._starts):
            program.chunk_starts.append(len(program.steps))
            borders.append(len(program.steps))
            self._receive(chunk)
            self._copy_sources(chunk)
            block = bisect.bisect(blocks.starts, start)
            for index in by_chunk[chunk]:
                if bisect.bisect(blocks.starts, index) > block:
                    block = bisect.bisect(blocks.starts, index)
                    borders.append(len(program.steps))
                self._add(self._whole.steps[index].node, chunk)
        return replace(program, borders=borders, has_stages=True)

    def _receive(self, chunk: int) -> None:
        self._unspent = [name for name in self._unspent if max(self._reading[name], default=0) >= chunk]
        for name in self._unspent:
            self._add(make_node(self._whole.types, "send", [name], {}, [name]), chunk)

    def _copy_sources(self, chunk: int) -> None:
        graph, whole = self._program.graph, self._whole.graph
        for name in self._sources[chunk]:
            if (name in self._local or name not in self._names) and (new := self._named(name, chunk)) != name:
                (graph.inputs if name in whole.inputs else graph.parameters).append(new)
                graph.types[new], self._program.copies[new] = graph.types[name], name
                graph.requires_grad |= {new} if name in graph.requires_grad else set()

    def _add(self, node: Node, chunk: int) -> None:
        inputs = tuple(map(self._names.__getitem__, node.inputs))
        outputs = tuple([self._named(name, chunk) for name in node.outputs])
        steps = self._program.steps
        steps.append(Step(Node(node.op, inputs, outputs, node.attrs, node.signature), "forward", len(steps)))

    def _named(self, name: str, chunk: int) -> str:
        """The first chunk to have a tensor keeps its name."""
        types = self._program.types
        if name not in self._names and name not in self._local:
            self._unspent.append(name)
        self._names[name] = unused_name(f"{name}@{chunk}", types) if name in self._names else name
        types[self._names[name]] = types[name]
        return self._names[name]
