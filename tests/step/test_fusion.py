"""Chains of cheap ops as one kernel."""

from pathlib import Path

import pytest

import shardsat
from shardsat import Graph, Hardware, Mesh
from tests.support.plans import arrays_for, assert_unsharded_results, plan_of, small_model
from tests.support.problems import problem_of

DATA = Path(__file__).parents[1] / "data"
ELEMENTS = 2**20


def chain():
    graph = Graph()
    x = graph.op("matmul", graph.input("x", [1024, 1024]), graph.parameter("w", [1024, 1024]), name="h")
    wide = graph.op("cast", x, dtype="f32", name="wide")
    product = graph.op("multiply", graph.op("tanh", wide, name="bent"), wide, name="product")
    narrow = graph.op("cast", product, dtype="bf16", name="narrow")
    graph.output(graph.op("matmul", narrow, graph.parameter("v", [1024, 1024])))
    return graph


def test_a_chain_reads_once_writes_once_and_launches_once():
    program = problem_of(chain(), Mesh("1"), kernels="fused").schedule.program
    cheap = [step.node.signature for step in program.steps[1:-1]]
    assert sum(sum(each.traffic) for each in cheap) == 2 + 2
    assert [each.launches for each in cheap] == [0, 0, 0, 1]
    assert program.unwritten == {"wide", "bent", "product"}


def test_only_the_ends_of_a_chain_are_kept_for_the_backward_pass():
    fused, eager = (shardsat.plan(chain(), "1", train=True, kernels=each) for each in ("fused", "eager"))
    saved = [{name for name in plan.tensors if name.endswith(":saved")} for plan in (fused, eager)]
    assert (saved[0] - saved[1], saved[1] - saved[0]) == ({"h:saved"}, {"wide:saved", "bent:saved"})
    assert fused.recomputed == ["wide", "bent"]
    assert fused.peak_memory_bytes <= eager.peak_memory_bytes - 6 * ELEMENTS


def test_a_pin_on_the_saved_copy_of_a_tensor_inside_a_kernel_makes_it_saved():
    plan = shardsat.plan(chain(), "a=2", train=True, pins={"bent:saved": "[a, -]"})
    assert str(plan.tensors["bent:saved"]) == "[a, -]" and "bent" not in plan.recomputed


def test_a_tensor_that_is_sent_from_inside_a_kernel_is_written_and_read_after_all():
    pins = {"bent": "[a, -]", "product": "[-, a]", "wide": "[a, -]"}
    fused, eager = (shardsat.plan(chain(), "a=2", kernels=each, pins=pins, time_limit=0) for each in ("fused", "eager"))
    (inside,), (outside,) = (
        [each.seconds for each in plan.collectives if each.tensor == "product"] for plan in (fused, eager)
    )
    hardware = Hardware.load("h100")
    rate = hardware.memory_bandwidth * hardware.memory_efficiency * hardware.sustained_share
    assert inside - outside == pytest.approx(2 * 2 * ELEMENTS / rate, abs=3e-9)


def test_the_residual_stream_is_not_fused_across_layers():
    program = problem_of(small_model("llama", layers=3), Mesh("1"), kernels="fused", train=True).schedule.program
    assert program.unwritten.isdisjoint({"block.0.residual", "block.0.output", "block.1.output"})
    assert "block.0.active" in program.unwritten


@pytest.mark.parametrize("recompute", ["none", "selective", "block"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_values_stay_the_same_and_the_simulator_holds_no_more_than_planned(name, recompute):
    graph = small_model(name, layers=3)
    plan, arrays = plan_of(graph, "dp=2,tp=2", train=True, kernels="fused", recompute=recompute), arrays_for(graph)
    measured = shardsat.run(plan, arrays, dtype="f64")
    assert_unsharded_results(plan, arrays, measured.outputs)
    assert measured.peak_memory_bytes <= plan.peak_memory_bytes <= 1.15 * measured.peak_memory_bytes


def test_selective_recomputation_redoes_attention_and_cheap_ops_and_no_product():
    graph = shardsat.load_model("llama3-8b", train=True, layers=4, batch=1, seq=4096)
    none, selective, block = (
        shardsat.estimate(graph, f"recompute={each}", train=True) for each in ("none", "selective", "full")
    )
    assert {"block.1.context.heads", "block.1.gated", "block.1.mlp_input"} <= set(selective.recomputed)
    assert "block.1.gate" in set(block.recomputed) - set(selective.recomputed)
    assert none.compute_seconds < selective.compute_seconds < block.compute_seconds
    assert none.memory["activations"] > selective.memory["activations"] > block.memory["activations"]
    assert none.mfu * none.step_seconds == pytest.approx(block.mfu * block.step_seconds)


def test_an_imported_llama_costs_what_the_built_in_one_does():
    built_in, imported = (
        shardsat.estimate(shardsat.load_model(model, train=True, layers=4, seq=4096), "dp=8,tp=8,zero=1,sp", train=True)
        for model in ("llama3-8b", DATA / "llama3-8b")
    )
    assert imported.step_seconds == pytest.approx(built_in.step_seconds, rel=0.03)
    assert imported.memory["activations"] == pytest.approx(built_in.memory["activations"], rel=0.05)
    assert imported.tokens_per_second == pytest.approx(built_in.tokens_per_second, rel=0.03)


def test_recomputed_blocks_hold_one_tensor_a_layer_even_where_a_kernel_spans_their_border():
    def peak(layers):
        graph = shardsat.load_model("gpt2", train=True, layers=layers, dims={"flash": 0})
        plan = shardsat.estimate(graph, "recompute=full", train=True, optimizer="none")
        return plan.peak_memory_bytes - plan.memory["weights"] - plan.memory["gradients"], graph.types[
            "embedded"
        ].nbytes

    (short, stream), (long, _) = peak(4), peak(24)
    assert long - short == pytest.approx(20 * stream, rel=0.05)
