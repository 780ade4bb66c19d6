"""Tracing each distinct call once, so that only the first layer of each kind is slow to capture.

Torch takes milliseconds to trace a call. What it records depends only on the function, on its plain arguments, and on
its tensors' shapes, strides and dtypes. So a call that was seen before gets a copy of the nodes that it left then.
The model's own Python still runs in full, and nothing is assumed of its layers.
"""

import contextlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout}
_QUERIES = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.shape.__get__, torch.Tensor.dtype.__get__}
_QUERIES |= {torch.Tensor.ndim.__get__}


class _Unrepeatable(Exception):
    """The call's trace may depend on more than its key holds."""


class _Result(NamedTuple):
    """A tensor that a call makes."""

    node: Any
    layout: Any
    """A meta tensor with its shape, strides and dtype."""
    fake_mode: Any
    device: Any
    requires_grad: bool
    base: int | None
    """Which operand it is a view of."""


class _Trace(NamedTuple):
    nodes: list[Any]
    before: list[Any]
    """The node of each operand."""
    after: list[Any]
    """An op that returns its operand, as one in place does, becomes that operand's node."""
    results: list[_Result | int]
    """A number stands for that operand."""
    container: Any
    """The type of the sequence of results. None for a lone result, or for none."""


class Repeats(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._traces: dict[Hashable, _Trace | None] = {}
        self._tracer: Any = None
        self._trained = torch.ones((), requires_grad=True)

    def inside(self, module: Any) -> contextlib.AbstractContextManager[Any]:
        """This must see each call before the modes that torch.export enters. A hook would not run after an error."""
        usual = module._call_impl

        def call(*args: Any, **kwargs: Any) -> Any:
            self._tracer = self._tracer or proxy_tensor.get_proxy_mode().tracer
            with self:
                return usual(*args, **kwargs)

        return mock.patch.object(module, "_call_impl", call)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        operands: list[Any] = []
        with torch._C.DisableTorchFunction():
            if function in _QUERIES and type(args[0]) is FakeTensor:
                return function(*args, **kwargs)
            key = self._key(function, args, kwargs, operands)
            if trace := self._traces.get(key):
                return self._copy(trace, operands)
            written = [each for each in (*args[:1], kwargs.get("out")) if type(each) is FakeTensor]
            untrained = [each for each in written if not each.requires_grad]
            before, last = [self._node(each) for each in operands if key], self._tracer.graph._root.prev
        returned = function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for each in untrained:
                if each.requires_grad:  # By a change in place, which reaches all that share its values.
                    for other in vars(_root(each)).get("family", ()):
                        self._need_gradient(other)
            if key and key not in self._traces:
                self._traces[key] = None
                if _is_torchs(function) and key == self._key(function, args, kwargs, []):
                    with contextlib.suppress(_Unrepeatable):
                        self._traces[key] = self._trace(last, before, operands, returned)
        return returned

    def _key(self, function: Any, args: Any, kwargs: Any, operands: list[Any]) -> Hashable | None:
        """Also lists the call's distinct tensors in `operands`."""
        if getattr(proxy_tensor.get_proxy_mode(), "tracer", None) is not self._tracer:
            return None
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = torch.is_grad_enabled(), autocast, torch.get_default_dtype()
        try:
            return function, modes, tuple(kwargs), self._described((*args, *kwargs.values()), operands)
        except _Unrepeatable:
            return None

    def _described(self, value: Any, operands: list[Any]) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is float:  # In which -0.0 is not 0.0.
            return value.hex()
        if kind in (tuple, list, torch.Size):
            return kind, *(self._described(each, operands) for each in value)
        if kind is slice:
            return kind, self._described((value.start, value.stop, value.step), operands)
        if (place := _place(value, operands)) is not None:
            return place
        self._node(value)
        operands.append(value)
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device, value.requires_grad

    def _node(self, tensor: Any) -> Any:
        """Torch computes with the values of small constants, and has a symbol of its own for each unknown size."""
        if type(tensor) is not FakeTensor or tensor.constant is not None or tensor._has_symbolic_sizes_strides:
            raise _Unrepeatable
        slot = self._tracer.tensor_tracker.get(tensor)
        if slot is None or slot.constant is not None or tensor.layout != torch.strided or tensor.is_complex():
            raise _Unrepeatable
        return slot.proxy.node

    def _trace(self, last: Any, before: list[Any], operands: list[Any], returned: Any) -> _Trace:
        nodes = []
        while (last := last.next) is not self._tracer.graph._root:
            nodes.append(last)
        container = type(returned) if isinstance(returned, tuple | list) else None
        tensors = returned if container else [] if returned is None else [returned]
        after, known = list(map(self._node, operands)), {*before, *nodes}
        is_closed = all(_is_plain(node) and known.issuperset(node.all_input_nodes) for node in nodes)
        is_distinct = len(set(before)) == len(before) and len(set(map(id, tensors))) == len(tensors)
        if not (nodes and is_closed and is_distinct and known.issuperset([*after, *map(self._node, tensors)])):
            raise _Unrepeatable
        return _Trace(nodes, before, after, [self._result(each, operands) for each in tensors], container)

    def _result(self, tensor: Any, operands: list[Any]) -> _Result | int:
        if (place := _place(tensor, operands)) is not None:
            return place
        storage = tensor.untyped_storage()
        with _disable_current_modes():
            layout = torch.empty(0, dtype=tensor.dtype, device="meta")
            layout.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        base = _place(storage, [each.untyped_storage() for each in operands]) if tensor._is_view() else None
        return _Result(self._node(tensor), layout, tensor.fake_mode, tensor.device, tensor.requires_grad, base)

    def _copy(self, trace: _Trace, operands: list[Any]) -> Any:
        graph, copies = self._tracer.graph, dict(zip(trace.before, map(self._node, operands), strict=True))
        for node in trace.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            stem = graph._target_to_str(getattr(node.target, "overloadpacket", node.target).__name__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, stem)
            copies[node].meta = dict(node.meta)
        for operand, before, after in zip(operands, trace.before, trace.after, strict=True):
            if after is not before:
                self._bind(operand, copies[after])
        results = [
            operands[each] if isinstance(each, int) else self._made(each, operands, copies[each.node])
            for each in trace.results
        ]
        return trace.container(results) if trace.container else next(iter(results), None)

    def _made(self, result: _Result, operands: list[Any], node: Any) -> Any:
        tensor = FakeTensor(result.fake_mode, result.layout, result.device)
        if result.requires_grad:
            self._need_gradient(tensor)
        elif result.base is not None:  # Torch does not know that this is a view.
            root = _root(operands[result.base])
            tensor.family = vars(root).setdefault("family", [root])
            tensor.family.append(tensor)
        self._bind(tensor, node)
        return tensor

    def _need_gradient(self, tensor: Any) -> None:
        if not tensor.requires_grad and tensor.is_floating_point():
            _derive(self._trained, [tensor])

    def _bind(self, tensor: Any, node: Any) -> None:
        self._tracer.tensor_tracker[tensor] = proxy_tensor._ProxyTensor(torch.fx.Proxy(node, self._tracer), None)


class _Derived(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor need a gradient without being a leaf, which could not be changed in place."""

    @staticmethod
    def forward(_: Any, __: Any, boxed: list[Any]) -> Any:
        return boxed[0]


_derive = super(torch.autograd.Function, _Derived).apply  # Past the watch on the model's own such functions.


def _place(value: object, among: list[Any]) -> int | None:
    return next((place for place, each in enumerate(among) if each is value), None)


def _root(tensor: Any) -> Any:
    return tensor._base if tensor._is_view() else tensor


def _is_torchs(function: Any) -> bool:
    """Others may offer their functions to torch's modes too, and those could depend on anything."""
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


def _is_plain(node: Any) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
    return (
        is_op
        and "unbacked_bindings" not in node.meta
        and not isinstance(node.meta.get("val"), torch.types.py_sym_types)
    )
