"""A step as blocks that can be bounded one by one, whatever the mesh. Equal blocks are one kind."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from shardsat.cost.model import Packing
from shardsat.relaxation import resources
from shardsat.relaxation.parts import BlockParts, starts_of
from shardsat.relaxation.scaling import FIRST_QUEUE, Scaling
from shardsat.relaxation.states import Classes, Splittable, classes_of
from shardsat.rules.ops import OPS
from shardsat.rules.ops.definition import Signature, Trait
from shardsat.sharding.tensor import TensorType
from shardsat.space.memory import ALWAYS, Holding
from shardsat.space.problem import Problem
from shardsat.step.shortening import Shortened


class Form(NamedTuple):
    """All that matters of a tensor."""

    tensor: TensorType
    classes: Classes
    is_weight: bool
    """Or a weight's gradient, or its change."""
    growth: int
    packing: Packing
    exposed: float
    """The share of its moves' time that counts."""


class Op(NamedTuple):
    signature: Signature
    forms: tuple[Form, ...]
    carried: tuple[bool, ...]
    is_optional: bool
    traits: Trait
    groups: frozenset[str]
    """The factors that count the groups of the experts' queues. Those are made to divide."""

    @property
    def chooses(self) -> bool:
        return bool(self.traits & Trait.CHOOSES)


class Vertex(NamedTuple):
    """An op, a free port, or a border: where a tensor passes to a neighbouring block."""

    op: Op | None
    form: Form | None
    resource: int | None = None
    """What the op's time counts as. With none it is free."""


class End(NamedTuple):
    vertex: int
    port: int = 0


class Edge(NamedTuple):
    """A move; or, with `item_bytes`, memory that the target needs if it lies otherwise than the source."""

    source: End
    target: End
    form: Form
    resource: int
    item_bytes: int = 0


class Kind(NamedTuple):
    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]
    held: tuple[tuple[End, Form, float, int], ...]
    """Memory, and the time that offloading takes. Each has its amount for an element, and its resource."""
    borders: tuple[tuple[tuple[int, bool], ...], ...]
    """With the block before and with the one after: each vertex, and whether its tensor leaves there."""
    even: tuple[tuple[Op, int], ...] = ()
    """Ops with no vertex, which take the time of an even split. Each comes with its resource."""
    launches: tuple[int, ...] = ()
    """By pass, of the ops that must run."""


class Skeleton(NamedTuple):
    kinds: list[Kind]
    blocks: list[int]
    """The kind of each block of the whole model."""
    weight_moves: int
    """How many the whole model has."""
    splittable: Splittable
    scaling: Scaling
    launch_time: int
    exposed_sends: float
    """The least share of a send's time that counts."""
    on_host: int
    """The bytes of the weights, gradients and state that the hosts hold together."""


def skeleton_of(problem: Problem, short: Shortened, splittable: Splittable, scaling: Scaling) -> Skeleton:
    """`problem` is that of the shortened model, on one rank."""
    numbers: dict[Kind, int] = {}
    splitter, program = _Splitter(problem, splittable, scaling), problem.schedule.program
    kinds, on_host = [numbers.setdefault(each, len(numbers)) for each in splitter.kinds()], splitter.on_host()
    stand_ins = short.stand_ins(program, starts_of(program))
    blocks = [kinds[block] for block in stand_ins]
    moves = [sum(edge.form.is_weight for edge in kind.edges) for kind in numbers]
    weight_moves = sum(map(moves.__getitem__, blocks))
    return Skeleton(
        list(numbers),
        blocks,
        weight_moves,
        splittable,
        scaling,
        problem.streams.launch_time,
        1 - program.software.hidden_sends,
        sum(on_host[block] for block in stand_ins),
    )


def _travel(problem: Problem, name: str, is_weight: bool) -> tuple[Packing, float]:
    if is_weight:
        return Packing(problem.costs.has_buckets), 1
    return problem.cargo(name).packing, 1 - problem.hidden_share(name)


class _Draft:
    def __init__(self) -> None:
        self.vertices: list[Vertex] = []
        self.edges: list[Edge] = []
        self.held: list[tuple[End, Form, float, int]] = []
        self.borders: tuple[list[tuple[int, bool]], ...] = ([], [])

    def add(self, vertex: Vertex) -> int:
        self.vertices.append(vertex)
        return len(self.vertices) - 1

    def finished(self) -> Kind:
        """A free port that holds no memory and only passes a tensor on gains nothing over the direct move."""
        needed = {end.vertex for end, *_ in self.held} | {vertex for side in self.borders for vertex, _ in side}
        around: dict[int, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            around[edge.source.vertex].append(edge)
            around[edge.target.vertex].append(edge)
        gone = set()
        for at, vertex in enumerate(self.vertices):
            own = around[at]
            entering, leaving = ([edge for edge in own if edge[side].vertex == at] for side in (1, 0))  # type: ignore[union-attr]
            is_chain = len(entering) == len(leaving) == 1 and entering[0][2:] == leaving[0][2:]
            if vertex.op or at in needed or any(edge.item_bytes for edge in own) or not (is_chain or len(own) < 2):
                continue
            gone.add(at)
            for edge in own:
                other = edge.source if edge.target.vertex == at else edge.target
                around[other.vertex].remove(edge)
                if is_chain:
                    around[other.vertex].append(entering[0]._replace(target=leaving[0].target))
        number = {old: new for new, old in enumerate(at for at in range(len(self.vertices)) if at not in gone)}

        def moved(end: End) -> End:
            return End(number[end.vertex], end.port)

        edges = [edge for at in number for edge in around[at] if edge.source.vertex == at]
        return Kind(
            tuple(self.vertices[at] for at in number),
            tuple(edge._replace(source=moved(edge.source), target=moved(edge.target)) for edge in edges),
            tuple((moved(end), *rest) for end, *rest in self.held),  # type: ignore[misc]
            tuple(tuple((number[vertex], leaves) for vertex, leaves in side) for side in self.borders),
            launches=tuple(
                sum(
                    op.signature.launches
                    for op, _, resource in self.vertices
                    if op and not op.is_optional and resource is not None and resources.host_of(resource) == host
                )
                for host in resources.HOSTS
            ),
        )


class _Splitter:
    def __init__(self, problem: Problem, splittable: Splittable, scaling: Scaling) -> None:
        self._problem = problem
        self._schedule = schedule = problem.schedule
        program = schedule.program
        self._parts = parts = BlockParts(problem)
        self._starts, self._blocks, self._free, self._loose = parts.starts, parts.of_ports, parts.free, parts.loose
        classes, weights = (
            classes_of(program, splittable, lambda shape: scaling.growth(shape) >= FIRST_QUEUE),
            program.stored(),
        )
        self._forms = {
            name: Form(
                tensor,
                classes[name],
                name in weights,
                scaling.growth(tensor.shape),
                *_travel(problem, name, name in weights),
            )
            for name, tensor in program.types.items()
        }
        self._drafts = [_Draft() for _ in self._starts]
        self._ends: dict[int, End] = {}

    def kinds(self) -> list[Kind]:
        self._add_vertices()
        self._add_moves()
        self._add_memory()
        self._add_host_work()
        return [draft.finished() for draft in self._drafts]

    def on_host(self) -> Counter[int]:
        """By block."""
        found = Counter[int]()
        for term in self._problem.placed.on_host:
            if term.category != "activations":
                found[self._blocks[term.port]] += term.size(self._problem.type_at(term.port).elements)
        return found

    def _add_vertices(self) -> None:
        schedule, program = self._schedule, self._schedule.program
        steps = [
            (step.origin, slot.ports[0], at)
            for at, (step, slot) in enumerate(zip(program.steps, schedule.slots, strict=True))
        ]
        ports = [(schedule.ports[port].origin, port, -1) for port in schedule.stages.values()]
        for _, port, at in sorted(steps + ports):
            draft = self._drafts[self._blocks[port]]
            if at < 0:
                self._ends[port] = End(draft.add(Vertex(None, self._forms[schedule.ports[port].tensor])))
            elif not self._is_needless(at):
                vertex = draft.add(self._op_vertex(at))
                self._ends.update((own, End(vertex, place)) for place, own in enumerate(schedule.slots[at].ports))

    def _is_needless(self, index: int) -> bool:
        node = self._schedule.program.steps[index].node
        return node.outputs[0] in self._free or (node.signature.is_view and node.inputs[0] in self._loose)

    def _op_vertex(self, index: int) -> Vertex:
        problem, program = self._problem, self._schedule.program
        node, phase, _ = program.steps[index]
        forms = tuple(self._forms[name] for name in node.inputs + node.outputs)
        arriving = problem.arriving(node)
        carried = tuple(all(arriving[at] for at in group) for group in node.signature.rule.linear)
        rule, routes = node.signature.rule, node.has(Trait.ROUTES) or node.op == "longest_queue"
        terms = zip(rule.operands + rule.results, forms, strict=True)
        groups = frozenset(
            name for term, form in terms if routes or form.growth >= FIRST_QUEUE for dim in term[:2] for name in dim
        )
        op = Op(node.signature, forms, carried, node.outputs[0] in program.optional, OPS[node.op].traits, groups)
        return Vertex(op, None, resources.of_op(phase, node.outputs[0] in program.deferred))

    def _add_moves(self) -> None:
        schedule = self._schedule
        moves = [
            move
            for move in schedule.moves
            if schedule.ports[move.source].tensor not in self._loose and {move.source, move.target} <= self._ends.keys()
        ]
        abroad: dict[int, set[int]] = defaultdict(set)
        for source, target, _, _ in moves:
            abroad[source] |= {self._blocks[target]} - {self._blocks[source]}
        copies = {
            (port, block): self._copy(port, block, is_joined=len(blocks) == 1)
            for port, blocks in sorted(abroad.items())
            for block in sorted(blocks)
        }
        for source, target, phase, _ in moves:
            (name, role, _), block = schedule.ports[target], self._blocks[target]
            form, start = self._forms[name], copies.get((source, block)) or self._ends[source]
            resource = resources.of_move(form.is_weight, phase, role, schedule.deferred_ports[target])
            self._drafts[block].edges.append(Edge(start, self._ends[target], form, resource))

    def _copy(self, port: int, block: int, is_joined: bool) -> End:
        """A port as another block sees it. That block is free to choose its state, unless both get a border."""
        own, form = self._blocks[port], self._forms[self._schedule.ports[port].tensor]
        copy = self._drafts[block].add(Vertex(None, form))
        if is_joined and abs(block - own) == 1 and not form.is_weight and not self._problem.may_lack(port):
            border = self._drafts[own].add(Vertex(None, form))
            self._drafts[own].edges.append(Edge(self._ends[port], End(border), form, resources.MOVES[block < own]))
            self._drafts[own].borders[block > own].append((border, True))
            self._drafts[block].borders[own > block].append((copy, False))
        return End(copy)

    def _add_memory(self) -> None:
        """At one point: where the last block holds most, while all others hold what they saved."""
        schedule, last = self._schedule, len(self._starts) - 1
        holdings = [
            each
            for each in self._problem.placed.on_device
            if each.port in self._ends and schedule.ports[each.port].tensor not in self._loose
        ]
        point = self._fullest_point([each for each in holdings if self._blocks[each.port] == last])
        for port in filter(self._ends.__contains__, self._parts.pending(schedule)):
            form = self._forms[schedule.names[port]]
            self._drafts[self._blocks[port]].held.append(
                (self._ends[port], form, form.tensor.item_bytes, resources.PENDING)
            )
        for holding in holdings:
            (port, twin, start, end, _, item_bytes, per), is_resident = holding, holding.is_resident
            block, form = self._blocks[port], self._forms[schedule.ports[port].tensor]
            is_saved = start <= schedule.seed_point < end and schedule.program.trained
            if not start <= point < end or not (is_resident or is_saved or block == last):
                continue
            resource = resources.RESIDENT if is_resident or block == last else resources.STASH
            if twin == ALWAYS:
                self._drafts[block].held.append((self._ends[port], form, item_bytes / per, resource))
            elif self._blocks[twin] == block and twin in self._ends:
                self._drafts[block].edges.append(Edge(self._ends[twin], self._ends[port], form, resource, item_bytes))

    def _add_host_work(self) -> None:
        for work in self._parts.host_work:
            if end := self._ends.get(work.port):
                form, resource = self._forms[self._schedule.names[work.port]], resources.of_host_work(work)
                self._drafts[self._blocks[work.port]].held.append((end, form, work.nanoseconds, resource))

    def _fullest_point(self, holdings: list[Holding]) -> int:
        schedule, last = self._schedule, len(self._starts) - 1
        changes = [0] * (schedule.horizon + 1)
        for port, twin, start, end, _, item_bytes, _ in holdings:
            form = self._forms[schedule.ports[port].tensor]
            size = form.tensor.elements * item_bytes * (twin == ALWAYS and not form.is_weight)
            changes[start] += size
            changes[end] -= size
        live = list(itertools.accumulate(changes))
        own = (
            slot.point
            for step, slot in zip(schedule.program.steps, schedule.slots, strict=True)
            if step.phase != "update" and step.origin >= self._starts[last]
        )
        last_alike = self._parts.before_deferring(schedule)
        return max((each for each in own if each <= last_alike), key=live.__getitem__, default=0)
