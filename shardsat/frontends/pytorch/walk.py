"""Lowering an FX graph node by node: by our own table, by torch's decompositions, or else as an unknown op."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree

from shardsat.base.errors import InputError, located
from shardsat.frontends import composites
from shardsat.frontends.lowering import Lowerer, Ref, Unsupported, need, our_dtype
from shardsat.frontends.pytorch.aten import LOWERINGS
from shardsat.frontends.pytorch.aten.registry import Updated
from shardsat.frontends.pytorch.complex_numbers import from_pairs, lower_complex
from shardsat.frontends.pytorch.decompositions import decomposition, qualified_name
from shardsat.frontends.pytorch.mutation import functional_form, is_view, mutates, written_through
from shardsat.sharding.tensor import TensorType

_MAX_DEPTH = 8
# Bytes are held in a wider dtype, so a cast to them has to wrap by itself.
_CASTS = ("aten.to", "aten._to_copy", "aten.type_as")
_DATA_DEPENDENT = (
    "its result's shape or value is known only from the data, and a plan needs fixed shapes. "
    "Use a mask or a fixed-size top-k in its place."
)


def example_type(example: Any) -> TensorType:
    """Of a complex tensor, that of each part."""
    return TensorType.checked([_fixed(size) for size in example.shape], our_dtype(example.dtype.to_real()))


def constant_of(to: Lowerer, value: Any, name: str) -> Any:
    if value.is_complex():
        return from_pairs(to, constant_of(to, torch.view_as_real(value), name))
    wide = value.detach().cpu().double() if value.is_floating_point() else value.cpu()
    return to.constant(wide.numpy(), name, our_dtype(value.dtype))


def _fixed(number: Any) -> Any:
    """A dynamic size is taken as it was in the example."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if number.node.hint is None:
        raise InputError(_DATA_DEPENDENT)
    return number.node.hint


class Walk:
    """Holds each node's value: a Ref, None for an empty tensor, a list of them, or a plain number.

    An in-place op writes through its views to their base. The base's other views are then taken again when read.
    """

    def __init__(self, to: Lowerer, depth: int = 0) -> None:
        self._to = to
        self._depth = depth
        self._values: dict[Any, Any] = {}
        self._bases: dict[Any, Any] = {}
        self._same: set[Any] = set()
        """The nodes that are their base under another name."""
        self._versions: dict[Any, int] = {}
        self._writes = 0

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """An argument that is a node is shared with the caller, in-place changes and all."""
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(argument, torch.fx.Node):
                self._alias(node, argument)
            else:
                self._values[node] = argument
        for node in _live_nodes(module.graph):
            if node.op == "output":
                return list(_pytree.tree_leaves(torch.fx.node.map_arg(node.args[0], self.read)))
            if node.op == "get_attr":
                self._values[node] = self._attribute(node, operator.attrgetter(node.target)(module))
            elif node.op != "placeholder":
                with (
                    located(f"cannot import {node.name!r} ({node.target})")
                    if not self._depth
                    else contextlib.nullcontext()
                ):
                    self._visit(node)
        return []

    def read(self, node: Any) -> Any:
        base = node
        while base in self._bases:
            base = self._bases[base]
        if self._versions.get(node, 0) < self._versions.get(base, 0):
            self._values[node] = self.read(self._bases[node]) if node in self._same else self._lower(node, node.target)
            self._versions[node] = self._writes
        return self._values[node]

    def _attribute(self, node: Any, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        self._to.begin(node.name)
        return constant_of(self._to, value, node.name) if value.numel() else None

    def _visit(self, node: Any) -> None:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            self._values[node] = self._region(node)
        elif mutates(node):
            self._write(node.args[0], self._lower(node, functional_form(node.target)))
            self._alias(node, node.args[0])
        else:
            self._values[node], self._versions[node] = self._lower(node, functional_form(node.target)), self._writes
            if is_view(node, self._bases):
                self._bases[node] = node.args[0]

    def _alias(self, node: Any, base: Any) -> None:
        self._values[node], self._bases[node], self._versions[node] = self.read(base), base, self._writes
        self._same.add(node)

    def _write(self, node: Any, value: Any) -> None:
        while node in self._bases and value is not None:
            base = self._bases[node]
            if node not in self._same:
                arguments = torch.fx.node.map_arg(node.args[1:], self.read)
                value = written_through(self._to, node, self.read(base), value, arguments)
            node = base
        if value is not None:
            self._writes += 1
            self._values[node], self._versions[node] = value, self._writes

    def _region(self, node: Any) -> list[Any]:
        """A body under no_grad or autocast, or the two branches of a condition, which both run."""
        to, name = self._to, node.target.__name__
        if name == "cond":
            flag, *branches = torch.fx.node.map_arg(node.args[:3], self.read)
            results = [self.run(branch, node.args[3]) for branch in branches]
            return [to.elementwise("where", flag, *pair) for pair in zip(*results, strict=True)]
        if name not in ("wrap_with_set_grad_enabled", "wrap_with_autocast", "tag_activation_checkpoint"):
            return self._unknown(node, name)
        at = next(index for index, each in enumerate(node.args) if isinstance(each, torch.fx.Node))
        values = self.run(self.read(node.args[at]), node.args[at + 1 :])
        frozen = name == "wrap_with_set_grad_enabled" and not node.args[0]
        return [to.op("stop_gradient", each) if frozen and isinstance(each, Ref) else each for each in values]

    def _lower(self, node: Any, target: Any) -> Any:
        to, example = self._to, node.meta.get("val")
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self.read)
        if target is operator.getitem:
            need(args[1] < len(args[0]))
            return args[0][args[1]]
        examples = list(example) if isinstance(example, list | tuple) else [example]
        if not any(isinstance(each, torch.Tensor) for each in examples):
            return _fixed(example)
        types = [example_type(each) if _has_elements(each) else None for each in examples]
        if not any(types):
            return None if isinstance(example, torch.Tensor) else types
        name = qualified_name(target)
        to.begin(node.name, next(filter(None, types)))
        if any(_is_complex(each.meta.get("val")) for each in (node, *node.all_input_nodes)):
            with contextlib.suppress(Unsupported):
                return lower_complex(to, name.removeprefix("aten."), args, kwargs, _is_complex(example))
            raise InputError("of complex numbers, only products and views are supported. Use real and imaginary parts.")
        for attempt in () if to.rule_for(name) else (self._by_table, self._by_decomposition):
            with contextlib.suppress(Unsupported, InputError):
                results = attempt(node, target, args, kwargs)
                results = [*results, *[None] * (len(types) - len(results))]
                # A lowering may leave out results that nothing reads, such as a norm's statistics.
                need(all(results[user.args[1]] or not types[user.args[1]] for user in _picks(node)))
                results = [each and kind and to.conform(each, kind) for each, kind in zip(results, types, strict=True)]
                break
        else:
            results = self._unknown(node, name)
        return results[0] if isinstance(example, torch.Tensor) else results

    def _by_table(self, node: Any, target: Any, args: Any, kwargs: Any) -> list[Any]:
        lowering = LOWERINGS.get(qualified_name(target).removeprefix("aten."))
        if lowering is None:
            raise Unsupported
        try:
            result = lowering(self._to, *args, **kwargs)
        except (TypeError, IndexError, ZeroDivisionError):  # An overload, or a rank of 0, that it was not written for.
            raise Unsupported from None
        if qualified_name(target) in _CASTS and node.meta["val"].dtype == torch.uint8 != node.args[0].meta["val"].dtype:
            result = composites.remainder(self._to, self._to.cast(result, "i64"), 256, floored=True)
        if isinstance(result, Updated):
            for position, value in result.arguments.items():
                self._write(node.args[position], self._to.cast(value, self._to.dtype(args[position])))
            result = result.value
        return result if isinstance(result, list) else [result]

    def _by_decomposition(self, node: Any, target: Any, args: Any, kwargs: Any) -> list[Any]:
        need(self._depth < _MAX_DEPTH)
        examples = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: _fixed(each.meta["val"]))
        module = decomposition(target, *examples)
        pairs = zip(_pytree.tree_leaves(examples), _pytree.tree_leaves((args, kwargs)), strict=True)
        return Walk(self._to, self._depth + 1).run(module, [value for each, value in pairs if torch.is_tensor(each)])

    def _unknown(self, node: Any, name: str) -> list[Any]:
        """Inside a decomposition, it is the outer op that the user knows by name."""
        need(not self._depth or self._to.rule_for(name))
        operands = _pytree.tree_leaves(torch.fx.node.map_arg((node.args, node.kwargs), self.read))
        examples = _pytree.tree_leaves([node.meta["val"]])
        types = [example_type(each) for each in examples if _has_elements(each)]
        self._to.begin(node.name)
        results = iter(self._to.foreign(name, [each for each in operands if isinstance(each, Ref)], types))
        return [next(results) if _has_elements(each) else None for each in examples]


def _has_elements(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(_fixed(size) for size in example.shape)


def _is_complex(example: Any) -> bool:
    return any(isinstance(each, torch.Tensor) and each.is_complex() for each in _pytree.tree_leaves([example]))


def _picks(node: Any) -> list[Any]:
    return [user for user in node.users if user.target is operator.getitem and user.users]


def _live_nodes(graph: Any) -> list[Any]:
    """Without the assertions and all else that neither reaches an output nor changes a tensor."""
    live: set[Any] = set()
    for node in reversed(graph.nodes):
        is_region = isinstance(node.target, torch._ops.HigherOrderOperator)
        if node.op == "output" or is_region or mutates(node) or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]
