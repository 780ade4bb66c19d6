"""A smaller network made by narrowing, fixing and merging nodes, and the way back from its solutions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardsat.base.arrays import spans
from shardsat.base.deadline import Deadline
from shardsat.base.jit import Ints
from shardsat.solver.network import NO_NODE, Network, NetworkBuilder, Terms, distinct_rows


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
    everyone, lengths = np.arange(len(options)), np.array([len(kept) for kept in options], dtype=np.int64)
    leaders = everyone if leaders is None else leaders
    stays = (lengths > 1) & (leaders == everyone)
    hosts = np.where(stays, np.cumsum(stays) - 1, NO_NODE)[leaders]
    host_of, kept_of = np.append(hosts, NO_NODE), [*options, np.zeros(1, dtype=np.int64)]
    cuts: dict[bytes, int] = {}
    cut_of = np.array([cuts.setdefault(kept.tobytes(), len(cuts)) for kept in kept_of], dtype=np.int64)

    def moved(terms: Terms) -> Terms:
        merged = host_of[terms.first] == host_of[terms.second]
        examples, kinds = distinct_rows(terms.table, cut_of[terms.first], cut_of[terms.second], merged.astype(np.int64))
        tables = []
        for (first, second, table), diagonal in zip(terms.only(examples).rows(), merged[examples], strict=True):
            deadline.check()
            old, rows, columns = network.tables[table], kept_of[first], kept_of[second]
            if diagonal:
                tables.append(builder.add_table(old[rows, columns][:, None]))
            else:
                tables.append(builder.add_table(old.take(rows, axis=0).take(columns, axis=1)))
        seconds = np.where(merged, NO_NODE, host_of[terms.second])
        return Terms(host_of[terms.first], seconds, np.array(tables, dtype=np.int64)[kinds])

    loose = replace(network, sizes=lengths[stays], costs=moved(network.costs), usages=moved(network.usages))
    return Projection(builder.tidied(loose), hosts, np.cumsum(lengths) - lengths, np.concatenate(kept_of))
