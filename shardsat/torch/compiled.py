"""A group of cheap ops as one kernel of torch.compile's, which writes none of the tensors on the way."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from shardsat.base.errors import InputError
from shardsat.base.extras import in_brief
from shardsat.rules.ops.routing import QUEUE_DIMS
from shardsat.runtime.grouping import Group
from shardsat.runtime.kernels.call import Call
from shardsat.runtime.kernels.library import Array
from shardsat.torch.cluster import alone
from shardsat.torch.prepared import CPU_ELEMENTS, Prepared, prepared

_NEVER = 10**6
_OPTIONS = {
    # A tensor that is made again must be rounded as it was, or it might no longer equal its own maximum.
    "emulate_precision_casts": True,
    # Inductor would write a tensor that is made from many others.
    "realize_reads_threshold": _NEVER,
    "realize_acc_reads_threshold": _NEVER,
}
# Each round of the masks' hash reads the last one twice. Left as one expression, it takes exponential time to compile.
_WITH_MASKS = _OPTIONS | {"realize_opcount_threshold": 20}
_COMPILED: dict[Hashable, Prepared] = {}
"""By the code that tracing gives, so that all layers, plans and modules share their kernels."""


class GroupKernel:
    """`calls` has one for each op. `queues` are the tensors whose lengths vary, and `draw` gives the current draw."""

    def __init__(self, group: Group, calls: Sequence[Call], queues: set[str], draw: Callable[[], Array]) -> None:
        self._group, self._calls, self._draw = group, calls, draw
        self._device = device = calls[0].library.arange(0).device
        # Seeds are operands, since they are all that tells one layer's dropout from another's.
        seeds = [call.attrs["seed"] % 2**31 for call in calls if "seed" in call.attrs]
        self._seeds = torch.tensor(seeds, device=device) if seeds else None
        self._steps = [None if "seed" in call.attrs else prepared(call) for call in calls]
        last = {register: at for at, op in enumerate(group.ops) for register in op.reads + op.writes}
        self._frees = [
            {register for register in op.reads + op.writes if last[register] == at}.difference(group.writes)
            for at, op in enumerate(group.ops)
        ]
        blocks = (part for call in calls for part in (*call.operands, *call.results))
        is_small = all(math.prod(span.size for span in part) < CPU_ELEMENTS for part in blocks)
        self._compiles = not (is_small and device.type == "cpu")
        queued = {at for op in group.ops for at, name in zip(op.reads, op.node.inputs, strict=True) if name in queues}
        self._queues = [place for place, register in enumerate(group.reads) if register in queued]
        self._kernels: dict[Hashable, Prepared] = {}

    def __call__(self, *blocks: Array) -> list[Array]:
        given = blocks if self._seeds is None else (*blocks, self._seeds, self._draw())
        if not self._compiles:
            return self._op_by_op(*given)
        # A view of a weight or of a message would bring its base into the compiler's guards.
        given = tuple(each.detach() for each in given)
        forms = [(each.shape, each.stride(), each.dtype) for each in given]
        for place in self._queues:  # One kernel serves all lengths.
            torch._dynamo.maybe_mark_dynamic(queue := given[place], QUEUE_DIMS - 1)
            forms[place] = (queue.shape[: QUEUE_DIMS - 1], queue.shape[QUEUE_DIMS:], queue.dtype)
        form = tuple(forms)
        try:
            # Neither mode is the plan's, and each would be compiled anew.
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                if form not in self._kernels:
                    self._kernels[form] = self._compiled(given, form)
                return list(map(alone, self._kernels[form](*given)))
        except torch._dynamo.exc.ShortenTraceback as error:  # What all failures of its back end derive from.
            cause = in_brief(getattr(error, "inner_exception", error))
            raise InputError(
                f"the plan counts on fused kernels, and torch.compile could not build the one that makes "
                f"{self._group.node.outputs[0]!r} ({cause}). Install a C++ compiler, and "
                "Triton for a GPU, or plan with --kernels eager."
            ) from None

    def _op_by_op(self, *given: Array) -> list[Array]:
        values, drawn = dict(zip(self._group.reads, given, strict=False)), 0
        for op, call, step, frees in zip(self._group.ops, self._calls, self._steps, self._frees, strict=True):
            if step is None:
                node, drawn = call.node._replace(attrs={**call.attrs, "seed": given[-2][drawn]}), drawn + 1
                step = prepared(call._replace(node=node, draw=given[-1]))
            found = step(*(values[register] for register in op.reads))
            values.update(zip(op.writes, found if isinstance(found, list) else [found], strict=True))
            del found
            for register in frees:
                del values[register]
        return [values[register] for register in self._group.writes]

    def _compiled(self, given: Sequence[Array], form: Hashable) -> Prepared:
        """Tracing leaves only torch's own ops, so the compiler sees nothing of ours."""
        traced = make_fx(lambda *blocks: self._op_by_op(*blocks), tracing_mode="fake")(*given)
        if sum(map(_computes, traced.graph.nodes)) <= 1:
            return self._op_by_op
        constants = tuple(repr(each.tolist()) for each in traced.buffers())
        if (key := (traced.code, constants, form)) not in _COMPILED:
            options = _OPTIONS if self._seeds is None else _WITH_MASKS
            _COMPILED[key] = torch.compile(traced.forward, dynamic=False, options=options)
        return _COMPILED[key]


def _computes(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
