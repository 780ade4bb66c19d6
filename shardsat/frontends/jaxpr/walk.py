"""From a JAX function to a graph: its arguments by name, and its jaxpr with calls inlined and scans unrolled."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from shardsat.base.errors import InputError, Notice, located
from shardsat.base.extras import in_brief
from shardsat.frontends.jaxpr.primitives import PRIMITIVES, select
from shardsat.frontends.lowering import Lowerer, Operand, Ref, Unsupported, our_dtype
from shardsat.graph.builder import Returned, unused_name
from shardsat.graph.graph import Graph
from shardsat.sharding.tensor import TensorType

_WEIGHT_ARGUMENTS = ("params", "parameters", "weights", "variables")
_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_MAX_SCAN_LENGTH = 4096


def import_function(
    function: Callable[..., Any], args: Sequence[Any], parameters: int | Sequence[int] | None, rules: Mapping[str, str]
) -> Graph:
    try:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*args)
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise InputError(
            f"JAX cannot trace the function ({in_brief(error)}). Check the arguments' sizes, that no shape or "
            "Python branch depends on an array's values, and bind arguments that are not arrays beforehand."
        ) from None
    to = Lowerer(Graph(getattr(function, "__name__", "function")), rules)
    names = _argument_names(function, len(args))
    if parameters is None:
        parameters = next((index for index, name in enumerate(names) if name in _WEIGHT_ARGUMENTS), 0)
    weights = {parameters} if isinstance(parameters, int) else set(parameters)
    if not weights <= set(range(len(args) or 1)):
        raise InputError(f"parameters is {parameters}, and there are {len(args)} arguments. Number them from 0.")
    sources = []
    for ((argument, *path), _), variable in zip(
        jax.tree.leaves_with_path(tuple(args)), closed.jaxpr.invars, strict=True
    ):
        is_weight = argument.idx in weights
        # The one tree of weights goes by its own keys, as a checkpoint of it would.
        prefix = [] if path and is_weight and len(weights) == 1 else [names[argument.idx]]
        name = unused_name(".".join([*prefix, *(_key(each) for each in path)]), to.graph.types)
        with located(f"argument {name!r}"):
            tensor = _type_of(variable.aval)
        sources.append(Ref((to.graph.parameter if is_weight else to.graph.input)(name, *tensor)))
    outputs = iter(_Walk(to).run(closed, sources))
    named: list[Returned] = [
        to.output(to.cast(to.tensor(value), _type_of(result).dtype), ".".join(map(_key, path)) or "output")
        for (path, result), value in zip(jax.tree.leaves_with_path(results), outputs, strict=True)
        if value is not None
    ]
    to.graph.returns = named[0] if len(named) == 1 else named
    return to.finish()


def _key(entry: Any) -> str:
    return str(jax.tree_util.keystr([entry], simple=True))


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    names = []
    with contextlib.suppress(ValueError, TypeError):
        declared = inspect.signature(function).parameters.values()
        names = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{index}" for index in range(len(names), count))][:count]


def _type_of(aval: Any) -> TensorType:
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return TensorType.checked(aval.shape, "i64" if is_key else our_dtype(aval.dtype))


class _Walk:
    """A value is a Ref, a plain number for a 0-d literal, or None for an empty array."""

    def __init__(self, to: Lowerer) -> None:
        self._to = to
        self._warned: set[str] = set()
        self._seeds: dict[Operand, int] = {}
        """By key, so that two draws with one key give one mask."""
        self._wrapped: dict[Operand, Sequence[Ref]] = {}

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True))

        def read(variable: Any) -> Any:
            return self._constant(variable.val) if isinstance(variable, core.Literal) else values[variable]

        for equation in jaxpr.eqns:
            if any(getattr(each.aval, "size", 0) for each in equation.outvars):
                values.update(
                    zip(equation.outvars, self._lower(equation, list(map(read, equation.invars))), strict=True)
                )
            else:
                values.update(dict.fromkeys(equation.outvars))
        return list(map(read, jaxpr.outvars))

    def _constant(self, value: Any) -> Operand | None:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            value = np.zeros(value.shape, np.int64)
        array = np.asarray(value)
        if not array.ndim:
            return array.item() if array.dtype.kind in "biu" else float(array)
        self._to.begin("constant")
        return self._to.constant(array, "constant") if array.size else None

    def _lower(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        to, name, params = self._to, equation.primitive.name, equation.params
        with located(f"cannot import {name}"):
            types = [_type_of(each.aval) for each in equation.outvars if each.aval.size]
        function = params.get("name", name) if name in _CALLS else name
        to.begin(function, types[0])
        if not to.rule_for(function):
            if name in _CALLS:
                return self._call(name, params, operands)
            if name == "random_wrap":  # Old-style keys are wrapped anew for each draw.
                if operands[0] not in self._wrapped:
                    self._wrapped[operands[0]] = to.foreign(function, [to.tensor(operands[0])], types)
                return self._wrapped[operands[0]]
            if name == "scan":
                return self._scan(operands, **params)
            if name == "cond":  # Every branch runs.
                cases = zip(*(self.run(branch, operands[1:]) for branch in params["branches"]), strict=True)
                return [
                    to.cast(select(to, operands[0], *case), kind.dtype) for case, kind in zip(cases, types, strict=True)
                ]
            with contextlib.suppress(Unsupported, InputError):
                if name in PRIMITIVES:
                    found = PRIMITIVES[name](to, *operands, **params)
                    results = found if isinstance(found, list) else [found]
                    return [self._conformed(*pair) for pair in zip(results, types, strict=True)]
        tensors = [to.tensor(operand) for operand in operands if operand is not None]
        return to.foreign(function, tensors, types)

    def _conformed(self, result: Operand, expected: TensorType) -> Operand:
        return self._to.conform(result, expected) if isinstance(result, Ref) else result

    def _call(self, name: str, params: Mapping[str, Any], operands: list[Any]) -> Sequence[Any]:
        to, body = self._to, params.get("jaxpr") or params["call_jaxpr"]
        function, _, file = (getattr(body, "jaxpr", body).debug_info.func_src_info or "").partition(" at ")
        if file.startswith(os.path.dirname(jax.__file__) + os.sep):
            if function == "relu":  # Spelled out as a maximum, it would have a slope of a half at 0.
                return [to.op("relu", to.tensor(operands[0]))]
            if function == "_bernoulli" and not isinstance(operands[1], Ref):
                self._note_keys()
                seed = self._seeds.setdefault(operands[0], len(to.graph.nodes))
                return [to.op("random_mask", shape=to.expected.shape, keep=operands[1], seed=seed)]
        elif name.startswith("custom_") and function not in self._warned:
            self._warned.add(function)
            message = f"{function} has a derivative of its own, which is not imported. Its body is differentiated."
            warnings.warn(message, Notice, stacklevel=2)
        return self.run(body, operands)

    def _note_keys(self) -> None:
        if not self._seeds:
            message = "random masks do not follow JAX's keys. They follow the step's number, or the seed of a run."
            warnings.warn(message, Notice, stacklevel=2)

    def _scan(
        self, operands: list[Any], jaxpr: Any, length: int, reverse: bool, num_consts: int, num_carry: int, **_: Any
    ) -> list[Any]:
        to = self._to
        if length > _MAX_SCAN_LENGTH:
            raise InputError(f"a scan of {length} steps is too long to unroll. Keep scans to {_MAX_SCAN_LENGTH} steps.")
        shared, carry = operands[:num_consts], operands[num_consts : num_consts + num_carry]
        pieces = [to.multi_op("split_with_num", each, num=length) for each in operands[num_consts + num_carry :]]
        rows = {}
        for step in range(length)[:: -1 if reverse else 1]:
            own = [to.reshape(each[step], to.shape(each[step])[1:]) for each in pieces]
            results = self.run(jaxpr, [*shared, *carry, *own])
            carry, rows[step] = results[:num_carry], results[num_carry:]
        columns = zip(*(rows[step] for step in range(length)), strict=True)
        return [*carry, *(to.op("stack", *map(to.tensor, column)) for column in columns)]
