"""Each kind of interval holds the truth about 95 times in 100, in seeded simulations."""

import numpy as np
import pytest
import scipy

from kq import Estimate, PerSample
from kq.model.tasks.rates import evenness, rates
from kq.plugin.result import paired_difference


def coverage(estimate, truth, runs=300):
    rng = np.random.default_rng(0)
    return np.mean([(found := estimate(rng)).low <= truth <= found.high for _ in range(runs)])


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (lambda rng: rng.normal(size=5), 0),
        (lambda rng: rng.lognormal(size=30), np.exp(0.5)),
        (lambda rng: rng.beta(8, 0.5, 15), 8 / 8.5),
        (lambda rng: rng.poisson(0.03, 20), 0.03),
        (lambda rng: 1.0 * (rng.random(20) < 0.97), 0.97),
        (lambda rng: rng.exponential(size=40) * (rng.random(40) < 0.15), 0.15),
    ],
    ids=["normal", "skewed", "near a bound", "rare count", "often constant", "mostly zero"],
)
def test_a_mean(draw, truth):
    assert coverage(lambda rng: PerSample(draw(rng)).mean(), truth) >= 0.92


def test_symmetric_values_get_students_interval_and_a_bias_stretches_one_end():
    values = np.linspace(-0.9, 1.3, 9)
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    found = PerSample(values, bias=-0.25).mean()
    assert (found.low, found.high) == pytest.approx((low - 0.25, high))


@pytest.mark.parametrize("tries", [5, 25, 200])
def test_a_share_at_every_true_rate(tries):
    low, high = np.array([((x := Estimate.of_share(hits, tries)).low, x.high) for hits in range(tries + 1)]).T
    truth = np.geomspace(1e-4, 0.999, 500)[:, None]
    held = (scipy.stats.binom.pmf(np.arange(tries + 1), tries, truth) * ((low <= truth) & (truth <= high))).sum(axis=1)
    assert held.min() > 0.91
    assert 0.95 < held.mean() < 0.995


@pytest.mark.parametrize(
    ("n", "lost", "won"), [(25, 0.02, 0), (25, 0.1, 0.05), (10, 0.3, 0.3), (200, 0.005, 0), (6, 0, 0.8), (60, 0.4, 0.1)]
)
def test_a_paired_difference_of_hits(n, lost, won):
    def estimate(rng):
        luck = rng.random(n)
        return paired_difference(1.0 * (luck > lost), 1.0 * (luck < 1 - won))

    assert coverage(estimate, won - lost) >= 0.92


def test_a_plain_gain_in_hits_is_clear_in_few_samples():
    """The sign test gives seven wins and no loss a chance of 1 in 64."""
    found = paired_difference(np.ones(8), np.arange(8.0) == 0)
    assert found.value == 7 / 8 and 0 < found.low < 0.53  # Wilson's bound for the wins alone


def test_equal_real_values_differ_by_exactly_nothing():
    values = np.array([0.3, 1.7, 2.2])
    assert paired_difference(values, values) == Estimate(0, 0, 0, 3)


@pytest.mark.parametrize(
    ("share", "truth"), [(lambda rng: rng.exponential(size=40), 1), (lambda rng: rng.random(40) > 0.03, 0.97)]
)
def test_a_ratio_of_sums(share, truth):
    def estimate(rng):
        sizes = rng.geometric(0.05, 40)
        return Estimate.ratio_of_sums(sizes * share(rng), sizes, "")

    assert coverage(estimate, truth) >= 0.92


def test_a_variance_by_the_jackknife():
    def estimate(rng):
        x = rng.normal(size=15)
        return Estimate.from_jackknife(x.var(ddof=1), [np.delete(x, i).var(ddof=1) for i in range(15)])

    assert coverage(estimate, 1) >= 0.92


@pytest.mark.parametrize(("n", "columns"), [(8, 1), (15, 60)], ids=["few samples", "biased"])
def test_a_sum_of_squared_means_by_the_bootstrap(n, columns):
    def estimate(rng):
        x, counts = rng.normal(1, 1, (n, columns)), rng.multinomial(n, np.full(n, 1 / n), 200)
        return Estimate.from_replicates((x.mean(axis=0) ** 2).sum(), ((counts @ x / n) ** 2).sum(axis=1), n)

    assert coverage(estimate, columns) >= 0.92


@pytest.mark.parametrize(("classes", "samples"), [(3, 30), (10, 2), (60, 40)])
def test_the_mean_and_the_evenness_of_the_classes_rates(classes, samples, monkeypatch):
    monkeypatch.setattr("kq.model.tasks.rates.REPLICATES", 200)
    true, totals = np.random.default_rng(1).beta(6, 2, classes), samples + np.arange(classes) % 3
    names = list(map(str, range(classes)))
    assert coverage(lambda rng: rates(rng.binomial(totals, true), totals, names, 0)[""], true.mean(), 100) >= 0.92
    assert coverage(lambda rng: evenness(rng.binomial(totals, true), totals, 0), scipy.stats.entropy(true), 60) >= 0.9
