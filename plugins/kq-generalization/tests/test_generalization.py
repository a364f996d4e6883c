import importlib
import sys

import numpy as np
import onnx
import pytest
import torch
from kq_generalization import clever, criticality, information_plane, sensitivity, stiffness
from kq_generalization.clever import in_ball, weibull_end
from kq_generalization.criticality import last_block_before
from scipy.stats import norm, weibull_max
from torch.nn.functional import conv2d, cross_entropy

import kq

SMALL = kq.load(kq.testing.image_model())
WEIGHTS = {name: torch.tensor(weight) for name, weight in SMALL.weights.items()}
DATA = kq.testing.image_data(24)
BATCH = DATA.prepare(SMALL.signature).batch(range(24))


def twin(x, weights=WEIGHTS):
    for name in ("w1", "w2"):
        x = conv2d(x, weights[name], stride=2, padding=1).relu()
    return x.mean((-2, -1)) @ weights["w3"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def linear(weight, last="Identity"):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        linear (float[N, {len(weight)}] x) => (float[N, {weight.shape[1]}] y) {{ z = MatMul(x, w)  y = {last}(z) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "w"))
    return model


def rows(report):
    return report.table[report.table.item == ""].set_index("quantity")


@pytest.mark.parametrize("metric", ["sensitivity", "clever", "stiffness", "information_plane"])
def test_keeps_the_contract(metric):
    kq.testing.check_metric(metric, data=DATA)
    kq.testing.check_metric(metric, model=kq.testing.text_model(), data=kq.testing.text_data(24))


@pytest.mark.parametrize("held", [1, 2**21], ids=["pass by pass", "all passes at once"])
def test_sensitivity_is_the_norm_of_torchs_jacobian(held, monkeypatch):
    monkeypatch.setattr(importlib.import_module("kq_generalization.sensitivity"), "HELD_VALUES", held)
    jacobians = torch.vmap(torch.func.jacrev(lambda x: twin(x).softmax(-1)))(torch.tensor(BATCH.inputs))
    found = kq.measure(SMALL, DATA, sensitivity).array("sensitivity", "jacobian")
    np.testing.assert_allclose(found, jacobians.flatten(1).norm(dim=1), rtol=1e-4)


def test_sensitivity_with_many_classes_is_close_in_few_passes():
    model, x = linear(normal(20, 100) / 2, "Softmax"), normal(16, 20, seed=1)
    few, exact = (
        kq.measure(model, x, {sensitivity: {"passes": n}}).array("sensitivity", "jacobian") for n in (16, 100)
    )
    np.testing.assert_allclose(few, exact, rtol=0.03)
    assert (few != exact).all()


def test_a_single_logit_counts_as_two_classes():
    w, x = normal(5, 1), normal(8, 5, seed=1)
    report = kq.measure(linear(w, "Sigmoid"), x, [sensitivity, clever])
    p, length = 1 / (1 + np.exp(-x @ w[:, 0])), np.linalg.norm(w)
    np.testing.assert_allclose(report.array("sensitivity", "jacobian"), 2**0.5 * p * (1 - p) * length, rtol=1e-4)
    np.testing.assert_allclose(report.array("clever", "distance"), np.abs(x @ w[:, 0]) / length, rtol=1e-4)


def test_a_model_that_ignores_its_input_has_no_sensitivity_and_no_distance():
    table = rows(kq.measure(linear(np.zeros((4, 3))), normal(6, 4), [sensitivity, clever]))
    assert table.value["jacobian"] == table.value["lipschitz"] == 0
    assert table.status["distance"] == "undefined"


@pytest.mark.parametrize(("order", "dual"), [(1, np.inf), (2, 2), ("inf", 1)])
def test_clever_of_a_linear_model_is_the_distance_to_the_nearest_boundary(order, dual):
    w, x = normal(12, 10), normal(8, 12, seed=1)
    expected = [
        min((z.max() - z[j]) / np.linalg.norm(w[:, z.argmax()] - w[:, j], dual) for j in np.argsort(z)[:-1])
        for z in x @ w
    ]
    report = kq.measure(linear(w, "Softmax"), x, {clever: {"norm": order}})
    np.testing.assert_allclose(report.array("clever", "distance"), expected, rtol=1e-3)


def test_clever_says_when_the_ball_is_too_small():
    row = rows(kq.measure(linear(np.eye(2)), np.array([[9.0, 0], [0, 9]]), clever)).loc["distance"]
    assert (row.value, row.status) == (5, "not_converged")


def test_clever_is_close_to_the_adversarial_robustness_toolbox():
    from art.estimators.classification import PyTorchClassifier
    from art.metrics import clever_u

    class Twin(torch.nn.Module):
        def forward(self, x):
            return twin(x)

    np.random.seed(0)
    peer, x = PyTorchClassifier(Twin(), torch.nn.CrossEntropyLoss(), (2, 16, 16), 3), BATCH.inputs[:3]
    expected = np.array([clever_u(peer, one, 16, 12, 20, 2, verbose=False) for one in x])
    assert expected.max() < 20
    found = kq.measure(SMALL, x, {clever: {"radius": 20}}).array("clever", "distance")
    np.testing.assert_allclose(found, expected, rtol=0.2)


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_draws_fill_the_ball_evenly(order):
    rng = np.random.default_rng(0)
    radii = np.linalg.norm([in_ball(rng, 3, order) for _ in range(2000)], order, axis=1)
    np.testing.assert_allclose(np.quantile(radii**3, [0.1, 0.5, 1]), [0.1, 0.5, 1], atol=0.03)


def test_the_weibull_fit_finds_the_end_beyond_the_largest_draw():
    maxima = weibull_max(4, loc=7).rvs(2000, random_state=0)
    end, error = weibull_end(maxima)
    assert abs(end - 7) < 2 * error < 7 - maxima.max()


@pytest.mark.parametrize(("sketch", "tolerance"), [(32768, 1e-4), (1024, 0.06)])
def test_stiffness_is_that_of_torchs_gradients(sketch, tolerance, monkeypatch):
    monkeypatch.setattr("kq_generalization.pairs.MOST_ROWS", 10)
    gradient = torch.func.grad(lambda weights, x, y: cross_entropy(twin(x, weights), y))
    each = torch.vmap(gradient, (None, 0, 0))(WEIGHTS, torch.tensor(BATCH.inputs), torch.tensor(BATCH.labels).long())
    unit = torch.nn.functional.normalize(torch.cat([g.flatten(1) for g in each.values()], 1)).numpy()
    other, same = ~np.eye(24, dtype=bool), BATCH.labels[:, None] == BATCH.labels
    report = kq.measure(SMALL, DATA, {stiffness: {"sketch": sketch}})
    for kind, matrix in (("cosine", unit @ unit.T), ("sign", np.sign(unit @ unit.T))):
        for suffix, pairs in (("", other), ("_within", same & other), ("_between", ~same)):
            row, expected = rows(report).loc[kind + suffix], matrix[pairs].mean()
            assert row.value == pytest.approx(expected, abs=tolerance)
            assert row.low - 1e-6 <= expected <= row.high + 1e-6
        assert report.array("stiffness", f"{kind}_by_class")[0, 1] == pytest.approx(
            matrix[0::3, 1::3].mean(), abs=tolerance
        )


def test_stiffness_of_unrelated_samples_is_zero():
    data = kq.Dataset(normal(200, 30), labels=np.arange(200) % 2)
    table = rows(kq.measure(linear(1000 * normal(30, 2, seed=1)), data, stiffness))  # confident, yet none is lost
    assert table.value.abs().max() < 0.03
    assert table.low["cosine"] < 0 < table.high["cosine"]


def test_quadratic_measures_refuse_too_many_samples():
    data = kq.Dataset(normal(20_001, 2), labels=np.arange(20_001) % 2)
    for metric in (stiffness, information_plane):
        with pytest.raises(kq.Error, match="every pair of samples"):
            kq.measure(linear(np.eye(2)), data, metric)


@pytest.mark.parametrize("held_bytes", [0, 2**28])
def test_criticality_keeps_the_contract_and_rewinds_as_torch_does(held_bytes, monkeypatch):
    monkeypatch.setattr(sys.modules["kq_generalization.criticality"], "HELD_BYTES", held_bytes)
    labels = twin(torch.tensor(BATCH.inputs)).argmax(1)
    start = {name: normal(*weight.shape) / 4 for name, weight in WEIGHTS.items()}
    options = {"initial": SMALL.with_weights(start), "draws": 1, "tolerance": 0.2}
    data = kq.Dataset(BATCH.inputs, labels=labels.numpy())
    report = kq.testing.check_metric("criticality", options, data=data, layers=["second"])
    assert report.array("criticality", "weights").tolist() == ["w2"]
    path = [torch.lerp(torch.tensor(start["w2"]), WEIGHTS["w2"], alpha) for alpha in np.linspace(0, 1, 5)]
    expected = [
        (twin(torch.tensor(BATCH.inputs), WEIGHTS | {"w2": w}).argmax(1) != labels).float().mean() for w in path
    ]
    np.testing.assert_allclose(report.array("criticality", "error")[:, 0], expected, atol=1e-6)
    assert report.value("criticality", "rewound_error") == pytest.approx(expected[0].item()) != 0


def test_criticality_of_a_linear_model_follows_from_its_margins():
    # From zero weights, sample i has the margin alpha against noise of sigma sqrt 2, so its error is a normal tail.
    labels = np.arange(200) % 2
    options = {"initial": linear(np.zeros((200, 2))), "tolerance": 0.2}
    report = kq.measure(linear(np.eye(2)[labels]), kq.Dataset(np.eye(200), labels=labels), {criticality: options})
    row, expected = rows(report).loc["criticality"], 200 * 2 * norm.ppf(0.2) ** 2
    assert row.low < expected < row.high
    assert row.value == pytest.approx(expected, rel=0.25)


def test_criticalitys_interval_does_not_follow_the_order_of_the_samples():
    x, ids = normal(40, 5), np.arange(40)
    model, labels = linear(w := normal(5, 2, seed=1)), (x @ w).argmax(axis=1)
    options = {criticality: {"initial": linear(-w), "draws": 1}}
    first, second = (
        rows(kq.measure(model, kq.Dataset(x[::way], labels=labels[::way], ids=ids[::way]), options)).loc["criticality"]
        for way in (1, -1)
    )
    assert first.low < first.high
    assert (first.low, first.high) == pytest.approx((second.low, second.high))


def test_passes_start_before_the_first_use_of_a_modules_weights():
    model = kq.load(kq.demo.MODEL)
    starts = [last_block_before(model, model.learned(layer)) for layer in ("stem", "block2.conv2", "block2", "head")]
    assert starts == [[], ["block1"], ["block1"], ["pool"]]


def test_a_module_that_never_moved_is_not_critical():
    table = kq.measure(SMALL, DATA, {criticality: {"initial": SMALL}}, layers=["first"]).table.set_index("quantity")
    assert table.value["criticality"] == table.value["error_rise"] == 0


def test_another_networks_initial_weights_are_refused():
    with pytest.raises(kq.Error, match="no weight 'w1'"):
        kq.measure(SMALL, DATA, {criticality: {"initial": linear(np.eye(2))}})


def test_information_is_that_of_the_gaussian_channel():
    x = 7 * normal(800, 2)
    data = kq.Dataset(x, labels=np.random.default_rng(1).integers(0, 2, 800))
    table = rows(kq.measure(linear(np.eye(2)), data, information_plane))
    assert table.low["input_information"] < np.log(1 + 1 / (2 * 0.5**2)) < table.high["input_information"]
    assert table.high["input_information"] - table.low["input_information"] < 0.2
    assert table.low["label_information"] == 0 <= table.value["label_information"] < 0.01


def test_separate_classes_give_the_labels_entropy():
    labels = np.arange(90) % 3
    report = kq.measure(
        linear(np.eye(3)), kq.Dataset(np.eye(3)[labels], labels=labels), {information_plane: {"noise": 0.1}}
    )
    np.testing.assert_allclose(report.table.value, np.log(3), atol=1e-3)


def test_saturated_information_is_undefined():
    table = kq.measure(linear(np.eye(16)), normal(100, 16), {information_plane: {"noise": 0.05}}).table
    assert table.status.tolist() == ["undefined"]


def test_a_pretrained_model_is_less_robust_on_a_mixed_review():
    model = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    metrics = {sensitivity: {}, clever: {"maxima": 8, "draws": 1, "radius": 1}}
    report = kq.measure(model, ["a truly wonderful , moving film", "not bad , not good either"], metrics)
    assert np.diff(report.array("sensitivity", "jacobian")) > 0 > np.diff(report.array("clever", "distance"))
