"""The compiled loops. Priced tables lie end to end in one `pool`, with infinity for what is forbidden.

They are few and plain, because a first run has to compile them. Every array of floats ends in LANES spare cells.
"""

import numpy as np

from shardsat.base.jit import Floats, Ints, kernel
from shardsat.solver.dual.simd import LANES, filled, lesser, load, root, store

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
def _min_plus(
    out: Floats, width: int, pool: Floats, rows: Ints, shifts: Floats, height: int, temperature: float
) -> None:
    """out[column] = the least of pool[rows[k] + column] + shifts[k]. At a `temperature` above 0 the minimum is soft.

    The soft one is -temperature x log(sum of exp(-value / temperature)), by rough series: no bound is read from it.
    """
    for column in range(0, width, LANES):
        least = filled(np.inf)
        for row in range(height):
            least = lesser(load(pool, rows[np.uint64(row)] + column) + shifts[np.uint64(row)], least)
        if temperature > 0:
            total, rate = filled(0.0), 1 / (32 * temperature)
            for row in range(height):
                excess = load(pool, rows[np.uint64(row)] + column) + shifts[np.uint64(row)] - least
                small = lesser(excess * rate, filled(1.0))
                weight = (small * 0.5 - 1.0) * small + 1.0
                for _ in range(5):
                    weight = weight * weight
                total = total + weight
            near_one = root(root(root(total)))
            ratio = (near_one - 1.0) / (near_one + 1.0)
            least = least - ratio * (ratio * ratio * (1 / 3) + 1.0) * (16 * temperature)
        store(out, column, least)


@kernel
def _least(values: Floats, count: int) -> float:
    least = np.inf
    for cell in range(count):
        least = min(least, values[np.uint64(cell)])
    return least


# The columns of an elimination. Tables toward the two neighbours have a stride for each end.
OWN, SIZE, LEFT, LEFT_OWN_STRIDE, LEFT_STRIDE, RIGHT, RIGHT_OWN_STRIDE, RIGHT_STRIDE = range(8)
LEFT_SIZE, RIGHT_SIZE, BEFORE, AFTER = range(8, 12)


@kernel
def eliminate(pool: Floats, steps: Ints, scratch: Floats, rows: Ints) -> None:
    """after[l, r] = before[l, r] + the least over the node's choices of own + left[l] + right[r]."""
    for index in range(len(steps)):
        step = steps[index]
        size, width = step[SIZE], step[RIGHT_SIZE]
        shifts, least, by_rows = scratch[:size], scratch[size : size + width + LANES], scratch[size + width + LANES :]
        for choice in range(size):
            for right in range(width):
                by_rows[choice * width + right] = pool[
                    step[RIGHT] + choice * step[RIGHT_OWN_STRIDE] + right * step[RIGHT_STRIDE]
                ]
        for left in range(step[LEFT_SIZE]):
            height = 0
            for choice in range(size):
                toward_left = pool[step[LEFT] + choice * step[LEFT_OWN_STRIDE] + left * step[LEFT_STRIDE]]
                rows[height], shifts[height] = choice * width, pool[step[OWN] + choice] + toward_left
                height += shifts[height] < np.inf
            _min_plus(least, width, by_rows, rows, shifts, height, 0.0)
            for right in range(width):
                pool[step[AFTER] + left * width + right] = least[right] + pool[step[BEFORE] + left * width + right]


@kernel
def restore(pool: Floats, steps: Ints, nodes: Ints, solution: Ints, scratch: Floats) -> None:
    """Give each eliminated node its best choice, last first. Ties go to the earliest, so equal layers agree.

    Each row of `nodes` has the node and its two neighbours.
    """
    for index in range(len(steps) - 1, -1, -1):
        step = steps[index]
        left = step[LEFT] + solution[nodes[index, 1]] * step[LEFT_STRIDE]
        right = step[RIGHT] + solution[nodes[index, 2]] * step[RIGHT_STRIDE]
        for choice in range(step[SIZE]):
            sides = pool[left + choice * step[LEFT_OWN_STRIDE]] + pool[right + choice * step[RIGHT_OWN_STRIDE]]
            scratch[choice] = pool[step[OWN] + choice] + sides
        node, good_enough = nodes[index, 0], _least(scratch, step[SIZE]) * _TIE
        solution[node] = 0
        while scratch[solution[node]] > good_enough:
            solution[node] += 1


# The columns of a link, which is an edge as one of its ends sees it. TABLE has that end's choices as rows, and
# BACK_TABLE the neighbour's. A node's links are in order of neighbour.
NEIGHBOUR, WIDTH, TABLE, BACK_TABLE, INCOMING, OUTGOING, NEIGHBOUR_OWN = range(7)
# The columns of a node of the core. Its links to later nodes start at LATER_LINKS.
OWN_START, CHOICES, LINKS, LATER_LINKS, LINKS_END = range(5)


@kernel
def _gather_belief(belief: Floats, own: Floats, node: Ints, links: Ints, first_link: int, messages: Floats) -> None:
    for choice in range(0, node[CHOICES], LANES):
        total = load(own, node[OWN_START] + choice)
        for link in range(first_link, node[LINKS_END]):
            total = total + load(messages, links[link, INCOMING] + choice)
        store(belief, choice, total)


@kernel
def gather_beliefs(beliefs: Floats, own: Floats, nodes: Ints, links: Ints, messages: Floats) -> None:
    for position in range(len(nodes)):
        node = nodes[position]
        _gather_belief(beliefs[node[OWN_START] :], own, node, links, node[LINKS], messages)


@kernel
def sweep(
    pool: Floats,
    own: Floats,
    nodes: Ints,
    links: Ints,
    messages: Floats,
    upward: bool,
    temperature: float,
    scratch: Floats,
    rows: Ints,
) -> float:
    """One pass of TRW-S. With no `temperature`, it returns the lower bound that its messages prove.

    A choice found to have no finite partner is marked infinite in `own`, so that messages stay finite.
    """
    bound, third = 0.0, len(scratch) // 3
    belief, shifts, message = scratch[:third], scratch[third : 2 * third], scratch[2 * third :]
    for position in range(len(nodes)):
        node = nodes[position if upward else len(nodes) - 1 - position]
        size = node[CHOICES]
        _gather_belief(belief, own, node, links, node[LINKS], messages)
        least = _least(belief, size)
        if least == np.inf:
            return np.inf
        first, end = (node[LATER_LINKS], node[LINKS_END]) if upward else (node[LINKS], node[LATER_LINKS])
        chains = max(node[LATER_LINKS] - node[LINKS], node[LINKS_END] - node[LATER_LINKS], 1)
        share = 1 / chains
        bound += least * (chains - (end - first)) * share
        for link in range(first, end):
            width, outgoing = links[link, WIDTH], links[link, OUTGOING]
            table, incoming, height = links[link, TABLE], links[link, INCOMING], np.uint64(0)
            for choice in range(size):
                portion = belief[np.uint64(choice)] * share
                rows[height], shifts[height] = table + choice * width, portion - messages[np.uint64(incoming + choice)]
                height += np.uint64(portion < np.inf)
            _min_plus(message, width, pool, rows, shifts, int(height), temperature)
            floor = _least(message, width)
            bound += floor
            for cell in range(width):
                value = message[np.uint64(cell)]
                if value < np.inf:
                    messages[np.uint64(outgoing + cell)] = value - floor
                else:
                    own[links[link, NEIGHBOUR_OWN] + cell], messages[outgoing + cell] = np.inf, 0.0
    return bound


@kernel
def coarsen(
    coarse: Floats,
    pool: Floats,
    table: int,
    own: Floats,
    theirs: Floats,
    groups: Ints,
    their_groups: Ints,
    rows: Ints,
    scratch: Floats,
) -> None:
    """By groups of rows and of columns, the least of the table at `table` + `own` by row + `theirs` by column."""
    width = len(theirs)
    shifts, least = scratch[: len(own)], scratch[len(own) :]
    for group in range(len(coarse)):
        height = 0
        for choice in range(len(own)):
            rows[height], shifts[height] = table + choice * width, own[choice]
            height += groups[choice] == group
        _min_plus(least, width, pool, rows, shifts, height, 0.0)
        for column in range(width):
            coarse[group, their_groups[column]] = min(
                coarse[group, their_groups[column]], least[column] + theirs[column]
            )


@kernel
def hand_out(messages: Floats, links: Ints, sources: Ints, lengths: Ints) -> None:
    """Each link's incoming message becomes that of its row in `sources`, which is one that keeps its own."""
    for link in range(len(links)):
        target, source = messages[links[link, INCOMING] :], messages[sources[link, INCOMING] :]
        for cell in range(lengths[link]):
            target[cell] = source[cell]


@kernel
def beam_search(
    pool: Floats,
    own: Floats,
    nodes: Ints,
    links: Ints,
    messages: Floats,
    slots: Ints,
    hashes: Ints,
    closing: Ints,
    stickiness: float,
    solution: Ints,
    states: Ints,
    trail: Ints,
    keys: Ints,
    scores: Floats,
    scratch: Floats,
) -> None:
    """Dynamic programming up the nodes, over the best few partial solutions. The best replaces `solution`.

    A partial solution is known by the choices of the nodes that still have later neighbours, each in its slot
    of `states`, and by their hash in `keys`. It is scored by its cost so far plus the messages from later nodes.
    `closing` marks the links that are their neighbour's last. A choice other than `solution`'s costs `stickiness`.
    """
    beam, count = scores.shape[1], 1
    scores[0, 0], keys[0, 0] = 0.0, 0
    for position in range(len(nodes)):
        node, now, then = nodes[position], position % 2, 1 - position % 2
        size = node[CHOICES]
        outlook, values = scratch[:size], scratch[size : 2 * size]
        _gather_belief(outlook, own, node, links, node[LATER_LINKS], messages)
        outlook[solution[position]] -= stickiness
        kept, picks = 0, trail[position]
        for state in range(count):
            score, key = scores[now, state], keys[now, state]
            for choice in range(size):
                values[choice] = outlook[choice]
            for index in range(node[LINKS], node[LATER_LINKS]):
                link = links[index]
                theirs = states[now, state, slots[link[NEIGHBOUR]]]
                score -= messages[link[OUTGOING] + theirs]
                key -= closing[index] * hashes[link[NEIGHBOUR]] * theirs
                row = pool[link[BACK_TABLE] + theirs * size :]
                for choice in range(size):
                    values[choice] += row[choice]
            for choice in range(size):
                value = score + values[choice]
                if value >= (scores[then, beam - 1] if kept == beam else np.inf):
                    continue
                # Keep the list sorted. The newcomer takes the place of one with its key, or else of the last.
                new_key, at = key + hashes[position] * choice, 0
                while at < kept and keys[then, at] != new_key:
                    at += 1
                if at < kept and scores[then, at] <= value:
                    continue
                at = min(at, beam - 1)
                kept = max(kept, at + 1)
                while at > 0 and scores[then, at - 1] > value:
                    scores[then, at], keys[then, at], picks[at] = (
                        scores[then, at - 1],
                        keys[then, at - 1],
                        picks[at - 1],
                    )
                    at -= 1
                scores[then, at], keys[then, at], picks[at] = value, new_key, state * size + choice
        if kept == 0:
            return
        count = kept
        for state in range(count):
            before, after = states[now, picks[state] // size], states[then, state]
            for slot in range(len(after)):
                after[slot] = before[slot]
            after[slots[position]] = picks[state] % size
    state = 0
    for position in range(len(nodes) - 1, -1, -1):
        state, solution[position] = divmod(trail[position, state], nodes[position, CHOICES])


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
