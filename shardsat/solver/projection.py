"""A smaller network made by narrowing, fixing and merging nodes, and the way back from its solutions."""

from typing import NamedTuple

import numpy as np

from shardsat.deadline import Deadline
from shardsat.jit import Ints
from shardsat.solver.network import NO_NODE, Network, NetworkBuilder, spans


class Projection(NamedTuple):
    network: Network
    hosts: Ints
    """For each old node, the new one that decides it, or NO_NODE if it is fixed."""
    option_starts: Ints
    options: Ints
    """For each old node, from its start on, its choice under each choice of its host."""

    def lift(self, solution: Ints) -> Ints:
        lifted: Ints = self.options[self.option_starts + np.append(solution, 0)[self.hosts]]
        return lifted

    def nearest(self, solution: Ints) -> Ints:
        """Each new node takes the choice that agrees with `solution` at most of the old nodes which it decides."""
        sizes = self.network.sizes
        hosted = np.flatnonzero(self.hosts != NO_NODE)
        hosts, firsts = self.hosts[hosted], np.cumsum(sizes) - sizes
        agrees = self.options[spans(self.option_starts[hosted], sizes[hosts])] == solution[hosted].repeat(sizes[hosts])
        votes = np.bincount(spans(firsts[hosts], sizes[hosts]), agrees)
        ranked = np.lexsort((-votes, np.arange(len(sizes)).repeat(sizes)))
        choices: Ints = ranked[firsts] - firsts
        return choices


def project(network: Network, options: list[Ints], deadline: Deadline, leaders: Ints | None = None) -> Projection:
    """Node v keeps the choices `options[v]`, and follows `leaders[v]` (itself by default), choice by choice.

    A node left with one choice disappears. Tables that were shared stay shared wherever they are cut alike.
    """
    builder = NetworkBuilder()
    count = len(options)
    leaders = np.arange(count) if leaders is None else leaders
    numbers = [
        builder.add_node(len(kept)) if len(kept) > 1 and leader == node else NO_NODE
        for node, (kept, leader) in enumerate(zip(options, leaders.tolist(), strict=True))
    ]
    hosts = np.array(numbers, dtype=np.int64)[leaders]
    host_of = [*hosts.tolist(), NO_NODE]
    kept_of = [*options, np.zeros(1, dtype=np.int64)]
    cut_of = [kept.tobytes() for kept in kept_of]
    tables: dict[tuple[int, bytes, bytes, bool], int] = {}

    def moved(first: int, second: int, table: int) -> tuple[int, int, int]:
        merged = host_of[first] == host_of[second]
        key = (table, cut_of[first], cut_of[second], merged)
        if key not in tables:
            deadline.check()
            old, rows, columns = network.tables[table], kept_of[first], kept_of[second]
            tables[key] = builder.add_table(old[rows, columns][:, None] if merged else old[rows[:, None], columns])
        return host_of[first], NO_NODE if merged else host_of[second], tables[key]

    for term in network.costs.rows():
        builder.add_cost(*moved(*term))
    for term, start, end in zip(network.usages.rows(), network.starts.tolist(), network.ends.tolist(), strict=True):
        builder.add_usage(*moved(*term), start, end)
    starts = np.cumsum([0, *map(len, options)], dtype=np.int64)[:-1]
    smaller = builder.build(network.horizon, network.limit, network.minimise_peak)
    return Projection(smaller, hosts, starts, np.concatenate(kept_of))
