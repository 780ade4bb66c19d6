"""Torch's own definitions of its ops in terms of simpler ones."""

import functools
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

from shardsat.frontends.lowering import Unsupported, need

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def qualified_name(target: Any) -> str:
    """`aten.add`, whatever the overload."""
    return str(getattr(target, "overloadpacket", getattr(target, "__name__", target)))


def decomposition(target: Any, args: Any, kwargs: Any) -> Any:
    """An FX module that takes the call's tensors in order. Raises Unsupported if torch has none."""
    need(isinstance(target, torch._ops.OpOverload))
    leaves, form = _pytree.tree_flatten((args, kwargs))
    examples = [_Example(tuple(map(int, each.shape)), each.dtype) if torch.is_tensor(each) else each for each in leaves]
    # With their types, since 1, 1.0 and True are equal as keys.
    module = _traced(target, tuple(examples), form, tuple(map(type, examples)))
    need(module)
    return module


@functools.cache
def _core_table() -> Any:
    return core_aten_decompositions()


@functools.lru_cache(maxsize=1024)
def _traced(target: Any, examples: tuple[Any, ...], form: Any, _: object) -> Any:
    function = _core_table().get(target) or decomposition_table.get(target)
    table = {target: function} if function and not target.has_kernel_for_dispatch_key(_COMPOSITE) else {}

    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        args, kwargs = form.unflatten([next(given) if isinstance(each, _Example) else each for each in examples])
        return target(*args, **kwargs)

    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            tensors = [torch.empty(each.shape, dtype=each.dtype) for each in examples if isinstance(each, _Example)]
        module = make_fx(call, table, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    except Exception as error:  # A decomposition may decline a form of its op in any way.
        raise Unsupported from error
    return None if any(node.target is target for node in module.graph.nodes) else module
