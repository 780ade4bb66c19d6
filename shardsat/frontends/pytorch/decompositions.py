"""Torch's own definitions of its ops in terms of simpler ones."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

from shardsat.frontends.lowering import need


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
    def trace(function: Any) -> Any:
        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            args, kwargs = form.unflatten([next(given) if isinstance(each, _Example) else each for each in examples])
            result = function(*args, **kwargs)
            return tuple(result) if isinstance(result, tuple) else result  # A named tuple would be traced as an op.

        with FakeTensorMode(allow_non_fake_inputs=True):
            tensors = [torch.empty(each.shape, dtype=each.dtype) for each in examples if isinstance(each, _Example)]
        return make_fx(call, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)

    # An op that torch defines by others falls apart just by being called.
    for function in filter(None, (target, _core_table().get(target), decomposition_table.get(target))):
        with contextlib.suppress(Exception):  # A decomposition may decline a form of its op in any way.
            module = trace(function)
            if not any(node.target is target for node in module.graph.nodes):
                return module
    return None
