"""The classes' success rates: their mean and how evenly they are spread, each with its interval."""

import math
from dataclasses import replace

import numpy as np
import scipy

from kq.plugin.result import CONFIDENCE, Estimate, Quantity

REPLICATES = 1000
FEWEST_MOVED, MOSTLY = 20, 0.75  # the samples that another order must concern, and the share that it must get right
AVERAGE_PRECISION = Quantity("area under a class's precision and recall curve", "", "higher", (0, 1))


def rates(hits: np.ndarray, totals: np.ndarray, names: list[str], n: int) -> dict[str, Estimate]:
    """Each class's share of hits by its name, after their mean."""
    if not len(totals):
        return {"": Estimate.undefined("there is nothing to count", n)}
    # Wilson's interval for the number of samples that would give the mean its variance, were they one class.
    effective = len(totals) ** 2 / (1 / totals).sum()
    mean = Estimate.of_share((hits / totals).mean() * effective, effective, n=n)
    return {"": mean} | dict(zip(names, map(Estimate.of_share, hits, totals), strict=True))


def better_order(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
    """The output that stands for each label that occurs, if the answers are consistent but in another order."""
    seen, rows, totals = np.unique(labels, return_inverse=True, return_counts=True)
    width = predicted.max() + 1
    pairs, counts = np.unique(rows * width + predicted, return_counts=True)
    majorities = pairs[counts > totals[pairs // width] / 2]
    outputs = seen.copy()  # a class without a majority stays
    outputs[majorities // width] = majorities % width
    moved = (outputs != seen)[rows]
    if len(seen) < 2 or len(set(outputs)) < len(seen) or moved.sum() < max(FEWEST_MOVED, 3 * (outputs != seen).sum()):
        return None
    return outputs if np.mean(outputs[rows][moved] == predicted[moved]) >= MOSTLY else None


def average_precision_interval(value: float, variance: float, bias: float, positives: int, n: int) -> Estimate:
    """Wilson's, for as many samples as would give this variance, but no more than are positive."""
    effective = np.clip(value * (1 - value) / variance, 1, positives) if variance > 1e-20 else positives
    found = Estimate.of_share(value * effective, effective, n=n)
    return replace(found, low=max(0, found.low - max(bias, 0)))  # a few positive samples flatter a class


def evenness(hits: np.ndarray, totals: np.ndarray, seed: int) -> Estimate:
    """Counted rates scatter, so they look less even than they are, and the interval lies mostly above the value.

    It spans the errors of counting again in two worlds: one of rates like those seen, which has the most scatter, and
    one of equal rates, which has the most bias.
    """
    if not hits.any():
        return Estimate.undefined("no sample is classified correctly", totals.sum())
    rng, shape = np.random.default_rng(abs(seed)), (REPLICATES, len(hits))
    worlds = rng.beta(hits + 0.5, totals - hits + 0.5, shape), np.full(shape, (hits / totals).mean())
    errors = [_entropy(rng.binomial(totals, true) / totals) - _entropy(true) for true in worlds]
    ends = np.nanquantile(errors, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=1)
    value = float(_entropy(hits / totals))
    high = min(value - ends.min(), math.log(len(hits)))
    return Estimate(value, value - max(ends.max(), 0), max(high, value), totals.sum())


def _entropy(rates: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # no hit at all
        return scipy.special.entr(rates / rates.sum(axis=-1, keepdims=True)).sum(axis=-1)
