"""Running chains of cheap ops as one kernel, as a compiler does.

A cheap op whose results only other cheap ops read, soon after, joins their kernels, each of which computes it for
itself. Any other cheap op is the root of a kernel. A kernel reads each of its inputs once, and writes only what
something else needs. No kernel spans two layers, which compilers take one at a time.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import replace

from shardsat.rules.ops.definition import Signature, Trait
from shardsat.step.program import Program

# A kernel's inputs stay alive until its root runs. So it reaches back over no more than this many costly ops.
_REACH = 2
# A result this many times smaller than its kernel's largest tensor is a statistic, and is cheaper to keep than to redo.
_STATISTIC = 8


class Kernels:
    """Which ops share a kernel, and which tensors are therefore never written."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.base: dict[str, str] = {}
        """For each view, the tensor under it."""
        self._readers: dict[str, list[int]] = defaultdict(list)
        for index, (node, _, _) in enumerate(program.steps):
            if node.signature.is_view:
                self.base[node.outputs[0]] = self.base.get(node.inputs[0], node.inputs[0])
                continue
            for name in node.inputs:
                self._readers[self.base.get(name, name)].append(index)
        self.roots: dict[int, frozenset[int]] = {}
        """For each cheap op, the roots of the kernels that compute it."""
        self._find_roots()
        needed = {self.base.get(name, name) for name in (*program.outputs, *program.trained)}
        self.unwritten = self._find_unwritten() - needed

    def _find_roots(self) -> None:
        program, steps = self._program, self._program.steps
        # Ops that run again do not count, so the gradients' kernels are the same whatever is recomputed.
        costly = [
            not (node.signature.is_view or node.has(Trait.FUSES) or node.outputs[0] in program.remade)
            for node, _, _ in steps
        ]
        blocks = [program.block_at(step.origin) for step in steps]
        costly_before = list(itertools.accumulate(costly))
        for index in reversed(range(len(steps))):
            node, phase, _ = steps[index]
            if node.has(Trait.FUSES):
                readers = [at for name in node.outputs for at in self._readers[name] if steps[at].phase == phase]
                roots = frozenset(root for at in readers for root in self.roots.get(at, ()))
                all_cheap = bool(readers) and all(at in self.roots and blocks[at] == blocks[index] for at in readers)
                is_near = all_cheap and costly_before[max(roots)] - costly_before[index] <= _REACH
                joins = is_near and node.outputs[0] not in program.rewritten
                self.roots[index] = roots if joins else frozenset([index])

    def _find_unwritten(self) -> set[str]:
        steps, types = self._program.steps, self._program.types
        largest: dict[int, int] = defaultdict(int)
        for index, roots in self.roots.items():
            elements = max(types[name].elements for name in steps[index].node.inputs + steps[index].node.outputs)
            largest.update((root, max(largest[root], elements)) for root in roots)
        return {
            name
            for index, roots in self.roots.items()
            if index not in roots
            for name in steps[index].node.outputs
            if self._readers[name]
            and all(steps[at].phase == steps[index].phase for at in self._readers[name])
            and _STATISTIC * types[name].elements > max(largest[root] for root in roots)
        }


def fuse(program: Program) -> None:
    """Give each cheap op the traffic and the launches that it adds to its kernels."""
    kernels = Kernels(program)
    read_by: dict[str, set[int]] = defaultdict(set)
    for index, roots in sorted(kernels.roots.items()):
        node = program.steps[index].node
        times = []
        for name in (kernels.base.get(each, each) for each in node.inputs):
            times.append(0 if name in kernels.unwritten else len(roots - read_by[name]))
            read_by[name] |= roots
        for name in node.outputs:
            times.append(name not in kernels.unwritten)
            read_by[name] |= roots
        signature = _inside_kernels(node.signature, tuple(times), launches=int(index in roots))
        program.steps[index] = program.steps[index]._replace(node=node._replace(signature=signature))
    views = {view for view, base in kernels.base.items() if base in kernels.unwritten}
    program.unwritten = kernels.unwritten | views


@functools.lru_cache(maxsize=4096)
def _inside_kernels(signature: Signature, times: tuple[int, ...], launches: int) -> Signature:
    traffic = tuple(size * count for size, count in zip(signature.traffic, times, strict=True))
    return replace(signature, traffic=traffic, launches=launches)
