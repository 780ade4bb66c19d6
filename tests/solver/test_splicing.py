"""Splicing finds the seams between strategies that the master LP can only mix as wholes."""

import itertools

import numpy as np
import pytest

from shardsat.base.deadline import Deadline
from shardsat.solver.network import NO_NODE, NetworkBuilder
from shardsat.solver.search import search
from shardsat.solver.settings import Settings

LAYERS, FAST, LEAN, SEAM = 60, 100, 150, 40


def chain(limit):
    """Each layer is fast and holds 10, or lean and holds nothing. Neighbours that differ pay for the seam."""
    builder = NetworkBuilder()
    nodes = [builder.add_node(2) for _ in range(LAYERS)]
    for node in nodes:
        builder.add_cost(node, NO_NODE, builder.add_table(np.array([[FAST], [LEAN]])))
        builder.add_usage(node, NO_NODE, builder.add_table(np.array([[10], [0]])), 0, 1)
    for earlier, later in itertools.pairwise(nodes):
        builder.add_cost(earlier, later, builder.add_table(np.array([[0, SEAM], [SEAM, 0]])))
    return builder.build(1, limit)


@pytest.mark.parametrize("fast_layers", [15, 30, 45])
def test_only_splicing_finds_the_plan_with_one_seam(fast_layers):
    spliced, level = (
        search(chain(10 * fast_layers), Settings(rounds=0, without=frozenset(without)), Deadline())
        for without in ([], ["splicing"])
    )
    assert level.objective == LAYERS * LEAN
    assert spliced.objective == fast_layers * FAST + (LAYERS - fast_layers) * LEAN + SEAM
    assert np.count_nonzero(np.diff(spliced.solution)) == 1


def test_three_strategies_are_spliced_to_level_a_maximum():
    """Each loads one of three points, so the best plan gives each a third of the layers."""
    builder, load = NetworkBuilder(), 100
    nodes = [builder.add_node(3) for _ in range(LAYERS)]
    for node, point in itertools.product(nodes, range(3)):
        table = builder.add_table(load * np.eye(3, 1, -point, dtype=np.int64))
        builder.add_usage(node, NO_NODE, table, 1 + point, 2 + point)
    for earlier, later in itertools.pairwise(nodes):
        builder.add_cost(earlier, later, builder.add_table(SEAM * (1 - np.eye(3, dtype=np.int64))))
    outcome = search(builder.build(1, None, (range(1, 4),)), Settings(rounds=0), Deadline())
    assert outcome.objective == LAYERS // 3 * load + 2 * SEAM
