import io
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import matplotlib as mpl
import numpy as np
import pytest
from nets import graph
from report.synthetic import LAYERS, SID, curve, oddities, photographs, report_of, row, sentences

import kq
from kq.errors import Error
from kq.report import Preview


def test_value_is_the_aggregate_of_one_model():
    report = oddities()
    assert report.value("m", "q", "L1", "net") == 0.5
    assert report.value("m", "q", "L1", "other:1") == 2
    assert report.value("m", "q", "L1", versus="net:") == 1.5
    assert report.value("whole", "k") == 0.8
    assert np.isnan(report.value("m", "q", "L3", "net"))


def test_array_needs_no_layer_where_there_is_one():
    assert oddities().array("m", "q")[0] == 0.5


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda report: report.value("hole", "k"), "Did you mean 'whole'"),
        (lambda report: report.value("m", "wilt"), "Did you mean 'wild'"),
        (lambda report: report.value("m", "wild"), "Say which layer.*'L0'"),
        (lambda report: report.value("m", "q", "L1"), "Say which model"),
        (lambda report: report.value("m", "wild", "L9"), "Unknown layer 'L9'"),
        (lambda report: report.value("pairs", "q", "L1"), "Say which versus"),
        (lambda report: report.value("whole", "k", "L1"), "has no layer"),
        (lambda report: report.value("whole", "few"), "only for each item"),
        (lambda report: report.array("m", "strips"), "Did you mean 'strip'"),
        (lambda report: report.array("m", "strip"), "Say which layer"),
        (lambda report: report.figure("m", "wilt"), "Did you mean 'wild'"),
        (lambda report: report.image("m", "q"), "Unknown m map 'q'"),
        (lambda report: report.image("m", "blank", sample=2), "no sample 2"),
        (lambda report: report.figure("failed"), "no rows"),
    ],
)
def test_mistakes_are_named(ask, message):
    with pytest.raises(Error, match=message):
        ask(oddities())


def test_a_layer_takes_one_line_a_metric_in_100_columns():
    lines = str(photographs()).splitlines()
    assert max(map(len, lines)) <= 100
    assert [line.split()[0] for line in lines if line.endswith("]") and "95%" not in line] == LAYERS * 2


def test_a_table_too_wide_is_cut_between_columns():
    text = str(report_of([r for name in "abcdefghi" for r in curve([1, 2], quantity=name)]))
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("2.00 [1.90, 2.10]") == 9


def test_text_marks_statuses_gives_reasons_and_leaves_items_out():
    text = str(oddities())
    assert "0.900 [0.800, 1.000]*" in text
    assert "* not converged for q in net at L2: stopped at 64 passes" in text
    assert "the mask is empty" in text
    assert "The metric 'failed' failed." in text
    assert "class 3" not in text


def test_a_reason_is_given_once_for_all_the_rows_that_share_it(tmp_path):
    rows = [
        row(1, layer=layer, quantity=name) | asdict(kq.PerSample(np.ones(30), converged=done, reason="too slow").mean())
        for name in "ab"
        for layer, done in (("L1", np.arange(30) >= 2), ("L2", np.arange(30) >= 5))
    ]
    report_of([row(0, layer="L0", quantity="a"), *json.loads(json.dumps(rows))]).save(tmp_path)
    report = kq.Report.open(tmp_path)
    assert report.table["reason"][1] == "2 of 30 not converged: too slow"
    assert [line for line in str(report).splitlines() if "converged" in line] == [
        "* not converged in 2 to 5 of 30 samples at L1, L2: too slow"
    ]


def test_a_report_opens_with_its_five_most_serious_verdicts():
    verdicts = [kq.Verdict(f"Advice {n}.", "Because.", "Do this.") for n in range(4)]
    provenance = {"failures": ["m"], "requirements": [{"requirement": "m.q > 3", "met": False, "detail": "1"}]}
    first, *_, rest, _ = str(report_of(curve([1]), verdicts=verdicts, provenance=provenance)).split("\n\n")
    assert [line.split(":")[0] for line in first.splitlines() if line[0] != " "] == ["Problem"] * 2 + ["Advice"] * 3
    assert rest == "Advice: Advice 3. Because.\n  Do this."
    assert str(report_of(curve([1]))).startswith("Advice: None of these metrics")


def series(count, differences):
    rows = [r for n in range(count) for r in curve([n, 10 + n], model=f"e{n}")]
    paired = [r | {"versus": f"e0:{r['layer']}"} for n in range(1, count) for r in curve([n, n], model=f"e{n}")]
    return report_of(rows + paired * differences)


@pytest.mark.parametrize(
    ("count", "differences", "axis", "divergences"),
    [(1, False, "layer", 0), (2, False, "model", 0), (4, True, "layer", 3), (5, True, "model", 3)],
)
def test_the_shape_of_the_rows_picks_the_axis(count, differences, axis, divergences):
    text = str(series(count, differences))
    assert {line.split()[0] for line in text.splitlines() if line.endswith(" q")} == {axis}
    assert text.count("first diverges") == divergences


def test_any_of_many_models_has_a_first_divergence():
    assert {series(9, True).first_divergence(f"e{n}") for n in range(1, 9)} == {"L0"}


def test_scalars_are_the_finite_aggregates_of_the_last_model():
    assert series(3, True).scalars() == {"m/q/L0": 2, "m/q/L1": 12, "m/q_diff/L0": 2, "m/q_diff/L1": 2}
    scalars = oddities().scalars("net")
    assert (scalars["whole/k"], scalars["m/q/L2"]) == (0.8, 0.9)
    assert sum(key.startswith("pairs/q/L1/") for key in scalars) == 4
    assert {"m/q/L3", "m/wild/L3", "whole/few"}.isdisjoint(scalars)
    assert {type(value) for value in scalars.values()} == {float}


def test_an_image_is_bright_where_the_layer_keeps_the_input():
    sigma = np.array([[[1, 1, 0.1], [np.nan, 1, 1]]] * 2)
    parts = {"metrics": {"m": SID}, "previews": [Preview(0, np.full((20, 30, 3), 90, np.uint8))]}
    report = report_of(curve([1]), {("net", "m", "L0", "sigma"): sigma}, **parts)
    image = report.image("m", "sigma")
    assert (image.shape, image.dtype) == ((20, 30, 3), np.uint8)
    assert image[:10, 20:].mean() > 180 > 40 > image[:10, :20].mean()
    assert (image[10:, :10] == 90).all()
    assert report.image("m", "sigma", sample=1).shape == (128, 192, 3)
    assert sentences().image("m", "sigma", "L2").shape[2] == 3


def test_drawing_in_threads_leaves_the_callers_settings():
    report, before = series(1, False), (mpl.rcParams.copy(), list(warnings.filters))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(report.figure, "m" * 6))
    assert (mpl.rcParams["font.size"], warnings.filters) == (before[0]["font.size"], before[1])


def test_small_values_beside_large_ones_are_not_shown_as_zero():
    assert "0.002 [0.001, 0.003]" in str(report_of([row(0.002, 0.001, layer="a"), row(500, 10, layer="b")]))


def test_json_is_strict():
    document = json.loads(oddities().to_json(), parse_constant=pytest.fail)
    assert [entry["value"] for entry in document["table"][:4]] == [0.1, 0.5, 0.9, None]


def test_figure_draws_the_values_and_takes_dollars_as_text():
    name = r"$\nonsense{$"
    rows = [row(1, layer=name, model=name, quantity=name), row(3, layer="b", model=name, quantity=name), *curve([1])]
    figure = report_of(rows).figure("m", name)
    assert list(figure.axes[0].lines[0].get_ydata()) == [1, 3]
    figure.savefig(io.BytesIO(), format="png")


def test_items_are_sorted_bars():
    bars = oddities().figure("whole", "few").axes[0]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["water?", "road", "sky", "tree"]


def test_a_timeline_is_drawn_by_layer_and_checkpoint():
    rows = [r for epoch in range(3) for r in curve([epoch, 10 + epoch], model=f"epoch{epoch}")]
    grid = report_of(rows).figure("m").axes[1]
    assert grid.images[0].get_array().tolist() == [[0, 1, 2], [10, 11, 12]]


def test_pictures_shrink_with_their_masks():
    mask = np.repeat(np.array([[1, -1, 0]], np.int8), 400, axis=1).repeat(600, axis=0)
    (preview,) = report_of([], previews=[Preview(0, np.zeros((600, 1200, 3), np.uint8), mask)]).previews
    assert preview.picture.shape == (96, 192, 3)
    assert preview.mask[0].tolist() == [1] * 64 + [-1] * 64 + [0] * 64


def test_drawing_libraries_load_only_when_needed():
    code = "import sys, kq.report; sys.exit(bool({'matplotlib', 'jinja2'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_metric_of_both_layers_and_the_whole_model_prints_no_blank_row():
    net = graph("(float[N, 2] x) => (float[N, 2] y) { a = MatMul(x, w)  y = MatMul(a, v) }", w=np.eye(2), v=np.eye(2))
    models = {"one": net, "other": kq.load(net).with_weights({"w": 2 * np.eye(2)})}
    lines = [line.strip() for line in str(kq.compare(models, np.eye(2), "harm")).splitlines()]
    assert not {"whole model", "a", "y"} & set(lines)
    assert {"other", "a", "y"} <= {line.split("  ")[0] for line in lines}
