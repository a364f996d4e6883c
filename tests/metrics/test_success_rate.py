import numpy as np
import pytest
from nets import graph, linear

import kq
from kq.model.tasks.rates import better_order


def scored(predicted, labels, classes=3):
    return kq.measure(linear(np.eye(classes)), kq.Dataset(np.eye(classes)[predicted], labels=labels), "success_rate")


def test_the_contract():
    kq.testing.check_metric("success_rate")


def test_rates_counted_by_hand():
    report = scored(predicted=[0, 0, 0, 0, 1, 0, 0, 1], labels=[0, 0, 0, 0, 1, 1, 2, 2])
    np.testing.assert_array_equal(report.array("success_rate", "per_class"), [1, 0.5, 0])
    assert report.value("success_rate", "k") == 0.5
    assert report.value("success_rate", "accuracy") == 5 / 8
    assert report.value("success_rate", "evenness") == pytest.approx(np.log(3) - 2 / 3 * np.log(2))


def test_a_class_without_samples_does_not_count_as_failed():
    report = scored(predicted=[0, 2], labels=[0, 2])
    assert report.value("success_rate", "k") == 1
    assert np.isnan(report.array("success_rate", "per_class")[1])


def test_a_perfect_score_keeps_wilsons_interval():
    row = scored([0] * 10, [0] * 10).table.set_index("quantity").loc["accuracy"]
    assert (row.low, row.high) == pytest.approx((0.7225, 1), abs=1e-4)


def test_guessing_scores_one_in_the_number_of_classes():
    rng = np.random.default_rng(0)
    row = scored(rng.integers(0, 3, 3000), rng.integers(0, 3, 3000)).table.iloc[0]
    assert row.low < 1 / 3 < row.high < row.low + 0.04


def test_never_being_right_leaves_evenness_undefined():
    rows = scored([1, 2], [0, 1]).table.query("item == ''").set_index("quantity")
    assert (rows.value["k"], rows.status["evenness"]) == (0, "undefined")


def test_a_single_probability_is_split_at_a_half():
    model = graph("(float[N, 1] x) => (float[N, 1] y) { score = Mul(x, w) \n y = Sigmoid(score) }", w=1)
    data = kq.Dataset(np.array([[-1.0], [0.2], [2]]), labels=[0, 1, 1])
    assert kq.measure(model, data, "success_rate").value("success_rate", "accuracy") == 1


@pytest.mark.parametrize(
    ("predicted", "level", "words"),
    [
        ([0, 0, 0], "problem", "one fixed answer"),
        ([0, 1, 0], "problem", "fails on '2'"),
        ([0, 1, 2], "fine", "no class"),
    ],
)
def test_the_verdict_names_a_model_at_chance_or_a_class_that_fails(predicted, level, words):
    [verdict] = scored(predicted * 40, [0, 1, 2] * 40).verdicts
    assert verdict.level == level
    assert words in verdict.text


def test_labels_beyond_the_models_classes_are_refused():
    with pytest.raises(kq.Error, match="7"):
        scored([0, 1], [0, 7])


@pytest.mark.parametrize(("right", "levels"), [(4, ["doubt"]), (9, []), (10, ["fine"])])
def test_one_sample_a_class_is_called_fine_only_if_all_are_right(right, levels):
    model = graph("(float[N, 10] x) => (float[N, 10] y) { y = Identity(x) }")
    data = kq.Dataset(np.eye(10)[[*range(right), *[0] * (10 - right)]], labels=range(10))
    assert [verdict.level for verdict in kq.measure(model, data, "success_rate").verdicts] == levels


def test_classes_in_another_order_get_the_class_map_that_mends_them():
    model, names = linear(np.eye(3)), np.array(["zero", "one", "two"] * 20)
    inputs = np.eye(3)[[0, 1, 2] * 20]
    [verdict] = kq.measure(model, kq.Dataset(inputs, labels=names), "success_rate").verdicts
    assert (pairs := verdict.next_step.split()[-1]) == "one=1,two=2,zero=0"
    assert (
        kq.measure(model, kq.Dataset(inputs, labels=names, class_map=pairs), "success_rate").value("success_rate", "k")
        == 1
    )


def test_no_other_order_is_read_into_guesses():
    rng = np.random.default_rng(0)
    for classes, n in [(2, 30), (3, 60), (10, 20), (30, 30)] * 25:
        assert better_order(np.arange(n) % classes, rng.integers(0, classes, n)) is None
