"""A graph's weights: which they are, which of them were learned, and a hash that covers them."""

import hashlib
import json
import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kq.graph.trace import reads
from kq.runtime import Program

TRAINABLE_KEY = "kq.trainable"  # in metadata_props: a JSON list of initializer names


def separate(model: ir.Model) -> None:
    """Give back its own initializer to each weight that TorchScript's exporter wrote as a copy of an equal one.

    Any other Identity reads one and the same weight, as where two layers share it.
    """
    if model.producer_name != "pytorch":
        return
    for node in [x for x in model.graph if x.op_type == "Identity" and re.fullmatch(r"Identity_\d+", x.name or "")]:
        [original], [copy] = node.inputs, node.outputs
        if original and original.const_value and not copy.is_graph_output():
            own = ir.Value(name=copy.name, const_value=ir.tensor(original.const_value.numpy(), name=copy.name))
            copy.replace_all_uses_with(own)
            model.graph.remove(node, safe=True)
            model.graph.register_initializer(own)


def arrays(graph: ir.Graph) -> dict[str, np.ndarray]:
    """The floating-point initializers by name, read-only."""
    constants = {name: value.const_value for name, value in graph.initializers.items()}
    views = {name: x.numpy().view() for name, x in constants.items() if x and x.dtype == ir.DataType.FLOAT}
    for view in views.values():
        view.flags.writeable = False
    return views


def recorded(model: ir.Model) -> list[str]:
    """The names that the export recorded as trainable."""
    return json.loads(model.metadata_props.get(TRAINABLE_KEY) or "[]")


def guessed(graph: ir.Graph, weights: Mapping[str, np.ndarray]) -> list[str]:
    """The names that are likely to be trainable: all but scalars and batch normalisation's statistics."""
    statistics = {name for node in graph if node.op_type == "BatchNormalization" for name in reads(node)[3:]}
    return [name for name, weight in weights.items() if weight.size > 1 and name not in statistics]


def digest(model: ir.Model) -> str:
    program = Program.of(model)
    hashed = hashlib.sha256(program.proto.SerializeToString(deterministic=True))
    for array in program.weights.values():
        hashed.update(array.data)
    return hashed.hexdigest()[:32]
