"""Passes with other weights, or of other lengths, give the right numbers from graphs that exist already."""

import gc
import weakref

import numpy as np
import onnxruntime as ort
import pytest
from onnx_text import normal, parse, reference

import kq
from kq.model.compiler import with_room


@pytest.fixture
def compiled(monkeypatch):
    """The size of every graph that onnxruntime is given, in bytes."""
    sizes, original = [], ort.InferenceSession.__init__

    def counted(self, graph, *arguments, **options):
        sizes.append(len(graph))
        original(self, graph, *arguments, **options)

    monkeypatch.setattr(ort.InferenceSession, "__init__", counted)
    return sizes


def convolutional(**changes):
    text = """(float[N, 64, 16, 16] x) => (float[N, 64, 16, 16] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)
        n = BatchNormalization(c, scale, shift, shift, scale)
        y = Relu(n)
    }"""
    return parse(text, **{"w": normal(64, 64, 3, 3) / 24, "scale": 1 + normal(64) ** 2, "shift": normal(64)} | changes)


def test_new_weights_compile_nothing(compiled):
    model, x = kq.load(convolutional()), normal(2, 64, 16, 16)
    changes = [{"w": normal(64, 64, 3, 3, seed=n) / 24, "shift": normal(64, seed=n)} for n in range(1, 4)]
    expected = [reference(convolutional(**change))(x) for change in changes]
    model.with_weights(changes[0]).predict(x)
    compiled.clear()
    for change, wanted in zip(changes, expected, strict=True):
        np.testing.assert_allclose(model.with_weights(change).predict(x), wanted, atol=1e-4)
    assert not compiled


def test_a_copy_of_a_copy_has_both_changes_in_every_kind_of_pass():
    first, second, x = {"w": normal(64, 64, 3, 3, seed=1) / 24}, {"shift": normal(64, seed=2)}, normal(2, 64, 16, 16)
    changed = kq.load(convolutional()).with_weights(first).with_weights(second)
    expected = kq.load(convolutional(**first, **second))
    np.testing.assert_allclose(changed.predict(x), expected.predict(x), atol=1e-4)
    np.testing.assert_allclose(changed.gradient(x, x), expected.gradient(x, x), atol=1e-4)
    assert changed.compiler.network.digest == expected.compiler.network.digest


def test_one_graph_serves_sentences_of_every_length(compiled):
    model = kq.load(kq.testing.text_model())
    table, w1, w2 = (model.weights[name] for name in ("table", "w1", "w2"))
    compiled.clear()
    for count, length in [(1, 3), (7, 9), (300, 40)]:
        ids = np.random.default_rng(length).integers(1, len(table), (count, length))
        found = model.predict({"input_ids": ids, "attention_mask": np.ones_like(ids)})
        np.testing.assert_allclose(found, np.tanh(table[ids] @ w1).sum(axis=1) @ w2, atol=1e-3)
    assert len(compiled) == 1


def test_so_does_one_whose_operator_has_a_newer_version_than_the_file_uses(compiled):
    text = """(int64[N, T] input_ids) => (float[N, 2] y) <int64[1] along = {1}> {
        e = Gather(table, input_ids)  total = ReduceSum <keepdims = 0> (e, along)  y = Gemm(total, w) }"""
    table, w = normal(50, 4), normal(4, 2)
    model = kq.load(parse(text, table=table, w=w))
    compiled.clear()
    for ids in (np.arange(1, 4)[None], np.arange(1, 10)[None]):
        np.testing.assert_allclose(model.predict(ids), table[ids].sum(axis=1) @ w, atol=1e-4)
    assert len(compiled) == 1


def test_gradients_of_sentences_hold_no_copy_of_a_large_matrix(monkeypatch):
    text = """(int64[N, T] input_ids) => (float[N, 2] y) <int64[1] along = {1}> { e = Gather(table, input_ids)
        m = MatMul(e, wide)  h = Tanh(m)  total = ReduceSum <keepdims = 0> (h, along)  y = MatMul(total, w) }"""
    table, wide, w = normal(50, 256), normal(256, 256, seed=1) / 16, normal(256, 2)
    model, copied = kq.load(parse(text, table=table, wide=wide, w=w)), []
    add = ort.SessionOptions.add_external_initializers
    monkeypatch.setattr(
        ort.SessionOptions, "add_external_initializers", lambda self, names, x: add(self, names, copied.extend(x) or x)
    )
    for own, matrix in [(model, wide), (model.with_weights({"wide": 2 * wide}), 2 * wide)]:
        for count, length in [(1, 3), (5, 9)]:
            ids = np.random.default_rng(length).integers(1, 50, (count, length))
            [found] = own.backward(ids, np.tile([1, 0], (count, 1))).gradients.values()
            np.testing.assert_allclose(found, (w[:, 0] / np.cosh(table[ids] @ matrix) ** 2) @ matrix.T, atol=1e-4)
    assert {tuple(x.shape()) for x in copied} == {table.shape}


def test_a_changed_weight_may_set_a_shape():
    text = "(float[N, 1, 2, 2] x) => (float[N, 1, H, W] y) { y = Resize(x, , factors) }"
    model, x = kq.load(parse(text, factors=np.float32([1, 1, 2, 2]))), normal(3, 1, 2, 2)
    found = model.with_weights({"factors": np.float32([1, 1, 3, 1])}).predict(x)
    np.testing.assert_array_equal(found, x.repeat(3, axis=2))


def test_a_copy_halves_its_rows_when_the_shared_graph_runs_out_of_memory(monkeypatch):
    model = kq.load(parse("(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=normal(4, 3)), threads=1)
    run, tried, x, w = ort.InferenceSession.run, [], normal(32, 4), normal(4, 3, seed=1)

    def limited(self, names, feeds):
        if (rows := len(feeds["x"])) > 8:
            assert rows not in tried
            tried.append(rows)
            raise RuntimeError("Failed to allocate memory for requested buffer of size 64")
        return run(self, names, feeds)

    monkeypatch.setattr(ort.InferenceSession, "run", limited)
    copy = model.with_weights({"w": w})
    np.testing.assert_allclose(with_room(lambda: copy.predict(x)), x @ w, atol=1e-5)
    assert tried == [32, 16]


def test_compiled_graphs_go_with_their_model_and_do_not_wait_for_the_collector():
    model = kq.load(convolutional())
    gc.disable()
    try:
        model.predict(normal(1, 64, 16, 16))
        compiler = weakref.ref(model.compiler)
        del model
        assert compiler() is None
    finally:
        gc.enable()
