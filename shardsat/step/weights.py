"""What a forward pass does with its weights, paired as Megatron-LM pairs them: split by columns, then by rows."""

import itertools
import math
from typing import NamedTuple

from shardsat.rules.ops.definition import Node, Trait
from shardsat.step.adapters import adapter_named, module_of
from shardsat.step.batch import batched_inputs
from shardsat.step.program import Program

HEADS_DIM = EXPERTS_DIM = 2
"""Of attention's operands, and of the experts' queues."""


class Operand(NamedTuple):
    step: int
    place: int


class Product(NamedTuple):
    """An op that applies a weight to an activation."""

    parameter: str
    dim: int
    """The dim of the parameter that tensor parallelism splits."""
    activation: Operand
    tokens: tuple[int, ...]
    """The activation's dims that the weight lacks, if it derives from the batch."""
    result: str
    result_tokens: tuple[int, ...]
    sums: bool
    """Whether the split leaves the result partial."""


class WeightRoles:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.products: list[Product] = []
        self.tables: set[str] = set()
        """The parameters in which tokens are looked up."""
        self.experts: dict[str, int] = {}
        """The experts' parameters, each with the dim that counts the experts."""
        self.queued_experts = 0
        """The greatest common divisor of the counts of experts that have queues."""
        self.of_batch = set(batched_inputs(program.graph))
        """The tensors that derive from the batch."""
        self._weights = {name: (name, list(range(program.types[name].rank))) for name in program.graph.parameters}
        """For a parameter and each view or cast of it: the parameter, and its dim under each dim, or -1."""
        self._wide: set[str] = set()
        """What derives from a product that is split by columns, until one that is split by rows takes it."""
        self._queues: set[str] = set()
        self._sums: dict[str, bool] = {}
        """By linear layer that is split, whether that is by rows."""
        self._routing, self._latent = routing(program), _latent(program)
        for index, (node, phase, _) in enumerate(program.steps):
            if phase == "forward":
                self._visit(index, node)

    @property
    def vocabularies(self) -> set[str]:
        """The tables, and the output layer: a last product that no other completes."""
        last = {module_of(each.parameter) for each in self.products[-1:] if not each.sums}
        return self.tables | {each.parameter for each in self.products[-2:] if module_of(each.parameter) in last}

    def _visit(self, index: int, node: Node) -> None:
        weights = [place for place, name in enumerate(node.inputs) if name in self._weights]
        wide = not self._wide.isdisjoint(node.inputs)
        self._follow_queues(node, weights)
        if weights and (node.signature.is_view or node.op == "cast" or node.has(Trait.EXPANDS)):
            (term,), (result,) = node.signature.rule.labels()
            parameter, dims = self._weights[node.inputs[0]]
            under = dict(zip(term, dims, strict=True)) | {None: -1}
            self._weights[node.outputs[0]] = (parameter, [under.get(label, -1) for label in result])
        elif weights == [1] and (adapter := adapter_named(self._weights[node.inputs[1]][0])):
            # Only the adapter that shares the dim by which its layer is split is split too.
            sums = self._sums.get(adapter.module)
            if sums is adapter.narrows and node.has(Trait.PRODUCT):
                self._apply(index, node, 1, sums)
            wide = sums is False and not adapter.narrows
        elif node.outputs[0] in self._routing or (node.outputs[0] in self._latent and not wide):
            wide = False
        elif node.has(Trait.PRODUCT) and len(weights) == 1 and len(node.inputs) == 2:
            self._apply(index, node, weights[0], sums=wide)
            self._sums[module_of(self._weights[node.inputs[weights[0]]][0])], wide = wide, not wide
        elif node.op == "embedding" and weights == [1] and node.inputs[0] in self.of_batch:
            self._apply(index, node, 1, sums=True)
            self.tables.add(self._weights[node.inputs[1]][0])
        elif node.has(Trait.EXPERTS) and weights == [3, 4]:
            self._route(index, node)
        if wide:
            self._wide.update(node.outputs)
        if not self.of_batch.isdisjoint(node.inputs):
            self.of_batch.update(node.outputs)

    def _follow_queues(self, node: Node, weights: list[int]) -> None:
        if node.op == "dispatch":
            self._queues.update(node.outputs)
            self.queued_experts = math.gcd(self.queued_experts, node.signature.results[0].shape[EXPERTS_DIM])
        elif node.op != "collect" and not self._queues.isdisjoint(node.inputs):
            self._queues.update(node.outputs)
            terms, (result, *_) = node.signature.rule.labels()
            for place in weights:
                parameter, dims = self._weights[node.inputs[place]]
                if result[EXPERTS_DIM] and result[EXPERTS_DIM] in terms[place]:
                    self.experts[parameter] = dims[terms[place].index(result[EXPERTS_DIM])]

    def _apply(self, index: int, node: Node, place: int, sums: bool) -> None:
        terms, (result, *_) = node.signature.rule.labels()
        weight, activation = terms[place], terms[1 - place]
        parameter, dims = self._weights[node.inputs[place]]
        splittable = [
            dim
            for dim, label in zip(dims, weight, strict=True)
            if dim >= 0 and label and (label not in result if sums else label in result and label not in activation)
        ]
        has_tokens = node.inputs[1 - place] in self.of_batch
        tokens, result_tokens = (
            tuple(dim for dim, label in enumerate(term) if has_tokens and label and label not in weight)
            for term in (activation, result)
        )
        if splittable:
            shape, operand = self._program.types[parameter].shape, Operand(index, 1 - place)
            dim = max(splittable, key=shape.__getitem__) if parameter in self.experts else splittable[0]
            self.products.append(Product(parameter, dim, operand, tokens, node.outputs[0], result_tokens, sums))

    def _route(self, index: int, node: Node) -> None:
        """Without queues, the tensor axes take the experts, and so must see all tokens, choices and shares."""
        tokens = tuple(range(node.signature.results[0].rank - 1))
        for name, place in itertools.product(node.inputs[3:], range(3)):
            parameter, dims = self._weights[name]
            if dims[0] >= 0:
                operand = Operand(index, place)
                self.products.append(Product(parameter, dims[0], operand, tokens, node.outputs[0], tokens, sums=True))


def routing(program: Program) -> set[str]:
    """The experts' choices, and all that leads to them from the last product. Tensor parallelism leaves that whole."""
    found, wanted = set[str](), set[str]()
    for node, _, _ in reversed(program.steps):
        if node.has(Trait.ROUTES | Trait.EXPERTS):
            wanted.add(node.inputs[1])
        elif not wanted.isdisjoint(node.outputs):
            found.update(node.outputs)
            wanted.update(() if node.has(Trait.PRODUCT) else node.inputs)
    return found


def _latent(program: Program) -> set[str]:
    """The products that feed those which make attention's operands.

    Unless such a one completes a pair, as a feed-forward block's last does, it makes a latent that all heads read.
    """
    found, weights = set[str](), program.weight_like()
    feeding, feeding_a_product = set[str](), set[str]()
    for node, phase, _ in reversed(program.steps):
        if phase != "forward":
            continue
        feeds, feeds_a_product = (not each.isdisjoint(node.outputs) for each in (feeding, feeding_a_product))
        if node.has(Trait.PRODUCT | Trait.EXPERTS) and not weights.isdisjoint(node.inputs):
            found.update(node.outputs if feeds_a_product else ())
            feeds, feeds_a_product = False, feeds
        feeding.update(node.inputs if feeds or node.has(Trait.ATTENTION) else ())
        feeding_a_product.update(node.inputs if feeds_a_product and not node.has(Trait.ATTENTION) else ())
    return found
