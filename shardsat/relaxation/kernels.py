"""The compiled loops of the relaxation: shortest moves, message passing, and reading off a solution.

Every table is square, and no detour through a third state is cheaper than its direct entry.
"""

import numpy as np

from shardsat.base.jit import Floats, Ints, kernel
from shardsat.solver.dual.simd import LANES, filled, lesser, load, store

# What an axis does in a state.
IDLE, PARTIAL, FIRST_CLASS = range(3)
# The columns of a node, of a link, which is an edge as one of its nodes sees it, and of a term of a node's own cost.
OWN, CHOICES, LINKS, LATER_LINKS, LINKS_END = range(5)
NEIGHBOUR, STATES, THEIR_STATES, TABLE, WIDTH, RESOURCE, INCOMING, OUTGOING = range(8)
TERM_NODE, TERM_STATES, TERM_VALUES, TERM_RESOURCE = range(4)
STRIP = 3 * LANES
"""So many cells of a table's row are read at a time, so the pool needs as many to spare."""


@kernel
def shortest_moves(hops: Ints, digits: Ints, sizes: Ints, prices: Floats, permute: int, out: Floats) -> None:
    """Fills `out` with the table of moves, and then its transpose. `prices` is by collective, group and splits."""
    count, present = len(digits), len(digits) - 1
    stride = (present + LANES - 1) // LANES * LANES
    cells = np.full(present * stride + LANES, np.inf)
    # From the start of a cache line, so that no load straddles two.
    cells = cells[-np.int64(cells.ctypes.data // np.uint64(8)) % LANES :]
    for source, target, collective, group, before in hops:
        cells[source * stride + target] = min(cells[source * stride + target], prices[collective, group, before])
    _add_permutes(digits, sizes, prices[permute], cells, stride)
    for middle in range(present):
        for source in range(present):
            first = cells[np.uint64(source * stride + middle)]
            if first < np.inf:
                for at in range(0, stride, LANES):
                    through = load(cells, middle * stride + at) + first
                    store(cells, source * stride + at, lesser(through, load(cells, source * stride + at)))
    both = out[: 2 * count * count].reshape(2, count, count)
    table, turned = both[0], both[1]
    for source in range(present):
        row = cells[source * stride :]
        for target in range(np.uint64(present)):
            table[source, target] = turned[target, source] = row[target]
    table[present] = turned[:, present] = np.inf
    table[:, present] = turned[present] = 0.0


@kernel
def _add_permutes(digits: Ints, sizes: Ints, prices: Floats, cells: Floats, stride: int) -> None:
    """Between states that cut each class into as many blocks, and are partial on the same axes."""
    present, axes = len(digits) - 1, digits.shape[1]
    blocks = np.ones((present, 4), dtype=np.int64)
    for state in range(present):
        for axis in range(axes):
            if digits[state, axis] >= FIRST_CLASS:
                blocks[state, digits[state, axis] - FIRST_CLASS] *= sizes[axis]
            elif digits[state, axis] == PARTIAL:
                blocks[state, 3] += 1 << axis
    for source in range(present):
        first, second, third, partial = blocks[source]
        for target in range(np.uint64(present)):
            other = blocks[target]
            if (other[3] == partial) & (other[0] == first) & (other[1] == second) & (other[2] == third):
                group = before = 0
                for axis in range(axes):
                    group += int(digits[source, axis] != digits[target, axis]) << axis
                    before += int(digits[source, axis] >= FIRST_CLASS) << axis
                at = source * stride + np.int64(target)
                cells[at] = min(cells[at], prices[group, before]) if group else 0.0


@kernel
def copy_sizes(sizes: Floats, out: Floats) -> None:
    """Fills `out` with the table of a target's size, if it lies otherwise than its source, and then its transpose."""
    count = len(sizes)
    for source in range(count):
        out[source * count : (source + 1) * count] = sizes
        out[(count + source) * count : (count + source + 1) * count] = sizes[source]
        out[source * count + source] = out[(count + source) * count + source] = 0.0


@kernel
def own_costs(
    nodes: Ints, terms: Ints, scales: Floats, states: Ints, values: Floats, prices: Floats, own: Floats
) -> None:
    for at in range(len(terms)):
        node, first, start, resource = terms[at]
        price, place = prices[resource] * scales[at], nodes[node, OWN]
        for choice in range(nodes[node, CHOICES]):
            own[place + choice] += price * values[start + states[first + choice]]


@kernel
def pass_messages(
    nodes: Ints, links: Ints, states: Ints, tables: Floats, prices: Floats, own: Floats, messages: Floats,
    inner: int, most: float,
) -> tuple[float, float]:  # fmt: skip
    """A sweep of TRW-S, down and up. Returns a bound without the last nodes, and one with them.

    Nodes from `inner` on are left out of the bound: any solution costs at least that, plus what reaches those nodes
    from the others. An edge among them only guides the messages. No entry counts for more than `most`.
    """
    widest = max(nodes[:, CHOICES].max(), links[:, WIDTH].max() if len(links) else 0) + LANES
    belief, gathered, rows = np.empty(widest), np.empty(widest), np.empty(widest, dtype=np.int64)
    total = outer = 0.0
    for upward in (False, True):
        total = outer = 0.0
        for at in range(len(nodes)):
            node = at if upward else len(nodes) - 1 - at
            first, later, end = nodes[node, LINKS], nodes[node, LATER_LINKS], nodes[node, LINKS_END]
            low, high = (later, end) if upward else (first, later)
            if low == high and not upward:
                continue
            choices, share = nodes[node, CHOICES], 1.0 / max(1, later - first, end - later)
            gained = (1.0 - share * (high - low)) * _believe(belief, own, nodes, node, links, states, messages)
            for link in range(low, high):
                _gather(gathered, belief, choices, share, links, link, states, messages)
                gained += _send(gathered, rows, links, link, tables, prices[links[link, RESOURCE]], most, messages)
            total += gained
            outer += gained * (node >= inner)
    return total - outer, total


@kernel
def _believe(belief: Floats, own: Floats, nodes: Ints, node: int, links: Ints, states: Ints, messages: Floats) -> float:
    """Returns the least."""
    choices, start, least = np.uint64(nodes[node, CHOICES]), np.uint64(nodes[node, OWN]), np.inf
    for choice in range(choices):
        belief[choice] = own[start + choice]
    for link in range(nodes[node, LINKS], nodes[node, LINKS_END]):
        mine, incoming = np.uint64(links[link, STATES]), links[link, INCOMING]
        for choice in range(choices):
            belief[choice] += messages[np.uint64(incoming + states[mine + choice])]
    for choice in range(choices):
        least = min(least, belief[choice])
    return least


@kernel
def _gather(
    gathered: Floats, belief: Floats, choices: int, share: float, links: Ints, link: int, states: Ints, messages: Floats
) -> None:
    """From the node's choices to the states of its port on this link."""
    mine = np.uint64(links[link, STATES])
    for state in range(0, links[link, WIDTH], LANES):
        store(gathered, state, filled(np.inf))
    for choice in range(np.uint64(choices)):
        at = np.uint64(states[mine + choice])
        gathered[at] = min(gathered[at], belief[choice])
    for state in range(0, links[link, WIDTH], LANES):
        store(gathered, state, load(gathered, state) * share - load(messages, links[link, INCOMING] + state))


@kernel
def _send(
    gathered: Floats, rows: Ints, links: Ints, link: int, tables: Floats, price: float, most: float, messages: Floats
) -> float:
    """A state that the best one reaches for no more than its own cost can be passed over. `rows` is scratch space."""
    width, table, out = links[link, WIDTH], links[link, TABLE], links[link, OUTGOING]
    best, least, count = 0, np.inf, 0
    for state in range(width):
        if gathered[np.uint64(state)] < least:
            best, least = state, gathered[np.uint64(state)]
    for state in range(0, width, LANES):
        store(messages, out + state, lesser(load(tables, table + best * width + state) * price, filled(most)))
    for row in range(width):
        extra = gathered[np.uint64(row)] - least
        gathered[np.uint64(count)], rows[np.uint64(count)] = extra, table + row * width
        count += extra < messages[np.uint64(out + row)]
    # Three sets of lanes stay in registers for all rows. Those beyond the width land in the message's spare cells.
    for state in range(0, width, STRIP):
        places = out + state, out + min(state + LANES, width), out + min(state + 2 * LANES, width)
        first, second, third = load(messages, places[0]), load(messages, places[1]), load(messages, places[2])
        for at in range(np.uint64(count)):
            start, extra = rows[at] + state, gathered[at]
            first = lesser(load(tables, start) * price + extra, first)
            second = lesser(load(tables, start + LANES) * price + extra, second)
            third = lesser(load(tables, start + 2 * LANES) * price + extra, third)
        store(messages, places[0], first)
        store(messages, places[1], second)
        store(messages, places[2], third)
    return least


@kernel
def decode(
    nodes: Ints, links: Ints, states: Ints, tables: Floats, prices: Floats, own: Floats, messages: Floats,
    order: Ints, most: float, solution: Ints,
) -> None:  # fmt: skip
    """Node by node, given those before it."""
    belief, given = np.empty(nodes[:, CHOICES].max()), messages.copy()
    for node in order:
        _choose(belief, nodes, links, states, tables, prices, own, given, node, most, solution)


@kernel
def improve(
    nodes: Ints, links: Ints, states: Ints, tables: Floats, prices: Floats, own: Floats, messages: Floats,
    forest: Ints, most: float, solution: Ints,
) -> None:  # fmt: skip
    """The best choices for a forest's nodes, given all others. Its rows are nodes, top down, with their links up."""
    widest = max(nodes[:, CHOICES].max(), links[:, WIDTH].max() if len(links) else 0) + LANES
    belief, gathered, rows = np.empty(widest), np.empty(widest), np.empty(widest, dtype=np.int64)
    given, is_free = np.zeros_like(messages), np.zeros(len(nodes), dtype=np.bool_)
    is_free[forest[:, 0]] = True
    for node in range(len(nodes)):
        if not is_free[node]:
            _announce(nodes, links, states, tables, prices, given, node, solution[node], most)
    for node, up in forest[::-1]:
        if up >= 0:
            _believe(belief, own, nodes, node, links, states, given)
            _gather(gathered, belief, nodes[node, CHOICES], 1.0, links, up, states, given)
            _send(gathered, rows, links, up, tables, prices[links[up, RESOURCE]], most, given)
    for node in forest[:, 0]:
        _choose(belief, nodes, links, states, tables, prices, own, given, node, most, solution)


@kernel
def _choose(
    belief: Floats, nodes: Ints, links: Ints, states: Ints, tables: Floats, prices: Floats, own: Floats,
    messages: Floats, node: int, most: float, solution: Ints,
) -> None:  # fmt: skip
    _believe(belief, own, nodes, node, links, states, messages)
    solution[node] = belief[: nodes[node, CHOICES]].argmin()
    _announce(nodes, links, states, tables, prices, messages, node, solution[node], most)


@kernel
def _announce(
    nodes: Ints, links: Ints, states: Ints, tables: Floats, prices: Floats, messages: Floats, node: int, choice: int,
    most: float,
) -> None:  # fmt: skip
    """The messages of a node that has made its choice."""
    for link in range(nodes[node, LINKS], nodes[node, LINKS_END]):
        width, price = links[link, WIDTH], prices[links[link, RESOURCE]]
        row = links[link, TABLE] + states[links[link, STATES] + choice] * width
        for state in range(0, width, LANES):
            store(messages, links[link, OUTGOING] + state, lesser(load(tables, row + state) * price, filled(most)))


@kernel
def add_usage(
    nodes: Ints, links: Ints, states: Ints, tables: Floats, terms: Ints, scales: Floats, values: Floats,
    solution: Ints, usage: Floats,
) -> None:  # fmt: skip
    for at in range(len(terms)):
        node, first, start, resource = terms[at]
        usage[resource] += scales[at] * values[start + states[first + solution[node]]]
    for node in range(len(nodes)):
        for link in range(nodes[node, LATER_LINKS], nodes[node, LINKS_END]):
            mine = states[links[link, STATES] + solution[node]]
            theirs = states[links[link, THEIR_STATES] + solution[links[link, NEIGHBOUR]]]
            usage[links[link, RESOURCE]] += tables[links[link, TABLE] + mine * links[link, WIDTH] + theirs]
