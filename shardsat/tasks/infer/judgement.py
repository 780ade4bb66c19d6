"""What the ops' constraints and the cost model make of an answer to a case."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, located
from shardsat.cost.hardware import Hardware
from shardsat.cost.peak import PeakCosts
from shardsat.cost.routes import Cargo, Router
from shardsat.encodings.strategies import completions, legal_layouts
from shardsat.graph.graph import Graph
from shardsat.greedy.paddle.rules import Answer
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Node
from shardsat.sharding.layout import Layout, Layouts
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.moves import reachable
from shardsat.step.training import training_program
from shardsat.tasks.infer.cases import Case

Assignment = Mapping[str, Layout]
Options = Callable[[Node, tuple[Layout | None, ...]], Sequence[Layouts]]


@functools.lru_cache(maxsize=64)
def _router(mesh: Mesh, hardware: Hardware) -> Router:
    return Router(PeakCosts(mesh, hardware), by_bytes=False)


class Judge:
    """An answer is legal if the ops that it stands for can run on its layouts with no move between them."""

    def __init__(self, case: Case) -> None:
        self._case = case
        node, graph = case.node, Graph()
        for name, tensor in zip(node.inputs, node.signature.operands, strict=True):
            graph.input(name, *tensor, requires_grad=tensor.is_float)
        self._inputs, self._outputs = node.inputs, graph.multi_op(node.op, node.inputs, node.attrs, ["result"])
        self._nodes, self.types = graph.nodes, graph.types
        if case.direction == "grad":
            self._differentiate(graph)

    def _differentiate(self, graph: Graph) -> None:
        op = graph.nodes[0].op
        if not (graph.requires_grad and graph.types["result"].is_float and OPS[op].differentiable):
            raise InputError(f"this {op} has no gradient. Ask for the direction 'forward' or 'reverse'.")
        graph.output("result")
        program = training_program(graph, "none")
        self._inputs += ("result:grad",)
        self._outputs = tuple(f"{name}:grad" for name in graph.inputs if name in graph.requires_grad)
        if missing := [name for name in self._outputs if name not in program.types]:
            raise InputError(f"{missing[0].removesuffix(':grad')} has no gradient. Give it an integer or bool dtype.")
        # Of the forward pass, only what the gradient reads again is kept.
        self._nodes, self.types, needed = [], program.types, set(self._outputs)
        for node, _, _ in reversed(program.steps):
            if not needed.isdisjoint(node.outputs) and "result:grad" not in node.outputs:
                self._nodes.insert(0, node)
                needed.update(node.inputs)

    def named(self, answer: Answer) -> dict[str, Layout]:
        return dict(zip(self._inputs + self._outputs, answer.inputs + answer.outputs, strict=True))

    @property
    def given(self) -> dict[str, Layout]:
        return dict(zip(self._inputs + self._outputs, self._case.operands + self._case.results, strict=False))

    def run(self, answer: Answer) -> Assignment | None:
        """The layout of every tensor on the way, or None if the answer is not legal."""
        mesh = self._case.mesh
        try:
            known = self._checked(self.named(answer))
        except InputError:
            return None
        return next(self._runs(known, lambda node, fixed: completions(node.signature.rule, mesh, True, fixed)), None)

    def cheapest(self, hardware: Hardware, greedy: Assignment | None) -> tuple[Answer, int]:
        """The legal answer that costs least. The greedy one wins a tie."""
        mesh, given = self._case.mesh, self._even_given
        for name in given:  # Refuses a hopeless number of layouts before CP-SAT starts to list them.
            _router(mesh, hardware).listed(self.types[name])
        kinds = tuple(sorted({"sum", *(layout.reduction for layout in given.values())}))

        @functools.cache
        def by_known(index: int, places: tuple[int, ...]) -> dict[Layouts, list[Layouts]]:
            node, groups = self._nodes[index], dict[Layouts, list[Layouts]]()
            for strategy in legal_layouts(node.signature.rule, mesh, True, (kinds,) * len(node.inputs), Deadline()):
                groups.setdefault(tuple(strategy[place] for place in places), []).append(strategy)
            return groups

        def options(node: Node, fixed: tuple[Layout | None, ...]) -> Sequence[Layouts]:
            known = {place: layout for place, layout in enumerate(fixed) if layout}
            return by_known(self._nodes.index(node), tuple(known)).get(tuple(known.values()), ())

        runs = [*filter(None, [greedy]), *({**given, **run} for run in self._runs({}, options))]
        priced = [(cost, run) for run in runs if (cost := self.cost(run, hardware)) is not None]
        if not priced:
            raise InputError("no legal mapping leaves the results as partial as wanted. Want them reduced.")
        cost, best = min(priced, key=lambda pair: pair[0])
        return Answer(*(tuple(best[name] for name in side) for side in (self._inputs, self._outputs))), cost

    def cost(self, run: Assignment, hardware: Hardware) -> int | None:
        """Nanoseconds to move the operands, compute, and move any wanted results. None if some move is impossible."""
        router, total = _router(self._case.mesh, hardware), 0
        for name, given in self._even_given.items():
            ends = (given, run[name]) if name in self._inputs else (run[name], given)
            if not reachable(*ends):
                return None
            total += router.route(Cargo(self.types[name]), *ends).nanoseconds
        for node in self._nodes:
            layouts = tuple(run[name] for name in node.inputs + node.outputs)
            total += router.costs.strategy(node.signature, layouts).nanoseconds
        return total

    @functools.cached_property
    def _even_given(self) -> Assignment:
        return self._checked(self.given)

    def _checked(self, layouts: Assignment) -> dict[str, Layout]:
        """Raises unless each layout is even and uses an axis once. Mesh axes of size 1 change nothing, so they go."""
        for name, layout in layouts.items():
            with located(name):
                Layout.parse(layout).check(self.types[name].shape, self._case.mesh)
        return {name: layout.only_on(self._case.mesh.splitting_axes) for name, layout in layouts.items()}

    def _runs(self, known: Assignment, options: Options, done: int = 0) -> Iterator[Assignment]:
        if done == len(self._nodes):
            yield known
            return
        names = self._nodes[done].inputs + self._nodes[done].outputs
        for strategy in options(self._nodes[done], tuple(map(known.get, names))):
            chosen = dict(zip(names, strategy, strict=True))
            if tuple(map(chosen.get, names)) == strategy:  # An op may read one tensor twice.
                yield from self._runs({**known, **chosen}, options, done + 1)
