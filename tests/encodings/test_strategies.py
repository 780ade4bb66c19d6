"""Both encodings and the price take an op's variants, times and scratch memory from the cost model alone."""

from dataclasses import replace

import pytest

from shardsat import Graph, Mesh
from shardsat.base.deadline import Deadline
from shardsat.cost.model import PLAIN, Strategy
from shardsat.cost.peak import PeakCosts
from shardsat.planning.mesh.search import solve_mesh
from shardsat.planning.mesh.solving import solve_direct
from shardsat.solver.settings import Settings
from tests.support.problems import TOY, problem_of

SCRATCH = {"relu": 1000, "exp": 2000}


class WithWorkspace(PeakCosts):
    """Any op takes 100 ns, or 10 ns with a workspace."""

    def strategies(self, signature, layouts):
        workspace = SCRATCH["relu" if signature.operands[0].dtype == "i32" else "exp"]
        return Strategy(PLAIN, layouts, 100, 0), Strategy("fast", layouts, 10, workspace)


def problem_with_limit(limit):
    graph = Graph()
    graph.output(graph.op("relu", graph.input("x", [3], "i32")), graph.op("exp", graph.input("y", [3], "f32")))
    return replace(problem_of(graph, Mesh("2"), memory=limit), costs=WithWorkspace(Mesh("2"), TOY))


# Each tensor has 12 bytes. Three are alive at the first op, and four at the second.
CASES = [
    (1035, [PLAIN, PLAIN], 48),
    (1036, ["fast", PLAIN], 1036),
    (2047, ["fast", PLAIN], 1036),
    (2048, ["fast", "fast"], 2048),
]


@pytest.mark.parametrize("solve", [solve_mesh, solve_direct])
@pytest.mark.parametrize(("limit", "variants", "peak"), CASES)
def test_an_op_takes_its_fast_variant_when_its_scratch_fits(solve, limit, variants, peak):
    solved = solve(problem_with_limit(limit), Settings(), Deadline())
    priced = solved.found.price
    assert ([each.variant for each in priced.slowest.strategies.values()], priced.peak) == (variants, peak)
    assert solved.bound == priced.time == sum(10 if each == "fast" else 100 for each in variants)
