"""What is known of a model before any mesh is: its batch, its layers and its sizes."""

import math
from collections.abc import Callable
from functools import cached_property

from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Trait
from shardsat.step.adapters import Lora, lora_of
from shardsat.step.batch import batch_size, batched_inputs
from shardsat.step.cutting import readers
from shardsat.step.fine_tuning import codes_of, expansions
from shardsat.step.layers import Blocks, likeness, pipeline_blocks
from shardsat.step.program import Program, forward_program
from shardsat.step.shortening import Shortened, shortened
from shardsat.step.transformer.flow import Unusual
from shardsat.step.transformer.parts import Transformer
from shardsat.step.transformer.stack import transformer_of
from shardsat.step.weights import HEADS_DIM


class ModelStructure:
    """Each part is found when it is first asked for. `lower` makes the forward pass that a step would run."""

    def __init__(self, graph: Graph, lower: Callable[[Graph], Program] = forward_program) -> None:
        self.graph = graph
        self._lower = lower
        batched = batched_inputs(graph)
        self.has_batch = bool(batched)
        self.batch = batch_size(graph)
        self.seq = next((graph.types[name].shape[1] if len(dims) > 1 else 1 for name, dims in batched.items()), 1)
        attentions = (node.signature for node in graph.nodes if node.has(Trait.ATTENTION))
        self.key_heads = math.gcd(*(each.operands[1].shape[HEADS_DIM] for each in attentions))
        """The greatest common divisor of all the attentions' counts, and 0 if there is no attention."""
        routed = (node.signature for node in graph.nodes if node.has(Trait.EXPERTS | Trait.ROUTES))
        self.experts = math.gcd(*(each.index_range or 0 for each in routed))
        """The same for experts."""

    @cached_property
    def dtype(self) -> str:
        """Of the largest weight, as ops read it."""
        expanded = {name: node.outputs[0] for name, node in expansions(self.graph).items()}
        weights = [self.graph.types[expanded.get(name, name)] for name in self.graph.parameters]
        return max(weights, key=lambda each: each.elements).dtype if weights else "bf16"

    @cached_property
    def lora(self) -> Lora | None:
        return lora_of(self.graph)

    @cached_property
    def codes(self) -> str | None:
        return codes_of(self.graph)

    @cached_property
    def has_quantised_experts(self) -> bool:
        return any(node.signature.results[0].rank > 2 for node in expansions(self.graph).values())

    @cached_property
    def trains_narrow_weights(self) -> bool:
        graph = self.graph
        return any(graph.types[name].item_bytes < 4 for name in graph.parameters if name in graph.requires_grad)

    @cached_property
    def forward(self) -> Program:
        return self._lower(self.graph)

    @cached_property
    def blocks(self) -> Blocks:
        """The layers in order, and what comes before and after them."""
        return pipeline_blocks(self.forward)

    @cached_property
    def kinds(self) -> list[int]:
        """For each layer, a number. Layers with the same ops at the same sizes have the same."""
        starts, opens, _ = self.blocks
        spans = list(map(slice, starts, [*starts[1:], None]))[opens : opens + self.blocks.layers]
        forms = [tuple(likeness(step.node) for step in self.forward.steps[span]) for span in spans]
        numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
        return [numbers[form] for form in forms]

    @cached_property
    def short(self) -> Shortened:
        return shortened(self.graph)

    @cached_property
    def shares_weights_widely(self) -> bool:
        """Whether more than two blocks read one weight, so that what a rank pays for it depends on others' cuts."""
        reading = readers(self.forward, self.blocks.starts, self.forward.locally_made())[0]
        return any(len(reading[name]) > 2 for name in self.graph.parameters)

    @cached_property
    def architecture(self) -> Transformer | str:
        """Or else what the model has that no `Transformer` describes."""
        try:
            return transformer_of(self.graph)
        except Unusual as part:
            return str(part)

    @property
    def transformer(self) -> Transformer | None:
        return None if isinstance(self.architecture, str) else self.architecture

    @cached_property
    def ties_embeddings(self) -> bool:
        nodes = self.graph.nodes
        tables = {node.inputs[1] for node in nodes if node.op == "embedding"}.intersection(self.graph.parameters)
        return any(node.has(Trait.PRODUCT) and not tables.isdisjoint(node.inputs) for node in nodes)
