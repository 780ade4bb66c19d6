"""A contest file, checked, as a network."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.deadline import Deadline
from shardsat.base.errors import InputError, Notice, located, suggest, whole_number
from shardsat.base.files import FilePath
from shardsat.base.jit import Flags, Ints
from shardsat.solver.iopddl.scanner import Scanner
from shardsat.solver.network import FORBIDDEN, NO_NODE, Network, Terms, distinct_rows

_FORM = "See docs/formats.md for the form."


class Joint(NamedTuple):
    """An edge of three or more nodes gets a node of its own, whose choices are those of all its nodes but the last.

    For each of them that it misstates, it pays all that the edge could gain, so the least cost is unchanged.
    """

    node: int
    members: list[int]


class ContestProblem(NamedTuple):
    network: Network
    joints: list[Joint]
    """Their nodes come after the file's own."""

    def truthful(self, solution: Ints) -> Ints:
        """With each joint as its members are."""
        found = solution.copy()
        for node, members in self.joints:
            found[node] = np.ravel_multi_index(tuple(solution[members]), tuple(self.network.sizes[members]))
        return found


def read_problem(path: FilePath, deadline: Deadline) -> ContestProblem:
    """Its costs are the file's own, of any size and sign: `weighing` makes them fit for the search."""
    with located(str(path)):
        scanner = Scanner()
        return _Reader(scanner).problem(scanner.scan(path, deadline))


class _Reader:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._tables: list[Ints] = []
        self._joints: list[Joint] = []

    def problem(self, outline: Any) -> ContestProblem:
        self._numbers, self._starts = (np.asarray(each) for each in (self._scanner.numbers, self._scanner.starts))
        top = _record(outline, "the file", ("problem",))
        problem = _record(top["problem"], "problem", ("nodes", "edges"), ("name", "usage_limit"))
        limit = problem.get("usage_limit")
        memory = ("usages", "intervals")
        nodes = _record(problem["nodes"], "nodes", ("costs",) if limit is None else ("costs", *memory), memory)
        own_costs = self._lists(nodes["costs"], "nodes.costs")
        self._sizes = sizes = self._lengths(own_costs)
        if (node := _first(sizes == 0)) is not None:
            raise InputError(f"nodes.costs[{node}] is empty. Give each node at least one strategy.")
        everyone, nobody = np.arange(len(sizes)), np.full(len(sizes), NO_NODE)
        parts = (self._terms(everyone, nobody, own_costs), *self._edges(problem["edges"]))
        costs = Terms(*(np.concatenate(pair) for pair in zip(*parts, strict=True)))

        usages, intervals = np.zeros(0, dtype=np.int64), np.zeros((0, 2), dtype=np.int64)
        if "usages" in nodes:
            usages = self._usages(nodes["usages"])
        if "intervals" in nodes:
            lists = self._lists(nodes["intervals"], "nodes.intervals", ("nodes.costs", len(sizes)))
            self._expect_lengths(lists, np.full(len(sizes), 2), "nodes.intervals", "a start and an end")
            intervals = self._numbers[self._starts[lists, None] + [0, 1]]
        if limit is None:
            intervals = intervals[:0]
        else:
            limit = whole_number(limit, "usage_limit", least=0, most=2**64)
        live = np.flatnonzero(intervals[:, 0] < intervals[:, 1])
        times, points = np.unique(intervals[live].ravel(), return_inverse=True)
        first_usage_table = len(self._tables)
        held = self._terms(live, nobody[live], usages[live])
        limit = self._counted_limit(limit, held, first_usage_table)
        sizes = np.append(sizes, [sizes[each.members].prod() for each in self._joints]).astype(np.int64)
        network = Network(sizes, self._tables, costs, held, points[::2], points[1::2], max(1, len(times)), limit)
        return ContestProblem(network, self._joints)

    def _edges(self, value: Any) -> list[Terms]:
        edges, count = _record(value, "edges", ("nodes", "costs")), len(self._sizes)
        ends = self._lists(edges["nodes"], "edges.nodes")
        tables = self._lists(edges["costs"], "edges.costs", ("edges.nodes", len(ends)))
        arity = self._lengths(ends)
        if (edge := _first(arity < 1)) is not None:
            raise InputError(f"edges.nodes[{edge}] lists no nodes. Give it one or more.")
        named = self._numbers[spans(self._starts[ends], arity)]
        if (at := _first((named < 0) | (named >= count))) is not None:
            edge = int(np.searchsorted(np.cumsum(arity), at, side="right"))
            raise InputError(
                f"edges.nodes[{edge}] names node {named[at]}, but there are {count} nodes. Count them from 0."
            )
        first = self._numbers[self._starts[ends]]
        second = np.where(arity == 2, self._numbers[self._starts[ends + 1] - 1], NO_NODE)
        cells, is_wide = self._sizes[first] * np.append(self._sizes, 1)[second], arity > 2
        wide = np.flatnonzero(is_wide).tolist()
        members = {edge: self._numbers[self._starts[ends[edge]] :][: arity[edge]] for edge in wide}
        for edge, own in members.items():
            cells[edge] = min(math.prod(self._sizes[own].tolist()), FORBIDDEN)
        self._expect_lengths(tables, cells, "edges.costs", "one for each combination of its nodes' strategies")
        narrow = self._terms(first[~is_wide], second[~is_wide], tables[~is_wide])
        return [narrow, *(self._joined(edge, own.tolist(), tables[edge]) for edge, own in members.items())]

    def _joined(self, edge: int, nodes: list[int], costs: int) -> Terms:
        table = self._numbers[self._starts[costs] : self._starts[costs + 1]].reshape(-1, self._sizes[nodes[-1]])
        if (penalty := int(table.max()) - int(table.min())) >= 2**63:
            raise InputError(f"edges.costs[{edge}] spans more than 2^63. Give the costs in a larger unit.")
        members = [node for node in nodes[:-1] if self._sizes[node] > 1] or nodes[:1]
        stated, first_table = np.unravel_index(np.arange(len(table)), tuple(self._sizes[members])), len(self._tables)
        for node, own in zip(members, stated, strict=True):
            self._tables.append(penalty * np.not_equal.outer(own, np.arange(self._sizes[node])))
        self._tables.append(table)
        self._joints.append(joint := Joint(len(self._sizes) + len(self._joints), members))
        others = np.array([*members, nodes[-1]])
        return Terms(np.full(len(others), joint.node), others, first_table + np.arange(len(others)))

    def _usages(self, value: Any) -> Ints:
        lists = self._lists(value, "nodes.usages", ("nodes.costs", len(self._sizes)))
        self._expect_lengths(lists, self._sizes, "nodes.usages", "one for each of the node's costs")
        usages = self._numbers[spans(self._starts[lists], self._sizes)]
        if (at := _first(usages < 0)) is not None:
            node = np.searchsorted(np.cumsum(self._sizes), at, side="right")
            raise InputError(f"nodes.usages[{node}] holds {usages[at]}. A usage is 0 or more.")
        return lists

    def _counted_limit(self, limit: int | None, held: Terms, first_table: int) -> int | None:
        """A usage over the limit is cut down to just over it, so that sums stay within 64 bits."""
        if limit is None:
            return None
        for number in range(first_table, len(self._tables)):
            self._tables[number] = np.minimum(self._tables[number], min(limit + 1, FORBIDDEN))
        largest = [int(table.max()) for table in self._tables[first_table:]]
        total = sum(largest[table - first_table] for table in held.table.tolist())
        if total >= FORBIDDEN:
            raise InputError(
                f"the nodes' largest usages add up to {total:.3g} or more, and the solver counts to {FORBIDDEN:.0e}. "
                "Give the usages and the limit in a larger unit."
            )
        return min(limit, total)

    def _terms(self, first: Ints, second: Ints, lists: Ints) -> Terms:
        """Tables are views of the scanner's numbers, one for each distinct list and shape."""
        looped, flipped = first == second, first < second
        examples, kinds = distinct_rows(lists, self._sizes[first], looped + 2 * flipped)
        numbers = kinds + len(self._tables)
        for term in examples.tolist():
            start, end = self._starts[lists[term] : lists[term] + 2]
            table = self._numbers[start:end].reshape(self._sizes[first[term]], -1)
            self._tables.append(table.diagonal()[:, None] if looped[term] else table.T if flipped[term] else table)
        return Terms(np.maximum(first, second), np.where(looped, NO_NODE, np.minimum(first, second)), numbers)

    def _lists(self, value: Any, place: str, as_many_as: tuple[str, int] | None = None) -> Ints:
        """The number of each list in a list of lists."""
        runs, faults = self._scanner.runs, self._scanner.faults
        match value:
            case [[int(run)]]:
                lists = np.asarray(runs[run])
            case [int(run)] if len(runs[run]) == 1 and runs[run][0] not in faults and not self._lengths(runs[run][0]):
                lists = np.zeros(0, dtype=np.int64)
            case _:
                raise InputError(f"{place} must be a list of lists of whole numbers. {_FORM}")
        if (index := _first(np.isin(lists, list(faults)))) is not None:
            raise InputError(f"{place}[{index}]: {faults[lists[index]]}")
        if as_many_as and len(lists) != as_many_as[1]:
            raise InputError(
                f"{place} has {len(lists)} lists, but {as_many_as[0]} has {as_many_as[1]}. Give as many of each."
            )
        return lists

    def _lengths(self, lists: Ints | int) -> Ints:
        lengths: Ints = self._starts[lists + 1] - self._starts[lists]
        return lengths

    def _expect_lengths(self, lists: Ints, wanted: Ints, place: str, rule: str) -> None:
        lengths = self._lengths(lists)
        if (index := _first(lengths != wanted)) is not None:
            raise InputError(f"{place}[{index}] has {lengths[index]} entries. It needs {wanted[index]}: {rule}.")


def _record(value: Any, place: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be an object with {' and '.join(map(repr, required))}. {_FORM}")
    for key in required:
        if key not in value:
            raise InputError(f"{place} has no {key!r}. {_FORM}")
    for key in value:
        if key not in required + optional:
            hint = suggest(key, dict.fromkeys(required + optional))
            warnings.warn(f"{place} has an unknown key {key!r}, which is ignored. {hint}", Notice, stacklevel=2)
    return value


def _first(flags: Flags) -> int | None:
    return int(flags.argmax()) if flags.any() else None
