"""With no metric named."""

import numpy as np
import pytest
from nets import linear
from onnx_text import normal
from studies.subjects import installed, scenes, stack

import kq


@kq.metric(
    quantities={"first": "the first input"}, arrays={"map": kq.Array("the input", map=True)}, default_passes=10**12
)
def costly(batch):
    return {"first": batch.inputs.reshape(len(batch), -1)[:, 0], "map": batch.inputs.squeeze(1)}


@costly.summary
def corners(values):
    return {"corners": np.nanmean(values["map"][:, ::7, ::7], axis=0).ravel()}


@kq.metric(quantities={"first": "the first class's score"}, needs=["classifier"], default_passes=1)
def of_classifiers(model, batch):
    return {"first": model.scores(batch.inputs)[:, 0]}


def test_the_metrics_are_those_that_the_model_and_data_support():
    with installed(costly):
        bare, full = (set(kq.measure(stack(), data, layers="a").metrics) for data in (normal(3, 1, 8, 8), scenes(24)))
    assert bare.isdisjoint({"harm", "probe", "knowledge_points", "success_rate"})
    assert full >= {"probe", "success_rate"}


def test_a_comparison_has_harm_and_whatever_is_required():
    models = [linear(np.eye(2)), linear([[1, 0], [0, -1]])]
    report = kq.compare(models, normal(30, 2), require="sensitivity.jacobian < 9")
    assert {"harm", "sensitivity"} <= set(report.metrics) and report.passed


def test_a_costly_metric_gets_a_stated_subset_from_all_classes_unless_it_is_named(tmp_path):
    x = normal(60, 1, 8, 8)
    data = kq.Dataset(x, labels=np.arange(60) // 15)
    with installed(costly):
        report = kq.compare({"a": stack(), "b": stack(2)}, data, layers="a", out=tmp_path)
        named = kq.measure(stack(), data, ["default", "costly"], layers="a")
    first, subset = report.array("costly", "first", model="b"), kq.Report.open(tmp_path).metrics["costly"].subset
    assert np.flatnonzero(np.isfinite(first)).tolist() == subset and [i // 15 for i in subset] == [0, 1, 2, 3]
    assert first[subset] == pytest.approx(x[subset, 0, 0, 0]) and "costly got 4 of the 60 samples" in str(report.notes)
    rows = report.table[report.table.metric == "costly"]
    assert set(rows.n) == {4} and not any("undefined" in reason for reason in rows.reason)
    assert {preview.index for preview in report.previews} >= set(subset)
    assert report.array("costly", "corners", model="b").shape == (4,)  # as many as the subset, but not of samples
    assert np.isfinite(named.array("costly", "first")).all()


def test_a_default_metric_that_a_later_model_cannot_take_is_left_out_for_it():
    x = normal(30, 2)
    models = {"a": linear(np.eye(2)), "b": kq.load(linear(np.eye(2)), task="embedding")}
    with installed(of_classifiers):
        report = kq.compare(models, x)
    assert report.value("of_classifiers", "first", model="a") == pytest.approx(x[:, 0].mean(), abs=1e-6)
    assert set(report.table.query("metric == 'of_classifiers'").model) == {"a"} and report.passed
    assert any(note.startswith("of_classifiers is left out for b: ") for note in report.notes)
    assert "of_classifiers" in str(report) and report._repr_html_()
