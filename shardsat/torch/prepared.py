"""Kernels that are bound to one op on one device, so that a step does none of the working out again."""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardsat.rules.ops.definition import Node
from shardsat.rules.ops.einsum import equation_of
from shardsat.rules.ops.pieces import slice_bounds
from shardsat.rules.ops.views import permutation
from shardsat.runtime.kernels.call import KERNELS, Call
from shardsat.runtime.kernels.library import Array
from shardsat.torch.cluster import alone

Prepared = Callable[..., Any]
"""Takes the operands' blocks, and returns the result's, or a list of them."""

CPU_ELEMENTS = 2**17
"""On a CPU, the temporaries of a smaller tensor are not worth the time that it takes to avoid them."""

_MOST_SLABS = 32
_RESHAPES = ("identity", "stop_gradient", "reshape", "squeeze", "unsqueeze", "flatten")
_SAME_IN_TORCH = ("add", "subtract", "multiply", "divide", "negative", "exp", "log", "tanh", "sqrt", "rsqrt", "sigmoid")


def prepared(call: Call) -> Prepared:
    """For an op whose blocks have fixed shapes, and that needs neither a draw nor a count."""
    node, library = call.node, call.library
    dtypes = [library.dtype(each.dtype) for each in node.signature.results]
    if all(library.dtype(each.dtype) == dtypes[0] for each in node.signature.operands) and (direct := _direct(call)):
        return direct
    kernel = library.fused.get(node.op, KERNELS[node.op])

    def run(*blocks: Array) -> list[Array]:
        found = kernel(call, *blocks)
        pairs = zip(found if isinstance(found, list) else [found], dtypes, strict=True)
        results = [each if each.dtype == dtype else each.to(dtype) for each, dtype in pairs]
        return results if node.signature.is_view else list(map(alone, results))

    return run


def takes_any_length(node: Node) -> bool:
    """Whether a cheap op's prepared kernel works on experts' queues too, which may be longer than their types say."""
    if node.op in ("slice", "pad", "split", "split_with_num", "concat"):
        return not node.attrs.get("decrease_axis")
    is_elementwise = all(each.shape in ((), node.signature.results[0].shape) for each in node.signature.operands)
    return is_elementwise and not node.signature.is_view and node.op not in ("with_slope", "expand")


def _direct(call: Call) -> Prepared | None:
    """Where one call of torch's does it all. The operands have the result's dtype."""
    op, attrs, shape = call.node.op, call.attrs, call.shape
    if op in _SAME_IN_TORCH and call.node.signature.results[0].is_float:
        function: Prepared = getattr(torch, op)
        return function
    if op in _RESHAPES:
        return lambda x: x if x.shape == shape else x.reshape(shape)
    if op == "transpose":
        order = permutation(attrs["perm"], len(shape))
        return lambda x: x.permute(order)
    if op == "slice" and not attrs["decrease_axis"]:
        whole = call.node.signature.operands[0].shape
        bounds = zip(slice_bounds(whole, attrs), whole, strict=True)
        index = tuple(slice(None) if pair == (0, size) else slice(*pair) for pair, size in bounds)
        return lambda x: alone(x[index])
    if op == "pad":
        margins = [each for pair in reversed(attrs["paddings"]) for each in pair]
        return lambda x: torch.constant_pad_nd(x, margins, attrs["value"])
    return _as_one_product(call) if op in ("einsum", "matmul") and len(call.operands) == 2 else None


def _as_one_product(call: Call) -> Prepared | None:
    """As a product of two matrices, if every label is in just two of the three terms."""
    (left, right), result = equation_of(call.node)
    sizes: dict[str, int] = {}
    for term, part in zip((left, right), call.operands, strict=True):
        for label, span in zip(term, part, strict=True):
            if sizes.setdefault(label, span.size) != span.size or term.count(label) > 1:
                return None
    if any((left + right + result).count(label) != 2 for label in sizes):
        return None
    is_swapped = bool(result) and result[0] in right
    left, right = (right, left) if is_swapped else (left, right)
    summed = [label for label in left if label in right]
    rows, columns = ([label for label in result if label in term] for term in (left, right))
    first, second = _as_matrix(left, rows, summed, sizes), _as_matrix(right, summed, columns, sizes)
    shape, order = [sizes[label] for label in rows + columns], [(rows + columns).index(label) for label in result]

    def multiply(x: Array, y: Array) -> Array:
        x, y = (y, x) if is_swapped else (x, y)
        product = _product(first(x), second(y)).view(shape)
        return product if order == sorted(order) else product.permute(order)

    return multiply if call.node.signature.results[0].is_float else None


def _product(x: Array, y: Array) -> Array:
    """Most CPUs first make all of a 16-bit product in 32 bits, so there a large one is made in slabs of rows."""
    slabs = min(_MOST_SLABS, len(x) * y.shape[1] // CPU_ELEMENTS)
    if slabs < 2 or not x.is_cpu or x.element_size() > 2:
        return torch.mm(x, y)
    product = x.new_empty((len(x), y.shape[1]))
    for rows, slab in zip(x.chunk(slabs), product.chunk(slabs), strict=True):
        torch.mm(rows, y, out=slab)
    return product


def _as_matrix(term: str, rows: list[str], columns: list[str], sizes: dict[str, int]) -> Callable[[Array], Array]:
    height, width = (math.prod(sizes[label] for label in side) for side in (rows, columns))
    if list(term) == rows + columns:
        return lambda x: x.reshape(height, width)
    if list(term) == columns + rows:
        return lambda x: x.reshape(width, height).T
    order = [term.index(label) for label in rows + columns]
    return lambda x: x.permute(order).reshape(height, width)
