"""Gather and Slice where they read one step of a tensor after another, in a loop or in one that was exported unrolled.

The gradient of each such read is as large as the whole tensor, which is quadratic in all. That of one Split is not.
"""

from collections.abc import Sequence

import onnx_ir as ir

from kq.graph.build import Tensor
from kq.graph.control import MOST_STEPS
from kq.graph.trace import NodeLowering, Tracer

FEW_READS = 4  # these cost less than cutting the whole tensor up


@NodeLowering
def gather(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor]) -> Tensor:
    (x, index), axis = inputs, node.attributes.get_int("axis", 0)
    if index.ndim > 1 or index.size != 1 or not _is_read_often(tracer, node, x):
        raise NotImplementedError
    step = _step(tracer, x, axis, index.value.item())
    return step if index.ndim else tracer.op.Squeeze(step, [axis])


@NodeLowering
def slice_(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor]) -> Tensor:
    if inputs[1].size != 1 or not _is_read_often(tracer, node, inputs[0]):
        raise NotImplementedError
    start, end, axis, stride = (given.value.item() if given else 0 for given in [*inputs, None, None][1:5])
    if end != start + 1 or end == 0 or stride < 0:
        raise NotImplementedError
    return _step(tracer, inputs[0], axis, start)


def _is_read_often(tracer: Tracer, node: ir.Node, x: Tensor) -> bool:
    """By many nodes, or by one node of a loop's body again and again."""
    if x.is_constant or not x.is_static:
        return False
    assert node.inputs[0] is not None
    again = (node, x) in tracer.memory
    tracer.memory[node, x] = None
    return again or sum(reader.op_type == node.op_type for reader in node.inputs[0].consumers()) > FEW_READS


def _step(tracer: Tracer, x: Tensor, axis: int, position: int) -> Tensor:
    count = x.shape[axis]
    if not -count <= position < count <= MOST_STEPS:
        raise NotImplementedError
    if (x, axis) not in tracer.memory:
        tracer.memory[x, axis] = tracer.op.Split(x, [1] * count, axis=axis, outputs=count)
    return tracer.memory[x, axis][position]
