"""Works out what each axis of a tensor stands for."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from kq.signature import Input, Role

CONVOLUTIONS = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv"}
CHANNELS_FIRST = CONVOLUTIONS | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "LRN"}
PRODUCTS = {"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "QGemm", "FusedMatMul", "MatMulNBits"}
RECURRENCES = {"LSTM", "GRU", "RNN"}
PREPARING = {"Transpose", "Identity", "Cast", "DequantizeLinear"}  # may stand between a weight and its use
REARRANGING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Gather", "Einsum"}


def is_mask(name: str) -> bool:
    return bool(re.search(r"(\b|_)masks?\b", name.lower()))


def is_companion(name: str) -> bool:
    """Whether an input only describes the tokens of another."""
    return is_mask(name) or name in ("token_type_ids", "position_ids")


def roles(ndim: int, channel: int | None) -> tuple[Role, ...]:
    """The roles of a samples-first tensor with its channels on axis `channel`."""
    other: Role = "spatial" if ndim > 3 else "token"
    return ("batch", *("channel" if axis == channel else other for axis in range(1, ndim)))


def describe(value: ir.Value) -> Input:
    """A graph's input, with its layout read from the first layer that it meets."""
    assert value.shape is not None and value.dtype is not None
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    dtype, ndim = value.dtype.numpy(), len(shape)
    if ndim == 2 and _only_cast_to_indices(value):  # Keras takes token ids as floats
        dtype = np.dtype(np.int64)
    if ndim == 2 and (is_companion(str(value.name)) or dtype in (np.int32, np.int64)):
        return Input(str(value.name), dtype, (None, shape[1]), ("batch", "token"))
    if ndim == 3 and _is_grey_image(value, shape):
        return Input(str(value.name), dtype, (None, *shape[1:]), ("batch", "spatial", "spatial"))
    if found := _first_layer(value, list(range(ndim))):
        channel, width = found
        shape[channel] = shape[channel] or width
    else:
        channel = _likely_channel(shape)
    if ndim == 2 and shape[1] is None:  # a signal of any length, such as sound
        return Input(str(value.name), dtype, (None, None), ("batch", "token"))
    is_guess = not found and ndim == 3 and all(size and size > 1 for size in shape[1:])
    return Input(str(value.name), dtype, (None, *shape[1:]), roles(ndim, channel), is_guess)


def _likely_channel(shape: list[int | None]) -> int:
    """The channel axis by the sizes alone."""
    if len(shape) == 3:
        return 1 if shape[1] == 3 and (shape[2] is None or shape[2] > 4) else 2  # a point cloud's x, y and z
    likelihood = {3: 3, 1: 2, 4: 1}  # colour, grey, and colour with alpha
    return len(shape) - 1 if likelihood.get(shape[-1] or 0, 0) > likelihood.get(shape[1] or 0, 0) else 1


def _is_grey_image(value: ir.Value, shape: list[int | None]) -> bool:
    """Pictures without a channel axis either gain one for a 2-D convolution, or are square and get flattened."""
    rearranged = False
    for _ in range(10):
        node = next((node for node in value.consumers() if node.op_type != "Shape"), None)
        if node is None or node.op_type in CONVOLUTIONS | PRODUCTS:
            weight = node.inputs[1].const_value if node and node.inputs[1] else None
            if node is None or not rearranged:
                return False
            if node.op_type in PRODUCTS:
                return shape[1] == shape[2] is not None and (not weight or (shape[1] or 0) ** 2 in weight.numpy().shape)
            kernel = node.attributes.get_ints("kernel_shape") or (weight.numpy().shape[2:] if weight else ())
            return len(kernel) == 2 and min(kernel) > 1  # a 1-D convolution may be written as 1 x k
        rearranged |= node.op_type in ("Reshape", "Flatten", "Unsqueeze")
        value = node.outputs[0]
    return False


def _only_cast_to_indices(value: ir.Value) -> bool:
    users = [node for node in value.consumers() if node.op_type not in ("Shape", "Equal")]
    return bool(users) and all(
        node.op_type == "Cast" and node.attributes.get_int("to") in (ir.DataType.INT32, ir.DataType.INT64)
        for node in users
    )


def _first_layer(value: ir.Value, origin: list[int], depth: int = 0) -> tuple[int, int | None] | None:
    """The input's channel axis and its width. Axis i of `value` is the input's axis `origin[i]`."""
    for node in value.consumers():
        operand = node.inputs[1] if len(node.inputs) > 1 else None
        weight = operand.const_value.numpy().shape if operand and operand.const_value else None
        if node.op_type in CHANNELS_FIRST:
            return origin[1], weight[1] * node.attributes.get_int(
                "group", 1
            ) if weight and node.op_type == "Conv" else None
        if node.op_type in PRODUCTS and _is_weight(operand):
            return origin[-1], weight[node.attributes.get_int("transB", 0)] if weight else None
        if node.op_type in RECURRENCES and node.inputs[0] is value:
            return origin[-1], weight[-1] if weight else None
        if (
            depth < 10
            and (after := _axes_after(node, origin))
            and (found := _first_layer(node.outputs[0], after, depth + 1))
        ):
            return found
    return None


def _is_weight(value: ir.Value | None) -> bool:
    while value and (node := value.producer()) and node.op_type in PREPARING:
        value = node.inputs[0]
    return bool(value and value.const_value)


def _axes_after(node: ir.Node, origin: list[int]) -> list[int] | None:
    """The input's axes in a node's output. None where they cannot be followed, or only the batch is left."""
    if node.op_type.startswith("Reduce") and not node.attributes.get_int("keepdims", 1):
        reduced = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1:] and node.inputs[1] else None
        gone = reduced.numpy() % len(origin) if reduced else range(len(origin))
        kept = [source for axis, source in enumerate(origin) if axis not in gone]
        return kept if len(kept) > 1 else None
    order = node.attributes.get_ints("perm") or range(len(origin))
    return [origin[axis] for axis in order] if node.op_type not in REARRANGING and len(order) == len(origin) else None


def channel_axes(
    nodes: Iterable[ir.Node], inputs: Iterable[Input], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """The channel axis of each tensor: set by convolutions, carried through what follows, and otherwise the last."""
    channels = {x.name: x.axes.index("channel") for x in inputs if "channel" in x.axes}
    # Group norms and shuffles take a tensor apart and put it together again. This is its rank and channel axis before.
    before: dict[str, tuple[int, int]] = {}
    for node in nodes:
        for name in (str(value.name) for value in node.outputs if value.name in shapes):
            shape = shapes[name]
            known = [str(x.name) for x in node.inputs if x and x.name in channels]
            source = next((x for x in known if len(shapes[x]) == len(shape)), None)
            earlier = next((before[x] for x in known if x in before), None)
            if node.op_type in CHANNELS_FIRST:
                channels[name] = 1
            elif node.op_type == "Transpose" and source:
                order = node.attributes.get_ints("perm") or range(len(shape))[::-1]
                channels[name] = order.index(channels[source])
            elif node.op_type == "Reshape" and earlier and earlier[0] == len(shape):
                channels[name] = earlier[1]
                continue
            elif source and (node.op_type not in PRODUCTS or shapes[source] == shape or _is_weight(node.inputs[0])):
                channels[name] = channels[source]
            elif known and channels[known[0]] == 1 and shapes[known[0]][:2] == shape[:2] and len(shape) > 1:
                channels[name] = 1  # positions were flattened or unfolded behind the channels
            else:
                channels[name] = len(shape) - 1
            if node.op_type == "Reshape" and known and not earlier and len(shapes[known[0]]) > 2:
                before[name] = (len(shapes[known[0]]), channels[known[0]])
            elif (
                earlier
                and node.op_type not in PRODUCTS | CONVOLUTIONS
                and (node.op_type != "Transpose" or len(shape) > earlier[0])
            ):
                before[name] = earlier
    return channels
