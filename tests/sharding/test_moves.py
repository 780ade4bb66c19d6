"""Which moves exist."""

import numpy as np
import pytest

from shardsat import Mesh
from shardsat.sharding.hops import HopGraph, LayoutList
from shardsat.sharding.moves import Collective, on_a_ring, reachable, reachable_pairs
from tests.oracles import costs


@pytest.mark.parametrize(("shape", "mesh"), [((), "2x2"), ((4, 6), "2x3"), ((8, 2), "2x2x2")])
def test_the_hops_connect_exactly_the_pairs_that_are_called_reachable(shape, mesh):
    graph = HopGraph(listed := LayoutList(shape, Mesh(mesh)))
    connected = np.eye(len(listed.layouts), dtype=bool)
    connected[graph.sources, graph.targets] = True
    for _ in range(4):
        connected = connected @ connected
    assert connected.tolist() == [[reachable(source, target) for target in listed.layouts] for source in listed.layouts]
    assert (connected == reachable_pairs(listed.layouts, listed.layouts)).all()


@pytest.mark.parametrize("merges_axes", [False, True])
@pytest.mark.parametrize(("shape", "mesh"), [((12, 2), "2x3x2"), ((4, 1, 8), "2x4x2"), ((16,), "2x2x1x2x2")])
def test_the_hops_are_those_of_the_oracle(shape, mesh, merges_axes):
    listed = LayoutList(shape, mesh := Mesh(mesh))
    graph, layouts = HopGraph(listed, merges_axes), costs.layouts(shape, mesh)
    assert sorted(listed.layouts) == layouts
    found = {
        (listed.layout(source), listed.layout(target)): (graph.kinds[kind].collective, set(graph.axes_of(hop)))
        for hop, (source, target, kind) in enumerate(zip(graph.sources, graph.targets, graph.kind_of, strict=True))
    }
    hops = {(a, b): costs.single_hop(a, b, mesh, merges_axes) for a in layouts for b in layouts if a != b}
    assert found == {ends: (Collective(hop[0]), set(hop[1])) for ends, hop in hops.items() if hop}


def test_every_collective_is_some_hop():
    assert {kind.collective for kind in HopGraph(LayoutList((4, 4), Mesh("2x2"))).kinds} == set(Collective)


def test_an_unknown_collective_has_no_price():
    with pytest.raises(AssertionError):
        on_a_ring("broadcast", 8, 1024)
