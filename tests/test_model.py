import numpy as np
import pytest
from nets import graph

import kq

RNG = np.random.default_rng(0)
W1, W2, X = (RNG.normal(size=shape).astype(np.float32) for shape in [(4, 6), (6, 3), (5, 4)])
HIDDEN = np.tanh(X @ W1)
COTANGENT = RNG.normal(size=(5, 3)).astype(np.float32)
MLP = "(float[N, 4] x) => (float[N, 3] y) { a = MatMul(x, w1) \n hidden = Tanh(a) \n y = MatMul(hidden, w2) }"


@pytest.fixture(scope="module")
def model():
    return kq.load(graph(MLP, w1=W1, w2=W2))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_layers_are_in_depth_order_with_shapes_and_roles(model):
    assert [(x.name, x.shape) for x in model.layers] == [("a", (None, 6)), ("hidden", (None, 6)), ("y", (None, 3))]
    assert model.layers[0].axes == ("batch", "channel")


@pytest.mark.parametrize("count", [1, 5, 700])
def test_any_number_of_samples_runs(model, count):
    x = np.resize(X, (count, 4))
    found = model.activations(x, ["hidden", "y"])
    close(found["hidden"], np.tanh(x @ W1))
    close(model.predict(x), found["hidden"] @ W2)


def test_predict_continues_from_a_layer(model):
    close(model.predict(X, start={"hidden": 2 * HIDDEN}), 2 * HIDDEN @ W2)


def test_gradients_of_and_with_respect_to_layers(model):
    close(model.gradient(X, COTANGENT), (COTANGENT @ W2.T * (1 - HIDDEN**2)) @ W1.T)
    close(model.gradient(X, COTANGENT, wrt="hidden"), COTANGENT @ W2.T)
    close(model.gradient(X, HIDDEN, of="a"), HIDDEN @ W1.T)


@pytest.mark.parametrize("count", [5, 700])
def test_a_weights_gradient_sums_the_samples_and_no_filling(model, count):
    x, cotangent = np.resize(X, (count, 4)), np.resize(COTANGENT, (count, 3))
    found = model.gradient(x, cotangent, wrt=["w2", "hidden"])
    close(found["w2"], np.tanh(x @ W1).T @ cotangent)
    np.testing.assert_array_equal(cotangent, np.resize(COTANGENT, (count, 3)))


def test_with_weights_leaves_the_original_alone(model):
    changed = model.with_weights({"w2": -W2})
    close(changed.predict(X), -HIDDEN @ W2)
    close(model.predict(X), HIDDEN @ W2)
    assert changed.weights["w2"].tolist() != model.weights["w2"].tolist()
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w2"][0] = 0


def sharing(producer):
    text = "(float[N, 4] x) => (float[N, 4] y) { second = Identity(first) \n a = Mul(x, first) \n y = Add(a, second) }"
    proto = graph(text, first=np.ones(4))
    proto.producer_name, proto.graph.node[0].name = producer, "Identity_0"
    return kq.load(proto)


def test_weights_that_torchscript_merged_for_being_equal_are_apart_again():
    model = sharing("pytorch")
    assert model.learned() == ["first", "second"]
    close(model.with_weights({"first": np.zeros(4)}).predict(X), np.ones_like(X))
    close(model.gradient(X, np.ones_like(X), wrt="first"), X.sum(axis=0))


def test_a_weight_that_is_read_twice_stays_one():
    model = sharing("tf2onnx")
    assert list(model.weights) == ["first"]
    close(model.gradient(X, np.ones_like(X), wrt="first"), (X + 1).sum(axis=0))


@pytest.mark.parametrize("value", [0.5, 256, -1])
def test_a_value_that_a_cast_would_alter_is_refused(value):
    model = kq.load(graph("(uint8[N, 2] x) => (float[N, 2] y) { y = Cast <to = 1> (x) }"))
    close(model.predict([[3.0, 255.0]]), [[3, 255]])
    with pytest.raises(kq.Error, match=f"fit uint8, not {value}"):
        model.predict([[3, value]])


def test_the_fused_step_gives_distortion_and_shares(model):
    noise, sigma = RNG.normal(size=(5, 2, 4)), RNG.uniform(0.1, 1, (5, 2, 2))
    distortion, shares = model.distortion(X, "a", np.array([0, 0, 1, 1]), draws=2)(noise, sigma)
    added = noise * sigma.repeat(2, axis=2)
    close(distortion, np.square(added @ W1).sum(axis=2))
    close(shares, (added * (2 * added @ W1 @ W1.T)).reshape(5, 2, 2, 2).sum(axis=3))
    variances = model.distortion(X, "a", np.array([0, 0, 1, 1]), draws=2).run(noise[None], sigma).variances[0]
    close(variances, 4 * sigma**2 * np.square(added @ W1 @ W1.T).reshape(5, 2, 2, 2).sum(axis=3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X[:, :3]), r"must have the shape \(batch, 4\), not \(5, 3\)"),
        (lambda m: m.predict((X, X)), "not 2 arrays"),
        (lambda m: m.activations(X, ["hiden"]), "Did you mean 'hidden'"),
        (lambda m: m.gradient(X, COTANGENT[:, :2]), r"cotangent must have the shape \(5, 3\)"),
        (lambda m: m.gradient(X, HIDDEN, of="a", wrt="y"), "does not depend"),
        (lambda m: m.with_weights({"w2": W1}), r"has the shape \(6, 3\)"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(kq.Error, match=message):
        call(model)


def test_operators_without_a_rule_are_all_named_at_once():
    text = """(float[N, 2, 2] x) => (float[N] y) {
        a = com.microsoft.Inverse(x)
        y = Det(a)
    }"""
    with pytest.raises(kq.Error, match=r"'Det' and 'com\.microsoft\.Inverse'"):
        kq.load(graph(text)).gradient(np.eye(2)[None], np.ones(1))
