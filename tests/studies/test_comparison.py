import numpy as np
import pytest
from nets import graph, linear
from onnx_text import normal
from scipy import stats
from studies.subjects import SIDE, level, scenes, stack

import kq
from kq.report.page import maps
from kq.studies.differences import agreement

HALF = np.where(np.arange(SIDE) < SIDE // 2, 6.0, 1.0)  # a gain that favours the foreground


def paired(report):
    return report.table[report.table["versus"] != ""]


def test_a_model_differs_from_itself_by_exactly_zero():
    metrics = ["sid", "knowledge_points", "success_rate"]
    report = kq.compare({"one": stack(), "two": stack()}, scenes(), metrics, layers=["a", "b"])
    rows = paired(report)
    agreements = rows["quantity"].str.endswith("_agreement")
    assert (agreements.sum(), (~agreements).sum()) == (4, 17)
    assert (rows[~agreements][["value", "low", "high"]] == 0).all(axis=None)
    assert (rows[agreements][["value", "low", "high"]] == 1).all(axis=None)
    assert report.first_divergence() is None
    assert "two gives the same results as one" in str(report)


def test_the_interval_is_that_of_a_paired_t_test():
    x = normal(9, 3)
    report = kq.compare({"a": linear(np.eye(3)), "b": linear(np.diag([1.1, 1, 1]))}, x, level)
    [row] = paired(report).itertuples()
    expected = stats.ttest_rel((x * [1.1, 1, 1]).mean(axis=1), x.mean(axis=1)).confidence_interval()
    assert (row.model, row.versus, row.n) == ("b", "a:y", 9)
    assert (row.low, row.high) == pytest.approx(expected, abs=1e-6)
    assert report.value("level", "mean", versus="a") == pytest.approx(0.1 * x[:, 0].mean() / 3, abs=1e-6)


def test_a_quantity_without_samples_gets_newcombes_interval():
    """His example: 56 of 70 against 48 of 80 gives 0.0524 to 0.3339."""

    @kq.metric(quantities={"rate": "a share"})
    def share(model):
        return {"rate": kq.Estimate.of_share(*model.weights["w"][0])}

    report = kq.compare([linear([[48, 80]]), linear([[56, 70]])], normal(2, 1), share)
    assert paired(report)[["value", "low", "high"]].values[0] == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)


def test_the_first_layer_that_diverges_is_the_one_that_was_changed(tmp_path):
    kq.compare({"old": stack(), "new": stack(second=HALF)}, scenes(), "sid", layers=["a", "b"], out=tmp_path)
    report = kq.Report.open(tmp_path)
    assert report.first_divergence() == "b"
    assert "They are identical up to a." in str(report)
    assert "new first diverges from old at b" in (tmp_path / "report.html").read_text()


def test_chance_makes_few_divergences():
    """Twenty quantities that differ by noise alone: some interval misses 0 two times in three."""

    @kq.metric(quantities={f"q{i}": "noise" for i in range(20)})
    def noise(model, data, layer, seed):
        rng = np.random.default_rng([seed, int(model.weights["w"][0, 0])])
        return {f"q{i}": rng.normal(size=len(data)) for i in range(20)}

    models = [kq.load(linear([[n]])) for n in range(13)]
    report = kq.compare(models, normal(10, 1), noise)
    missed = paired(report).query("low > 0 or high < 0")["model"].nunique()
    assert missed >= 5 > 2 >= sum(report.first_divergence(name) is not None for name in list(report.models)[1:])


def test_the_sample_that_changed_most_is_named():
    x = normal(6, 2) * [1, 0.01]
    x[4, 1] = 5
    data = kq.Dataset(x, ids=[f"{n}.png" for n in range(6)])
    most = kq.compare([linear([[1], [0]]), linear([[1], [1]])], data, level).most_changed().iloc[0]
    assert (most["sample"], most["value"] - most["reference"]) == ("4.png", pytest.approx(5))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "pictures.npy"
    np.save(file, np.random.default_rng(0).integers(256, size=(4, SIDE, SIDE), dtype=np.uint8))
    return kq.Dataset.read(file)


def test_layout_and_pixel_range_change_nothing(pictures):
    models = {"unit": stack(), "raw": stack(first=1 / 255, channels_last=True)}
    report = kq.compare(models, pictures, "sid", layers="b", preprocess={"unit": "unit", "raw": "raw"})
    own, theirs = (report.array("sid", "sigma", model=name) for name in ("raw", "unit"))
    assert own == pytest.approx(255 * theirs, rel=1e-3)
    assert report.value("sid", "entropy", versus="unit") == pytest.approx(0, abs=1e-4)
    assert report.value("sid", "sigma_agreement") > 0.9999
    assert (report.first_divergence(), report.notes[1:]) == (None, [])
    scale = maps.gallery(report, "sid", "sigma", 10**6).scale
    assert 0.005 < scale.strong < scale.faint <= 1


def test_maps_of_two_sizes_are_compared_on_the_finer_grid(pictures):
    report = kq.compare([stack(), stack(side=2 * SIDE)], pictures, "sid", layers="b", preprocess="unit")
    assert report.array("sid", "sigma", model="model-2").shape == (4, 16, 16)
    assert report.value("sid", "sigma_agreement") > 0.9


def test_another_crop_is_noted(pictures):
    views = {"model": "unit", "model-2": lambda image: np.asarray(image.convert("L"), "f4")[None, ::-1] / 255}
    assert "another view or crop" in str(kq.compare([stack(), stack()], pictures, level, layers="b", preprocess=views))


@pytest.mark.parametrize("columns", [3, 70])
def test_a_tables_columns_are_compared_in_their_own_scales(columns):
    units, x, weights = np.geomspace(1, 1000, columns), normal(4, columns), np.diag(np.exp(normal(columns) / 2))
    data = {"plain": x, "scaled": (x * units).astype("f4")}
    report = kq.compare({"plain": linear(weights), "scaled": linear(weights / units)}, data, "sid")
    assert report.value("sid", "sigma_agreement") > 0.999


def test_agreement_is_a_correlation_over_what_both_maps_define():
    a, b = np.exp(normal(5, 6)), np.exp(normal(5, 8, seed=1))
    b[:, :2], a[1], b[2] = np.nan, 1, np.nan
    each = agreement(a, b, log=True, same_units=np.arange(5) != 3)
    assert each.values[0] == pytest.approx(stats.pearsonr(np.log(a[0]), np.log(b[0, 2:])).statistic, abs=1e-6)
    assert list(each.reason[1:4]) == ["a map is uniform", "a map is undefined", "the two models' units differ"]
    assert np.isnan(each.values[1:4]).all()


def chain(depth, prefix):
    steps = [
        f"{prefix}{i}m = MatMul({f'{prefix}{i - 1}' if i else 'x'}, w) {prefix}{i} = Tanh({prefix}{i}m)"
        for i in range(depth)
    ]
    text = (
        f"(float[N, 3] x) => (float[N, 3] {prefix}y) {{ {' '.join(steps)} {prefix}y = MatMul({prefix}{depth - 1}, w) }}"
    )
    return graph(text, w=normal(3, 3))


@pytest.mark.parametrize(
    ("other", "layers", "expected"),
    [
        (chain(7, "a"), ["a0", "a2"], {"a0": "a0", "a2": "a2"}),
        (chain(3, "b"), ["a0m", "a1", "ay"], {"b0m": "a0m", "b1": "a1", "by": "ay"}),
        (chain(7, "b"), ["a0", "a1", "ay"], {"b1": "a0", "b3": "a1", "by": "ay"}),
        (chain(3, "b"), {"one": ["a2", "a0"], "two": ["b0", "b1"]}, {"b0": "a2", "b1": "a0"}),
    ],
    ids=["by name", "twins", "by depth", "by hand"],
)
def test_layers_are_paired(other, layers, expected):
    rows = paired(kq.compare({"one": chain(3, "a"), "two": other}, normal(3, 3), level, layers=layers))
    assert dict(zip(rows["layer"], rows["versus"].str.removeprefix("one:"), strict=True)) == expected


@pytest.mark.parametrize(
    "names", [("torch_cnn", "keras_cnn", "jax_cnn"), ("torch_tfm", "nnx_tfm")], ids=["cnn", "transformer"]
)
def test_one_network_from_several_frameworks_is_matched_layer_for_layer(assets, names):
    data = {name: np.load(assets / f"exports/{name}.npz")["x"] for name in names}
    rows = paired(kq.compare({name: assets / f"exports/{name}.onnx" for name in names}, data, level))
    assert len(rows) >= 3
    assert rows["value"].abs().max() < 1e-5


def test_a_metric_of_two_models_skips_the_reference():
    calls = []

    @kq.metric(quantities={"gap": "between the features"})
    def gap(model, features, layers, other_features, other_layers):
        calls.append(model.weights["w"][0, 0])
        return {("y", "y"): {"gap": (features.pooled("y") / other_features.pooled("y"))[:, 0]}}

    report = kq.compare([linear([[n]]) for n in (1, 2, 3)], normal(4, 1), gap, require="gap.gap < 3.5")
    assert (calls, report.table["value"].tolist()) == ([2, 3], pytest.approx([2, 3]))
    assert report.passed


@pytest.mark.parametrize(
    ("require", "met"),
    [
        ("level.mean >= 3", True),
        ("level.mean > 3", False),
        ("diff(level.mean@a) <= 0", True),
        ("diff(level.mean) < 0", False),
        ("diff( level.mean @ b )<=-2", True),
        ("absdiff(level.mean) < 2.5e0", False),
        ("fragile.q >= -1e9", False),
        ("absdiff(fragile.q@a) < 1e9", False),
        ("fragile.never < 1e9", False),
    ],
)
def test_requirements(require, met):
    @kq.metric(quantities={"q": "NaN for the second model", "never": "not returned"})
    def fragile(model, batch, layer):
        return {"q": np.full(len(batch), 1 if model.weights["v"][0] == 1 else np.nan)}

    text = "(float[N, 1] x) => (float[N, 1] b) { a = Mul(x, u) b = Mul(a, v) }"
    models = [graph(text, u=[6], v=[v]) for v in (1, 0.5)]
    report = kq.compare(models, np.ones((2, 1), "f4"), [level, fragile], layers=["a", "b"], require=require)
    assert report.passed == met
    assert f"{'Met' if met else 'NOT MET'}: {require}" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": [stack()]}, "two or more"),
        ({"models": {"one": stack(), "two": linear([[1]])}}, "^two: "),
        ({"models": {"one": stack(), "two": "lost.onnx"}}, "^two: There is no model"),
        ({"layers": {"too": ["a"]}}, "Did you mean 'two'"),
        ({"layers": {"one": ["a", "b"], "two": ["a"]}}, "as many of each"),
        ({"preprocess": {"too": "unit"}}, "Did you mean 'two'"),
        ({"data": {"one": scenes()}}, "no data for 'two'"),
        ({"data": {"one": scenes(), "two": scenes(5)}}, "only one of the two has 'scene5'"),
        ({"require": "sid.entropy"}, "put it in quotes"),
        ({"require": "diff(sid.entropy > 1"}, "Cannot understand"),
        ({"require": "sid.entropi > 1"}, "Did you mean 'entropy'"),
        ({"require": "gmi.null > 1"}, "not among the metrics"),
        ({"require": "sid.entropy@flat > 1", "layers": "a"}, "'flat'"),
        ({"require": "diff(sid.sigma_agreement) > 1"}, "compares two models already"),
    ],
)
def test_a_mistake_is_named_before_any_long_work(arguments, message, monkeypatch):
    monkeypatch.setattr("kq.engine.stages.measure", pytest.fail)
    with pytest.raises(kq.Error, match=message):
        kq.compare(**{"models": {"one": stack(), "two": stack()}, "data": scenes(), "metrics": "sid"} | arguments)


def test_differences_are_in_depth_order_and_harm_says_which_samples_changed_most():
    report = kq.compare([kq.demo.MODEL, kq.demo.BROKEN_INT8], kq.demo.data(6), ["harm", level])
    differences = report.table.query("metric == 'level' and versus != ''")
    assert list(differences.layer) == report.models["broken_int8"].layers
    assert report.most_changed().change[0] == report.array("harm", "severity").max()
