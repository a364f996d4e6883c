"""What a model tells of its operators and linear units, and the backward pass with other weights."""

import numpy as np
import onnx
import pytest

import kq

X = np.random.default_rng(0).normal(size=(37, 3)).astype("float32") @ np.triu(np.ones((3, 3), "float32")) + 5
W, V = np.float32([[1, 2], [-1, 0], [0.5, 1]]), np.float32([[1, -1], [2, 3]])


def perceptron(first="MatMul(x, w)", w=W, batch="N"):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        net (float[{batch}, 3] x) => (float[{batch}, 2] y) <int64[2] shape = {{{4 if batch == 4 else -1}, 2}}>
        {{ a = {first}  b = Reshape(a, shape)  h = Relu(b)  y = MatMul(h, v) }}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, V), "wv"))
    return kq.load(model)


def test_operators_follow_their_sources():
    found = [(x.kind, x.sources, dict(x.weights), x.size) for x in perceptron().operators(X)]
    assert found == [
        ("Input", (), {}, 3),
        ("MatMul", (0,), {"w": 6}, 2),
        ("Reshape", (1,), {}, 2),
        ("Relu", (2,), {}, 2),
        ("MatMul", (3,), {"v": 4}, 2),
    ]


@pytest.mark.parametrize(("transposed", "batch"), [(False, "N"), (True, "N"), (False, 4)])
def test_linear_units_have_numpys_covariance(transposed, batch):
    model = perceptron("Gemm <transB = 1> (x, w)", W.T.copy()) if transposed else perceptron(batch=batch)
    units = model.linear_units(kq.Dataset(X).prepare(model.signature))["w"]
    expected = np.cov(X.T, bias=True) @ W
    np.testing.assert_allclose(units.covariance, expected.T if transposed else expected, atol=1e-4)
    np.testing.assert_allclose(units.variance.ravel(), (X @ W).var(axis=0), rtol=1e-4)
    assert units.variance.shape == ((2, 1) if transposed else (1, 2))


def test_padding_is_no_part_of_a_covariance():
    model = kq.load(kq.testing.text_model())
    data = kq.testing.text_data().prepare(model.signature)
    ids = np.concatenate([batch.main[batch.inputs["attention_mask"] > 0] for batch in data.batches(8)])
    expected = np.cov(model.weights["table"][ids].T, bias=True) @ model.weights["w1"]
    np.testing.assert_allclose(model.linear_units(data)["w1"].covariance, expected, atol=1e-6)


def test_other_weights_change_the_way_back_only():
    model, other, x = perceptron(), np.float32([[0, 1], [2, 0], [0, 3]]), X - 5
    found = model.backward(x, np.ones((len(x), 2)), weights={"w": other})
    np.testing.assert_allclose(found.scores, np.maximum(x @ W, 0) @ V, atol=1e-5)
    np.testing.assert_allclose(found.gradients["x"], ((x @ W > 0) * V.sum(axis=1)) @ other.T)
    with pytest.raises(kq.Error, match="has the shape"):
        model.backward(x, weights={"w": V})
    with pytest.raises(kq.Error, match="nothing"):
        model.backward(x, weights={"nothing": V})


def test_samples_of_several_lengths_count_by_their_positions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        net (float[N, T, 3] x) => (float[N, 2] y) <int64[1] axis = {1}>
        { a = MatMul(x, w)  y = ReduceMean <keepdims = 0> (a, axis) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    model = kq.load(model)
    data = kq.Dataset(np.split(X, np.cumsum([2] * 3 + [3] * 7 + [5]))).prepare(model.signature)
    np.testing.assert_allclose(model.linear_units(data)["w"].covariance, np.cov(X.T, bias=True) @ W, atol=1e-4)
