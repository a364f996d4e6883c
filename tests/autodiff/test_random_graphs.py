"""Random small graphs, with branches, broadcasting and shared tensors, by their input and by a weight."""

import numpy as np
import pytest
from onnx_text import DEVICE, normal

from kq.autodiff.check import check_graph
from kq.graph.build import Builder

pytestmark = pytest.mark.cuda


def weight(op, *shape):
    """Named by its shape, so steps that ask for the same shape share it."""
    return op.weights.setdefault(shape, op.input(f"w{shape}", shape))


def fitted(b, a):
    """`b`, averaged along the axes where it would not broadcast against `a`."""
    clashes = [axis for axis in range(4) if a.shape[axis] not in (1, b.shape[axis])]
    return b.op.ReduceMean(b, clashes) if clashes else b


def conv(op, a, b, axis):
    w = weight(op, 16, a.shape[1], 3, 3) * 0.3
    return op.Conv(a, w, weight(op, 16), pads=[1] * 4, strides=[1 + axis % 2] * 2)


def depthwise(op, a, b, axis):
    w = weight(op, a.shape[1], 1, 2, 2)
    return op.Conv(a, w, group=a.shape[1], pads=[1] * 4, dilations=[1 + axis // 2] * 2, strides=[1 + axis % 2] * 2)


def batch_norm(op, a, b, axis):
    w = weight(op, a.shape[1])
    return op.BatchNormalization(a, w + 1, w, op.Sin(w), op.Exp(w))


def gated(op, a, b, axis):
    value, gate = op.Split(op.Concat(a, op.Cos(a), axis=axis), [a.shape[axis]] * 2, axis=axis, outputs=2)
    return value * op.Sigmoid(gate)


def recurrence(op, a, b, axis):
    kind, gates = [("RNN", 1), ("GRU", 3), ("LSTM", 4)][axis % 3]
    steps = a.reshape(a.shape[0], -1, a.shape[3])
    return getattr(op, kind)(steps, weight(op, 1, 2 * gates, a.shape[3]), weight(op, 1, 2 * gates, 2), hidden_size=2)


# Each takes the latest image, any earlier one and an axis. None has a kink where an earlier step can put a value.
STEPS = {
    "add": lambda op, a, b, axis: a + fitted(b, a),
    "subtract": lambda op, a, b, axis: a - 2 * fitted(b, a),
    "multiply": lambda op, a, b, axis: a * op.Tanh(fitted(b, a)),
    "divide": lambda op, a, b, axis: a / (1 + fitted(b, a) ** 2),
    "maximum": lambda op, a, b, axis: op.Max(a, fitted(b, a) + 0.123),
    "where": lambda op, a, b, axis: op.Where(a > 0.123, a, fitted(b, a)),
    "lower rank": lambda op, a, b, axis: a + op.ReduceMean(fitted(b, a), range(axis + 1), keepdims=0),
    "scale": lambda op, a, b, axis: a * weight(op, a.shape[axis], *[1] * (3 - axis)),
    "relu": lambda op, a, b, axis: op.Relu(a + 0.123),
    "leaky": lambda op, a, b, axis: op.LeakyRelu(a + 0.123),
    "clip": lambda op, a, b, axis: op.Clip(a + 0.123, 0.0, [6.0, 0.9][axis % 2]),
    "silu": lambda op, a, b, axis: a * op.Sigmoid(a),
    "hard swish": lambda op, a, b, axis: op.HardSwish(a * 2.9),
    "gelu": lambda op, a, b, axis: op.Gelu(a, approximate=["none", "tanh"][axis % 2]),
    "softmax": lambda op, a, b, axis: op.Softmax(a, axis=axis),
    "mean": lambda op, a, b, axis: op.ReduceMean(a, [axis]),
    "top": lambda op, a, b, axis: op.ReduceMax(a, [axis]),
    "length": lambda op, a, b, axis: op.Sqrt(op.ReduceSumSquare(a, [axis]) + 0.1),
    "running sum": lambda op, a, b, axis: op.CumSum(a, np.int64(axis)),
    "norm": lambda op, a, b, axis: op.LayerNormalization(a, weight(op, *a.shape[axis:]), axis=axis, epsilon=0.1),
    "transpose": lambda op, a, b, axis: a.moveaxis(axis, 1),
    "reshape": lambda op, a, b, axis: a.reshape(*np.roll(a.shape, axis).tolist()),
    "concat": lambda op, a, b, axis: op.Concat(a, op.Sin(a), axis=axis),
    "slice": lambda op, a, b, axis: op.Slice(a, [-1], [-99], [axis], [-2]),
    "gather": lambda op, a, b, axis: op.Gather(a, [0, -1, 0], axis=axis),
    "pad": lambda op, a, b, axis: op.Pad(a, [0, 0, 1, 0, 0, 0, 0, 2], mode=["constant", "edge"][axis % 2]),
    "dense": lambda op, a, b, axis: a @ weight(op, a.shape[3], 3),
    "gram": lambda op, a, b, axis: op.Tanh(a) @ a.moveaxis(3, 2),
    "einsum": lambda op, a, b, axis: op.Einsum(a, weight(op, a.shape[1], 2), equation="nchw,cd->ndwh"),
    "deconv": lambda op, a, b, axis: op.ConvTranspose(a, weight(op, a.shape[1], 2, 2, 2), strides=[1 + axis % 2] * 2),
    "pool": lambda op, a, b, axis: op.AveragePool(a, kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    "max pool": lambda op, a, b, axis: op.MaxPool(a.pad(2, 1, 1).pad(3, 1, 1), kernel_shape=[2, 2], strides=[2, 2]),
    "resize": lambda op, a, b, axis: op.Resize(a, None, np.float32([1, 1, 2, 1]), mode=["nearest", "linear"][axis % 2]),
} | {step.__name__: step for step in (conv, depthwise, batch_norm, gated, recurrence)}
GRAPHS_A_STEP = 4


@pytest.mark.parametrize("among_them", STEPS)
def test_random_graphs_match_differences(among_them):
    for number in range(GRAPHS_A_STEP):
        check_random_graph(among_them, np.random.default_rng([number, *among_them.encode()]))


def check_random_graph(among_them, random):
    op, shape = Builder(), random.integers(1, 5, 4).tolist()
    op.weights, tensors = {}, [op.input("x", shape)]
    for name in random.permutation([among_them, *random.choice(list(STEPS), random.integers(2, 7))]):
        tensors.append(STEPS[name](op, tensors[-1], random.choice(tensors), int(random.integers(4))))
    weights = {w.name: normal(*w.shape, seed=1, scale=0.5) for w in op.weights.values()}
    model = op.program([tensors[-1], random.choice(tensors)]).proto
    check_graph(
        model, {"x": normal(*shape)} | weights, ["x", *random.permutation(list(weights)).tolist()[:1]], device=DEVICE
    )
