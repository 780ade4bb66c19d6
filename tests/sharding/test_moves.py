"""Which moves exist."""

import numpy as np
import pytest

from shardsat import Mesh
from shardsat.base.deadline import Deadline
from shardsat.sharding.moves import Collective, HopGraph, on_a_ring, reachable, reachable_pairs


@pytest.mark.parametrize(("shape", "mesh"), [((), "2x2"), ((4, 6), "2x3"), ((8, 2), "2x2x2")])
def test_the_hops_connect_exactly_the_pairs_that_are_called_reachable(shape, mesh):
    graph = HopGraph(shape, Mesh(mesh), Deadline())
    connected = np.eye(len(graph.layouts), dtype=bool)
    connected[graph.sources, graph.targets] = True
    for _ in range(4):
        connected = connected @ connected
    assert connected.tolist() == [[reachable(source, target) for target in graph.layouts] for source in graph.layouts]
    assert (connected == reachable_pairs(graph.layouts, graph.layouts)).all()


def test_every_collective_is_some_hop():
    assert {kind.collective for kind in HopGraph((4, 4), Mesh("2x2"), Deadline()).kinds} == set(Collective)


def test_an_unknown_collective_has_no_price():
    with pytest.raises(AssertionError):
        on_a_ring("broadcast", 8, 1024)
