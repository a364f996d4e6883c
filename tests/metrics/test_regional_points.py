import nets
import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax

import kq
from kq.metrics.regional_points import metric, regional_points, stages

CLASSES, SIDE = 4, 4
HEAD = "m = GlobalAveragePool(z) f = Flatten(m) logits = MatMul(f, w)"


def planted(count=60, extra=2):
    """Each image has its class's channel on in three regions, and faint noise everywhere."""
    rng, labels = np.random.default_rng(0), np.arange(count) % CLASSES
    marked = rng.permuted(np.tile(np.arange(SIDE**2) < 3, (count, 1)), axis=1).reshape(count, SIDE, SIDE)
    x = 0.02 * rng.normal(size=(count, CLASSES + extra, SIDE, SIDE))
    x[np.arange(count), labels] += marked
    return x, labels, marked


def counter(head=None, shown=1):
    """The logits are the channels' means. `y` is the input itself, and `part` the `shown` channels of it."""
    head = np.eye(CLASSES + 2, CLASSES) if head is None else head
    channels, classes = np.shape(head)
    text = f"""(float[N, {channels}, 4, 4] x) => (float[N, {classes}] logits) {{
        y = Conv(x, same) part = Mul(y, shown) rest = Sub(y, part) z = Add(part, rest) {HEAD} }}"""
    return nets.graph(text, same=np.eye(channels)[..., None, None], shown=shown, w=60 * head)


def measure(model, x, labels, layer="y", ids=None, **options):
    return kq.measure(model, kq.Dataset(x, labels=labels, ids=ids), {regional_points: options}, layers=layer)


def ratio(report):
    return report.table.set_index("quantity").loc["reliable_ratio"]


def test_kappa_has_the_known_values():
    np.testing.assert_allclose(stages.kappa(np.array([0, 1, 2]))[0], [0, 1.748, 4.550], atol=2e-3)


def test_gradients_match_differences():
    rng = np.random.default_rng(0)
    probabilities, weights = softmax(3 * rng.normal(size=(10, 4)), axis=1), softmax(rng.normal(size=(10, 5)), axis=1)
    aims, products = stages.unit(rng.normal(size=(10, 3))), rng.normal(size=(5, 4, 6))

    def weight_loss(scores):
        likeness = np.einsum("r,rok,k->o", softmax(scores[:5]), products, softmax(scores[5:])) * 6 * 1000 / 512
        return -probabilities[0] @ log_softmax(likeness), stages.weight_loss_gradient(
            products, probabilities[0], scores
        )

    for size, loss in (
        (30, lambda x: stages.sample_loss(x.reshape(10, 3), probabilities)),
        (11, weight_loss),
        (150, lambda x: stages.region_loss(x.reshape(10, 5, 3), weights, stages.unit(probabilities), aims)),
    ):
        x = rng.normal(size=size)
        np.testing.assert_allclose(loss(x)[1].ravel(), approx_fprime(x, lambda x, f=loss: f(x)[0]), atol=1e-5)


@pytest.mark.parametrize("most_fitted", [600, 40])
def test_the_planted_regions_are_the_points(most_fitted, monkeypatch):
    monkeypatch.setattr(metric, "MOST_FITTED", most_fitted)
    x, labels, marked = planted()
    report = measure(counter(), x, labels)
    np.testing.assert_array_equal(report.array("regional_points", "points"), marked)
    assert report.value("regional_points", "count") == 3
    assert ratio(report).value == 1
    assert np.nanmean(report.array("regional_points", "weights")[marked]) > 2 / SIDE**2
    assert np.linalg.norm(report.array("regional_points", "embedding"), axis=-1).mean() == pytest.approx(1, abs=1e-4)


def test_shuffled_labels_give_one_in_classes():
    x, labels, _ = planted(400)
    row = ratio(measure(counter(), x, np.random.default_rng(1).permutation(labels)))
    assert row.low < 1 / CLASSES < row.high
    assert row.high - row.low == pytest.approx(2 * 1.96 * np.sqrt(0.25 * 0.75 / 400), rel=0.1)  # one draw an image


def test_a_wide_layer_that_knows_nothing_cannot_memorise_its_samples():
    x, labels, _ = planted(80, extra=0)
    noise = np.random.default_rng(1).normal(size=(80, 100, 1, 1)) * np.ones((SIDE, SIDE))
    model = counter(np.eye(104, CLASSES), shown=(np.arange(104) >= CLASSES)[:, None, None])
    row = ratio(measure(model, np.concatenate([x, noise], axis=1), labels, "part", tau=0.4))
    assert row.value < 1 / CLASSES + 0.15


def test_a_dead_layer_has_no_points_and_no_ratio():
    report = measure(counter(shown=0), *planted(20)[:2], "part")
    assert report.value("regional_points", "count") == 0
    assert ratio(report).status == "undefined"


def test_one_logit_stands_for_two_classes():
    x, labels, marked = (part[np.arange(60) % CLASSES < 2] for part in planted())
    report = measure(counter(np.array([[-1, 1, 0, 0, 0, 0]]).T), x, labels)
    np.testing.assert_array_equal(report.array("regional_points", "points"), marked)
    assert ratio(report).value == 1


def test_neither_order_nor_layout_changes_the_result():
    x, labels, _ = planted(24)
    text = f"""(float[N, 4, 4, 6] x) => (float[N, 4] logits) {{
        last = Mul(x, one) y = Transpose <perm = [0, 3, 1, 2]> (last)
        z = Conv(y, same) {HEAD} }}"""
    turned = nets.graph(text, one=1, same=np.eye(6)[..., None, None], w=60 * np.eye(6, 4))
    one = measure(counter(), x, labels, ids=np.arange(24))
    other = measure(turned, x.transpose(0, 2, 3, 1)[::-1], labels[::-1], "last", ids=np.arange(24)[::-1])
    first, second = (report.array("regional_points", "embedding") for report in (one, other))
    np.testing.assert_allclose(first, second[::-1], atol=0.02)


def test_a_sentences_map_leaves_out_its_padding():
    report = kq.measure(kq.testing.text_model(), data := kq.testing.text_data(24), regional_points, layers="hidden")
    real = data.prepare(kq.load(kq.testing.text_model()).signature).batch(range(24)).inputs["attention_mask"]
    np.testing.assert_array_equal(np.isfinite(report.array("regional_points", "points")), real)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "needs labels"),
        ({"labels": np.zeros(20, int)}, "only one"),
        ({"layer": "f"}, "spatial axes"),
        ({"tau": 0.25}, "Raise tau"),
        ({"x": planted(19)[0], "labels": planted(19)[1]}, "at least 20"),
        ({"model": nets.pixelwise(np.ones((4, 4))), "x": np.ones((20, 1, 4, 4))}, "one score a class"),
    ],
)
def test_refusals(changes, message):
    x, labels, _ = planted(20)
    with pytest.raises(kq.Error, match=message):
        measure(**{"model": counter(), "x": x, "labels": labels} | changes)


def test_contract():
    kq.testing.check_metric(regional_points, data=kq.testing.image_data(21))


def test_draws_the_demo_whose_last_block_is_more_reliable_than_its_stem():
    report = kq.measure(kq.demo.MODEL, kq.demo.data(60), regional_points, layers=["stem", "block3"])
    stem, last = (report.value("regional_points", "reliable_ratio", layer) for layer in ("stem", "block3"))
    assert stem < 0.3 and last > 0.5
    assert len(report.pictures) == 2


@pytest.mark.parametrize("size", [1, 49, 256])
def test_a_match_is_the_first_of_the_likest_regions(size):
    regions = np.random.default_rng(0).integers(-2, 3, (5, size, 3)).astype(np.float32)  # with many ties
    expected = np.einsum("qac,sbc->qasb", regions[:2], regions).argmax(axis=3) + size * np.arange(5)
    np.testing.assert_array_equal(stages.best_matches(regions, 2), expected)
