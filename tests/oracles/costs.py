"""Legal strategies, moves and compute times, written out again from docs/plan-space.md in the plainest way."""

import functools
import heapq
import itertools
import math
from fractions import Fraction

from shardsat import Layout


def pieces(mesh, axes):
    return math.prod(mesh.sizes[mesh.names.index(axis)] for axis in axes)


def real_axes(mesh):
    return [name for name, size in zip(mesh.names, mesh.sizes, strict=True) if size > 1]


def placements(axes, places):
    """Every way to put each axis in one of the places, or in none, with an order inside each place."""
    found = set()
    for order in itertools.permutations(axes):
        for chosen in itertools.product([None, *places], repeat=len(order)):
            found.add(tuple(tuple(a for a, at in zip(order, chosen, strict=True) if at == place) for place in places))
    return [dict(zip(places, each, strict=True)) for each in sorted(found)]


def make_layout(dims, partial, reduction):
    return Layout(tuple(dims), tuple(sorted(partial)), reduction if partial else "sum")


@functools.cache
def layouts(shape, mesh, co_shard=True, reductions=("sum",)):
    found = set()
    for placed in placements(real_axes(mesh), [*range(len(shape)), "partial"]):
        dims = [placed[dim] for dim in range(len(shape))]
        even = all(size % pieces(mesh, axes) == 0 for size, axes in zip(shape, dims, strict=True))
        if even and (co_shard or all(len(axes) < 2 for axes in dims)):
            kinds = reductions if placed["partial"] else ["sum"]
            found |= {make_layout(dims, placed["partial"], kind) for kind in kinds}
    return sorted(found)


@functools.cache
def strategies(rule, mesh, co_shard, reductions):
    sizes, terms, found = dict(rule.factors), rule.operands + rule.results, set()
    all_dims = [dim for term in terms for dim in term]
    for placed in placements(real_axes(mesh), [*sizes, *rule.linear]):
        if any(placed[f] and (f in rule.whole or sizes[f] % pieces(mesh, placed[f])) for f in sizes):
            continue
        if not co_shard and any(sum(len(placed[f]) for f in dim) > 1 for dim in all_dims):
            continue
        pairs = [pair for dim in all_dims for pair in itertools.combinations(dim, 2)]
        if any(placed[minor] and pieces(mesh, placed[major]) != sizes[major] for major, minor in pairs):
            continue
        carried = [axis for group in rule.linear for axis in placed[group]]
        reduced = [[a for f in sizes if f not in sum(term, ()) for a in placed[f]] for term in rule.results]
        partials = [
            [a for group in rule.linear if i in group for a in placed[group]] for i in range(len(rule.operands))
        ]
        partials += [carried + axes for axes in reduced]
        for kind in set(reductions) & set(rule.passes) if carried else [rule.reduction]:
            if kind == rule.reduction or not any(reduced):
                dims = [[sum((placed[f] for f in dim), ()) for dim in term] for term in terms]
                found.add(tuple(make_layout(each, partial, kind) for each, partial in zip(dims, partials, strict=True)))
    return sorted(found)


def local_bytes(tensor, layout, mesh):
    return math.prod(tensor.shape) * tensor.item_bytes // pieces(mesh, sum(layout.dims, ()))


def single_hop(before, after, mesh, merges_axes=False):
    """The kind and the axes of the one hop that leads from one layout to the other, if there is one."""
    changed = [(old, new) for old, new in zip(before.dims, after.dims, strict=True) if old != new]
    grown = [new[len(old) :] for old, new in changed if new[: len(old)] == old]
    shrunk = [old[len(new) :] for old, new in changed if old[: len(new)] == new]
    reduced = tuple(axis for axis in before.partial if axis not in after.partial)
    if not set(after.partial) <= set(before.partial):
        return None
    if reduced:
        if not changed:
            return "all_reduce", reduced
        scatters = len(changed) == len(grown) == 1 and sorted(grown[0]) == sorted(reduced)
        return ("reduce_scatter", grown[0]) if scatters and (merges_axes or len(reduced) == 1) else None
    if len(grown) == len(changed):
        return "slice", ()
    if len(changed) == 1 and shrunk and (merges_axes or len(shrunk[0]) == 1):
        return "all_gather", shrunk[0]
    if len(changed) == 2 and grown and grown == shrunk:
        return "all_to_all", grown[0]
    if len(before.dims) > 4 and len(changed) == 3 and before.dims[3:] == after.dims[3:]:
        for grouped, by_expert in ((before.dims, after.dims), (after.dims, before.dims)):
            moved = tuple(axis for dim in (0, 1) for axis in grouped[dim][len(by_expert[dim]) :])
            keeps_the_rest = all(grouped[dim][: len(by_expert[dim])] == by_expert[dim] for dim in (0, 1))
            if keeps_the_rest and by_expert[2] == grouped[2] + moved:
                return "all_to_all", moved
    if all(pieces(mesh, old) == pieces(mesh, new) for old, new in changed):

        def places(layout):
            return {
                (a, d, pieces(mesh, axes[i + 1 :])) for d, axes in enumerate(layout.dims) for i, a in enumerate(axes)
            }

        return "permute", tuple({axis for axis, _, _ in places(before) ^ places(after)})
    return None


def hop_price(kind, axes, size, mesh, hardware):
    """(nanoseconds, bytes), by the ring formulas, for a switched network."""
    if kind == "slice":
        return 0, 0
    n = pieces(mesh, axes)
    steps, sent = {
        "all_gather": (n - 1, size * (n - 1)),
        "reduce_scatter": (n - 1, Fraction(size * (n - 1), n)),
        "all_reduce": (2 * (n - 1), Fraction(2 * size * (n - 1), n)),
        "all_to_all": (n - 1, Fraction(size * (n - 1), n)),
        "permute": (1, size),
    }[kind]
    local = all(math.prod(mesh.sizes[mesh.names.index(axis) :]) <= hardware.devices_per_node for axis in axes)
    latency = hardware.node_latency if local else hardware.network_latency
    bandwidth = hardware.node_bandwidth if local else hardware.network_bandwidth
    return round(steps * latency * 1e9) + math.ceil(math.ceil(sent) * 10**9 / Fraction(bandwidth)), math.ceil(sent)


@functools.cache
def moves_from(tensor, source, mesh, hardware, by_bytes, measured_hop=None):
    """For each layout that can be reached: (nanoseconds, bytes, scratch). By Dijkstra's algorithm.

    `measured_hop(kind, axes, size)` replaces the ring formulas, and lets a hop run over several axes.
    """
    everything = layouts(tensor.shape, mesh, True, (source.reduction,))
    done, heap = {}, [(0, 0, 0, 0, source)]
    while heap:
        cost, tie, hops, largest, at = heapq.heappop(heap)
        if at in done:
            continue
        done[at] = (*((tie, cost) if by_bytes else (cost, tie)), max(0, min(hops - 1, 2)) * largest)
        size = local_bytes(tensor, at, mesh)
        for after in everything:
            if after not in done and (hop := single_hop(at, after, mesh, bool(measured_hop))):
                price = measured_hop(*hop, size) if measured_hop else hop_price(*hop, size, mesh, hardware)
                first, second = price[:: -1 if by_bytes else 1]
                heapq.heappush(heap, (cost + first, tie + second, hops + 1, max(largest, size) if hops else 0, after))
    return done


def compute_time(signature, strategy, mesh, hardware):
    tensors = signature.operands + signature.results
    touched = sum(
        local_bytes(tensor, layout, mesh) // tensor.item_bytes * traffic
        for tensor, layout, traffic in zip(tensors, strategy, signature.traffic, strict=True)
    )
    sharers = pieces(mesh, {axis for layout in strategy for axes in layout.dims for axis in axes})
    seconds = max(signature.flops / Fraction(hardware.flops) / sharers, touched / Fraction(hardware.memory_bandwidth))
    return math.ceil(seconds * 10**9)
