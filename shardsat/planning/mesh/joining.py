"""Plans in which neighbouring axes of the mesh act as one. They come quickly, from a search on the smaller mesh."""

from collections.abc import Callable
from dataclasses import replace

from shardsat.base.deadline import Deadline
from shardsat.cost.routes import Router
from shardsat.planning.mesh.solving import Found, Solved
from shardsat.sharding.layout import Axes, Layout
from shardsat.sharding.mesh import Mesh
from shardsat.solver.settings import Settings
from shardsat.space.price import price
from shardsat.space.problem import Problem

Solver = Callable[[Problem, Settings, Deadline], Solved]


def _groups_of_axes(problem: Problem, count: int) -> list[Axes]:
    """Axes inside a node are parted from the others first, and then the innermost ones from each other."""
    mesh, per_node = problem.mesh, problem.costs.hardware.devices_per_node
    axes = mesh.splitting_axes
    border = [at for at in range(1, len(axes)) if mesh.pieces(axes[at:]) <= per_node][:1]
    cuts = sorted([*dict.fromkeys([*border, *range(len(axes) - 1, 0, -1)])][: count - 1])
    return [axes[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(axes)], strict=True)]


def plan_joined(problem: Problem, count: int, settings: Settings, deadline: Deadline, solve: Solver) -> Found | None:
    """By one short search on `count` groups. None also if the space has no such plan, as when a pin parts a group."""
    if not problem.co_shard or len(problem.mesh.splitting_axes) <= count:
        return None
    # Each group goes by the name of its first axis.
    members, costs = {group[0]: group for group in _groups_of_axes(problem, count)}, problem.costs

    def spread(layout: Layout) -> Layout:
        partial, *dims = (sum(map(members.__getitem__, axes), ()) for axes in (layout.partial, *layout.dims))
        return Layout(tuple(dims), tuple(sorted(partial)), layout.reduction)

    fixed = {port: each._replace(layout=each.layout.only_on(tuple(members))) for port, each in problem.fixed.items()}
    if any(spread(fixed[port].layout) != each.layout for port, each in problem.fixed.items()):
        return None
    sizes = {
        axis: costs.cluster.pieces(members.get(axis, [axis]))
        for axis in costs.cluster.names
        if axis in members or axis == costs.pipeline
    }
    costs = type(costs)(Mesh(sizes), costs.hardware, costs.pipeline)
    smaller = replace(problem, costs=costs, router=Router(costs, problem.objective == "bytes"), fixed=fixed)
    if (joined := solve(smaller, settings._replace(rounds=0, report=None), deadline).found) is None:
        return None
    layouts = list(map(spread, joined.layouts))
    # The whole mesh has more routes, and a quicker one may need more scratch memory.
    found = Found(layouts, price(problem, layouts))
    return found if found.fits(problem) else None
