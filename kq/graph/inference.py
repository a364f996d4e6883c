"""The shapes and types of a node's outputs, as far as ONNX's own inference can be trusted with them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from cachetools import LRUCache, cached
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from kq.graph.build import Call, Tensor

UNKNOWN = -1  # the size of an axis that depends on the data
SHAPE_ARGUMENT_SIZE = 64  # no longer constant can be an argument that decides a shape
MOST_AXES = 8  # nor a longer one of floats, which holds at most a factor for each axis
Types = list[tuple[tuple[int, ...], np.dtype]]


def declared_types(call: Call, opsets: list[onnx.OperatorSetIdProto]) -> Types:
    """Empty where ONNX cannot tell."""
    proto = call.proto
    version = next((opset.version for opset in opsets if opset.domain == proto.domain), 1)
    if call.captured or not onnx.defs.has(proto.op_type, version, proto.domain):
        return []
    if call.op_type.endswith("Pool") and _edge_case(call.attributes) and call.reads[0].is_static:
        return []
    return _inferred(call, opsets, version)


def _likeness(call: Call, _: object, version: int) -> Hashable:
    """All that the types of a call's outputs depend on. A deep network repeats a few calls many times."""
    inputs = tuple(x and (x.shape, x.dtype, _may_decide_a_shape(x) and x.value.tobytes()) for x in call.inputs)
    attributes = tuple(attribute.SerializeToString() for attribute in call.proto.attribute)
    return call.op_type, version, inputs, attributes, len(call.proto.output)


def _may_decide_a_shape(x: Tensor) -> bool:
    return x.known is not None and x.ndim <= 1 and x.size <= (MOST_AXES if x.dtype.kind == "f" else SHAPE_ARGUMENT_SIZE)


@cached(LRUCache(4096), _likeness, threading.Lock())
def _inferred(call: Call, opsets: list[onnx.OperatorSetIdProto], version: int) -> Types:
    proto = call.proto
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(proto.op_type, version, proto.domain),
            proto,
            {x.name: tensor_type(x.shape, x.dtype) for x in call.reads} | {"": onnx.TypeProto()},
            {x.name: onnx.numpy_helper.from_array(x.value, x.name) for x in call.reads if _may_decide_a_shape(x)},
            opset_imports=opsets,
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []  # onnxruntime has the last word on whether the node is valid
    types = [inferred.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    if not all(tensor.elem_type for tensor in types):
        return []
    return [(_shape(tensor), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) for tensor in types]


def _edge_case(pooling: Mapping[str, Any]) -> bool:
    """Whether ONNX's inference and onnxruntime may disagree on the number of windows."""
    dilated = max(pooling.get("dilations") or [1]) > 1
    return bool(pooling.get("ceil_mode")) or (dilated and pooling.get("auto_pad", "NOTSET") != "NOTSET")


def element_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@functools.lru_cache(maxsize=4096)
def tensor_type(shape: tuple[int, ...], dtype: np.dtype) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(element_type(dtype), None if UNKNOWN in shape else shape)


def _shape(tensor: onnx.TypeProto.Tensor) -> tuple[int, ...]:
    if not tensor.HasField("shape"):
        return (UNKNOWN,)
    return tuple(dim.dim_value if dim.HasField("dim_value") else UNKNOWN for dim in tensor.shape.dim)
