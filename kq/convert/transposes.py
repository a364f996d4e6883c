"""PyTorch keeps a linear layer's weight transposed, and quantisers pass over a weight that lies behind a Transpose.

So an exported file holds it as the product reads it. kq turns it back on loading, and shows it as PyTorch does.
"""

import json

import onnx_ir as ir

TRANSPOSED_KEY = "kq.transposed"  # in metadata_props: a JSON list of initializer names


def fold(model: ir.Model) -> None:
    """Store transposed each matrix that is only read so. A tied one, which also serves as it is, stays."""
    folded = []
    for name, weight in model.graph.initializers.items():
        readers = weight.consumers()
        if _is_matrix(weight) and readers and all(_only_transposes(node, model.graph) for node in readers):
            _transpose(weight)
            for node in readers:
                node.outputs[0].replace_all_uses_with(weight)
                model.graph.remove(node, safe=True)
            folded.append(name)
    if folded:
        model.metadata_props[TRANSPOSED_KEY] = json.dumps(folded)


def unfold(model: ir.Model) -> None:
    """Undo `fold`. A quantiser copies the list along, but has replaced most of the weights on it."""
    for name in json.loads(model.metadata_props.pop(TRANSPOSED_KEY, "[]")):
        if (weight := model.graph.initializers.get(name)) is not None and _is_matrix(weight):
            uses, node = weight.uses(), ir.node("Transpose", [weight], {"perm": [1, 0]}, name=f"{name}/Transpose")
            node.outputs[0].name = f"{name}/transposed"
            for reader, place in (use for use in uses if use.node is not node):
                reader.replace_input_with(place, node.outputs[0])
            _transpose(weight)
            model.graph.insert_before(model.graph[0], node)


def _is_matrix(weight: ir.Value) -> bool:
    tensor = weight.const_value
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2


def _only_transposes(node: ir.Node, graph: ir.Graph) -> bool:
    is_transpose = node.op_type == "Transpose" and list(node.attributes.get_ints("perm") or [1, 0]) == [1, 0]
    return is_transpose and node.graph is graph and not node.outputs[0].is_graph_output()


def _transpose(weight: ir.Value) -> None:
    assert weight.const_value is not None
    weight.const_value = ir.tensor(weight.const_value.numpy().T.copy(), name=weight.name)
    weight.shape = ir.Shape(weight.const_value.numpy().shape)
