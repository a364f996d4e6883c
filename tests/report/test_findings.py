import numpy as np
import pytest
from report.synthetic import curve, report_of, row

from kq import PerSample
from kq.plugin.result import Quantity
from kq.report import MetricInfo
from kq.report.findings import findings_of
from kq.report.page import page
from kq.report.rows import rows_of


def findings(rows, **parts):
    report = report_of(rows, **parts)
    return findings_of(report, rows_of(report, "m"))


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        (curve([1, 2, 3]), "q rises with depth"),
        (curve([3, 2, 1]), "q falls with depth"),
        (curve([1, 3, 2]), "q peaks at L1"),
        (curve([3, 1, 2]), "q is lowest at L1"),
        (curve([1, 2.1, 2]), "q rises with depth"),
        (curve([1, 2, 3], error=1.1), "q shows no clear change with depth"),
        (curve([1, 2, 3], error=np.nan), "q shows no trend that can be judged"),
        (curve([1, 2, 3], error=0, n=1), "q shows no trend that can be judged"),
        (curve([np.nan] * 2, status="undefined"), "q is undefined"),
    ],
)
def test_a_trend_is_claimed_only_where_intervals_support_it(rows, headline):
    assert [finding.headline for finding in findings(rows)] == [headline]


@pytest.mark.parametrize(
    ("differences", "error", "headline"),
    [
        ([0, 0.05], 0.01, "q is higher in b than in hf:a at 1 of 2 layers"),
        ([-0.05, 0], 0.01, "q is lower in b than in hf:a at 1 of 2 layers"),
        ([-0.05, 0.05], 0.01, "q differs both ways between b and hf:a"),
        ([0.05, 0.05], 0.1, "q shows no clear difference between b and hf:a"),
        ([0, 0], 0, "q is the same in b and hf:a"),
    ],
)
def test_paired_rows_decide_a_difference(differences, error, headline):
    paired = [r | {"versus": f"hf:a:{r['layer']}"} for r in curve(differences, error, model="b")]
    assert findings([*curve([1, 2], model="hf:a"), *curve([1, 2], model="b"), *paired])[0].headline == headline


def test_a_finding_says_what_has_not_converged_or_is_undefined():
    rows = [*curve([1, 1]), row(9, layer="L2", status="not_converged"), row(np.nan, layer="L3", status="undefined")]
    [finding] = findings(rows)
    assert (finding.headline, finding.caveat) == ("q rises with depth", "not fully converged at L2; undefined at L3")
    assert findings(curve([1, 2, 3], status="not_converged"))[0].caveat == "not fully converged"


def test_no_finding_repeats_a_lone_number():
    assert findings([row(0.8)]) == []


def test_a_signed_score_is_held_against_zero():
    metrics = {"m": MetricInfo("", {"q": Quantity("", better="higher")})}
    assert "cannot be told from zero at L0." in findings(curve([0.05, 1]), metrics=metrics)[0].evidence


def test_a_baseline_is_tabled_but_gives_no_finding_and_no_divergence():
    rows = [*curve([1, 2], model="a"), *curve([3, 4], model="b")]
    rows += [r | {"versus": f"a:{r['layer']}"} for r in curve([2, 2], model="b")]
    for baseline in (False, True):
        metrics = {"m": MetricInfo("", {"q": Quantity("", baseline=baseline)})}
        text = page(report_of(rows, metrics=metrics))
        assert "[2.90, 3.10]" in text
        assert ('class="topic"' in text) == ("first diverges" in text) == (not baseline)


def test_along_models_the_deepest_layer_is_followed():
    rows = [r for epoch in range(3) for r in curve([epoch, -epoch], model=f"epoch{epoch}")]
    [finding] = findings(rows)
    assert finding.headline == "q at L1 falls from epoch0 to epoch2"
    assert "first clear at epoch1" in finding.evidence


@pytest.mark.parametrize(("place", "headline"), [("layer", "q rises with depth"), ("model", "q rises from L0 to L1")])
def test_a_small_change_that_the_samples_share_is_found_by_pairing_them(place, headline):
    rng = np.random.default_rng(0)
    before = rng.normal(size=20)

    def found(after):
        rows = [row(x.mean(), 0.5, **{place: f"L{at}"}) for at, x in enumerate([before, after])]
        arrays = {(r["model"], "m", r["layer"], "q"): x for r, x in zip(rows, [before, after], strict=True)}
        return findings(rows, arrays=arrays, ids=range(20))[0]

    assert found(before + rng.normal(0.05, 0.01, 20)).headline == headline
    assert "the change is 0.05" in found(before + 0.05).evidence
    assert found(rng.permutation(before) + 0.05).direction == ""


@pytest.mark.parametrize(
    ("biases", "headline"), [((0, 0), "q falls"), ((2, 2), "q falls"), ((0, 2), "q shows no clear change")]
)
def test_a_change_is_not_claimed_where_the_solvers_bias_may_explain_it(biases, headline):
    first = np.linspace(0.3, 9.1, 12)
    values = {"L0": first, "L1": first - 1 + 0.1 * np.cos(np.arange(12))}
    means = (PerSample(x, bias=bias).mean() for x, bias in zip(values.values(), biases, strict=True))
    rows = [row(x.value, layer=layer, low=x.low, high=x.high) for layer, x in zip(values, means, strict=True)]
    report = report_of(rows, {("net", "m", layer, "q"): x for layer, x in values.items()}, ids=range(12))
    assert findings_of(report, rows_of(report, "m"))[0].headline == f"{headline} with depth"
