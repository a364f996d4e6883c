import logging

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from command_line import run
from onnx_text import normal, parse, reference
from onnxruntime import quantization

import kq

X = normal(96, 3, 6, 6)
TEXT = """(float[N, 3, 6, 6] x) => (float[N, 4] y) {
    [conv1] a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  [relu1] first = Relu(a)
    [pool] small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (first)
    [conv2] b = Conv <pads = [1, 1, 1, 1]> (small, w2)  [relu2] second = Relu(b)
    [conv3] c = Conv <pads = [1, 1, 1, 1]> (second, w3)  [skip] d = Add(c, second)
    [flatten] flat = Flatten(d)  [dense] e = MatMul(flat, w4)  [relu3] third = Relu(e)
    [head] y = MatMul(third, w5) }"""
SHAPES = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (8, 8, 3, 3), "w4": (72, 16), "w5": (16, 4)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([{"x": X}])

    def get_next(self):
        return next(self._feeds, None)


def quantise(source, target, form, **options):
    logging.disable(logging.WARNING)
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, target, Calibration(), reduce_range=True, **options)
    logging.disable(logging.NOTSET)
    return target


def spoilt(path, *scales, factor=200):
    model = onnx.load(path)
    for name in scales:
        [tensor] = (x for x in model.graph.initializer if x.name == name)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(onnx.numpy_helper.to_array(tensor) * factor), name))
    return model


def agreement(first, second):
    return np.mean(reference(first)(X).argmax(axis=1) == reference(second)(X).argmax(axis=1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repair")
    weights = {name: normal(*shape, seed=n, scale=0.2) for n, (name, shape) in enumerate(SHAPES.items())}
    onnx.save(parse(TEXT, opset=17, **weights), source := folder / "float.onnx")
    return {"float": source} | {x: quantise(source, folder / f"{x}.onnx", x) for x in ("QDQ", "QOperator", "dynamic")}


@pytest.mark.parametrize(
    ("form", "scale", "culprit", "nodes"),
    [
        ("QDQ", "first_scale", "activation first", {"conv1", "relu1", "pool", "conv2", "relu2"}),
        ("QDQ", "w2_scale", "operator conv2", {"conv2", "relu2"}),
        ("QOperator", "b_scale", "activation second", {"conv2", "relu2", "conv3", "skip"}),
        ("QOperator", "w3_scale", "operator conv3", {"conv3"}),
        ("dynamic", "w4_scale", "operator dense", {"dense"}),
    ],
)
def test_a_planted_fault_is_named_and_mended(files, tmp_path, form, scale, culprit, nodes):
    broken, exact, out = spoilt(files[form], scale), onnx.load(files["float"]), tmp_path / "out.onnx"
    before = broken.SerializeToString()
    report = kq.repair(files["float"], broken, X, out=out)
    assert report.array("repair", "ranking")[0] == culprit
    assert set(report.array("repair", "nodes_to_exclude")) == nodes
    onnx.checker.check_model(repaired := onnx.load(out), full_check=True)
    assert agreement(exact, repaired) > 0.93 and repaired.opset_import[0].version == 17
    assert (
        report.value("repair", "severity", model="repaired")
        < 0.01
        < report.value("repair", "severity", model="quantised")
    )
    assert "w5" not in {x.name for x in repaired.graph.initializer} and broken.SerializeToString() == before
    assert report.passed and culprit in report.verdicts[0].text


def test_the_report_holds_what_onnxruntime_gives_on_the_held_out_samples(files, tmp_path):
    broken, exact = spoilt(files["QDQ"], "w2_scale"), reference(onnx.load(files["float"]))(X).argmax(axis=1)
    labels, ids = np.arange(len(X)) % 4, [str(i) for i in range(len(X))]
    report = kq.repair(files["float"], broken, kq.Dataset(X, labels=labels, ids=ids), out=tmp_path / "out.onnx")
    held_out = list(map(int, report.ids))
    assert len(held_out) == len(X) // 2
    for name, model in {"quantised": broken, "repaired": onnx.load(tmp_path / "out.onnx")}.items():
        said = reference(model)(X).argmax(axis=1)
        assert report.value("repair", "agreement", model=name) == pytest.approx((said == exact)[held_out].mean())
        assert report.value("repair", "error", model=name) == pytest.approx((said != labels)[held_out].mean())
        assert report.value("repair", "size", model=name) == pytest.approx(model.ByteSize() / 1e6, rel=0.15)


def test_the_nodes_to_exclude_give_the_quantiser_the_same_result(files, tmp_path):
    report = kq.repair(files["float"], spoilt(files["QOperator"], "b_scale"), X, out=tmp_path / "out.onnx")
    nodes = report.provenance["nodes_to_exclude"]
    again = quantise(files["float"], tmp_path / "again.onnx", "QOperator", nodes_to_exclude=nodes)
    integer = [
        sorted(x.name for x in onnx.load(path).graph.node if "QLinear" in x.op_type)
        for path in (again, tmp_path / "out.onnx")
    ]
    assert integer[0] == integer[1] == ["conv1_quant", "dense_quant", "head_quant"]


def test_a_part_in_float_stays_so_in_onnxruntime(files, tmp_path):
    kq.repair(files["float"], spoilt(files["QDQ"], "w3_scale"), X, out=tmp_path / "out.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    ort.InferenceSession(tmp_path / "out.onnx", options, providers=["CPUExecutionProvider"])
    assert [x.op_type for x in onnx.load(tmp_path / "optimised.onnx").graph.node].count("QLinearConv") == 2


def test_other_names_and_another_opset(files, tmp_path):
    exact = onnx.compose.add_prefix(onnx.load(files["float"]), "own_", rename_outputs=True)
    report = kq.repair(kq.load(exact), spoilt(files["QDQ"], "third_scale"), X, out=tmp_path / "out.onnx")
    assert agreement(exact, onnx.load(tmp_path / "out.onnx")) > 0.93
    assert set(report.array("repair", "nodes_to_exclude")) == {"own_dense", "own_relu3", "own_head"}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_healthy_copy_is_left_alone(files, tmp_path, form):
    report = kq.repair(files["float"], files[form], X, out=tmp_path / "out.onnx")
    assert report.passed and report.verdicts[0].level == "fine" and not list(tmp_path.iterdir())


def test_where_every_operator_is_broken_nothing_is_written(files, tmp_path):
    broken = spoilt(files["dynamic"], *(f"w{n}_scale" for n in range(1, 6)))
    report = kq.repair(files["float"], broken, X, out=tmp_path / "out.onnx")
    assert not report.passed and str(report).startswith("Problem: No repair") and not list(tmp_path.iterdir())


def test_a_repair_that_misses_on_the_held_out_samples_is_chosen_again(files, tmp_path):
    """Beside a gross fault lies a mild one, which shows more in the held-out samples than in those that choose."""
    onnx.save(spoilt(files["QDQ"], "w2_scale", factor=1.06), mild := tmp_path / "mild.onnx")
    models = files["float"], spoilt(mild, "w3_scale"), X
    first = kq.repair(*models, out=tmp_path / "first.onnx", samples=8, seed=1, tolerance=0.1)
    tolerance = 0.95 * first.value("repair", "severity", model="repaired")
    second = kq.repair(*models, out=tmp_path / "second.onnx", samples=8, seed=1, tolerance=tolerance)
    assert "conv2" not in first.provenance["nodes_to_exclude"] and "chose again" not in str(first)
    assert "conv2" in second.provenance["nodes_to_exclude"] and "chose again" in str(second.notes)
    assert second.value("repair", "severity", model="repaired") < tolerance


def test_no_file_of_the_user_is_replaced(files, tmp_path):
    kq.export(files["float"], exported := tmp_path / "float.onnx")
    (other := tmp_path / "other.onnx").write_text("mine")
    before, broken = exported.read_bytes(), spoilt(files["QDQ"], "w2_scale")
    with pytest.raises(kq.Error, match="one of the two models"):
        kq.repair(exported, broken, X, out=exported, overwrite=True)
    with pytest.raises(kq.Error, match="overwrite"):
        kq.repair(exported, broken, X, out=other)
    with pytest.raises(kq.Error, match="float model first"):
        kq.repair(files["QDQ"], files["float"], X, out=tmp_path / "out.onnx")
    assert exported.read_bytes() == before and other.read_text() == "mine"


def test_the_command(files, tmp_path):
    onnx.save(spoilt(files["QDQ"], "w2_scale"), tmp_path / "broken.onnx")
    np.save(tmp_path / "x.npy", X)
    arguments = files["float"], tmp_path / "broken.onnx", tmp_path / "x.npy", "-o", tmp_path / "out.onnx"
    done = run(" ".join(map(str, ["repair", *arguments, "--report", tmp_path / "run"])))
    assert "operator conv2" in " ".join(done.out.split()) and (tmp_path / "out.onnx").exists()
    assert kq.Report.open(tmp_path / "run").array("repair", "nodes_to_exclude").tolist() == ["conv2", "relu2"]
