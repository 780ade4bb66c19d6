"""SIMD: eight floats at a time, for use inside kernels.

Tables are a few dozen cells wide, too narrow for the compiler's own vectoriser, whose set-up costs more than the
loop. LLVM lowers these to whatever the processor has. Each lane is rounded exactly as a lone float would be.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
"""A load or store touches this many cells, so an array needs as many to spare at its end."""

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_LanesType = type("LanesType", (types.Type,), {"__module__": __name__})
_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    cells = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(cells, [args[1]]), _VECTOR.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _load(_: Any, array: Any, start: Any) -> Any:
    return _lanes(array, types.intp), lambda *call: call[1].load(_address(*call), align=8)


def _store(_: Any, array: Any, start: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, _lanes), emit


def _filled(_: Any, value: Any) -> Any:
    return _lanes(types.float64), lambda _, builder, __, args: _spread(builder, args[0])


def _lesser(_: Any, one: Any, other: Any) -> Any:
    """`other` wherever `one` is not a number."""
    return _lanes(_lanes, _lanes), lambda _, builder, __, args: builder.select(builder.fcmp_ordered("<", *args), *args)


def _root(_: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f64"), args)

    return _lanes(_lanes), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Lanes on the left, and lanes or a float on the right."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], _spread(builder, args[1]))

    type_callable(operation)(lambda _: lambda left, right: _lanes if left == _lanes else None)
    for right in (_lanes, types.float64):
        lower_builtin(operation, _lanes, right)(emit)


load, store, filled, lesser, root = map(intrinsic, (_load, _store, _filled, _lesser, _root))
_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
