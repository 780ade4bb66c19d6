"""From an ONNX model to a graph. What depends only on shapes and constants is worked out on the way."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from shardsat.base.errors import InputError, located
from shardsat.base.extras import in_brief
from shardsat.frontends.lowering import MAX_CONSTANT_ELEMENTS, Lowerer, Ref, Unsupported, need, our_dtype
from shardsat.frontends.onnx_model.bodies import function_body
from shardsat.frontends.onnx_model.operator import Attributes, Operator
from shardsat.frontends.onnx_model.operators import IN_THE_TYPE, OPERATORS
from shardsat.graph.graph import Graph
from shardsat.sharding.tensor import TensorType

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MAX_DEPTH = 8
_TAKE_SETTINGS = ("Resize", "Upsample", "OneHot")


def _dtype(element: int) -> str:
    return our_dtype(helper.tensor_dtype_to_np_dtype(element))


class Walk:
    def __init__(self, to: Lowerer, model: Any, symbols: Mapping[str, int]) -> None:
        self._to = to
        self._model = model
        self._symbols = symbols
        self._opsets = {
            each.domain.replace("ai.onnx", "", each.domain == "ai.onnx"): each.version for each in model.opset_import
        }
        self._declared = {each.name: each.type for each in (*model.graph.value_info, *model.graph.output)}
        self._tensors: dict[str, Ref] = {}
        self._known: dict[str, np.ndarray] = {}
        """Values that are at hand. A small weight is both here and among the tensors."""
        self._elements: dict[str, int] = {}

    def run(self, inputs: list[Any]) -> Graph:
        to, graph = self._to, self._model.graph
        for each in inputs:
            with located(f"input {each.name!r}"):
                self._tensors[each.name] = Ref(to.graph.input(_plain(each.name), *self._type(each.type)))
            self._elements[each.name] = each.type.tensor_type.elem_type
        statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
        stored, nodes = _weights_apart(graph)
        for each in stored:
            with located(f"initializer {each.name!r}"):
                self._add_initializer(each, trained=each.name not in statistics)
        self._visit_all(nodes, self._opsets, 0)
        to.graph.returns = [to.output(self._tensor(each.name), _plain(each.name)) for each in graph.output]
        return to.finish()

    def _add_initializer(self, stored: Any, trained: bool) -> None:
        dtype, count = _dtype(stored.data_type), math.prod(stored.dims)
        is_float, present = TensorType((), dtype).is_float, stored.data_location != stored.EXTERNAL
        self._elements[stored.name] = stored.data_type
        is_weight = not present or (count > 1 and (is_float or stored.data_type in (stored.INT8, stored.UINT8)))
        if present and (not is_weight or count <= 16):
            self._known[stored.name] = numpy_helper.to_array(stored)
        if is_weight:
            self._tensors[stored.name] = Ref(
                self._to.graph.parameter(_plain(stored.name), list(stored.dims), dtype, is_float and trained)
            )

    def _type(self, proto: Any) -> TensorType:
        tensor = proto.tensor_type
        sizes = [
            dim.dim_value if dim.HasField("dim_value") else self._symbols.get(dim.dim_param) for dim in tensor.shape.dim
        ]
        if not tensor.HasField("shape") or None in sizes:
            raise InputError(
                "its shape is not in the file, or is known only from the data, and a plan needs fixed shapes. "
                "Export the model with its shapes, and with a mask in place of any selection by value."
            )
        return TensorType.checked(sizes, _dtype(tensor.elem_type))

    def _tensor(self, name: str) -> Ref:
        if name not in self._tensors:
            if name not in self._known:
                raise InputError(f"{name!r} is not defined before it is read. Check the model with onnx.checker.")
            if not self._known[name].size:
                raise InputError(f"{name!r} has no elements, and a plan has no empty tensors. Leave it out.")
            self._to.begin(name)
            self._tensors[name] = self._to.constant(self._known[name], _plain(name))
        return self._tensors[name]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._known[name].shape if name in self._known else self._to.shape(self._tensor(name))

    def _visit_all(self, nodes: Iterable[Any], opsets: Mapping[str, int], depth: int) -> None:
        for node in nodes:
            with located(f"cannot import the {node.op_type} that makes {next(iter(node.output), '')!r}"):
                try:
                    self._visit(node, opsets, depth)
                except InputError:
                    raise
                except (ValueError, TypeError, KeyError, IndexError) as error:
                    raise InputError(
                        f"this form of it is not supported ({in_brief(error)}). Check the model with onnx.checker."
                    ) from None

    def _visit(self, node: Any, opsets: Mapping[str, int], depth: int) -> None:
        to, names = self._to, list(filter(None, node.input))
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type in ("Shape", "Size") and not node.domain:
            sizes = self._shape(names[0])
            value = math.prod(sizes) if node.op_type == "Size" else sizes[attrs.get("start") : attrs.get("end")]
            return self._learn(node.output[0], np.array(value, np.int64))
        if node.op_type == "If" and not node.domain and names[0] in self._known:
            return self._inline(node, attrs["then_branch" if self._known[names[0]] else "else_branch"], opsets, depth)
        input_types = {name: helper.make_tensor_type_proto(self._element(name), self._shape(name)) for name in names}
        schema, inferred = None, {}
        with contextlib.suppress(
            onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
        ):
            schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
            data = {
                name: numpy_helper.from_array(self._known[name])
                for name in names
                if name in self._known and self._known[name].size <= 64
            }
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, input_types, data)
        protos = [self._best(inferred.get(name), self._declared.get(name)) for name in node.output if name]
        self._elements.update(
            (name, each.tensor_type.elem_type) for name, each in zip(filter(None, node.output), protos, strict=True)
        )
        # The evaluator may follow a later version of an operator. The operator's definition is of the right one.
        has_body = schema and schema.has_function and node.op_type not in OPERATORS
        if schema and not has_body and self._folds(node, names, protos, opsets):
            return None
        results = {}
        for name, proto in zip(filter(None, node.output), protos, strict=True):
            if proto.tensor_type.HasField("shape") and 0 in (shape := self._sizes(proto)):
                self._learn(name, np.zeros(shape, helper.tensor_dtype_to_np_dtype(proto.tensor_type.elem_type)))
            else:
                results[name] = proto
        function = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        is_ours, unread = schema and not to.rule_for(function), set[str]()
        if not results or (
            is_ours and self._by_table(node, schema, Attributes(attrs), results, opsets.get("", 1), unread)
        ):
            return None
        if is_ours and depth < _MAX_DEPTH and (body := function_body(schema, node, input_types, opsets)):
            return self._visit_all(body, opsets, depth + 1)
        if unread:
            raise InputError(f"its attribute {min(unread)!r} is not supported. Export the model with a newer opset.")
        tensors = [self._tensor(name) for name in names if math.prod(self._shape(name))]
        to.begin(node.output[0])
        made = to.foreign(function, tensors, [self._type(each) for each in results.values()])
        return self._tensors.update(zip(results, made, strict=True))

    def _by_table(
        self, node: Any, schema: Any, attrs: Attributes, results: dict[str, Any], opset: int, unread: set[str]
    ) -> bool:
        """Returns whether our own lowering took it. If that left out attributes that matter, `unread` gets them."""
        if node.domain or node.op_type not in OPERATORS:
            return False
        to, types = self._to, [self._type(each) for each in results.values()]
        operands = [self._tensor(name) if name and math.prod(self._shape(name)) else None for name in node.input]
        known, element = [self._known.get(name) for name in node.input], self._elements[next(iter(results))]
        to.begin(node.output[0], types[0])
        with contextlib.suppress(Unsupported):
            found = OPERATORS[node.op_type](Operator(to, operands, known, attrs, opset, types, element))
            made = found if isinstance(found, list) else [found]
            for name in attrs.unread - {"consumed_inputs", *IN_THE_TYPE.get(node.op_type, ())}:
                default = schema.attributes[name].default_value if name in schema.attributes else None
                if not (default and default.type and helper.get_attribute_value(default) == attrs[name]):
                    unread.add(name)
            need(len(made) >= len(types) and not unread)
            self._tensors.update(zip(results, map(to.conform, made, types), strict=True))
            return True
        return False

    def _inline(self, node: Any, branch: Any, opsets: Mapping[str, int], depth: int) -> None:
        """The branch of an `If` that its condition, which is known, selects."""
        for each in branch.initializer:
            self._learn(each.name, numpy_helper.to_array(each))
        handing_on = [
            helper.make_node("Identity", [own.name], [name])
            for own, name in zip(branch.output, node.output, strict=True)
        ]
        self._visit_all([*branch.node, *handing_on], opsets, depth)

    def _element(self, name: str) -> int:
        self._shape(name)
        return self._elements[name]

    def _sizes(self, proto: Any) -> list[Any]:
        dims = proto.tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else self._symbols.get(dim.dim_param) for dim in dims]

    def _best(self, *protos: Any) -> Any:
        """What inference found, or else what the file says."""
        given = [each for each in protos if each is not None]
        complete = [each for each in given if each.tensor_type.HasField("shape") and None not in self._sizes(each)]
        return next(iter(complete or given), onnx.TypeProto())

    def _learn(self, name: str, value: np.ndarray) -> None:
        self._known[name], self._elements[name] = value, helper.np_dtype_to_tensor_dtype(value.dtype)

    def _folds(self, node: Any, names: list[str], protos: list[Any], opsets: Mapping[str, int]) -> bool:
        """Work a node out now, if its inputs are constants and its results are not much larger than they are."""
        weights = self._to.graph.parameters
        if any(
            name not in self._known or self._tensors.get(name) in weights for name in names
        ) or node.op_type.startswith(_RANDOM):
            return False
        room = max(MAX_CONSTANT_ELEMENTS, *(self._known[name].size for name in names)) if names else math.inf
        if any(None not in (sizes := self._sizes(each)) and math.prod(sizes) > room for each in protos):
            return False
        if any(each.g.node or each.t.data_location == each.t.EXTERNAL for each in node.attribute):
            return False
        try:
            results = ReferenceEvaluator(node, opsets=dict(opsets)).run(
                None, {name: self._known[name] for name in names}
            )
        except Exception:  # Then our own lowering has its turn, and says what is wrong.
            return False
        for name, value in zip(node.output, results, strict=False):
            self._learn(name, np.asarray(value))
        return True


def _plain(name: str) -> str:
    """Names that end like `w:grad` are ours. Others with a colon, such as `onnx::MatMul_7`, can stay."""
    return name.replace(":", "_") if name.rpartition(":")[2] in ("grad", "optimizer", "saved") else name


def _weights_apart(graph: Any) -> tuple[list[Any], list[Any]]:
    """The initializers and the nodes. Some exporters write weights as constants, and then no float initializers."""
    read = {name for node in graph.node for name in node.input[: 1 if node.op_type in _TAKE_SETTINGS else None]}
    constants = {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.output[0] in read and _has_floats(node.attribute[0].t)
    }
    if any(map(_has_floats, graph.initializer)) or all(len(each.dims) < 2 for each in constants.values()):
        return list(graph.initializer), list(graph.node)
    for name, tensor in constants.items():
        tensor.name = name
    return [*graph.initializer, *constants.values()], [
        node for node in graph.node if constants.keys().isdisjoint(node.output)
    ]


def _has_floats(tensor: Any) -> bool:
    is_float = tensor.data_type in (tensor.FLOAT, tensor.DOUBLE, tensor.FLOAT16, tensor.BFLOAT16)
    return is_float and math.prod(tensor.dims) > 1
