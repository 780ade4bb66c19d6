"""Bounds are proved on a model with most layers left out, so its step must be that of the whole one."""

import pytest

import shardsat
from shardsat.cost.hardware import Hardware
from shardsat.planning.building import build_program
from shardsat.space.options import Options
from shardsat.step.shortening import shortened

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
    (repeats,) = short.repeats.values()
    assert repeats > 3
    assert step_of(short.graph) == step_of(graph_of(9 - repeats + 1))
