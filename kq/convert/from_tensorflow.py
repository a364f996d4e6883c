"""TensorFlow functions and SavedModel folders, through tf2onnx."""

import re
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
import tf2onnx
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from kq.convert.example import Example, Feeds, named_outputs
from kq.convert.marks import DOMAIN, MARK
from kq.convert.pipeline import Axes, Trace, bind_weights, gist
from kq.convert.side_effects import refuse_side_effects
from kq.errors import Error, listing
from kq.signature import Card

OPSET = 18  # the newest that tf2onnx writes
MARKER = "CheckNumerics"  # an identity that TensorFlow's optimiser leaves alone, with room for a message


class SavedModelSource:
    def __init__(self, folder: Path, example: object) -> None:
        try:
            refuse_side_effects(folder)
            self.loaded = tf.saved_model.load(str(folder))
        except Error:
            raise
        except Exception as fault:
            raise Error(f"TensorFlow could not read {folder}: {gist(fault)} Save the model again.") from fault
        signatures = dict(self.loaded.signatures)
        if "serving_default" not in signatures and len(signatures) != 1:
            raise Error(
                f"{folder} has {listing(signatures) or 'no signatures'}, so kq cannot tell what to call. Save it with "
                "one named 'serving_default', as Keras's model.export does."
            )
        self.function = signatures.get("serving_default") or next(iter(signatures.values()))
        self.specs = self.function.structured_input_signature[1]
        self.example = Example.of(blank(self.specs) if example is None else example, list(self.specs))
        self.card = Card(name=folder.resolve().name, framework="tensorflow")

    def call(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        result = self.function(**{name: tf.cast(tensors[name], spec.dtype) for name, spec in self.specs.items()})
        return named_outputs(dict(sorted(result.items())))

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        with tf.device("/cpu:0"):
            return {name: tensor.numpy() for name, tensor in self.call(feeds).items()}

    def trace(self, feeds: Feeds, axes: Axes) -> Trace:
        variables = {variable.name.removesuffix(":0"): variable for variable in self.function.variables}
        frozen = Frozen(self.call, feeds, axes, variables)
        labels = frozen.mark_scopes()
        return Trace(frozen.to_onnx(), labels, [name for name, variable in variables.items() if variable.trainable])


def blank(specs: Mapping[str, Any]) -> Feeds:
    """An example for a model that declares its inputs."""
    if free := [name for name, spec in specs.items() if spec.shape is None or None in tuple(spec.shape)[1:]]:
        raise Error(f"The model leaves the size of {listing(free)} open. Pass example=x, a batch that it accepts.")
    dtypes = {name: tf.as_dtype(spec.dtype) for name, spec in specs.items()}
    fill = {name: not dtype.is_floating for name, dtype in dtypes.items()}  # a token id or mask of 0 is padding
    return {
        name: np.full((1, *spec.shape[1:]), fill[name], dtypes[name].as_numpy_dtype) for name, spec in specs.items()
    }


def mark(tensor: Any, index: int) -> Any:
    return tf.raw_ops.CheckNumerics(tensor=tensor, message=f"{DOMAIN} {index}")


class Frozen:
    """A function as one flat graph that holds all its constants, some of which tf2onnx would leave as inputs."""

    def __init__(self, call: Callable[..., dict[str, Any]], feeds: Feeds, axes: Axes, variables: Mapping[str, Any]):
        specs = [
            tf.TensorSpec([None if axis in axes[name] else size for axis, size in enumerate(array.shape)], array.dtype)
            for name, array in feeds.items()
        ]
        flat = tf.function(lambda *xs: list(call(dict(zip(feeds, xs, strict=True))).values()), autograph=False)
        with tf.device("/cpu:0"):
            concrete = flat.get_concrete_function(*specs)
            frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False, aggressive_inlining=True)
        self.graph = frozen.graph
        self.definition = frozen.graph.as_graph_def(add_shapes=True)
        self.nodes = {node.name: node for node in self.definition.node}
        self.inputs = [tensor.name for tensor in concrete.inputs[: len(specs)]]
        self.outputs = [tensor.name for tensor in frozen.outputs]
        names = {id(variable.handle): name for name, variable in variables.items()}
        self.weights = {
            inner.op.name: (names[id(outer)], variables[names[id(outer)]].numpy())
            for outer, inner in concrete.graph.captures
            if id(outer) in names and inner.op.name in self.nodes
        }

    def mark_scopes(self) -> list[str]:
        """Mark the last tensor that leaves each layer's name scope. A SavedModel has no other trace of its layers."""
        live, leaving = set(self.inputs), dict[tuple[str, ...], Any]()
        for operation in self.graph.get_operations():
            if operation.type != "Shape" and any(tensor.name in live for tensor in operation.inputs):
                live.update(tensor.name for tensor in operation.outputs)
                path = _scope(operation)
                for scope, tensor in product(_prefixes(path), operation.outputs[::-1]):
                    if tensor.dtype.is_floating and any(_scope(op)[: len(scope)] != scope for op in tensor.consumers()):
                        leaving.pop(scope, None)
                        leaving[scope] = tensor
        # Operators such as batch normalisation open scopes too. Unlike a container's, those hold no layer with weights.
        owners = {name.split("/")[-2] for name, _ in self.weights.values() if "/" in name}
        containers = {(), *(outer for scope in leaving if scope[-1] in owners for outer in _prefixes(scope[:-1]))}
        layers = {"/".join(scope): tensor for scope, tensor in leaving.items() if scope[:-1] in containers}
        for index, tensor in enumerate(layers.values()):
            self._insert_marker(tensor, index)
        return list(layers)

    def _insert_marker(self, tensor: Any, index: int) -> None:
        spellings, name = (tensor.name, tensor.name.removesuffix(":0")), f"{DOMAIN}_{MARK}_{index}"
        for node in self.definition.node:
            node.input[:] = [name if source in spellings else source for source in node.input]
        marker = self.definition.node.add(name=name, op=MARKER, input=[tensor.name])
        marker.attr["T"].type = tensor.dtype.as_datatype_enum
        marker.attr["message"].s = f"{DOMAIN} {index}".encode()

    def to_onnx(self) -> ir.Model:
        # As inputs, the weights keep their names and values: tf2onnx would fold constants into each other.
        for name, (_, array) in self.weights.items():
            node = self.nodes[name]
            node.op = "Placeholder"
            del node.attr["value"]
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
        # Keras hands grouped convolutions to XLA, which would keep them from being inlined.
        functions = self.definition.library.function
        for part in (*self.definition.node, *functions, *(node for body in functions for node in body.node_def)):
            for attribute in ("_XlaMustCompile", "_noinline"):
                part.attr.pop(attribute, None)
        proto, _ = tf2onnx.convert.from_graph_def(
            self.definition,
            input_names=[*self.inputs, *(f"{name}:0" for name in self.weights)],
            output_names=self.outputs,
            opset=OPSET,
            custom_op_handlers={MARKER: (_write_marker, [])},
        )
        model = ir.from_proto(proto)
        known = {MARK, "Erfc", *(schema.name for schema in onnx.defs.get_all_schemas())}  # kq repairs Erfc
        if unknown := {node.op_type for node in model.graph.all_nodes()} - known:
            raise NotImplementedError(f"tf2onnx cannot convert TensorFlow's {listing(sorted(unknown))}")
        inputs = {value.name: value for value in model.graph.inputs}
        bind_weights(model, {inputs[f"{node}:0"]: weight for node, weight in self.weights.items()})
        model.graph.inputs[:] = [inputs[name] for name in self.inputs]
        return model


def _scope(operation: Any) -> tuple[str, ...]:
    """The name scopes around an operation, inside that of the whole model."""
    parts = [] if operation.name.startswith("Func/") else operation.name.split("/")[:-1]
    return tuple(part for part in parts if "PartitionedCall" not in part)[1:]


def _prefixes(scope: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [scope[:depth] for depth in range(len(scope), 0, -1)]


def _write_marker(_graph: Any, node: Any, _name: str, _args: list[Any]) -> None:
    if ours := re.fullmatch(rf"{DOMAIN} (\d+)", node.get_attr_str("message")):
        node.type, node.domain = MARK, DOMAIN
        node.set_attr("index", int(ours[1]))
    else:
        node.type = "Identity"
