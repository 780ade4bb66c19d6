"""Splicing finds the seam between a lean strategy and a fast one."""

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
