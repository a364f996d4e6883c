import numpy as np
import onnx
import pytest
from onnx_text import normal, parse

import kq
from kq import testing

X = normal(40, 6)
A, B, C = normal(6, 6, seed=1), normal(6, 6, seed=2), normal(6, 2, seed=3)
CHAIN = "(float[N, 6] x) => (float[N, 2] y) { first = MatMul(x, a)  second = MatMul(first, b)  y = MatMul(second, c) }"
SKIPPING = """(float[N, 6] x) => (float[N, 2] y) {
    first = MatMul(x, a)  inner = MatMul(first, b)  second = Add(first, inner)  y = MatMul(second, c) }"""


def linear(text=CHAIN, task="regression", a=A, b=B, c=C):
    return kq.load(parse(text, a=a, b=b, c=c), task=task)


def compare(reference, copy, data=X, metrics="harm", **keywords):
    return kq.compare({"reference": reference, "copy": copy}, data, metrics, **keywords)


def column(report, quantity):
    rows = report.table[report.table.quantity == quantity]
    return dict(zip(rows.layer, rows.value, strict=True))


def test_harm_of_a_linear_chain_is_known():
    report, power = compare(linear(), linear(b=1.5 * B, c=2 * C)), np.mean((X @ A @ B @ C) ** 2)
    assert column(report, "harm") == pytest.approx({"first": 0, "second": power / 4, "y": 4 * power}, rel=1e-4)
    assert column(report, "added") == pytest.approx({"first": 0, "second": power / 4, "y": 3.75 * power}, rel=1e-4)
    assert report.value("harm", "distance") == pytest.approx(4 * power, rel=1e-4)
    assert report.value("harm", "sqnr", "second") == pytest.approx(20 * np.log10(2), abs=1e-3)
    assert np.isnan(report.value("harm", "changed"))
    assert report.most_changed()["sample"][0] == report.ids[((X @ A @ B @ C) ** 2).sum(axis=1).argmax()]


def test_changed_counts_the_classes_that_differ():
    other = C + normal(6, 2, seed=4)
    report = compare(linear(task="classification"), linear(task="classification", c=other))
    differ = (X @ A @ B @ C).argmax(axis=1) != (X @ A @ B @ other).argmax(axis=1)
    assert 0 < report.value("harm", "changed") == differ.mean()
    assert report.first_divergence() == "y"


def test_the_same_model_has_no_harm():
    report = compare(kq.demo.MODEL, kq.demo.MODEL, kq.demo.data(10), require=["harm.added <= 0", "harm.sqnr > 100"])
    assert report.passed and report.value("harm", "changed") == 0 and report.first_divergence() is None
    assert [verdict.level for verdict in report.verdicts] == ["fine"]


def test_a_skip_connection_is_handed_over_too():
    report = compare(linear(SKIPPING), linear(SKIPPING, a=2 * A), layers=["first", "inner", "second"])
    power = np.mean(((X @ A + X @ A @ B) @ C) ** 2)
    assert column(report, "harm") == pytest.approx(dict.fromkeys(["first", "inner", "second"], power), rel=1e-4)


def test_integers_that_pass_a_cut_are_those_of_the_features_that_were_handed_over():
    text = """(float[N, 6] x) => (float[N, 2] y) {
        first = MatMul(x, a)  best = ArgMax <axis = 1> (first)  second = MatMul(first, b)
        picked = GatherElements <axis = 1> (second, best)  third = Mul(second, picked)  y = MatMul(third, c) }"""
    reference, copy = linear(text), linear(text, a=-A)
    power = np.mean((reference.predict(X) - copy.predict(X)) ** 2)
    assert compare(reference, copy, layers=["first", "second", "third"]).value("harm", "harm", "first") == (
        pytest.approx(power, rel=1e-4)
    )


def test_harm_that_a_later_layer_undoes_is_no_divergence():
    report = compare(linear(), linear(a=2 * A, b=B / 2, c=-C))
    assert report.value("harm", "harm", "first") > 0 and report.first_divergence() == "y"


def test_slight_harm_in_every_block_names_none():
    report = compare(linear(), linear(a=1.075 * A, b=1.04 * B, c=1.035 * C), metrics={"harm": {"tolerance": 0.008}})
    assert 0.008 < report.value("harm", "severity") < 0.016
    assert report.first_divergence() is None and report.verdicts[0].level == "doubt"


def test_features_of_another_width_or_order_are_not_handed_over():
    order = [1, 2, 3, 4, 5, 0]
    reference = linear(task="classification")
    for copy, reason in [
        (linear(task="classification", a=A[:, :4], b=B[:4]), "differ in shape"),
        (linear(task="classification", a=A[:, order], b=B[order]), "unrelated"),
    ]:
        report = compare(reference, copy)
        [row] = report.table.query("layer == 'first' and quantity == 'added'").itertuples()
        assert row.status == "undefined" and reason in row.reason
        assert report.value("harm", "harm", "second") == pytest.approx(report.value("harm", "distance"), abs=1e-6)
        assert report.value("harm", "changed") >= 0


def test_a_copy_with_its_channels_last_and_other_names():
    first = """(float[N, 3, 4, 4] x) => (float[N, 2] y) <int64[2] sides = {2, 3}> {
        p = Conv(x, a)  one = Relu(p)  q = Conv(one, b)  two = Relu(q)
        r = ReduceMean <keepdims = 0> (two, sides)  y = MatMul(r, c) }"""
    last = """(float[N, 3, 4, 4] x) => (float[N, 2] out) <int64[2] sides = {1, 2}> {
        t = Transpose <perm = [0, 2, 3, 1]> (x)  u = MatMul(t, a)  uno = Relu(u)  v = MatMul(uno, b)  due = Relu(v)
        w = ReduceMean <keepdims = 0> (due, sides)  out = MatMul(w, c) }"""
    a, b, c, x = normal(4, 3), normal(4, 4), normal(4, 2), normal(12, 3, 4, 4)
    reference = linear(first, a=a[..., None, None], b=b[..., None, None], c=c)
    report = compare(reference, linear(last, a=a.T, b=3 * b.T, c=c), x)
    power = float(np.mean(reference.predict(x) ** 2))
    assert column(report, "added") == pytest.approx({"uno": 0, "due": 4 * power, "out": 0}, abs=1e-4 * power)
    assert report.first_divergence() == "due"


def test_a_copy_that_pads_otherwise():
    reference, doubled = kq.load(testing.text_model(), task="regression"), testing.text_model()
    [weight] = (x for x in doubled.graph.initializer if x.name == "w1")
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * reference.weights["w1"], "w1"))
    for value in doubled.graph.input:
        value.type.tensor_type.shape.dim[1].dim_value = 20
    ids = np.pad(np.random.default_rng(0).integers(1, 30, (6, 5)), [(0, 0), (0, 15)])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(int)}
    report = compare(reference, copy := kq.load(doubled, task="regression"), inputs, layers=["a", "hidden"])
    moved = float(np.mean((copy.predict(inputs) - reference.predict(inputs)) ** 2))
    assert column(report, "harm") == pytest.approx({"a": moved, "hidden": moved}, rel=1e-4)
    assert report.value("harm", "sqnr", "a") == pytest.approx(0, abs=1e-3)


def test_answers_that_are_not_finite_are_a_problem():
    report = compare(linear(task="classification"), linear(task="classification", b=B * np.nan))
    assert report.value("harm", "changed") == 1 and report.first_divergence() == "second"
    assert report.verdicts[0].level == "problem"


def test_without_a_task_the_features_still_tell():
    text = "(float[N, 5, 6] x) => (float[N, 5, 2] y) " + CHAIN[CHAIN.index("{") :]
    report = compare(linear(text, None), linear(text, None, b=2 * B), normal(8, 5, 6))
    assert report.value("harm", "sqnr", "second") == pytest.approx(0, abs=1e-3)
    assert "task=" in report.table.query("quantity == 'distance'").reason.item()
    assert report.first_divergence() == "second"


@pytest.mark.parametrize("metrics", ["harm", {"sid": {"grid": 4}}], ids=["harm", "sid"])
def test_a_slight_change_is_not_where_the_divergence_begins(metrics):
    model, data = kq.load(kq.demo.MODEL), kq.demo.data(10)
    weight = model.weights["stem.conv1.weight"]
    slight = {"stem.conv1.weight": weight * 1.01}
    gross = {"block1.norm1.bias": model.weights["block1.norm1.bias"] - 2}
    models = {"sound": model, "touched": model.with_weights(slight), "broken": model.with_weights(slight | gross)}
    report = kq.compare(models, data, metrics, layers=["stem", "block1"])
    assert (report.first_divergence("touched"), report.first_divergence("broken")) == (None, "block1")
    assert "broken first diverges from sound at block1" in str(report)
