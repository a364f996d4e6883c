"""Checks for the authors of plugins, with `image_model()`, `image_data()`, `text_model()` and `text_data()` to try."""

import tempfile
from collections.abc import Iterable, Mapping
from typing import Any
from unittest import mock

import numpy as np
import onnx
import pandas as pd

from kq import engine
from kq.autodiff.check import check_rule
from kq.data import Dataset
from kq.model import load
from kq.model.tasks import Task
from kq.plugin.contract import Metric
from kq.report import Report
from kq.studies import Study

__all__ = ["check_metric", "check_rule", "image_data", "image_model", "text_data", "text_model"]

_HEADER = '<ir_version: 10, opset_import: ["": 20]>'
_SIDE, _CLASSES, _WORDS = 16, 3, 30


def check_metric(
    metric: str | Metric,
    options: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Dataset | None = None,
    layers: str | Iterable[str] | None = None,
) -> Report:
    """Run a metric on a small model and return its report, or raise AssertionError where it breaks the contract.

    It must report what it declares, with intervals, repeat its numbers in batches of any size, and survive saving.
    """
    made = engine.measurements({metric: options})[-1].metric
    is_text = "tokens" in made.needs
    layers = layers or (None if model else ["hidden"] if is_text else ["first", "second"])
    model = load(model or (text_model() if is_text else image_model()), device="cpu")  # a GPU's rounding varies
    data = data or (text_data() if is_text else image_data())

    def run(**keywords: Any) -> Report:
        study = Study(data, {metric: options}, layers=layers, differences=False, **keywords).add(model.name, model)
        report = (study.add("again", model) if made.is_sequential else study).report()
        assert not report.provenance["failures"], " ".join(report.notes)
        return report

    with tempfile.TemporaryDirectory() as folder:
        report = run(out=folder)
        _assert_same(report, Report.open(folder), 0, "when it is saved and opened")
    _assert_rows(made, report.table[report.table.metric == made.name])
    _assert_same(report, run(), 0, "on a second run. Draw random numbers from batch.rng or the seed")
    if made.takes("batch"):
        with mock.patch.object(model, "batch_size", lambda x: 1):
            _assert_same(report, run(), 1e-3, "with the batch size. Key draws with batch.rng(i)")
    return report


def image_model() -> onnx.ModelProto:
    """A small convolutional classifier with random weights. Its blocks end on `first`, `second` and `logits`."""
    graph = f"""tiny (float[N, 2, {_SIDE}, {_SIDE}] image) => (float[N, {_CLASSES}] logits) {{
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, w1)
        first = Relu(a)
        b = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (first, w2)
        second = Relu(b)
        c = GlobalAveragePool(second)
        pooled = Flatten(c)
        logits = MatMul(pooled, w3)
    }}"""
    return _with_weights(graph, w1=(16, 2, 3, 3), w2=(16, 16, 3, 3), w3=(16, _CLASSES))


def image_data(count: int = 48) -> Dataset:
    """Noise with a bright square in it. Its place gives the mask and concept, and its colour the label."""
    rng = np.random.default_rng(0)
    labels, masks = np.arange(count) % _CLASSES, np.zeros((count, _SIDE, _SIDE), np.uint8)
    for mask, (top, left) in zip(masks, rng.integers(0, _SIDE - 5, (count, 2)), strict=True):
        mask[top : top + 6, left : left + 6] = 1
    colours = np.array([[3, 0], [0, 3], [-3, -3]])[labels][:, :, None, None]
    images = rng.normal(size=(count, 2, _SIDE, _SIDE)) + colours * masks[:, None]
    return Dataset(images, labels=labels, masks=masks, concepts=masks * (labels[:, None, None] + 1))


def text_model() -> onnx.ModelProto:
    """A small classifier of token ids with random weights. Its blocks end on `hidden` and `logits`."""
    graph = f"""tiny (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, {_CLASSES}] logits)
        <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        embedded = Gather(table, input_ids)
        a = MatMul(embedded, w1)
        hidden = Tanh(a)
        b = Cast <to = 1> (attention_mask)
        real = Unsqueeze(b, two)
        c = Mul(hidden, real)
        pooled = ReduceSum <keepdims = 0> (c, one)
        logits = MatMul(pooled, w2)
    }}"""
    return _with_weights(graph, table=(_WORDS, 16), w1=(16, 16), w2=(16, _CLASSES))


def text_data(count: int = 12) -> Dataset:
    """Random sentences of 3 to 8 tokens, padded. The first two tokens of each are its foreground."""
    rng = np.random.default_rng(0)
    real = np.arange(8) < rng.integers(3, 9, (count, 1))
    inputs = {"input_ids": rng.integers(1, _WORDS, real.shape) * real, "attention_mask": real.astype(np.int64)}
    return Dataset(inputs, labels=np.arange(count) % _CLASSES, masks=np.tile(np.arange(8) < 2, (count, 1)))


def _with_weights(graph: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(f"{_HEADER} {graph}"), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.normal(scale=np.prod(shape[1:]) ** -0.5, size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def _assert_rows(metric: Metric, table: pd.DataFrame) -> None:
    of_tasks = {name for task in Task.installed().values() for name in task.quantities}  # only one task's are returned
    missing = set(metric.quantities) - set(table.quantity) - of_tasks
    assert not missing, f"{metric.name} declares {sorted(missing)}, but never returns them."
    assert (table.status != "undefined").any(), f"Every result of {metric.name} is undefined: {table.reason.iloc[0]}"
    for row in table.to_dict("records"):
        what = f"{metric.name}.{row['quantity']} at {row['layer']!r}"
        assert row["status"] == "ok" or row["reason"], f"{what} is {row['status']}, and gives no reason."
        if row["status"] == "undefined":
            assert np.isnan(row["value"]), f"{what} is undefined, so its value must be NaN."
            continue
        low, high = metric.quantities[row["quantity"]].bounds
        assert low - 1e-6 <= row["value"] <= high + 1e-6, f"{what} is {row['value']}, outside its declared bounds."
        assert row["low"] <= row["value"] <= row["high"], (
            f"{what} has no interval around its value. Return one value a sample, or a kq.Estimate."
        )


def _assert_same(first: Report, second: Report, tolerance: float, when: str) -> None:
    try:
        pd.testing.assert_frame_equal(first.table, second.table, rtol=tolerance, atol=tolerance)
        assert first.arrays.keys() == second.arrays.keys()
        for key, array in first.arrays.items():
            if array.dtype.kind == "f":
                size = np.nanmax(np.abs(array[np.isfinite(array)]), initial=0)
                np.testing.assert_allclose(array, second.arrays[key], rtol=0, atol=tolerance * size, err_msg=str(key))
            else:
                np.testing.assert_array_equal(array, second.arrays[key], err_msg=str(key))
    except AssertionError as difference:
        raise AssertionError(f"The results change {when}.\n{difference}") from None
