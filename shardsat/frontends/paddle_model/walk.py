"""From the JSON of a Paddle program to a graph. It needs neither Paddle nor the weights."""

import contextlib
import inspect
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.extras import in_brief
from shardsat.frontends.lowering import Lowerer, Ref, Unsupported, need, our_dtype
from shardsat.frontends.paddle_model.operators import ON_NUMBERS, OPERATORS
from shardsat.graph.graph import Graph
from shardsat.sharding.tensor import TensorType

Value = Ref | np.ndarray | list[Any] | None
"""A tensor, numbers that are known already, a list of either, or an optional operand that is left out."""

_BOOKKEEPING = ("struct_name", "place", "stop_gradient", "op_role", "op_callstack", "origin_id", "chunk_id")
_MOST_KNOWN_ELEMENTS = 16
_GENERATED_NAME = re.compile(r"\w+_\d+\.[wb]_\d+")
_DTYPES = {"index": "i64", "ui8": "uint8", "i16": "int16", "f8e4m3fn": "f8", "f8e5m2": "f8"}


def is_program(data: object) -> bool:
    return isinstance(data, dict) and {"base_code", "program"} <= data.keys()


def import_saved(
    data: Any, name: str, rules: Mapping[str, str], open_sizes: Sequence[int | None], train: bool
) -> Graph:
    """`paddle.jit.save` writes dropout and batch norms in their test mode, which `train` undoes."""
    graph = import_program(data, name, rules, open_sizes=open_sizes, train=train)
    if generated := next(filter(_GENERATED_NAME.fullmatch, graph.parameters), None):
        warnings.warn(
            f"the file has only the names that Paddle made up, such as {generated!r}, which is a parameter's .name. "
            "For those of named_parameters(), give the model as file.py:function.",
            Notice,
            stacklevel=2,
        )
    return graph


def import_program(
    data: Any,
    name: str,
    rules: Mapping[str, str],
    *,
    names: Mapping[str, str] | None = None,
    open_sizes: Sequence[int | None] = (),
    train: bool = False,
) -> Graph:
    """`names` renames the parameters. `open_sizes` are for each input's first dims, where the program has -1."""
    walk = _Walk(Lowerer(Graph(name), rules), names or {}, open_sizes, train)
    try:
        return walk.run(data["program"]["regions"][0]["blocks"][0]["ops"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"it is not a program as Paddle 3 writes them ({in_brief(error)}). Save it again with paddle.jit.save."
        ) from None


class _Walk:
    def __init__(self, to: Lowerer, names: Mapping[str, str], open_sizes: Sequence[int | None], train: bool) -> None:
        self._to = to
        self._names = names
        self._open_sizes = open_sizes
        self._train = train
        self._values: dict[int, Value] = {0: None}
        self._types: dict[int, Any] = {}
        self._unread: dict[int, Any] = {}
        """Parameters enter the graph as they are first read. The program lists them in no useful order."""

    def run(self, ops: list[Any]) -> Graph:
        for op in ops:
            if op["#"] == "p":
                self._unread[op["O"]["%"]] = op
                continue
            kind = op["#"].partition(".")[2].rstrip("_")
            with located(f"cannot import {kind}"):
                self._visit(kind, op)
        for number in list(self._unread):
            self._read(number)
        return self._to.finish()

    def _read(self, number: int) -> Value:
        if op := self._unread.pop(number, None):
            name, (shape, dtype), (_, stops_gradient, *_) = op["A"][3], _type_of(op["O"]["TT"]), op["OA"]
            is_trained = not stops_gradient and TensorType((), dtype).is_float
            self._values[number] = Ref(self._to.graph.parameter(self._names.get(name, name), shape, dtype, is_trained))
        return self._values[number]

    def _visit(self, kind: str, op: Any) -> None:
        attrs = {each["N"]: _plain(each["AT"]) for each in op["A"] if each["N"] not in _BOOKKEEPING}
        if self._train and attrs.get("is_test"):
            attrs["is_test"] = False
        given = [each["%"] for each in op["I"]]
        made = {each["%"]: each["TT"] for each in op["O"] if each["TT"]["#"] != "NULL"}
        if "regions" in op:
            raise InputError(
                "it is control flow that depends on the data. Use paddle.where, or a loop of fixed length."
            )
        self._types |= made
        self._to.begin(kind)
        if op["#"] == "0.combine":
            results: Sequence[Value] = [list(map(self._read, given))]
        elif op["#"] == "0.split":
            results = _flat(self._read(given[0]))
        elif kind == "data":
            results = [self._input(attrs["name"], *_type_of(op["O"][0]["TT"]))]
        elif kind == "fetch":
            self._to.output(self._tensor(given[0]), attrs["name"])
            results = []
        else:
            results = self._worked_out(kind, given, attrs, [*made.values()]) or self._lowered(kind, given, attrs, made)
        self._values |= dict.fromkeys(made) | dict(zip(made, results, strict=False))

    def _input(self, name: str, shape: Sequence[int], dtype: str) -> Ref:
        sizes = [size if size >= 0 else dict(enumerate(self._open_sizes)).get(at) for at, size in enumerate(shape)]
        if None in sizes:
            flag = dict(enumerate(("--batch", "--seq") * bool(self._open_sizes))).get(sizes.index(None))
            raise InputError(
                f"dim {sizes.index(None)} of the input {name!r} is open, and a plan needs fixed shapes. "
                f"Give {flag or 'its size in the InputSpec'}."
            )
        return Ref(self._to.graph.input(name, *TensorType.checked(sizes, dtype)))

    def _worked_out(self, kind: str, given: list[int], attrs: dict[str, Any], types: list[Any]) -> list[Value]:
        """Shapes and settings are operands in Paddle, and ops compute them."""
        operands = list(map(self._read, given))
        if kind in ("shape", "shape64"):
            return [np.array(self._to.shape(self._tensor(given[0])))]
        if kind in ON_NUMBERS and all(map(_is_known, operands)):
            shape, dtype = _type_of(types[0])
            if math.prod(shape) <= _MOST_KNOWN_ELEMENTS and -1 not in shape:
                numbers = np.asarray(ON_NUMBERS[kind](*operands, **attrs))
                numbers = numbers.astype(float if TensorType((), dtype).is_float else bool if dtype == "bool" else int)
                return [numbers.reshape(shape) if numbers.ndim else np.full(shape, numbers)]
        return []

    def _lowered(self, kind: str, given: list[int], attrs: dict[str, Any], made: dict[int, Any]) -> list[Any]:
        to, types = self._to, [*made.values()]
        if kind in OPERATORS and not to.rule_for(kind):
            lower, tensors = OPERATORS[kind]
            with contextlib.suppress(Unsupported):
                operands = [*map(self._tensor, given[:tensors]), *map(self._numbers, given[len(given[:tensors]) :])]
                need(_takes(lower, [to, *operands], attrs))
                to.begin(kind, TensorType(*_type_of(_members(types[0])[0])))
                found = lower(to, *operands, **attrs)
                return list(map(self._conformed, found if isinstance(found, tuple) else [found], types))
        if any(-1 in _type_of(each)[0] for whole in types for each in _members(whole)):
            raise InputError("it has no lowering, and its shape is open. Give every size in the InputSpec.")
        read = [each for number in given for each in _flat(self._tensor(number))]
        flat = [TensorType.checked(*_type_of(each)) for whole in types for each in _members(whole)]
        results = iter(to.foreign(kind, read, flat))
        return [[next(results) for _ in _members(whole)] if _is_list(whole) else next(results) for whole in types]

    def _conformed(self, result: Any, declared: Any) -> Value:
        if isinstance(result, list):
            return list(map(self._conformed, result, declared["D"]))
        if result is None:
            return None
        (sizes, dtype), shape = _type_of(declared), self._to.shape(result)
        need(len(sizes) == len(shape) and all(size in (-1, own) for size, own in zip(sizes, shape, strict=True)))
        return self._to.cast(result, dtype)

    def _tensor(self, number: int) -> Any:
        def converted(value: Value, declared: Any) -> Any:
            if isinstance(value, list):
                return list(map(converted, value, declared["D"]))
            if isinstance(value, np.ndarray):
                return self._to.constant(value, "constant", _type_of(declared)[1]) if value.size else None
            return value

        if (value := self._read(number)) is None and number:
            raise InputError("it reads a result that an earlier op has only for its own backward pass. Leave it out.")
        return converted(value, self._types.get(number))

    def _numbers(self, number: int) -> list[Any]:
        need(_is_known(value := self._read(number)))
        return [each for array in _flat(value) for each in np.ravel(array).tolist()]


def _takes(lower: Any, operands: list[Any], attrs: dict[str, Any]) -> bool:
    """An attribute that a lowering has no argument for is never dropped. The op then counts as unknown."""
    try:
        inspect.signature(lower).bind(*operands, **attrs)
    except TypeError:
        return False
    return True


def _flat(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_known(value: Value) -> bool:
    return all(isinstance(each, np.ndarray) for each in _flat(value))


def _is_list(declared: Any) -> bool:
    return bool(declared["#"] == "0.t_vec")


def _members(declared: Any) -> list[Any]:
    return (declared["D"] or []) if _is_list(declared) else [declared]


def _type_of(declared: Any) -> tuple[tuple[int, ...], str]:
    if declared["#"] != "0.t_dtensor":
        raise InputError("it works on something other than dense tensors, such as a list that grows. Use paddle.stack.")
    element = declared["D"][0]["#"].partition(".t_")[2]
    return tuple(declared["D"][1]), our_dtype(_DTYPES.get(element, element))


def _plain(attribute: Any) -> Any:
    if not isinstance(attribute, dict):
        return attribute
    if "VD" in attribute:  # JSON has no infinities.
        return float(attribute["VD"])
    value = attribute.get("D")
    if attribute["#"].endswith(".a_scalar"):
        return value[-1]  # type: ignore[index]
    return list(map(_plain, value)) if isinstance(value, list) else value
