"""How a tensor lies on a mesh."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from shardsat.base.errors import InputError, one_of, suggest
from shardsat.base.files import convert
from shardsat.sharding.mesh import Mesh
from shardsat.sharding.tensor import Shape, TensorType

Axes = tuple[str, ...]
REDUCTIONS = ("sum", "avg", "max", "min")

_ABSENT = "absent"
_TEXT = re.compile(r"\s*\[([^\[\]]*)\]((?:[\s,]*\w+\s*\([^()]*\))*)\s*")
_SPEC = re.compile(r"\s*(?:(?:[\w.]*\b(?:P|PartitionSpec))?\((.*)\)|\[([^\[\]]*)\])\s*")
_GROUP = re.compile(r"\(([^()]*)\)")
_FORM = "Write a layout like [dp, -, tp], [dp*tp, -] or [dp, -] sum(tp)."


class LayoutRecord(msgspec.Struct, forbid_unknown_fields=True):
    dims: list[list[str]]
    partial: dict[str, str] = {}


class Layout(NamedTuple):
    """For each tensor dim, the mesh axes that split it, major first; and the axes still to be reduced.

    On a partial axis each device holds one term of the true value, which `reduction` combines.
    The tensor is replicated on all other axes.
    """

    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduction: str = "sum"

    @classmethod
    def of(cls, dims: tuple[Axes, ...], partial: Axes = (), reduction: str = "sum") -> "Layout":
        """The one spelling of a layout, so that equal layouts compare equal."""
        return cls(dims, tuple(sorted(partial)), reduction if partial else "sum")

    @classmethod
    def replicated(cls, rank: int) -> "Layout":
        return cls(((),) * rank)

    @classmethod
    def parse(cls, given: "str | Layout | Mapping[str, Any]") -> "Layout":
        """Read the text form, `[dp*tp, -] sum(pp)`, JAX's `P(("dp", "tp"), None)`, or the JSON form."""
        if isinstance(given, Layout):
            dims, partial = given.dims, [(axis, given.reduction) for axis in given.partial]
        elif isinstance(given, str):
            dims, partial = _read_text(given)
        else:
            record = convert(given, LayoutRecord)
            dims, partial = tuple(map(tuple, record.dims)), list(record.partial.items())
        reductions = sorted({one_of(word, REDUCTIONS, "reduction") for _, word in partial})
        if len(reductions) > 1:
            raise InputError(f"the layout mixes {' and '.join(reductions)}. Use one reduction for all partial axes.")
        layout = cls.of(dims, tuple(axis for axis, _ in partial), *reductions)
        axes = [*layout.split_axes, *layout.partial]
        for axis in axes:
            if axes.count(axis) > 1:
                raise InputError(f"axis {axis!r} appears {axes.count(axis)} times in {layout}. Use each axis once.")
        return layout

    @property
    def split_axes(self) -> Axes:
        return sum(self.dims, ())

    @property
    def is_co_sharded(self) -> bool:
        return any(len(axes) > 1 for axes in self.dims)

    def with_dim(self, dim: int, axes: Axes) -> "Layout":
        return Layout((*self.dims[:dim], axes, *self.dims[dim + 1 :]), self.partial, self.reduction)

    def reduced(self, axes: Axes) -> "Layout":
        return Layout.of(self.dims, tuple(axis for axis in self.partial if axis not in axes), self.reduction)

    def only_on(self, kept: Axes) -> "Layout":
        dims = tuple(tuple(axis for axis in axes if axis in kept) for axes in self.dims)
        return Layout.of(dims, tuple(axis for axis in self.partial if axis in kept), self.reduction)

    def check(self, shape: Shape, mesh: Mesh) -> None:
        """Raise unless a tensor of this shape can lie so on this mesh."""
        for axis in (*self.split_axes, *self.partial):
            if axis not in mesh.names:
                raise InputError(f"the mesh {mesh} has no axis {axis!r}. {suggest(axis, mesh.names)}")
        if len(self.dims) != len(shape):
            raise InputError(
                f"the layout {self} has rank {len(self.dims)} and the tensor has rank {len(shape)}. "
                f"Give one entry per dim, like {Layout.replicated(len(shape))}."
            )
        for dim, (size, axes) in enumerate(zip(shape, self.dims, strict=True)):
            pieces = mesh.pieces(axes)
            if size % pieces:
                others = " or ".join(str(other) for other, length in enumerate(shape) if length % pieces == 0)
                remedy = f"Split dim {others} instead" if others else f"No dim divides by {pieces}: use fewer devices"
                raise InputError(
                    f"cannot split dim {dim} over {'*'.join(axes)!r}: its size, {size}, does not divide among "
                    f"{pieces} devices. {remedy}, or leave the dim whole with '-'."
                )

    def to_json(self) -> dict[str, Any]:
        return {"dims": [list(axes) for axes in self.dims], "partial": dict.fromkeys(self.partial, self.reduction)}

    @property
    def is_absent(self) -> bool:
        return self.reduction == _ABSENT

    def __str__(self) -> str:
        if self.is_absent:
            return _ABSENT
        text = f"[{', '.join('*'.join(axes) or '-' for axes in self.dims)}]"
        return f"{text} {self.reduction}({', '.join(self.partial)})" if self.partial else text


ABSENT = Layout((), (), _ABSENT)
"""Of a tensor that is not kept, or not made. Any tensor can be dropped for free, and no move brings one back."""

Layouts = tuple[Layout, ...]
"""Of an op's operands, and then of its results."""


def local_elements(tensor: TensorType, layout: Layout, mesh: Mesh) -> int:
    return 0 if layout.is_absent else tensor.elements // mesh.pieces(layout.split_axes)


def _from_jax_spelling(text: str) -> str:
    """`P(("dp", "tp"), None)` becomes `[dp*tp, None]`."""
    if not (spec := _SPEC.fullmatch(text)):
        return text
    entries = re.sub(r"""["']""", "", spec[1] or spec[2] or "").strip().removesuffix(",")
    return f"[{re.sub(_GROUP, lambda group: '*'.join(group[1].replace(',', ' ').split()) or '-', entries)}]"


def _read_text(text: str) -> tuple[tuple[Axes, ...], list[tuple[str, str]]]:
    match = _TEXT.fullmatch(_from_jax_spelling(text))
    if not match:
        raise InputError(f"cannot read {text!r}. {_FORM}")

    def axes_of(entry: str) -> Axes:
        axes = tuple(axis.strip() for axis in re.split(r"[*,]", entry))
        if not all(axis.isidentifier() for axis in axes):
            raise InputError(f"cannot read {entry.strip()!r} in {text!r}. {_FORM}")
        return axes

    entries = match[1].split(",") if match[1].strip() else []
    dims = tuple(() if entry.strip() in ("-", "None") else axes_of(entry) for entry in entries)
    return dims, [
        (axis, word) for word, axes in re.findall(r"(\w+)\s*\(([^()]*)\)", match[2]) for axis in axes_of(axes)
    ]
