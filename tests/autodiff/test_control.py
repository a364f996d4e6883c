import numpy as np
import pytest
from onnx_text import check, forward, normal, operators, parse, reference, trace, value_and_gradient

import kq
from kq.autodiff.reverse import NoGradient, backward
from kq.autodiff.rules import RULES
from kq.graph import control

pytestmark = pytest.mark.cuda

X, W = normal(2, 5, 3), normal(3, 3, scale=0.5)
CONSTANTS = {"w": W, "zero": 0, "one": 1, "yes": True, "second": [1], "limit": np.float32(40)}


def model(nodes, rank=3, **constants):
    return parse(f"(float[?, ?, 3] x) => (float[{', '.join('?' * rank)}] y) {{ {nodes} }}", **CONSTANTS | constants)


CELL = "item = Gather <axis = 1> (x, t)  mixed = MatMul(h, w)  total = Add(item, mixed)  next = Tanh(total)"
START = "shape = Shape(x)  steps = Gather(shape, one)  first = Gather <axis = 1> (x, zero)"
COUNTED = f"""{START}
    last, y = Loop(steps, yes, first) <body = step (int64 t, bool on, float[?, 3] h)
        => (bool more, float[?, 3] next, float[?, 3] out) {{ {CELL}  more = Identity(on)  out = Neg(next) }}>"""
# As tf2onnx writes it: a counter among the states decides when to stop.
WHILE = f"""{START}
    count, y = Loop("", yes, zero, first) <body = step (int64 i, bool on, int64 t, float[?, 3] h)
        => (bool more, int64 u, float[?, 3] next) {{ {CELL}  u = Add(t, one)  more = Less(u, steps) }}>"""
# As TorchScript writes it: the steps are appended to a list.
APPENDING = f"""{START}  empty = SequenceEmpty()
    last, all = Loop(steps, yes, first, empty) <body = step (int64 t, bool on, float[?, 3] h, seq(float[?, 3]) old)
        => (bool more, float[?, 3] next, seq(float[?, 3]) new) {{
            {CELL}  more = Identity(on)  new = SequenceInsert(old, next) }}>
    y = ConcatFromSequence <axis = 1, new_axis = 1> (all)"""
SCAN = f"""{START}
    last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = step (float[?, 3] h, float[?, 3] item) => (float[?, 3] next, float[?, 3] out) {{
            mixed = MatMul(h, w)  total = Add(item, mixed)  next = Tanh(total)  out = Neg(next) }}>"""
NESTED = f"""{START}
    y = Loop(steps, yes, first) <body = outer (int64 n, bool go, float[?, 3] g) => (bool again, float[?, 3] result) {{
        again = Identity(go)
        result = Loop(n, yes, g) <body = step (int64 t, bool on, float[?, 3] h) => (bool more, float[?, 3] next) {{
            {CELL}  more = Identity(on) }}> }}>"""
LOOPS = {"counted": (COUNTED, 3), "while": (WHILE, 2), "list": (APPENDING, 3), "scan": (SCAN, 3), "nested": (NESTED, 2)}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_known_length_is_unrolled(name):
    check(model(*LOOPS[name]), X)
    assert not {"Loop", "Scan"} & set(operators(trace(model(*LOOPS[name]), X)[1]))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_is_too_long_still_runs(name, monkeypatch):
    monkeypatch.setattr(control, "MOST_STEPS", 3)
    looping = model(*LOOPS[name])
    assert {"Loop", "Scan"} & set(operators(trace(looping, X)[1]))
    np.testing.assert_allclose(forward(looping, X), reference(looping)(X), atol=1e-6)


def unrolled(reader, steps):
    """A loop that the exporter has written out. It reads the last step by a negative index."""
    reads = {"gather": "Gather <axis = 1> (x, t{t})", "slice": "Slice(x, t{t}, t{u}, second)"}[reader]
    cell = "a{t} = " + reads + "  b{t} = Add(a{t}, h{t})  h{u} = Sin(b{t})  "
    nodes = "".join(cell.format(t=t, u=t + 1) for t in range(steps))
    indices = {f"t{t}": [t] for t in range(steps + 1)} | {f"t{steps - 1}": [-1]}
    return model(f"h0 = Gather(w, zero)  {nodes}  y = Neg(h{steps})", **indices)


@pytest.mark.parametrize("reader", ["gather", "slice"])
def test_a_loop_that_was_exported_unrolled(reader):
    check(unrolled(reader, 7), normal(2, 7, 3))


@pytest.mark.parametrize("name", ["while", "list", "gather", "slice"])
def test_the_work_of_a_gradient_is_linear_in_the_steps(name):
    def values_computed(steps):
        looping = model(*LOOPS[name]) if name in LOOPS else unrolled(name, steps)
        x, y = trace(looping, normal(2, steps, 3), gradient=True)
        backward(y, y, [x], RULES)
        return sum(output.size for call in y.op.tape for output in call.outputs)

    assert values_computed(80) < 4.4 * values_computed(20)


def test_a_weights_gradient_passes_through_a_state_that_no_input_reaches():
    decaying = model(
        """start = Gather <axis = 1> (x, zero)  gain = Neg(v)
        last, y = Loop(three, yes, gain, start) <body = step (int64 t, bool on, float[3] g, float[?, 3] h)
            => (bool more, float[3] smaller, float[?, 3] next) {
                more = Identity(on)  smaller = Mul(g, v)  next = Add(h, g) }>""",
        rank=2,
        three=3,
        v=W[0],
    )
    found = kq.load(decaying).gradient(X, np.ones((2, 3)), wrt="v")
    np.testing.assert_allclose(found, -2 * (1 + 2 * W[0] + 3 * W[0] ** 2), rtol=1e-5)


def test_a_loop_that_the_data_ends_runs_forwards_only():
    # On zeros it would never end.
    doubling = model("""
        last, all = Loop("", yes, x) <body = step (int64 t, bool on, float[?, ?, 3] h)
            => (bool more, float[?, ?, 3] next, float[?, ?, 3] out) {
                next = Add(h, h)  out = Identity(h)  top = ReduceMax <keepdims = 0> (next)  more = Less(top, limit) }>
        shape = Shape(all)  count = Gather(shape, zero)  steps = Cast <to = 1> (count)  y = Div(last, steps)""")
    for x in (X, X / 100):
        np.testing.assert_allclose(forward(doubling, x), reference(doubling)(x), rtol=1e-6)
    with pytest.raises(NoGradient, match="Loop"):
        value_and_gradient(doubling, X, X)


def branching(condition, then="Sqrt(x)"):
    return model(f"""{condition}
        y = If(chosen) <then_branch = a () => (float[?, ?, 3] p) {{ p = {then} }},
                        else_branch = b () => (float[?, ?, 3] q) {{ q = Sin(x) }}>""")


POSITIVE = "low = ReduceMin <keepdims = 0> (x)  nought = Sub(limit, limit)  chosen = Greater(low, nought)"


def test_a_branch_on_a_shape_is_inlined():
    by_shape = branching("size = Size(x)  chosen = Less(size, one)")
    check(by_shape, X)
    assert operators(trace(by_shape, X)[1]) == ["Sin", "Identity"]


@pytest.mark.parametrize("x", [X, np.abs(X) + 0.5], ids=["else", "then"])
def test_a_branch_on_the_data_has_a_gradient_without_the_nans_of_the_other(x):
    check(branching(POSITIVE), x)


def test_branches_of_different_shapes_run_forwards_only():
    uneven = branching(POSITIVE, "Concat <axis = 1> (x, x)")
    for x in (X, np.abs(X)):
        np.testing.assert_allclose(forward(uneven, x), reference(uneven)(x), atol=1e-6, strict=True)
    with pytest.raises(NoGradient, match="If"):
        value_and_gradient(uneven, X, X)


def test_random_numbers_in_a_branch_are_refused():
    with pytest.raises(kq.Error, match="random numbers"):
        forward(branching(POSITIVE, "RandomNormalLike(x)"), X)


@pytest.mark.parametrize(
    ("split", "rank"),
    [
        ("<axis = 1> (x)", 3),
        ("<axis = 1, keepdims = 0> (x)", 2),
        ("<axis = 1> (x, two)", 3),
        ("<axis = 1> (x, sizes)", 3),
    ],
)
def test_sequences(split, rank):
    nodes = f"""parts = SplitToSequence {split}
        count = SequenceLength(parts)  end = Sub(count, one)  last = SequenceAt(parts, end)  bent = Sin(last)
        fewer = SequenceErase(parts, zero)  more = SequenceInsert(fewer, bent, back)
        y = ConcatFromSequence <axis = 1> (more)"""
    check(model(nodes, rank, two=2, sizes=[1, 3, 1], back=-1), X)


def test_an_item_that_the_data_picks_runs_forwards():
    picking = model("""a = Sin(x)  b = Cos(x)  both = SequenceConstruct(a, b)
        top = ReduceMax <keepdims = 0> (x)  large = Greater(top, limit)  which = Cast <to = 7> (large)
        y = SequenceAt(both, which)""")
    np.testing.assert_allclose(forward(picking, X), np.sin(X), atol=1e-5)
    np.testing.assert_allclose(forward(picking, X + 40), np.cos(X + 40), atol=1e-5)
