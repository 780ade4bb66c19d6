"""Large neighbourhood search: one region is searched anew, with all other nodes held at the best solution's choices."""

import heapq

import numpy as np

from shardsat.base.deadline import Deadline
from shardsat.base.jit import Floats, Ints
from shardsat.solver.dual import kernels
from shardsat.solver.hubs.annealer import Annealer
from shardsat.solver.incumbent import Incumbent, Search
from shardsat.solver.presolve.reductions import presolve
from shardsat.solver.settings import Settings

_FEWEST_NODES, _MOST_NODES = 60, 1000
_REGION_GAP = 1e-6
# These mostly raise a bound, which for one region is of no use.
_DEAR_STEPS = {"exploring", "wildcards", "branching"}


class Repairer:
    """Regions grow from where the solution is dearest against the messages of a cold annealer."""

    def __init__(self, incumbent: Incumbent, annealer: Annealer, search: Search, deadline: Deadline) -> None:
        self._incumbent = incumbent
        self._search = search
        self._deadline = deadline
        self._field = field = annealer.field
        self._shares = annealer.beliefs()[: field.starts[-1]] / np.maximum(1, field.degrees).repeat(field.sizes)
        self._floors = np.zeros(len(field.links))
        for link, (node, width) in enumerate(zip(field.owners, field.links[:, kernels.WIDTH], strict=True)):
            deadline.check()
            self._floors[link] = self._residuals(link, np.arange(field.sizes[node])[:, None], np.arange(width)).min()

    def repair(self, rng: np.random.Generator) -> None:
        incumbent, field = self._incumbent, self._field
        assert incumbent.best is not None
        best, count = incumbent.best.solution, len(field.sizes)
        residuals = self._residuals(slice(None), best[field.owners], best[field.links[:, kernels.NEIGHBOUR]])
        weights = np.clip(np.nan_to_num(residuals - self._floors), 1e-9, incumbent.to_beat)
        seed = int(rng.choice(field.owners, p=weights / weights.sum()))
        size = min(int(_FEWEST_NODES * (_MOST_NODES / _FEWEST_NODES) ** rng.random()), count // 2 + 1)
        # Nodes whose numbers are close tend to hold their memory at the same points.
        region = self._around(seed, size, rng) if rng.random() < 0.5 else range(seed - size // 2, seed + size // 2 + 1)
        options = [np.arange(field.sizes[at]) if at in region else best[at : at + 1] for at in range(count)]
        part = presolve(incumbent.network, self._deadline, options)
        settings = Settings(_REGION_GAP, rounds=1, without=incumbent.settings.without | _DEAR_STEPS)
        if (found := self._search(part.network, settings, self._deadline, part.nearest(best)).solution) is not None:
            incumbent.offer(lifted := part.lift(found))
            # Another thread may have improved another region meanwhile.
            incumbent.offer(np.where(lifted != best, lifted, incumbent.best.solution))

    def _residuals(self, links: int | slice, own: Ints, theirs: Ints) -> Floats:
        """Of these choices at the links' two ends: the edges' costs with the messages moved in."""
        field = self._field
        _, width, table, _, incoming, outgoing, other_start = field.links[links].T
        here = self._shares[field.starts[field.owners[links]] + own] - field.messages[incoming + own]
        there = self._shares[other_start + theirs] - field.messages[outgoing + theirs]
        residuals: Floats = field.pool[table + own * width + theirs] + here + there
        return residuals

    def _around(self, seed: int, size: int, rng: np.random.Generator) -> set[int]:
        """The nearest nodes, where the way through a node is as long as it has edges, so that hubs lead nowhere far."""
        field, region, frontier = self._field, set[int](), [(0.0, seed)]
        while frontier and len(region) < size:
            distance, node = heapq.heappop(frontier)
            if node not in region:
                region.add(node)
                for other in field.neighbours(node):
                    heapq.heappush(frontier, (distance + field.degrees[node] * rng.uniform(0.5, 1.5), other))
        return region
