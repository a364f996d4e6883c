"""What ONNX's own cases leave out: weights, groups, odd shapes, and the routes that only wide layers take."""

import numpy as np
import onnx
import pytest
from onnx_text import check, evaluate, normal, operators, parse, trace

import kq
from kq.autodiff.check import STEP, check_graph, check_rule
from kq.autodiff.reverse import backward
from kq.autodiff.rules import RULES
from kq.graph import winograd


def backward_operators(model, x):
    source, y = trace(model, x, gradient=True)
    return operators(backward(y, y.op.input("g", y.shape), [source], RULES)[0])


WINDOWS = [
    {},
    {"pads": [1, 0, 2, 1]},
    {"pads": [3, 2, 4, 2]},
    {"strides": [2, 3]},
    {"strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"strides": [2, 1], "dilations": [2, 3], "pads": [0, 2, 1, 0]},
    {"dilations": [2, 2], "pads": [2, 1, 2, 1]},
    {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"strides": [3, 2], "auto_pad": "VALID"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("channels", "filters", "group"), [(2, 3, 1), (2, 24, 1), (4, 6, 2), (16, 16, 16)])
def test_conv(window, channels, filters, group):
    x, w = normal(2, channels, 8, 7), normal(filters, channels // group, 3, 2)
    check_rule("Conv", x, w, normal(filters), group=group, **window)


@pytest.mark.parametrize("size", [(9,), (4, 5, 4)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_convolutions_of_other_ranks(op_type, size, stride):
    rank = len(size)
    check_rule(op_type, normal(2, 2, *size), normal(2, 2, *[3] * rank), strides=[stride] * rank, pads=[1] * 2 * rank)


@pytest.mark.parametrize(
    "window", [*WINDOWS[:2], *WINDOWS[3:], {"strides": [2, 3], "output_padding": [1, 2], "pads": [1, 0, 0, 1]}]
)
@pytest.mark.parametrize("group", [1, 2])
def test_conv_transpose(window, group):
    check_rule("ConvTranspose", normal(2, 2, 4, 3), normal(2, 3 - group, 3, 3), group=group, **window)


@pytest.mark.parametrize("shape", [(1, 64, 14, 14), (2, 80, 15, 16), (3, 64, 14, 23), (16, 64, 4, 3)])
@pytest.mark.parametrize("avx512", [False, True])
def test_winograd_gives_the_direct_convolution(shape, avx512, monkeypatch):
    monkeypatch.setattr(winograd, "HAS_AVX512", avx512)
    text = "(float[] x) => (float[] y) { c = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(c) }"
    x = normal(*shape)
    _, y = trace(parse(text, w=normal(96, shape[1], 3, 3), b=normal(96)), x)
    [direct] = evaluate([y], x)
    winograd.rewrite([y])
    assert "MatMul" in operators(y)
    np.testing.assert_allclose(evaluate([y], x)[0], direct, atol=1e-5 * direct.max())


def test_winograd_leaves_alone_the_pass_that_a_gradient_goes_back_through():
    x = normal(1, 64, 16, 16)
    text = "(float[] x) => (float[] y) { c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c) }"
    source, y = trace(parse(text, w=normal(64, 64, 3, 3)), x)
    [gradient] = backward(y, y, [source], RULES)
    [direct] = evaluate([gradient], x)
    winograd.rewrite([gradient])
    assert "MatMul" in operators(gradient)
    assert "MatMul" not in operators(y)
    np.testing.assert_allclose(evaluate([gradient], x)[0], direct, atol=1e-5 * direct.max())


@pytest.mark.parametrize("activation", ["Relu(n)", "Clip(n, zero, six)", "HardSwish(n)", "LeakyRelu(n)", "Mul(n, s)"])
def test_a_block_in_the_blocked_layout(activation):
    text = f"""(float[] x) => (float[] y) {{
        c = Conv<pads=[1,1,1,1]>(x, w)
        n = BatchNormalization(c, scale, shift, shift, scale)
        s = Sigmoid(n)
        a = {activation}
        d = Conv<pads=[1,1,1,1], group=16>(a, depthwise)
        r = Add(d, a)
        y = Conv<strides=[2,2]>(r, last)
    }}"""
    weights = {"w": normal(16, 3, 3, 3), "depthwise": normal(16, 1, 3, 3), "last": normal(4, 16, 1, 1)}
    weights |= {"scale": np.exp(normal(16)), "shift": normal(16, seed=1), "zero": np.float32(0), "six": np.float32(6)}
    model, x = parse(text, **weights), normal(2, 3, 6, 5)
    assert "Where" not in backward_operators(model, x)
    check_graph(model, {"x": x}, ["x"])


@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]",
        "kernel_shape=[3,3], strides=[2,2], ceil_mode=1",
        "kernel_shape=[2,2], strides=[2,2]",
        "kernel_shape=[2,3], strides=[3,2]",
        'kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER"',
    ],
)
def test_max_pool_after_relu(window):
    text = f"(float[] x) => (float[] y) {{ c = Conv(x, w) r = Relu(c) y = MaxPool<{window}>(r) }}"
    model, x = parse(text, w=normal(16, 2, 1, 1)), normal(2, 2, 8, 9)
    assert "HardSigmoid" in backward_operators(model, x)
    check_graph(model, {"x": x}, ["x"])


def test_a_gate_on_a_gate():
    model = parse("(float[] x) => (float[] y) { a = Sigmoid(x) b = Sigmoid(a) y = Mul(a, b) }")
    check_graph(model, {"x": normal(5)}, ["x"])


@pytest.mark.parametrize("include", [0, 1])
@pytest.mark.parametrize("window", [{"pads": [1] * 4}, {"strides": [2, 2], "pads": [1] * 4}, {"strides": [3, 3]}])
def test_average_pool(window, include):
    check_rule("AveragePool", normal(2, 16, 6, 6), kernel_shape=[3, 3], count_include_pad=include, **window)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 4, 3), (3, 5)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((4, 3), (2, 3, 1)),
    ],
)
def test_matmul(a, b):
    check_rule("MatMul", normal(*a), normal(*b, seed=1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(1, 2, 3, 4), (1, 2, 5, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (2, 5, 4, 2)]),
        ("ij,k->i", [(2, 3), (4,)]),
        ("iij,j->j", [(3, 3, 2), (2,)]),
        ("ab,bc,cA->Aa", [(2, 3), (3, 4), (4, 2)]),
        ("i,i->", [(3,), (3,)]),
        ("ij,jk->ik", [(1, 3), (3, 1)]),
    ],
)
def test_einsum(equation, shapes):
    check_rule("Einsum", *(normal(*shape, seed=seed) for seed, shape in enumerate(shapes)), equation=equation)


@pytest.mark.parametrize("indices", [1, -1, [2, 0, 2], [-2, -1], [-1, 0], [[0, 1], [1, -3]], np.int32([1, 1])])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather(indices, axis):
    check_rule("Gather", normal(3, 4, 3), indices, axis=axis)


@pytest.mark.parametrize(("start", "end", "step"), [(1, 99, 1), (-2, -99, -1), (0, 5, 2), (99, 0, -3), (-99, 2, 1)])
def test_slice(start, end, step):
    check_rule("Slice", normal(2, 6, 3), [start], [end], [-2], [step])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    check_rule("Pad", normal(2, 4, 3), [2, 0, 1, 2], None, [1, -1], mode=mode)


def test_cast():
    check_rule("Cast", normal(3), to=onnx.TensorProto.DOUBLE)


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(upper):
    check_rule("Trilu", normal(2, 3, 4), 1, upper=upper)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", [(8, 6), (3, 7)])
def test_resize(mode, size):
    check_rule("Resize", normal(2, 2, 4, 3), None, None, [2, 2, *size], mode=mode)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(padding_mode, align_corners, monkeypatch):
    monkeypatch.setitem(STEP, "float64", 3e-4)  # the reference rounds its coordinates to float32
    x, grid = normal(2, 3, 4, 5), normal(2, 3, 2, 2, scale=1.5)
    check_rule("GridSample", x, grid, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize("exponent", [2.0, 3.0, 0.5, -1.0, 0.0, 2])
def test_constant_power(exponent):
    check_rule("Pow", np.exp(normal(3, 2)), exponent, wrt=[0])


@pytest.mark.parametrize("zeros", [0, 1, 2])
def test_product_with_zeros(zeros):
    check_rule("ReduceProd", normal(2, 4) * (np.arange(4) >= zeros), [1], keepdims=0)


@pytest.mark.parametrize("opset", [20, 21, 23, 25, 28])
def test_rules_hold_at_newer_opsets(opset):
    """A group norm keeps its file at the file's own opset."""
    text = """(float[] x) => (float[] y) {
        n = GroupNormalization<num_groups=2>(x, scale, scale)
        c = Conv<pads=[1,1,1,1], strides=[2,2], group=16>(n, w)
        r = Relu(c)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        e = Pad<mode="reflect">(p, pads)
        f = Gather<axis=1>(e, indices)
        y = Softmax(f)
    }"""
    text = text if opset > 20 else text.replace("GroupNormalization<num_groups=2>", "InstanceNormalization")
    weights = {"scale": normal(16), "w": normal(16, 1, 3, 3), "pads": [0, 0, 1, 1] * 2, "indices": [3, 1, 3]}
    check_graph(parse(text, opset, **weights), {"x": normal(2, 16, 8, 8)}, ["x"])


def test_a_slice_between_transposes():
    text = """(float[N, 2, 3] x) => (y) <int64[1] s = {0}, int64[1] e = {2}, int64[1] axis = {1}> {
        a = Transpose <perm = [0, 2, 1]> (x)
        b = Slice(a, s, e, axis)
        y = Transpose <perm = [0, 2, 1]> (b)
    }"""
    gradient = kq.load(parse(text)).gradient(np.ones((4, 2, 3)), np.ones((4, 2, 2)))
    np.testing.assert_array_equal(gradient, np.broadcast_to([1, 1, 0], (4, 2, 3)))


@pytest.mark.parametrize(
    ("pad", "widths", "window", "merges"),
    [
        ("Pad(x, p)", [0, 0, 0, 1, 0, 0, 2, 1], "strides = [2, 2], pads = [1, 0, 0, 1]", True),
        ("Pad(x, p, zero)", [0, 0, 1, 1, 0, 0, 1, 1], 'auto_pad = "VALID"', True),
        ("Pad(x, p, one)", [0, 0, 1, 1, 0, 0, 1, 1], "group = 1", False),
        ('Pad <mode = "edge"> (x, p)', [0, 0, 1, 1, 0, 0, 1, 1], "group = 1", False),
        ("Pad(x, p)", [0, 0, -1, 1, 0, 0, 1, 1], "group = 1", False),
        ("Pad(x, p)", [0, 0, 1, 1, 0, 0, 1, 1], 'auto_pad = "SAME_UPPER"', False),
    ],
)
def test_a_convolution_takes_in_a_pad_of_zeros_only(pad, widths, window, merges):
    text = f"(float[N, 2, 6, 7] x) => (y) {{ a = {pad} y = Conv <{window}> (a, w) }}"
    model = parse(text, p=widths, w=normal(3, 2, 3, 3), zero=np.float32(0), one=np.float32(1))
    x = normal(2, 2, 6, 7)
    assert ("Pad" not in operators(trace(model, x)[1])) == merges
    check(model, x)
