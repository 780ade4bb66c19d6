"""Bounding each kind of block at some prices, and what joining or cutting two of them adds."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardsat.base.jit import Floats, Ints
from shardsat.relaxation import kernels, resources
from shardsat.relaxation.networks import Border, Network, Networks
from shardsat.relaxation.pricing import Tables
from shardsat.relaxation.usage import LeastCosts

# A price of zero would make nothing of an impossible move.
_LEAST_PRICE = 1e-30
# What is impossible costs this many times what a whole block does.
_IMPOSSIBLE = 100
# The last few are without momentum.
_MOST_SWEEPS, _CALM = 36, 2
# Messages drift the same way for many sweeps. Each carries on by this share of its last change, until that does harm.
_MOMENTUM = 0.9
# A push that loses this share of a block's cost is taken back, since to mend it would take all sweeps.
_SETBACK = 0.05
# A rarer kind may lose this share of what all blocks of the most frequent one may.
_OF_RARER_KINDS = 0.3
_STEERED = [resources.FORWARD, resources.BACKWARD]
_LEAST_TOLL, _HIGHEST_TOLL, _TOLL_PER_LAYER = 0.03, 0.15, 0.003


class Solved(NamedTuple):
    """No solution of the block costs less than `bound`, plus its beliefs in the states at its borders."""

    bound: float
    beliefs: tuple[list[Floats], ...]
    solution: Any
    usage: Any
    """Both are None if the bound was enough."""


class Effort(NamedTuple):
    tolerance: float
    """For each block of the most frequent kind."""
    in_a_row: float
    """How many of them lie between two cuts."""
    enough: float = math.inf
    """Once such a block is seen to cost this much, the work ends, with no good solutions."""
    is_afresh: bool = False
    """Whether to start from no messages. Those for very different prices would mislead."""
    rounds_off: bool = True
    """Whether solutions are wanted."""
    patience: int = 2
    """For how many sweeps the bound must stay level."""


class _Memory:
    """What a kind keeps from one evaluation to the next on one mesh. On another it would mislead."""

    def __init__(self, network: Network) -> None:
        self.messages = np.zeros(network.messages)
        self.prices = np.zeros(resources.COUNT)
        self.solution: Ints | None = None
        self.toll = 0.0
        """What a ring pays for not closing, as a share of its floor. It rises whenever a solution does not close.

        With too little, each layer gains what only the first and the last can. With too much, the ring promises more
        for a state than that is worth, and cuts and ends gain the difference.
        """

    def copy(self) -> "_Memory":
        own = copy.copy(self)
        own.messages = self.messages.copy()
        return own


class BlockSolver:
    def __init__(self, networks: Networks) -> None:
        self.networks = networks
        self._tables: Tables | None = None
        self._memories: list[_Memory] = []
        blocks = networks.skeleton.blocks
        self._pairs = list(dict.fromkeys(itertools.pairwise(blocks)))
        self._pair_at = np.array([self._pairs.index(pair) for pair in itertools.pairwise(blocks)], dtype=np.int64)
        self.counts = counts = Counter(blocks)
        rarer = [(1 + np.sign(counts[after] - counts[before])) / 2 for before, after in self._pairs]
        self._join_shares = np.array([(share, 1 - share) for share in rarer]).reshape(-1, 2)
        """The rarer kind gets what a join adds, so that equal layers keep equal bounds."""

    def solve(self, tables: Tables, prices: Floats, effort: Effort) -> list[Solved]:
        """Frequent kinds go first, and the others adapt to them."""
        solved: dict[int, Solved] = {}
        prices = np.maximum(prices, _LEAST_PRICE)
        if tables is not self._tables:
            self._tables, self._memories = tables, [_Memory(each) for each in self.networks.by_kind]
        memories = list(map(_Memory, self.networks.by_kind)) if effort.is_afresh else self._memories
        most_frequent, tolerance = max(self.counts.values()), effort.tolerance
        for kind, count in self.counts.most_common():
            leeway = max(1, _OF_RARER_KINDS * most_frequent / count)
            effort = effort._replace(tolerance=tolerance * leeway, patience=1 if leeway > 1 else 2)
            network = self.networks.by_kind[kind]
            own = np.zeros(network.nodes[:, kernels.CHOICES].sum())
            kernels.own_costs(network.nodes, network.terms, network.scales, network.states, tables.values, prices, own)
            if effort.rounds_off and any(each.usage is None for each in solved.values()):
                solved[kind] = _unsolved(network, own)
                continue
            most = _IMPOSSIBLE * (1 + _typical(network, own))
            own = np.minimum(own, most)
            for side in () if network.is_ring else (0, 1):
                known = [solved[pair[side]] for pair in self._pairs if pair[1 - side] == kind and pair[side] in solved]
                for border, belief in zip(
                    network.borders[side], known[0].beliefs[1 - side] if known else (), strict=False
                ):
                    start, choices = network.nodes[border.node, :2]
                    own[start : start + choices - 1] += _beyond(border, belief, tables, prices[border.resource])
            solved[kind] = _Block(network, memories[kind], tables, prices, own, most).solve(effort)
            effort = effort._replace(enough=math.inf)
        return [solved[kind] for kind in range(len(solved))]

    def remembered(self) -> list[_Memory]:
        return [each.copy() for each in self._memories]

    def recall(self, memories: list[_Memory]) -> None:
        """Messages for prices that overshot are slow to recover."""
        self._memories = [each.copy() for each in memories]

    def least_costs(self, solved: list[Solved], tables: Tables, prices: Floats) -> LeastCosts:
        """Each block gets its part of each join."""
        joins = np.array([self._join(solved, *pair) for pair in self._pairs])
        parts = joins[:, None] * self._join_shares
        blocks = np.array([each.bound for each in solved])[self.networks.skeleton.blocks]
        blocks[:-1] += parts[self._pair_at, 0]
        blocks[1:] += parts[self._pair_at, 1]

        def cut(kind: int, side: int) -> float:
            sides = zip(self.networks.by_kind[kind].borders[side], solved[kind].beliefs[side], strict=True)
            return sum(
                (belief[:-1] + prices[each.resource] * tables.sending(each.table, each.leaves)).min()
                for each, belief in sides
            )

        if not tables.has_cuts:
            return LeastCosts(prices, blocks)
        starts, ends = (
            np.array([cut(pair[1 - side], side) for pair in self._pairs]) - parts[:, 1 - side] for side in (0, 1)
        )
        starts, ends = starts[self._pair_at], ends[self._pair_at]
        # The first and the last block each have one border, so they alone bear it if a cut there adds less than others.
        starting, ending = starts[:-1].min(initial=starts[0]), ends[1:].min(initial=ends[-1])
        blocks[0] += min(0, ends[0] - ending)
        blocks[-1] += min(0, starts[-1] - starting)
        return LeastCosts(prices, blocks, (starting, ending))

    def _join(self, solved: list[Solved], before: int, after: int) -> float:
        leaving, entering = solved[before].beliefs[1], solved[after].beliefs[0]
        if before == after and not self.networks.by_kind[before].is_ring:
            return float(sum(each[:-1].min() for each in leaving + entering))
        return float(sum((one + other)[:-1].min() for one, other in zip(leaving, entering, strict=True)))


class _Block(NamedTuple):
    network: Network
    memory: _Memory
    tables: Tables
    prices: Floats
    own: Floats
    most: float

    @property
    def _shared(self) -> tuple[Ints, Ints, Ints, Floats]:
        return self.network.nodes, self.network.links, self.network.states, self.tables.pool

    def solve(self, effort: Effort) -> Solved:
        network, memory, messages = self.network, self.memory, self.memory.messages
        if not len(network.nodes):
            return Solved(0.0, ([], []), np.zeros(0, dtype=np.int64), np.zeros(resources.COUNT))
        # Messages that are too large for the new prices take far longer to mend than those that are too small.
        messages *= min(1, *(self.prices[_STEERED] / memory.prices[_STEERED].clip(_LEAST_PRICE)))
        np.minimum(messages, self.most, out=messages)
        memory.prices = self.prices
        floor = max(1.0, np.minimum.reduceat(self.own, network.nodes[:, kernels.OWN]).sum())
        for border in network.borders[0] if network.is_ring else ():
            at_a_cut = min(memory.toll, _TOLL_PER_LAYER * max(0, effort.in_a_row - 1))
            self.tables.open_ring(
                border.table,
                border.resource,
                *(each * floor / self.prices[border.resource] for each in (_LEAST_TOLL + memory.toll, at_a_cut)),
            )
        bound, level = self._pass_messages(effort, floor)
        solution, usage = None, None
        if level < effort.enough and effort.rounds_off:
            solution = memory.solution = self._rounded(level + effort.tolerance)
            usage = self._usage(solution)
            memory.toll = min(_HIGHEST_TOLL, memory.toll + self._saved_by_opening(solution) / floor)
        beliefs = tuple([messages[border.incoming].sum(axis=0) for border in side] for side in network.borders)
        # Any constant may pass between a belief and the bound. A ring's bound becomes what each further block adds.
        for side, own_beliefs in enumerate(beliefs):
            for at, (border, belief) in enumerate(zip(network.borders[side], own_beliefs, strict=True)):
                start, choices = network.nodes[border.node, :2]
                beyond = beliefs[1 - side][at] if network.is_ring else self.own[start : start + choices]
                bound += (constant := belief[(belief + beyond)[:-1].argmin()])
                belief -= constant
        return Solved(bound, beliefs, solution, usage)

    def _pass_messages(self, effort: Effort, floor: float) -> tuple[float, float]:
        """The bounds without the borders and with them."""
        messages, levels = self.memory.messages, [-math.inf] * 2
        before, was_pushed = messages.copy(), False
        for left in reversed(range(_MOST_SWEEPS)):
            bound, level = kernels.pass_messages(
                *self._shared, self.prices, self.own, messages, self.network.inner, self.most
            )
            if was_pushed and level < levels[-1] - _SETBACK * floor:
                messages[:], was_pushed = before, False
                continue
            is_level = (
                max(level, *levels[-effort.patience :]) - min(level, *levels[-effort.patience :]) <= effort.tolerance
            )
            if level >= effort.enough or is_level or not left:
                break
            change, before = messages - before, messages.copy()
            if was_pushed := level > levels[-1] + effort.tolerance / 2 > -math.inf and left > _CALM:
                messages += _MOMENTUM * change
            elif level < floor and len(levels) == 2:  # The old messages are worse than none.
                messages[:] = 0
            levels.append(level)
        return bound, level

    def _saved_by_opening(self, solution: Ints) -> float:
        saved = 0.0
        for before, after in zip(*self.network.borders, strict=True) if self.network.is_ring else ():
            at = (int(before.leaves), solution[after.node], solution[before.node])
            moving, passing = (
                self.tables.moves(before.table._replace(closes=each))[at] for each in (None, before.resource)
            )
            saved = max(saved, (moving - passing) * self.prices[before.resource] if moving > passing else 0)
        return saved

    def _usage(self, solution: Ints) -> Floats:
        usage = np.zeros(resources.COUNT)
        kernels.add_usage(*self._shared, self.network.terms, self.network.scales, self.tables.values, solution, usage)
        return usage

    def _rounded(self, enough: float) -> Ints:
        """From the messages in two orders, and from the latest solution. Each is improved until it costs `enough`."""
        given, found = (*self._shared, self.prices, self.own, self.memory.messages), []

        def starts() -> Iterator[Ints]:
            for order in self.network.orders:
                kernels.decode(*given, order, self.most, solution := np.zeros(len(order), dtype=np.int64))
                yield solution
            if self.memory.solution is not None:
                yield self.memory.solution.copy()

        for solution in starts():
            for forest in self.network.forests():
                if self._usage(solution) @ self.prices <= enough:
                    return solution
                kernels.improve(*given, forest, self.most, solution)
            found.append(solution)
        return min(found, key=lambda each: self._usage(each) @ self.prices)


def _beyond(border: Border, belief: Floats, tables: Tables, send_price: float) -> Floats:
    """What each state costs on the other side of a border, which may be joined or cut."""
    joined: Floats = belief[:-1] - belief[:-1].min()
    if not tables.has_cuts:
        return joined
    cut = send_price * tables.sending(border.table, border.leaves)
    least: Floats = np.minimum(joined, cut - cut.min())
    return least


def _unsolved(network: Network, own: Floats) -> Solved:
    """Each node takes its cheapest choice, and no move costs anything."""
    least = np.minimum.reduceat(own, network.nodes[:, kernels.OWN]) if len(own) else own
    beliefs = tuple([np.zeros(border.incoming.shape[1]) for border in side] for side in network.borders)
    return Solved(float(least[: network.inner].sum()), beliefs, None, None)


def _typical(network: Network, own: Floats) -> float:
    """What the block costs with nothing split."""
    return float(own[network.nodes[:, kernels.OWN]].sum())
