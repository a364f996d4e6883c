"""Writes an operator as the function that the ONNX standard defines it by."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from kq.graph.build import Tensor
from kq.graph.trace import NodeLowering, Tracer
from kq.runtime import NEWEST_OPSET

# The newest version of each operator that has a function.
FUNCTIONS = {
    schema.name: schema
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
}
TOO_NEW = [name for name, schema in FUNCTIONS.items() if schema.since_version > NEWEST_OPSET]


@NodeLowering
def expand(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    if not all(x is None or (isinstance(x, Tensor) and x.is_static) for x in inputs):
        raise NotImplementedError
    opset = tracer.op.opsets[""]
    schema = _schema(node, opset) or FUNCTIONS[node.op_type]
    proto = _function(schema, max(opset, schema.since_version), node, inputs)
    outputs = list(proto.output)
    del proto.output[:]  # it declares the optional ones too, which no step computes
    function = ir.serde.deserialize_function(proto)
    defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    given = {name: ir.serde.deserialize_attribute(x) for name, x in defaults.items()} | dict(node.attributes)
    inner = Tracer(tracer.op, tracer.lowerings)
    inner.define(function.inputs, inputs)
    absent = {value for value in function.inputs if value.name not in inner.tensors}
    for step in function:
        for position, value in enumerate(step.inputs):
            if value in absent:
                step.replace_input_with(position, None)
        for name, reference in [item for item in step.attributes.items() if item[1].is_ref()]:
            del step.attributes[name]
            if attribute := given.get(str(reference.ref_attr_name)):
                step.attributes[name] = ir.Attr(name, attribute.type, attribute.value)
        inner.define(step.outputs, inner.replay(step))
    return tuple(map(inner.tensors.get, outputs))


@NodeLowering
def expand_if_too_new(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    if not is_too_new(node, tracer.op.opsets[""]):
        raise NotImplementedError
    return expand(tracer, node, inputs)


def is_too_new(node: ir.Node, opset: int) -> bool:
    return _schema(node, opset) is None


def _schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    """The node's operator as `opset` defines it. None where the node needs a newer one."""
    if not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    return schema if set(node.attributes) <= set(schema.attributes) else None


def _function(
    schema: onnx.defs.OpSchema, opset: int, node: ir.Node, inputs: Sequence[Tensor | None]
) -> onnx.FunctionProto:
    fixed, contextual = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((version for version in fixed + contextual if version <= opset), default=None)
    if version is None:
        raise NotImplementedError
    if version in fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_type(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, ir.to_proto(node).SerializeToString(), types
        )
    if not data:
        raise NotImplementedError
    return onnx.FunctionProto.FromString(data)


def _type(x: Tensor | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(x.dtype), x.shape) if x else onnx.TypeProto()
