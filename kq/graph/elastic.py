"""Whether one compiled forward pass can serve sequences of every length.

Fixed shapes are what make a CNN quick, and what gradient rules need. A forward pass over sentences gains nothing from
them, and would spend most of its time compiling a graph for each length.
"""

from kq.graph.functions import TOO_NEW, is_too_new
from kq.graph.lower import LOWERINGS
from kq.graph.network import Network

# Every other operator that has a lowering needs its shapes, to be run correctly or at all.
FINE_UNSHAPED = {"CastLike", "Constant", "Conv", "Dropout", "Gather", "Identity", "MatMul", "Shape", "Size", "Slice"}


def is_elastic(network: Network) -> bool:
    main = network.inputs[0]
    has_free_length = any(size is None and role == "token" for size, role in zip(main.shape, main.axes, strict=True))
    opset = network.model.opset_imports[""]
    lowered = (node for node in network.nodes if node.op_type in LOWERINGS and node.op_type not in FINE_UNSHAPED)
    needs_shapes = any(node.op_type not in TOO_NEW or is_too_new(node, opset) for node in lowered)
    is_standard = not any(node.domain for node in network.nodes)  # other operators show their types only by running
    return has_free_length and len(network.rows) > 1 and 1 in network.rows and is_standard and not needs_shapes
