"""The backward pass and the optimizer's update, by reverse-mode differentiation of the forward program."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from shardsat.base.deadline import NEVER, Deadline
from shardsat.base.errors import InputError
from shardsat.cost.optimizers import state_bytes
from shardsat.cost.software import Recompute
from shardsat.graph.builder import unused_name
from shardsat.graph.graph import Graph
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Backward, Node, Trait
from shardsat.sharding.tensor import TensorType
from shardsat.step.gradient_dtype import retype_gradients
from shardsat.step.microbatches import microbatch_of
from shardsat.step.program import Program, Step, Writer, forward_program
from shardsat.step.recompute import BackwardWriter, Remaker
from shardsat.step.weights import WeightRoles


def training_program(
    graph: Graph,
    optimizer: str,
    recompute: Recompute = "none",
    microbatches: int = 1,
    reduce_dtype: str | None = None,
    unwritten: Callable[[Program], set[str]] = lambda _: set(),
    forward: Callable[[Graph], Program] = forward_program,
    deadline: Deadline = NEVER,
) -> Program:
    """The gradient of a tensor `t` is named `t:grad`. None is built for a tensor that needs none.

    `unwritten` finds the tensors of the forward pass that cannot be saved, and `forward` makes that pass.
    """
    program = forward(graph) if microbatches == 1 else _for_one_microbatch(graph, microbatches, forward)
    graph = program.graph
    first_use: dict[str, int] = {}
    for step in program.steps:
        for name in step.node.inputs:
            first_use.setdefault(name, step.origin)
    differentiated = _Tape(program, Remaker(program, recompute, unwritten(program)), reduce_dtype).differentiate(
        deadline
    )
    program.outputs += [f"{name}:grad" for name in graph.inputs if name in differentiated]
    program.trained = {f"{name}:grad": name for name in graph.parameters if name in differentiated}
    sources = {f"{name}:grad": name for name in graph.inputs} | {program.seed or "": graph.outputs[0]} | program.copies
    program.batch_dims |= {name: program.batch_dims[of] for name, of in sources.items() if of in program.batch_dims}
    if reduce_dtype:
        retype_gradients(program, reduce_dtype)
    holders = Counter(program.copies.get(name, name) for name in program.trained.values())
    without_muon = _outside_the_matrices(program) if optimizer == "muon" else set()
    for gradient, name in program.trained.items():
        writer = Writer(program, "update", first_use.get(name, 0), name)
        copies = holders[program.copies.get(name, name)]
        own = "adam" if name in without_muon else optimizer
        state = state_bytes(own, weight := graph.types[name], program.software)
        writer.emit("update", gradient, optimizer=own, dtype=weight.dtype, copies=copies, state=state)
    return program


def _outside_the_matrices(program: Program) -> set[str]:
    """Muon leaves vectors, embeddings and the output layer to Adam."""
    tables = {name for node, _, _ in program.steps if node.op == "embedding" for name in node.inputs}
    vectors = {name for name in program.graph.parameters if program.types[name].rank < 2}
    return vectors | tables | WeightRoles(program).vocabularies


def _for_one_microbatch(graph: Graph, count: int, forward: Callable[[Graph], Program]) -> Program:
    small = microbatch_of(graph, count)
    return replace(
        program := forward(small.graph),
        microbatches=count,
        pipeline=replace(program.pipeline, microbatches=count),
        batch_dims=small.batch_dims,
        averaged=set(graph.outputs) - small.summed - small.batch_dims.keys(),
        counts=small.counts,
        own_statistics=small.coupled + small.compounded,
    )


class _Tape:
    def __init__(self, program: Program, remaker: Remaker, reduce_dtype: str | None) -> None:
        self._program = program
        self._forward = list(program.steps)
        self._remaker = remaker
        self._reduce_dtype = reduce_dtype
        self._parameters = set(program.graph.parameters)
        self._needing = program.needing_gradients()
        self._saving_inputs: set[str] = set()
        """The frozen weights whose products still save their inputs. Quantised ones have a layer of their own."""
        if program.software.saves_linear_inputs:
            self._saving_inputs = program.weight_like() - self._needing - program.expanded()
        self._terms: dict[str, list[str]] = {}
        """For each tensor, the terms of its gradient that are yet to be added."""
        self._final_names: dict[str, str] = {}
        self._first_reader = {name: step for step in reversed(self._forward) for name in step.node.inputs}

    def differentiate(self, deadline: Deadline) -> set[str]:
        """Append the backward pass. Returns the inputs and parameters that got a gradient."""
        program, graph = self._program, self._program.graph
        self._start(graph.outputs[0])
        readers_left = dict.fromkeys(graph.requires_grad, 0)
        for step in self._forward:
            for name in readers_left.keys() & step.node.inputs:
                readers_left[name] += 1
        done = {name for name in sorted(readers_left) if not readers_left[name] and self._total(name, 0)}
        for step in reversed(self._forward):
            deadline.check()
            self._pull_back(step)
            # A parameter's gradient is finished as soon as it can be, so that its terms do not linger in memory.
            for name in dict.fromkeys(step.node.inputs):
                if name in readers_left:
                    readers_left[name] -= 1
                    if not readers_left[name] and self._total(name, step.origin):
                        done.add(name)
        self._rename()
        program.seed = program.seed and self._final_names.get(program.seed, program.seed)
        return done

    def _start(self, loss: str) -> None:
        tensor = self._program.types[loss]
        if loss not in self._needing:
            raise InputError(
                f"there is nothing to train: the first output, {loss!r} {tensor}, has no gradient with respect to "
                "any parameter or input. Put the loss first, set requires_grad, or plan without training."
            )
        if tensor.shape:
            seed = self._program.seed = unused_name(f"{loss}:grad.seed", self._program.types)
            self._program.types[seed] = tensor
        else:
            share = 1 / self._program.microbatches if loss in self._program.averaged else 1
            seed = self._writer(loss, len(self._forward)).emit("full", shape=(), value=share, dtype=tensor.dtype)
        self._terms[loss] = [seed]

    def _writer(self, name: str, origin: int) -> Writer:
        return BackwardWriter(self._program, origin, f"{name}:grad", self._remaker)

    def _pull_back(self, step: Step) -> None:
        node = step.node
        grads = tuple(self._total(name, step.origin) for name in node.outputs)
        gradient = OPS[node.op].gradient
        if gradient is None or not any(grads):
            return
        writer = self._writer(node.outputs[0], step.origin)
        needed = tuple(name in self._needing for name in node.inputs)
        for position, name in enumerate(node.inputs):
            if needed[position]:
                try:
                    term = gradient(Backward(writer, node, grads, position, needed))
                except InputError as error:
                    raise InputError(
                        f"cannot differentiate the {node.op} that makes {node.outputs[0]!r}: {error}"
                    ) from None
                if term is not None:
                    self._accumulate(writer, name, _fitted(writer, term, self._program.types[name]))
                if node.has(Trait.PRODUCT) and not self._saving_inputs.isdisjoint(node.inputs):
                    writer.emit("identity", name)  # It is read only so that it is saved.

    def _accumulate(self, writer: Writer, name: str, term: str) -> None:
        """Add new terms at once, to free them. A term that is another tensor's whole gradient is added last.

        The new terms, such as those of Q, K and V, tend to be partial alike and then share one reduction;
        the gradient that a residual connection hands on is not.
        """
        terms = self._terms.setdefault(name, [])
        if term in self._final_names:
            terms.append(term)
        elif terms and terms[0] not in self._final_names:
            terms[0] = writer.emit("add", terms[0], term)
        else:
            terms.insert(0, term)

    def _total(self, name: str, origin: int) -> str | None:
        if name not in self._terms:
            return None
        total, *others = self._terms.pop(name)
        writer = self._writer(name, self._where_summed(name, origin))
        for term in others:
            total = writer.emit("add", total, term)
        if name in self._parameters and self._reduce_dtype:
            total = writer.emit("cast", total, dtype=self._reduce_dtype)
        if name in self._parameters and self._program.microbatches > 1:
            total = writer.emit("accumulate", total)
        if total in self._final_names:
            total = writer.emit("identity", total)
        self._final_names[total] = f"{name}:grad"
        return total

    def _where_summed(self, name: str, origin: int) -> int:
        """A block finishes the gradient of what it was handed, so that one tensor goes back as one came."""
        program, reader = self._program, self._first_reader.get(name)
        if (
            reader is None
            or reader.node.has(Trait.SENDS)
            or program.block_at(reader.origin) == program.block_at(origin)
        ):
            return origin
        return int(reader.origin)

    def _rename(self) -> None:
        program, names = self._program, self._final_names
        program.types = dict(zip(map(names.get, program.types, program.types), program.types.values(), strict=True))
        for index in range(len(self._forward), len(program.steps)):
            (op, inputs, outputs, attrs, signature), phase, origin = program.steps[index]
            renamed = tuple(map(names.get, inputs, inputs)), tuple(map(names.get, outputs, outputs))
            if renamed != (inputs, outputs):
                program.steps[index] = Step(Node(op, *renamed, attrs, signature), phase, origin)


def _fitted(writer: Writer, grad: str, operand: TensorType) -> str:
    """Undo the broadcasting and the promotion that the operand went through."""
    types = writer.program.types
    shape = types[grad].shape
    if shape != operand.shape:
        extra = len(shape) - operand.rank
        stretched = [dim for dim, size in enumerate(shape) if dim < extra or size != operand.shape[dim - extra]]
        grad = writer.emit("sum", grad, axis=stretched, keepdim=not extra)
        if types[grad].shape != operand.shape:
            grad = writer.emit("reshape", grad, shape=operand.shape)
    return grad if types[grad].dtype == operand.dtype else writer.emit("cast", grad, dtype=operand.dtype)
