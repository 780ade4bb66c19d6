"""The measured cost model's times on a switched network, written out again from docs/costs.md, in seconds."""

import itertools
import math
from collections import Counter


def placement(axes, mesh, per_node):
    """The most nodes that a group has, and the fewest devices that one has in a node. Device by device."""
    groups = {}
    for device, place in enumerate(itertools.product(*map(range, mesh.sizes))):
        others = tuple(at for name, at in zip(mesh.names, place, strict=True) if name not in axes)
        groups.setdefault(others, Counter())[device // per_node] += 1
    return max(map(len, groups.values())), min(min(each.values()) for each in groups.values())


def collective_seconds(kind, axes, size, mesh, h):
    n = math.prod(mesh.size(axis) for axis in axes)
    k, p = placement(axes, mesh, h.devices_per_node)
    port = h.network_efficiency * h.network_bandwidth

    def in_node(sent):
        return sent / (h.node_efficiency * h.node_bandwidth) + math.sqrt(h.node_ramp * sent / h.node_bandwidth)

    tree = math.ceil(math.log2(n / k)) * h.node_latency + math.ceil(math.log2(k)) * h.network_latency
    if kind == "permute":
        return h.collective_latency + (h.node_latency + in_node(size) if k == 1 else h.network_latency + size / port)
    if kind == "all_to_all":
        messages = (k - 1) * (n // k) * h.peer_latency
        return h.collective_latency + tree + messages + max(in_node(size * (n // k - 1) / n), size * (1 - 1 / k) / port)
    f = 2 if kind == "all_reduce" else 1
    sent = size * (n - 1) if kind == "all_gather" else math.ceil(f * size * (n - 1) / n)
    transfer = in_node(sent) if k == 1 else sent / min(p * port, h.pooled_efficiency * h.node_bandwidth)
    ring = (n - k) * h.node_latency + (k - 1) * h.network_latency
    if k == 1:
        return h.collective_latency + min(f * ring + transfer, f * tree + 2 * transfer)
    ways = [math.sqrt((f * (n - 1) * h.step_latency) ** 2 + transfer**2), f * ring + 4 * transfer]
    return h.collective_latency + min(ways + [f * tree + 2 * transfer] * (kind == "all_reduce"))


def scores_needed(queries, keys, window, pieces):
    """By each of the devices that share the queries of causal attention evenly."""
    pairs = itertools.product(range(queries), range(keys))
    return sum(0 <= query - key < (window or math.inf) for query, key in pairs) / pieces
