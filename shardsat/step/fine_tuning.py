"""Fine-tuning, as rewrites of the forward graph: adapters beside frozen linear layers, and quantised weights.

Both leave a graph that already has them as it is, so a plan's graph can be planned again with the plan's options.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsat.base.errors import InputError, Notice, suggest
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops.definition import Node, Trait
from shardsat.rules.ops.quantised import quantised
from shardsat.step.adapters import ALL_LINEAR, adapter_named, is_target, lora_of, module_of
from shardsat.step.experts import queue_sources
from shardsat.step.layers import layer_spans
from shardsat.step.program import forward_program
from shardsat.step.weights import routing

_ALPHA = 8
"""PEFT's default. The adapters' result is scaled by it, over the rank."""
_ALSO_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


class Linear(NamedTuple):
    weight: str
    input: str
    result: str


class Linears:
    """A graph's products of an activation and a matrix of weights, and its experts' weights."""

    def __init__(self, graph: Graph) -> None:
        program, self._graph = forward_program(graph), graph
        self._under = {name: name for name in graph.parameters}
        """For a parameter and each view, cast or expansion of it: the parameter."""
        found, routers, queues = list[Linear](), routing(program), queue_sources(graph)
        self.experts: set[str] = set()
        for node in graph.nodes:
            weights = [self._under[name] for name in node.inputs if name in self._under]
            if weights and (node.signature.is_view or node.op == "cast" or node.has(Trait.EXPANDS)):
                self._under[node.outputs[0]] = weights[0]
            elif node.has(Trait.EXPERTS) or (node.has(Trait.PRODUCT) and node.outputs[0] in queues):
                self.experts.update(weights)
            elif (linear := self._linear(node)) and not (linear.result in routers or adapter_named(linear.weight)):
                found.append(linear)
        self.all = found
        inside = {name for span in layer_spans(program) for at in span for name in program.steps[at].node.outputs}
        has_head = any(each.result in inside for each in found) or any(node.has(Trait.LOOKUP) for node in graph.nodes)
        self.head = found[-1].weight if found and has_head and found[-1].result not in inside else None
        """The weight of the output layer."""

    def _linear(self, node: Node) -> Linear | None:
        weights = [at for at, name in enumerate(node.inputs) if name in self._under]
        if not node.has(Trait.PRODUCT) or node.has(Trait.CONVOLVES) or (len(node.inputs), len(weights)) != (2, 1):
            return None
        rule, (at,) = node.signature.rule, weights
        matrix, given, result = rule.operands[at], rule.operands[1 - at], rule.results[0]
        is_plain = len(matrix) == 2 and given and given[:-1] == result[:-1] and {*matrix} == {given[-1], result[-1]}
        return Linear(self._under[node.inputs[at]], node.inputs[1 - at], node.outputs[0]) if is_plain else None

    def targeted(self, targets: Sequence[str]) -> list[Linear]:
        if ALL_LINEAR in targets:
            return [each for each in self.all if each.weight != self.head and not self.means_experts(each.weight)]
        return [each for each in self.all if any(is_target(self.module(each), target) for target in targets)]

    def means_experts(self, name: str) -> bool:
        """Whether PEFT would take it for the experts too, which it adapts by merging into their whole weights."""
        return bool(self.experts) and module_of(name).rpartition(".")[2] in _ALSO_OF_EXPERTS

    def module(self, linear: Linear) -> str:
        """An output layer that shares the embedding's weight has no name of its own in the graph."""
        return "lm_head" if linear.weight == self.head and linear.weight in self.tables else module_of(linear.weight)

    @property
    def tables(self) -> set[str]:
        lookups = (node for node in self._graph.nodes if node.has(Trait.LOOKUP))
        return {self._under[name] for node in lookups for name in node.inputs if name in self._under}


def with_lora(graph: Graph, rank: int, targets: Sequence[str], dtype: str | None) -> Graph:
    """All weights are frozen, and each target gets two small products. Theirs have `dtype`, or else their target's."""
    if own := lora_of(graph):
        if own.rank != rank:
            raise InputError(f"the model already has adapters of rank {own.rank}, not {rank}. Leave out --lora.")
        return graph
    linears = Linears(graph)
    chosen = {each.result: each for each in linears.targeted(targets)}
    _check_targets(linears, targets, chosen.values())
    modules = {module_of(each.weight) for each in chosen.values() if each.weight not in linears.tables}
    base_layers = {
        name: f"{module}.base_layer.{kind}"
        for name in graph.parameters
        for module, _, kind in [name.rpartition(".")]
        if module in modules
    }
    result = _emptied(graph, base_layers)
    result.requires_grad.intersection_update(graph.inputs)
    for node in graph.nodes:
        node = node._replace(inputs=tuple(base_layers.get(name, name) for name in node.inputs))
        if linear := chosen.get(node.outputs[0]):
            _add_adapters(result, node, linear.input, linears.module(linear), rank, dtype)
        else:
            result.nodes.append(node)
    return result.in_file_order()


def _check_targets(linears: Linears, targets: Sequence[str], chosen: Iterable[Linear]) -> None:
    modules = list(map(linears.module, chosen))
    names = list(dict.fromkeys(re.split(r"[./]", linears.module(each))[-1] for each in linears.all))
    unmatched = [each for each in targets if each != ALL_LINEAR and not any(is_target(own, each) for own in modules)]
    if meant := next(filter(linears.means_experts, [*targets, *modules]), None):
        raise InputError(
            f"PEFT takes {meant!r} for the experts too, and --lora cannot adapt those. "
            "Leave it out of --lora-targets, or plan the module that PEFT has wrapped, as file.py:function."
        )
    if not linears.all or not (modules or unmatched):
        raise InputError("--lora adapts linear layers, and the model has none but for its output. Leave it out.")
    if not modules:
        raise InputError(f"--lora-targets: no linear layer is called {unmatched[0]!r}. {suggest(unmatched[0], names)}")
    if unmatched:
        _note(f"no linear layer is called {' or '.join(map(repr, unmatched))}. The model has {', '.join(names)}.")
    if linears.experts:
        _note(
            "the experts, their routers and the other feed-forward layers get no adapters, unlike under PEFT's "
            "all-linear. Use the targets that export writes, or plan the module that PEFT has wrapped."
        )


def _add_adapters(graph: Graph, product: Node, given: str, module: str, rank: int, dtype: str | None) -> None:
    """As PEFT computes them, with its casts."""
    name, tensor = product.outputs[0], product.signature.results[0]
    dtype = dtype if dtype and tensor.item_bytes < 4 else tensor.dtype

    def op(kind: str, stem: str, *inputs: str, **attrs: object) -> str:
        return graph.op(kind, *inputs, name=unused_name(f"{name}.{stem}", graph.types), **attrs)

    graph.repeat_op(product, product.inputs, [base := unused_name(f"{name}.base", graph.types)])
    term = given if graph.types[given].dtype == dtype else op("cast", "lora_input", given, dtype=dtype)
    for letter, shape in (("A", (rank, graph.types[given].shape[-1])), ("B", (tensor.shape[-1], rank))):
        if (weight := f"{module}.lora_{letter}.default.weight") not in graph.types:
            graph.parameter(weight, shape, dtype)
        term = op("matmul", f"lora_{letter}", term, weight, trans_y=True)
    term = op("scale", "lora", term, scale=_ALPHA / rank)
    del graph.types[name]
    if dtype == tensor.dtype:
        graph.op("add", base, term, name=name)
    else:
        total = graph.op("add", base, term, name=unused_name(f"{name}.adapted", graph.types))
        graph.op("cast", total, dtype=tensor.dtype, name=name)


def expansions(graph: Graph) -> dict[str, Node]:
    """For each quantised weight, an op that expands it."""
    return {node.inputs[0]: node for node in graph.nodes if node.has(Trait.EXPANDS)}


def codes_of(graph: Graph) -> str | None:
    """Of its quantised weights."""
    return next((node.attrs["codes"] for node in expansions(graph).values()), None)


def with_quantised_base(graph: Graph, codes: str, train: bool, with_experts: bool) -> Graph:
    """The frozen linear weights are stored in those codes, and expanded for each use. The output layer's is not."""
    if own := codes_of(graph):
        if own != codes:
            raise InputError(f"the model's weights are already in {own}, not {codes}. Leave out --base-dtype.")
        return graph
    linears = Linears(graph)
    chosen = ({each.weight for each in linears.all} - {linears.head} - linears.tables) | (
        linears.experts if with_experts else set()
    )
    chosen -= graph.requires_grad if train else set()
    if not chosen:
        raise InputError("--base-dtype is for frozen linear weights, and the model has none. Add --lora RANK.")
    if linears.experts and not with_experts:
        _note("bitsandbytes quantises only linear modules, so under this software the experts stay as they are.")
    result = _emptied(graph, {})
    result.requires_grad -= chosen
    blocks = {}
    for name in chosen:
        result.types[name], blocks[name] = quantised(graph.types[name], codes)

    def expanded(name: str) -> str:
        attrs = {"codes": codes, "block": blocks[name], "dtype": graph.types[name].dtype}
        return result.op("dequantise", name, name=unused_name(f"{name}.expanded", result.types), **attrs)

    for node in graph.nodes:
        inputs = tuple(expanded(name) if name in chosen else name for name in node.inputs)
        result.nodes.append(node._replace(inputs=inputs))
    return result.in_file_order()


def _emptied(graph: Graph, new_names: dict[str, str]) -> Graph:
    """A copy with no ops, whose parameters may change."""
    result = graph.without_ops()
    result.types = {new_names.get(name, name): tensor for name, tensor in graph.types.items()}
    result.parameters = [new_names.get(name, name) for name in graph.parameters]
    result.requires_grad = {new_names.get(name, name) for name in graph.requires_grad}
    return result


def _note(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=4)
