"""Gather and Slice where they read one step of a tensor after another, in a loop or in one that was exported unrolled.

The gradient of each such read is as large as the whole tensor, which is quadratic in all. That of one Split is not.
"""

from collections.abc import Sequence

import onnx_ir as ir

from kq.graph.build import Tensor
from kq.graph.control import MOST_STEPS
from kq.graph.trace import NodeLowering, Tracer

FEW_READS, SMALL_SHARE = 4, 1 / 8  # so few reads, or of so few of the steps, cost less than cutting the tensor up


@NodeLowering
def gather(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor]) -> Tensor:
    (x, index), axis = inputs, node.attributes.get_int("axis", 0)
    if index.ndim > 1 or index.size != 1 or (reads := _reads(tracer, node, x)) <= FEW_READS:
        raise NotImplementedError
    step = _step(tracer, x, axis, index.value.item(), reads)
    return step if index.ndim else tracer.op.Squeeze(step, [axis])


@NodeLowering
def slice_(tracer: Tracer, node: ir.Node, inputs: Sequence[Tensor]) -> Tensor:
    if inputs[1].size != 1 or (reads := _reads(tracer, node, inputs[0])) <= FEW_READS:
        raise NotImplementedError
    start, end, axis, stride = (given.value.item() if given else 0 for given in [*inputs, None, None][1:5])
    if end != start + 1 or end == 0 or stride < 0:
        raise NotImplementedError
    return _step(tracer, inputs[0], axis, start, reads)


def _reads(tracer: Tracer, node: ir.Node, x: Tensor) -> int:
    """How often this operator may read `x`. A node that meets the same tensor again is in a loop."""
    if x.is_constant or not x.is_static:
        return 0
    if (node, x) in tracer.memory:
        return MOST_STEPS
    tracer.memory[node, x] = None
    assert node.inputs[0] is not None
    return sum(reader.op_type == node.op_type for reader in node.inputs[0].consumers())


def _step(tracer: Tracer, x: Tensor, axis: int, position: int, reads: int) -> Tensor:
    count = x.shape[axis]
    if not -count <= position < count <= MOST_STEPS or reads < SMALL_SHARE * count:
        raise NotImplementedError
    if (x, axis) not in tracer.memory:
        tracer.memory[x, axis] = tracer.op.Split(x, [1] * count, axis=axis, outputs=count)
    return tracer.memory[x, axis][position]
