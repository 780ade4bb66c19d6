"""What the job trains, in which formats, with which experts, and what it keeps on the host."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardsat.base.units import format_bytes, format_seconds
from shardsat.plans.plan import Plan
from shardsat.report.capacity import format_count
from shardsat.report.folding import fold
from shardsat.report.text import of_the_host
from shardsat.rules.ops.definition import Trait
from shardsat.step.fine_tuning import expansions
from shardsat.step.program import Program
from shardsat.step.structure import ModelStructure
from shardsat.step.weights import WeightRoles

Facts = Iterator[tuple[str, str]]


class ExpertRow(NamedTuple):
    name: str
    layout: str
    held: str
    part: str


def job_facts(plan: Plan, structure: ModelStructure, program: Program) -> dict[str, str]:
    training = _training(plan, structure) if plan.options.train else ()
    return dict([*_precision(plan, program), *training, *_experts(plan), *_offloading(plan)])


def _precision(plan: Plan, program: Program) -> Facts:
    graph, precision, counts = plan.graph, plan.options.precision, Counter[str]()
    quantised = expansions(graph)
    for name in graph.parameters:
        if node := quantised.get(name):
            counts[f"quantised to {node.attrs['codes']}"] += graph.types[node.outputs[0]].elements
        else:
            counts[f"in {graph.types[name].dtype}"] += graph.types[name].elements
    yield "Parameters", ", ".join(f"{format_count(count)} {how}" for how, count in counts.most_common()) or "none"
    if program.narrowed:
        yield "Products", f"in {precision} for the {len(program.narrowed):,} linear weights inside the layers"
    else:
        yield "Products", "in tf32 where they have 32 bits" if precision == "tf32" else "in their tensors' own formats"


def _training(plan: Plan, structure: ModelStructure) -> Facts:
    options, trained = plan.options, f"{plan.trainable_parameters:,} parameters"
    if lora := structure.lora:
        trained += f", with LoRA of rank {lora.rank} on {len(lora.modules):,} linear layers"
    yield "Trained", trained
    yield "Gradients", f"in {options.reduce_dtype}" if options.reduce_dtype else "in their weights' formats"
    masters = ", with master weights in f32" if options.master_weights else ", with no master weights"
    yield "Optimizer", options.optimizer + masters * structure.trains_narrow_weights


def _experts(plan: Plan) -> Facts:
    options = plan.options
    routings = {
        node.inputs[1]: (node.signature.index_range, node.signature.operands[1].shape[-1])
        for node in plan.graph.nodes
        if node.has(Trait.EXPERTS | Trait.ROUTES)
    }
    if not routings:
        return
    kinds = [
        f"{experts} in {f'each of {layers} layers' if layers > 1 else '1 layer'}, of which a token takes {routes}"
        for (experts, routes), layers in Counter(routings.values()).items()
    ]
    yield "Experts", "; ".join(kinds)
    way = "gathered where their experts are" if options.experts == "gather" else f"sent by {options.dispatcher}"
    load = "an even share" if options.expert_load == 1 else f"{options.expert_load:g} times an even share"
    beside = " beside another microbatch's compute" * options.ep_overlap
    yield "Tokens", f"{way}{beside} if the experts are on other devices. Each expert is priced at {load} of them"


def _offloading(plan: Plan) -> Facts:
    if plan.options.offload:
        room = f"{format_bytes(plan.host_memory_bytes or 0)} {of_the_host(plan)}"
        time = f"{format_seconds(plan.offload_seconds or 0)} of that work is not hidden behind compute"
        yield "Offloaded", f"{', '.join(plan.options.offload)}: {room}. {time}"


def expert_rows(plan: Plan, structure: ModelStructure) -> list[ExpertRow]:
    """How the experts' weights are stored, with equal layers in one row."""

    def stored(name: str, dim: int) -> tuple[str, str, str]:
        layout, count = plan.tensors[name], structure.forward.types[name].shape[dim]
        groups = plan.mesh.pieces(layout.dims[dim])
        pieces = plan.mesh.pieces(layout.split_axes) // groups
        return str(layout), f"{-(-count // groups)} of {count}", f"1/{pieces}" if pieces > 1 else "all"

    experts = WeightRoles(structure.forward).experts
    return [ExpertRow(name, *own) for name, own, _ in fold((name, stored(name, dim)) for name, dim in experts.items())]
