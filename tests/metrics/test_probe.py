import sys

import numpy as np
import pytest
from nets import graph, linear
from scipy import stats

import kq


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def probed(x, labels, **options):
    report = kq.measure(linear(np.eye(x.shape[1])), kq.Dataset(x, labels=labels), {"probe": options}, layers="y")
    return {name: report.value("probe", name) for name in ("bits", "score", "null")}


def test_two_gaussians_score_by_their_distance():
    labels = np.arange(4000) % 2
    found = probed(normal(4000, 5) + np.outer(labels, [1.2, 1.6, 0, 0, 0]).astype("f4"), labels)
    assert found["score"] == pytest.approx(stats.norm.cdf(1), abs=0.015) and abs(found["null"]) < 0.003


def test_separable_classes_give_all_their_bits_in_any_units():
    labels = np.arange(400) % 8
    x = (np.eye(8)[labels] + 0.02 * normal(400, 8)) * np.logspace(-3, 3, 8)
    assert probed(x.astype("f4"), labels) == pytest.approx({"bits": 3, "score": 1, "null": 0}, abs=0.03)


@pytest.mark.parametrize("rho", [0.5, 0.99])
def test_a_gaussian_target_gives_its_mutual_information(rho):
    x = normal(5000, 4)
    found = probed(x, rho * x[:, 0] + np.sqrt(1 - rho**2) * normal(5000, seed=1))
    assert found == pytest.approx({"bits": -np.log2(1 - rho**2) / 2, "score": rho**2, "null": 0}, abs=0.04)


def test_several_labels_add_their_bits():
    flags = normal(600, 3, seed=1) > 0
    found = probed(flags[:, :2] + 0.05 * normal(600, 2), flags.astype(int))
    assert found["bits"] == pytest.approx(2, abs=0.04) and found["score"] == pytest.approx(5 / 6, abs=0.03)


def test_more_features_than_samples_hold_nothing_about_random_labels():
    data = kq.Dataset(normal(60, 200), labels=np.arange(60) % 3)
    report = kq.measure(linear(np.eye(200)), data, "probe", layers="y")
    assert abs(report.value("probe", "bits")) < 0.05 and "No layer holds" in report.verdicts[0].text


def test_features_that_stay_on_disk_give_the_same_bits(monkeypatch):
    x = normal(300, 6)
    labels = (x[:, :3] + normal(300, 3, seed=1)).argmax(axis=1)
    expected = probed(x, labels)
    monkeypatch.setattr(sys.modules["kq.metrics.probe.linear"], "CHUNK_VALUES", 400)
    assert probed(x, labels) == pytest.approx(expected, abs=0.004)


def test_the_verdicts_name_the_shallowest_good_layer_and_the_best_model():
    def net(gain):
        text = """(float[N, 2] x) => (float[N, 2] y) {
            raw = Mul(x, gain)  size = Abs(raw)  again = Neg(size)  y = Sign(again)
        }"""
        return graph(text, gain=[gain, 1.0])

    x = normal(400, 2)
    data = kq.Dataset(x, labels=(abs(x[:, 0]) + 0.3 * normal(400, seed=1) > 0.7).astype(int))
    report = kq.compare({"blind": net(0.0), "seeing": net(1.0)}, data, "probe", layers=["raw", "size", "again", "y"])
    model, layer = report.verdicts
    assert model.text == "'seeing' holds the most about the targets." and layer.text.startswith("size is the")


@pytest.mark.parametrize(("pool", "readable"), [("first", False), ("last", True)])
def test_a_token_is_taken_from_the_sentence_and_not_its_padding(pool, readable):
    rng = np.random.default_rng(0)
    lengths, ids = rng.integers(3, 9, 80), rng.integers(1, 3, (80, 8))
    real = np.arange(8) < lengths[:, None]
    data = kq.Dataset({"input_ids": ids * real, "attention_mask": real * 1}, labels=ids[np.arange(80), lengths - 1])
    report = kq.measure(kq.testing.text_model(), data, {"probe": {"pool": pool}}, layers="hidden")
    assert (report.value("probe", "score") == 1) == readable


def test_it_keeps_the_contract():
    kq.testing.check_metric("probe")


def test_the_best_layer_falls_short_of_itself_by_exactly_nothing():
    report = kq.measure(linear(np.eye(2)), kq.Dataset(normal(40, 2), labels=np.arange(40) % 2), "probe", layers="y")
    [row] = report.table.query("quantity == 'shortfall'").itertuples()
    assert row.low == row.high == 0
