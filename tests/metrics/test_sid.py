import numpy as np
import pytest
from nets import graph, pixelwise
from report.synthetic import report_of, row

import kq
from kq.metrics.sid import sid
from kq.report import ModelInfo

SIDE = 32


def square(top, left, side=8):
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[top : top + side, left : left + side] = 1
    return mask


def measured(gain, masks):
    images = np.random.default_rng(0).normal(size=(len(masks), 1, SIDE, SIDE))
    return kq.measure(pixelwise(gain), kq.Dataset(images, masks=np.array(masks)), {"sid": {"grid": 8}})


def test_the_contract():
    kq.testing.check_metric("sid", {"grid": 4})


def test_concentration_is_the_log_of_the_gain_on_the_object():
    report = measured(1 + 3.0 * square(8, 8), [square(8, 8)] * 4)
    assert report.value("sid", "concentration") == pytest.approx(np.log(4), abs=0.06)


def test_a_preference_for_a_place_earns_no_excess():
    report = measured(1 + 3.0 * square(8, 8), [square(8, 8)] * 4)
    assert report.value("sid", "excess_concentration") == pytest.approx(0, abs=1e-6)


def test_excess_subtracts_the_score_under_the_other_mask():
    report = measured(1 + 3.0 * square(8, 8), [square(8, 8), square(20, 20)])
    elsewhere = -np.log(4) * 4 / 60  # the four favoured cells lie among its 60 of background
    expected = np.log(4) - elsewhere
    np.testing.assert_allclose(report.array("sid", "excess_concentration"), [expected, -expected], atol=0.1)


def test_a_layer_that_treats_all_alike_has_no_concentration():
    report = measured(np.ones((SIDE, SIDE)), [square(4 * i, 8) for i in range(6)])
    assert report.value("sid", "concentration") == pytest.approx(0, abs=0.04)


@pytest.mark.parametrize(("fill", "lacking"), [(0, "foreground"), (1, "background")])
def test_empty_and_full_masks_are_undefined(fill, lacking):
    rows = measured(np.ones((SIDE, SIDE)), np.full((2, SIDE, SIDE), fill)).table.set_index("quantity")
    assert rows.status.to_dict() == {"entropy": "ok", "concentration": "undefined", "excess_concentration": "undefined"}
    assert f"no unit is {lacking}" in rows.reason["concentration"]


def test_one_empty_mask_is_counted_and_named():
    row = measured(np.ones((SIDE, SIDE)), [square(0, 0), square(8, 8), 0 * square(0, 0)]).table.iloc[1]
    assert (row.quantity, row.n, row.reason) == ("concentration", 2, "1 of 3 undefined: no unit is foreground")


def test_the_trained_demo_model_keeps_the_garment():
    report = kq.measure(kq.demo.MODEL, kq.demo.data(8), "sid", layers="block2")
    assert report.table.set_index("quantity").low["excess_concentration"] > 0.3


def test_the_verdict_says_whether_the_object_is_kept():
    x = np.random.default_rng(0).normal(size=(12, 1, 8, 8))
    masks = np.zeros((12, 8, 8), bool)
    for i, mask in enumerate(masks):
        mask[:, 2 * (i % 4) :][:, :2] = True
    x = (0.3 * x + 3 * np.where(masks, 1, -1)[:, None]).astype(np.float32)
    text = "(float[N, 1, 8, 8] x) => (float[N, 1, 8, 8] y) { z = Mul(x, sign)  y = LeakyRelu <alpha = 0.3> (z) }"
    reports = (kq.measure(graph(text, sign=[sign]), kq.Dataset(x, masks=masks), "sid") for sign in (1.0, -1.0))
    assert [report.verdicts[0].level for report in reports] == ["fine", "doubt"]


def test_the_verdict_is_of_the_last_model_at_its_deepest_layer_with_a_result():
    def verdicts(*rows):
        place = {"metric": "sid", "quantity": "excess_concentration"}
        table = [row(x, model=m, layer=at, status="ok" if x > 0 else "undefined", **place) for m, at, x in rows]
        models = dict.fromkeys("ab", ModelInfo(["L0", "L1", "L2"]))
        return [str(x) for x in sid.run("verdicts", {}, report=report_of(table, models=models))]

    [said] = verdicts(("b", "L1", 2), ("b", "L0", 1), ("b", "L2", np.nan), ("a", "L2", 3))
    assert said.startswith("'b' keeps the object") and "At L1, its excess concentration is 2.00" in said
    assert not verdicts(("a", "L2", 3), ("b", "L2", np.nan))


def test_each_map_is_captioned_with_the_models_answer():
    model, data = kq.load(kq.demo.MODEL), kq.demo.data(2)
    report = kq.measure(model, data, {"sid": {"grid": 2}}, layers="stem")
    scores = model.predict(data.prepare(model.signature).batch([0, 1]).inputs)
    names = [f"class {kq.demo.CLASSES[number]}" for number in scores.argmax(axis=1)]
    assert report.array("sid", "answer").tolist() == names and f"answers {names[1]}" in report._repr_html_()
