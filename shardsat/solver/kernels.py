"""The compiled loops. Priced tables lie end to end in one `pool`, with infinity for what is forbidden.

They are few and plain, because a first run has to compile them.
"""

import numpy as np

from shardsat.jit import Floats, Ints, kernel

# Choices this close to the best count as tied. Mirror-image plans differ by rounding alone.
_TIE = 1 + 1e-14


@kernel
def add_tables(pool: Floats, cells: Floats, additions: Ints, weights: Floats) -> None:
    """Each row of `additions`: where in the pool, from where in `cells`, how many, and which weight."""
    for row in range(len(additions)):
        target, source, size = additions[row, 0], additions[row, 1], additions[row, 2]
        total, table, weight = pool[target : target + size], cells[source : source + size], weights[additions[row, 3]]
        for cell in range(size):
            total[cell] += weight * table[cell]


@kernel
def _lower(least: Floats, row: Floats, shift: float) -> None:
    for cell in range(len(least)):
        least[cell] = min(least[cell], row[cell] + shift)


@kernel
def _least(values: Floats) -> float:
    least = np.inf
    for cell in range(len(values)):
        least = min(least, values[cell])
    return least


# The columns of an elimination. Tables toward the two neighbours have a stride for each end.
OWN, SIZE, LEFT, LEFT_OWN_STRIDE, LEFT_STRIDE, RIGHT, RIGHT_OWN_STRIDE, RIGHT_STRIDE = range(8)
LEFT_SIZE, RIGHT_SIZE, BEFORE, AFTER = range(8, 12)


@kernel
def eliminate(pool: Floats, steps: Ints, scratch: Floats) -> None:
    """after[l, r] = before[l, r] + the least over the node's choices of own + left[l] + right[r]."""
    for index in range(len(steps)):
        step = steps[index]
        width = step[RIGHT_SIZE]
        after = pool[step[AFTER] : step[AFTER] + step[LEFT_SIZE] * width]
        for cell in range(len(after)):
            after[cell] = np.inf
        for choice in range(step[SIZE]):
            for right in range(width):
                scratch[right] = pool[step[RIGHT] + choice * step[RIGHT_OWN_STRIDE] + right * step[RIGHT_STRIDE]]
            for left in range(step[LEFT_SIZE]):
                toward_left = pool[step[LEFT] + choice * step[LEFT_OWN_STRIDE] + left * step[LEFT_STRIDE]]
                shift = pool[step[OWN] + choice] + toward_left
                if shift < np.inf:
                    _lower(after[left * width : (left + 1) * width], scratch, shift)
        for cell in range(len(after)):
            after[cell] += pool[step[BEFORE] + cell]


@kernel
def _best_choice(values: Floats, preferred: int) -> int:
    best = 0
    for choice in range(len(values)):
        if values[choice] < values[best]:
            best = choice
    return preferred if values[preferred] <= values[best] * _TIE else best


@kernel
def restore(pool: Floats, steps: Ints, nodes: Ints, solution: Ints, scratch: Floats) -> None:
    """Give each eliminated node its best choice, last first. Rows of `nodes`: the node and its two neighbours."""
    for index in range(len(steps) - 1, -1, -1):
        step = steps[index]
        left = step[LEFT] + solution[nodes[index, 1]] * step[LEFT_STRIDE]
        right = step[RIGHT] + solution[nodes[index, 2]] * step[RIGHT_STRIDE]
        for choice in range(step[SIZE]):
            sides = pool[left + choice * step[LEFT_OWN_STRIDE]] + pool[right + choice * step[RIGHT_OWN_STRIDE]]
            scratch[choice] = pool[step[OWN] + choice] + sides
        solution[nodes[index, 0]] = _best_choice(scratch[: step[SIZE]], solution[nodes[index, 0]])


# The columns of a link, which is an edge as one of its ends sees it. Its table has that end's choices as rows.
NEIGHBOUR, TABLE, INCOMING, OUTGOING = range(4)


@kernel
def sweep(
    pool: Floats,
    own: Floats,
    starts: Ints,
    links: Ints,
    link_starts: Ints,
    messages: Floats,
    direction: int,
    scratch: Floats,
) -> float:
    """One pass of TRW-S, up the nodes (1) or down (-1). Returns the lower bound that its messages prove.

    A choice found to have no finite partner is marked infinite in `own`, so that messages stay finite.
    """
    count = len(starts) - 1
    bound = 0.0
    for position in range(count):
        node = position if direction > 0 else count - 1 - position
        belief = scratch[: starts[node + 1] - starts[node]]
        for choice in range(len(belief)):
            belief[choice] = own[starts[node] + choice]
        ahead = 0
        for link in range(link_starts[node], link_starts[node + 1]):
            ahead += (links[link, NEIGHBOUR] - node) * direction > 0
            for choice in range(len(belief)):
                belief[choice] += messages[links[link, INCOMING] + choice]
        least = _least(belief)
        if least == np.inf:
            return np.inf
        chains = max(ahead, link_starts[node + 1] - link_starts[node] - ahead, 1)
        bound += least * (chains - ahead) / chains
        for link in range(link_starts[node], link_starts[node + 1]):
            other = links[link, NEIGHBOUR]
            if (other - node) * direction < 0:
                continue
            width = starts[other + 1] - starts[other]
            message = messages[links[link, OUTGOING] : links[link, OUTGOING] + width]
            for cell in range(width):
                message[cell] = np.inf
            for choice in range(len(belief)):
                shift = belief[choice] / chains - messages[links[link, INCOMING] + choice]
                if shift < np.inf:
                    row = links[link, TABLE] + choice * width
                    _lower(message, pool[row : row + width], shift)
            floor = _least(message)
            bound += floor
            for cell in range(width):
                if message[cell] == np.inf:
                    own[starts[other] + cell], message[cell] = np.inf, 0.0
                else:
                    message[cell] -= floor
    return bound


@kernel
def choose(
    pool: Floats,
    own: Floats,
    starts: Ints,
    links: Ints,
    link_starts: Ints,
    messages: Floats,
    solution: Ints,
    trust_messages: bool,
    scratch: Floats,
) -> float:
    """Give each node in turn its best choice beside the earlier ones, and return the total.

    Later nodes speak through their messages if those are trusted, and else through their present choices.
    """
    total = 0.0
    for node in range(len(starts) - 1):
        values = scratch[: starts[node + 1] - starts[node]]
        for choice in range(len(values)):
            values[choice] = own[starts[node] + choice]
        for link in range(link_starts[node], link_starts[node + 1]):
            other = links[link, NEIGHBOUR]
            width = starts[other + 1] - starts[other]
            for choice in range(len(values)):
                if other > node and trust_messages:
                    values[choice] += messages[links[link, INCOMING] + choice]
                else:
                    values[choice] += pool[links[link, TABLE] + choice * width + solution[other]]
        best = solution[node] = _best_choice(values, solution[node])
        total += own[starts[node] + best]
        for link in range(link_starts[node], link_starts[node + 1]):
            other = links[link, NEIGHBOUR]
            if other < node:
                total += pool[links[link, TABLE] + best * (starts[other + 1] - starts[other]) + solution[other]]
    return total


@kernel
def join_regions(first: Ints, second: Ints, regions: Ints) -> None:
    """Union-find. `regions` starts as 0, 1, 2, ... and ends with the least node of each node's component."""
    for edge in range(len(first)):
        one, other = first[edge], second[edge]
        while regions[one] != one:
            one = regions[one]
        while regions[other] != other:
            other = regions[other]
        regions[max(one, other)] = regions[first[edge]] = regions[second[edge]] = min(one, other)
    for node in range(len(regions)):
        regions[node] = regions[regions[node]]
