"""What does not depend on the framework: refusals, installation and saving."""

import importlib.metadata
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from convert.exported import outputs
from onnx_text import normal, parse, reference
from onnxruntime.quantization import QuantType, quantize_dynamic
from packaging.requirements import Requirement

import kq
from kq.convert import export, files, save
from kq.convert.extras import INSTALL
from kq.errors import Error


@pytest.mark.parametrize("source", [3, {"weight": np.ones(2)}, None, int, Path(__file__)])
def test_anything_else_is_told_what_is_accepted(source):
    with pytest.raises(Error, match=r"takes a torch module, a Keras model .* 'hf:NAME'"):
        export(source, np.ones((1, 2)))


def test_a_missing_file():
    with pytest.raises(Error, match=r"no file or folder 'microsoft/resnet-18'.*'hf:NAME'"):
        export("microsoft/resnet-18")


def test_a_missing_framework_gets_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(Error, match=r"needs 'jax2onnx'.*pip install \"\.\[jax\]\" && pip install --no-deps"):
        export(lambda x: x, np.ones((1, 2)))


def test_the_manual_gives_the_same_install_lines():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert [line for line in INSTALL.values() if line not in manual] == []


def test_the_installed_onnxruntime_is_the_one_that_kq_requires():
    """The CPU and GPU wheels own one folder, so an extra that brought the other would overwrite it unnoticed."""
    import onnxruntime

    requirements = map(Requirement, importlib.metadata.requires("kq-onnx"))
    [wheel] = {r.name for r in requirements if r.name.startswith("onnxruntime") and r.marker.evaluate({"extra": ""})}
    assert onnxruntime.package_name == wheel
    assert ("CUDAExecutionProvider" in onnxruntime.get_available_providers()) == (wheel == "onnxruntime-gpu")


@pytest.fixture
def model():
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[n,500] x) => (float[n,500] y) { y = Mul(x, w) }'
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(500, dtype=np.float32), "w"))
    return ir.from_proto(proto)


def test_large_weights_go_beside_the_file_and_small_ones_come_back_in(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "INLINE_BYTES", 1000)
        save(model, tmp_path / "large" / "net.onnx")
    save(ir.load(tmp_path / "large" / "net.onnx"), tmp_path / "small" / "net.onnx")
    for folder, names in (("large", ["net.onnx", "net.onnx.data"]), ("small", ["net.onnx"])):
        assert sorted(path.name for path in (tmp_path / folder).iterdir()) == names
        result = outputs(ir.load(tmp_path / folder / "net.onnx"), np.ones((1, 500)))
        np.testing.assert_array_equal(result["y"], [np.arange(500)])


def test_a_path_that_cannot_be_written(model, tmp_path):
    with pytest.raises(Error, match="Cannot write"):
        save(model, tmp_path)


def test_a_quantiser_finds_the_linear_weights_and_kq_shows_them_as_they_were(tmp_path):
    text = """(float[N, 3, 4] x) => (float[N, 3, 4] y) {
        wt = Transpose <perm = [1, 0]> (w)  hidden = MatMul(x, wt)
        back = MatMul(hidden, tied)  tt = Transpose(tied)  up = MatMul(back, tt)  y = MatMul(up, tied) }"""
    x, w, tied = normal(2, 3, 4), normal(5, 4, seed=1), normal(5, 4, seed=2)
    kq.export(parse(text, w=w, tied=tied), path := tmp_path / "float.onnx")
    expected = x @ w.T @ tied @ tied.T @ tied
    np.testing.assert_allclose(reference(onnx.load(path))(x), expected, rtol=1e-4, atol=1e-4)
    kq.export(path, again := tmp_path / "again.onnx")
    for loaded in map(kq.load, (path, again)):
        np.testing.assert_array_equal(loaded.weights["w"], w)
        np.testing.assert_allclose(loaded.predict(x), expected, rtol=1e-4, atol=1e-4)
    quantize_dynamic(path, int8 := tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    assert "w_quantized" in {weight.name for weight in onnx.load(int8).graph.initializer}
    np.testing.assert_allclose(kq.load(int8).predict(x), expected, atol=0.05 * np.abs(expected).max())
