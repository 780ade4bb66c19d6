"""For each choice, and each pair on an edge: how far above the relaxation's bound any solution with it must be."""

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats
from shardsat.solver.dual.elimination import CONSTANT, Scope, scope_of
from shardsat.solver.dual.kernels import INCOMING, OUTGOING
from shardsat.solver.dual.relaxation import Relaxation
from shardsat.solver.network import NO_NODE


def reduced_costs(relaxation: Relaxation, cutoff: float, deadline: Deadline) -> dict[Scope, Floats]:
    """Read straight after `solve`, and relative to its bound. What exceeds `cutoff` may be given as infinite."""
    excess = _in_core(relaxation, deadline)
    excess[CONSTANT] = np.zeros((1, 1))
    table = relaxation.tables.table
    for node, left, right in reversed(relaxation.elimination.order):
        deadline.check()
        toward_left = table(left, node) + table(node, NO_NODE).T if left != NO_NODE else table(node, NO_NODE).T
        toward_right = table(right, node) if right != NO_NODE else np.zeros_like(toward_left[:1])
        at_left, at_right = np.full(toward_left.shape, np.inf), np.full(toward_right.shape, np.inf)
        outside = excess[left, right]
        for row in np.flatnonzero(outside.min(axis=1) <= cutoff):
            columns = np.flatnonzero(outside[row] <= cutoff)
            inside = toward_left[row] + toward_right[columns]
            inside = _difference(inside, inside.min(axis=1)[:, None]) + outside[row, columns, None]
            at_left[row] = inside.min(axis=0)
            at_right[columns] = np.minimum(at_right[columns], inside)
        for other, found in ((left, at_left), (right, at_right)):
            if other != NO_NODE:
                excess[scope_of(node, other)] = found if other > node else found.T
        excess[node, NO_NODE] = at_left.min(axis=0)[:, None]
    return excess


def _in_core(relaxation: Relaxation, deadline: Deadline) -> dict[Scope, Floats]:
    """After a downward sweep, a solution's cost is the bound plus residuals that are never negative.

    Going back up, each node collects the least residual below it and hands it on in shares, so that none
    is counted twice.
    """
    core, messages = relaxation.elimination.core, relaxation.core.messages
    excess: dict[Scope, Floats] = {}
    shares: dict[int, Floats] = {}
    for position, (node, around) in enumerate(core.items()):
        deadline.check()
        start, size, first_link, _, links_end = relaxation.core.nodes[position]
        own = relaxation.core.own[start : start + size]
        links = relaxation.core.links[first_link:links_end, [INCOMING, OUTGOING]].tolist()
        belief = own + sum(messages[incoming : incoming + len(own)] for incoming, _ in links)
        below = sum(other < node for other in around)
        chains = max(below, len(around) - below)
        collected = (belief - belief.min()) * (1 - below / chains) if below < chains else np.zeros(len(own))
        paths = {}
        for other, (incoming, outgoing) in zip(around[:below], links[:below], strict=True):
            rows = belief / chains - messages[incoming : incoming + len(own)]
            residual = relaxation.tables.table(node, other) + rows[:, None]
            residual = residual - residual.min() - messages[outgoing : outgoing + residual.shape[1]]
            paths[other] = np.maximum(residual, 0) + shares[other]
            collected = collected + paths[other].min(axis=1)
        for other, path in paths.items():
            excess[node, other] = _difference(path, path.min(axis=1)[:, None]) + collected[:, None]
        excess[node, NO_NODE] = collected[:, None]
        shares[node] = collected / max(1, len(around) - below)
    return excess


def _difference(values: Floats, least: Floats) -> Floats:
    """values - least, where a row that is all infinite stays so."""
    return values - np.where(least < np.inf, least, 0)
