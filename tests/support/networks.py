"""Small random networks, with every solution priced by brute force."""

import itertools
import math

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from shardsat.solver.network import FORBIDDEN, NO_NODE, NetworkBuilder

HORIZON = 6
many = settings(max_examples=settings.default.max_examples * 4)


class RandomNetwork:
    """With parallel, separable and decided edges, forbidden and huge costs, memory on edges and empty intervals.

    `streams` has the number of points of each further maximum in the objective.
    """

    def __init__(self, seed, limited=True, minimise_peak=False, memory_on_edges=True, streams=()):
        rng = np.random.default_rng(seed)
        sizes = rng.integers(1, 5, size=rng.integers(1, 8)).tolist()
        scale = int(rng.choice([4, 1000, 10**12]))
        scale = 2 * 10**16 if seed % 7 == 0 else scale  # Far past what a float holds exactly.
        builder = NetworkBuilder()
        nodes = [builder.add_node(size) for size in sizes]
        self.solutions = np.array(list(itertools.product(*map(range, sizes), [0])))
        self.costs = np.zeros(len(self.solutions), dtype=np.int64)
        self.loads = np.zeros((HORIZON, len(self.solutions)), dtype=np.int64)
        scopes = [(node, NO_NODE) for node in nodes]
        scopes += [pair for pair in itertools.permutations(nodes, 2) if rng.random() < 0.5]
        for first, second in scopes:
            shape = (sizes[first], [*sizes, 1][second])
            cost = rng.integers(scale, size=shape) * (not minimise_peak)
            if rng.random() < 0.2:
                cost[rng.random(shape) < 0.3] = FORBIDDEN
            elif rng.random() < 0.05:
                cost[np.arange(shape[1]) != rng.integers(shape[1], size=(shape[0], 1))] = FORBIDDEN
            elif seed % 4 == 1:
                cost = cost[:, :1] // 2 + cost[:1] // 2
            builder.add_cost(first, second, builder.add_table(cost))
            self.costs = np.minimum(self.costs + cost[self.solutions[:, first], self.solutions[:, second]], FORBIDDEN)
            if second == NO_NODE or (rng.random() < 0.2 and memory_on_edges):
                usage, (start, end) = (
                    rng.integers(min(scale, 10 ** (9 + seed % 3)), size=shape),
                    sorted(rng.integers(HORIZON + 1, size=2)),
                )
                builder.add_usage(first, second, builder.add_table(usage), start, end)
                self.loads[start:end] += usage[self.solutions[:, first], self.solutions[:, second]]
        self.peaks = peaks = self.loads.max(axis=0)
        limit = max(0, int(np.quantile(peaks, rng.random() ** 2)) - int(rng.integers(2))) if limited else None
        maxima = [range(HORIZON)] if minimise_peak else []
        self.objectives = self.costs + (peaks if minimise_peak else 0)
        for first_point, end_point in itertools.pairwise(itertools.accumulate(streams, initial=HORIZON)):
            loads = np.zeros((end_point, len(self.solutions)), dtype=np.int64)
            for first, second in rng.permutation(scopes)[:8].tolist():
                usage = rng.integers(min(scale, 10**12), size=(sizes[first], [*sizes, 1][second]))
                start, end = sorted(rng.choice(range(first_point, end_point + 1), 2, replace=False))
                builder.add_usage(first, second, builder.add_table(usage), start, end)
                loads[start:end] += usage[self.solutions[:, first], self.solutions[:, second]]
            maxima.append(range(first_point, end_point))
            self.objectives = self.objectives + loads.max(axis=0)
        self.network = builder.build(HORIZON, limit, tuple(maxima))
        self.feasible = (self.costs < FORBIDDEN) & (peaks <= (math.inf if limit is None else limit))
        self.optimum = int(self.objectives[self.feasible].min()) if self.feasible.any() else None

    def objective_of(self, solution):
        (index,) = np.flatnonzero((self.solutions[:, :-1] == solution).all(axis=1))
        assert self.feasible[index]
        return self.objectives[index]


seeds = st.integers(0, 2**32)
networks = st.builds(
    RandomNetwork,
    seeds,
    limited=st.sampled_from([True, True, False]),
    minimise_peak=st.sampled_from([False, False, True]),
    streams=st.sampled_from([(), (), (2,), (2, 3), (1, 2, 2)]),
)


def repeated_blocks(seed, copies):
    """A chain of equal, densely joined blocks, whose relaxation is loose. Also returns the exact optimum."""
    rng, builder, size, block = np.random.default_rng(seed), NetworkBuilder(), 5, 4
    inside = {pair: rng.integers(100, size=(size, size)) for pair in itertools.combinations(range(block), 2)}
    across = {(own, own): rng.integers(30, size=(size, size)) for own in range(2)}
    nodes = [[builder.add_node(size) for _ in range(block)] for _ in range(copies)]
    for tables, pairs in ((inside, zip(nodes, nodes, strict=True)), (across, itertools.pairwise(nodes))):
        for earlier, later in pairs:
            for (first, second), table in tables.items():
                builder.add_cost(earlier[first], later[second], builder.add_table(table))
    states = np.indices([size] * block).reshape(block, -1)
    own = sum(table[states[first], states[second]] for (first, second), table in inside.items())
    step = sum(table[states[first][:, None], states[second]] for (first, second), table in across.items())
    least = own
    for _ in range(copies - 1):
        least = (least[:, None] + step).min(axis=0) + own
    return builder.build(1, None), least.min()
