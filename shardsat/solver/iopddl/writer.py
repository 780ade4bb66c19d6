"""A network in the JSON format of the IOPDDL contest, for other solvers."""

import functools
import json
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from shardsat.solver.network import FORBIDDEN, NO_NODE, Network


def contest_json(network: Network, name: str) -> Iterator[bytes]:
    """Exact without a limit. With one it is a relaxation, since the format has no memory on edges.

    A contest node has one interval, so under a limit each further usage of a node gets a node tied to it.
    """
    sizes: list[int] = network.sizes.tolist()
    costs = [np.zeros(size, dtype=np.int64) for size in sizes]
    flat = functools.cache(lambda table: msgspec.json.encode(network.tables[table].ravel().tolist()))
    tie = functools.cache(lambda size: msgspec.json.encode((FORBIDDEN * ~np.eye(size, dtype=bool)).ravel().tolist()))
    edges: list[tuple[tuple[int, int], bytes]] = []
    for first, second, table in network.costs.rows():
        if second == NO_NODE:
            costs[first] += network.tables[table].ravel()
        else:
            edges.append(((first, second), flat(table)))

    held: dict[int, tuple[tuple[int, int], bytes]] = {}
    for (node, second, table), start, end in zip(network.usages.rows(), network.starts, network.ends, strict=True):
        if second != NO_NODE or (node in held and network.limit is None):
            continue
        if node in held:
            edges.append(((node, len(costs)), tie(sizes[node])))
            costs.append(np.zeros(sizes[node], dtype=np.int64))
            node = len(costs) - 1
        held[node] = ((int(start), int(end)), flat(table))
    nodes = [held.get(node) or ((0, 0), msgspec.json.encode([0] * len(cost))) for node, cost in enumerate(costs)]

    yield b'{"problem":{"name":%b,"nodes":{"intervals":' % json.dumps(name).encode()
    yield msgspec.json.encode([interval for interval, _ in nodes])
    yield from _listed(b',"costs":', (msgspec.json.encode(cost.tolist()) for cost in costs))
    yield from _listed(b',"usages":', (usages for _, usages in nodes))
    yield b'},"edges":{"nodes":' + msgspec.json.encode([ends for ends, _ in edges])
    yield from _listed(b',"costs":', (cells for _, cells in edges))
    yield b"}}}\n" if network.limit is None else b'},"usage_limit":%d}}\n' % network.limit


def _listed(key: bytes, items: Iterable[bytes]) -> Iterator[bytes]:
    yield key + b"["
    for index, item in enumerate(items):
        yield b"," + item if index else item
    yield b"]"
