"""ONNX files as people really have them, through the public interface."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_text import normal, parse

import kq

X, COTANGENT = normal(5, 6), normal(5, 3)
W1, W2 = normal(6, 200, scale=0.4), normal(200, 3, scale=0.1)
BODY = "a = MatMul(x, w1)  hidden = Tanh(a)  y = MatMul(hidden, w2)"


def mlp(nodes=BODY, batch="N", *, kind="float", dtype=np.float32, **options):
    text = f"({kind}[{batch}, 6] x) => ({kind}[{batch}, 3] y) {{ {nodes} }}"
    return parse(text, w1=W1.astype(dtype), w2=W2.astype(dtype), **options)


def assert_is_the_mlp(source, dtype=np.float32):
    w1, w2 = (w.astype(dtype).astype(np.float64) for w in (W1, W2))
    model, hidden = kq.load(source), np.tanh(X @ w1)
    np.testing.assert_allclose(model.predict(X), hidden @ w2, atol=1e-5)
    np.testing.assert_allclose(model.predict(X[:1]), hidden[:1] @ w2, atol=1e-5)
    np.testing.assert_allclose(model.activations(X, ["hidden"])["hidden"], hidden, atol=1e-5)
    np.testing.assert_allclose(model.gradient(X, COTANGENT), (COTANGENT @ w2.T * (1 - hidden**2)) @ w1.T, atol=1e-5)
    np.testing.assert_allclose(model.gradient(X, COTANGENT, wrt="w2"), hidden.T @ COTANGENT, atol=1e-5)


@pytest.mark.parametrize(("declared", "built_in"), [(1, -1), (4, -1), (1, 1), (4, 4), ("N", 1), ("N", 2)])
def test_a_batch_that_is_fixed_or_dynamic_in_name_only(declared, built_in):
    nodes = "rows = Reshape(x, shape)  " + BODY.replace("(x,", "(rows,")
    assert_is_the_mlp(mlp(nodes, declared, shape=[built_in, 6]))


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 3), (11, 6), (13, 7), (20, 10)])
def test_old_opsets_with_initializers_listed_as_inputs(opset, ir_version):
    old = mlp(opset=opset, ir_version=ir_version)
    old.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in old.graph.initializer)
    assert_is_the_mlp(old)


def test_the_versions_that_onnx_writes_by_default():
    assert_is_the_mlp(onnx.helper.make_model(mlp(BODY.replace("MatMul", "Gemm")).graph))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("double", float)]
)
def test_other_float_widths(kind, dtype):
    assert_is_the_mlp(mlp(kind=kind, dtype=dtype), dtype)


def test_float16_inside_float32():
    nodes = "half = Cast <to = 10> (x)  a = MatMul(half, w1)  hidden = Tanh(a)  b = MatMul(hidden, w2)"
    assert_is_the_mlp(mlp(nodes + "  y = Cast <to = 1> (b)", dtype=np.float16), np.float16)


def test_local_functions():
    model = mlp("hidden = local.Dense(x, w1)  y = MatMul(hidden, w2)")
    text = '<domain: "local", opset_import: ["": 20]> Dense (x, w) => (y) { a = MatMul(x, w)  y = Tanh(a) }'
    model.functions.append(onnx.parser.parse_function(text))
    assert_is_the_mlp(model)


def test_a_final_softmax_has_its_logits_found():
    model = kq.load(mlp(BODY.replace("y =", "scores =") + "  y = Softmax(scores)", opset=11))
    np.testing.assert_allclose(model.predict(X).sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(model.activations(X, [model.logits])[model.logits], np.tanh(X @ W1) @ W2, atol=1e-5)


def test_several_inputs_and_outputs():
    text = """(float[N, 6] x, float[N, 6] gain) => (int64[N, 1] label, float[N, 6] y, float[N, 6] other) {
        y = Mul(x, gain)  label = ArgMax <axis = 1> (y)  other = Sub(x, gain) }"""
    model, inputs = kq.load(parse(text)), {"x": X, "gain": normal(5, 6, seed=1)}
    np.testing.assert_allclose(model.predict(inputs), X * inputs["gain"])
    np.testing.assert_allclose(model.activations(inputs, ["other"])["other"], X - inputs["gain"])
    np.testing.assert_allclose(model.gradient(inputs, X, of="other", wrt="gain"), -X)
    with pytest.raises(kq.Error, match="gain"):
        model.predict(X)


@pytest.fixture
def external(tmp_path):
    """A model with its weights in weights.bin, beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(mlp(opset=13), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data(external, monkeypatch):
    assert_is_the_mlp(external)
    monkeypatch.chdir(external.parent)
    assert_is_the_mlp("model.onnx")


def test_external_data_in_a_download_cache(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(external.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert_is_the_mlp(snapshot / "model.onnx")


def test_a_loaded_model_outlives_its_files(external):
    model, data = kq.load(external), external.with_name("weights.bin")
    data.write_bytes(bytes(data.stat().st_size))
    np.testing.assert_allclose(model.predict(X), np.tanh(X @ W1) @ W2, atol=1e-5)


def test_a_short_or_missing_data_file(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(kq.Error, match=r"weights\.bin.*cut short"):
        kq.load(external)
    data.unlink()
    with pytest.raises(kq.Error, match=r"weights\.bin.*missing"):
        kq.load(external)


@pytest.mark.parametrize(
    "content", [b"", mlp().SerializeToString()[:3000], b"<html>Not found</html>"], ids=["empty", "truncated", "text"]
)
def test_a_file_that_is_no_model(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kq.Error, match=r"model\.onnx is damaged, or is no ONNX model"):
        kq.load(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("y = Tanh(lost)", "no node produces its tensor 'lost'"), ("y = local.Mystery(x)", "Mystery")],
)
def test_a_graph_that_cannot_run_is_refused_at_once(nodes, message):
    with pytest.raises(kq.Error, match=message):
        kq.load(mlp(nodes))


def test_the_users_model_is_left_as_it_was(external):
    proto = mlp(kind="float16", dtype=np.float16, opset=9)
    before = copy.deepcopy(proto), {file: file.read_bytes() for file in external.parent.iterdir()}
    for source in (proto, external):
        kq.load(source).with_weights({"w2": 2 * W2}).gradient(X, COTANGENT)
    assert before == (proto, {file: file.read_bytes() for file in external.parent.iterdir()})


def test_the_erfc_that_tf2onnx_writes_is_repaired(assets):
    path = assets / "exports/broken/keras_gelu_erfc.onnx"
    model, stored = kq.load(path), np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(model.predict(stored["x"]), stored["y"], atol=1e-5)
    np.testing.assert_allclose(model.gradient(stored["x"], stored["cotangent"]), stored["grad"], atol=1e-5)


def test_the_pooling_that_jax2onnx_writes_is_refused_with_its_remedy(assets):
    with pytest.raises(kq.Error, match=r"MaxPool.*4 axes.*reduce_window"):
        kq.load(assets / "exports/broken/jax_maxpool_4d.onnx")
