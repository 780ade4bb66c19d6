"""Bounds are proved on a model with most layers left out, so its step must be that of the whole one."""

import bisect
from collections import defaultdict

import pytest

import shardsat
from shardsat.cost.hardware import Hardware
from shardsat.planning.building import build_program
from shardsat.relaxation.parts import starts_of
from shardsat.space.options import Options
from shardsat.step.shortening import shortened
from tests.support.patterns import patterned

MODELS = {
    "llama": ("llama3-8b", {}),
    "a mask that the first layer makes": ("gpt2", {"flash": 0, "dropout": 1}),
}


@pytest.mark.parametrize("loss", ["plain", "chunked"])
@pytest.mark.parametrize("software", ["shardsat", "megatron", "deepspeed"])
@pytest.mark.parametrize("model", MODELS)
def test_the_step_is_that_of_the_same_model_with_fewer_layers(model, software, loss):
    def graph_of(layers):
        return shardsat.load_model(MODELS[model][0], train=True, layers=layers, batch=2, seq=64, dims=MODELS[model][1])

    def step_of(graph):
        options = Options.checked(Hardware.load("h100"), train=True, software=software, loss=loss)
        program = build_program(graph, 2, options, 1)
        held = [
            (step.node.op, program.types[name], program.held_bytes.get(name), name in program.unwritten)
            for step in program.steps
            for name in step.node.outputs
        ]
        return held, program.logits and len(program.logits.tensors), program.buffers

    short = shortened(graph_of(9))
    assert len(short.graph.layers) <= 4 and short.has_one_kind == (model == "llama")
    assert step_of(short.graph) == step_of(graph_of(len(short.graph.layers)))


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [("A" * 9, 3), ("AB" * 6, 4), ("AAA" + "B" * 9, 6), ("AAB" * 5, 6), ("ABABCABABABCABCABAB", 7), ("ACBBA", 5)],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_block_runs_the_ops_of_its_stand_in(pattern, kept, ranks):
    def blocks_of(graph):
        options = Options.checked(Hardware.load("h100"), train=True, recompute="auto", microbatches=2, interleave=1)
        program = build_program(graph, 2, options, ranks, uncut=True)
        starts, blocks = starts_of(program), defaultdict(list)
        for node, phase, origin in program.steps:
            blocks[bisect.bisect(starts, origin) - 1].append((phase, node.signature))
        return program, starts, [blocks[at] for at in range(len(starts))]

    graph = patterned(pattern)
    short = shortened(graph)
    program, starts, blocks = blocks_of(short.graph)
    assert len(starts) == kept + 2
    assert [blocks[at] for at in short.stand_ins(program, starts)] == blocks_of(graph)[2]
