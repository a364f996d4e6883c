"""Canonical correlations of two layers' leading principal components (Raghu et al., 2017)."""

from typing import Any

import numpy as np

import kq
from kq import fitting
from kq_similarity.pairs import CONSTANT, by_layer, require, varies

SAMPLES_PER_COMPONENT = 5  # with as many components as samples, any two layers would correlate perfectly
SHUFFLES = 16


@kq.metric(
    quantities={
        "correlation": kq.Quantity("mean canonical correlation", bounds=(0, 1)),
        "null": kq.Quantity(
            "the same with the samples mismatched: what chance alone gives", bounds=(0, 1), baseline=True
        ),
    },
    arrays={"correlations": "each canonical correlation, the largest first"},
    citation="Raghu, Gilmer, Yosinski and Sohl-Dickstein (2017), SVCCA",
    version=2,
)
def cca(
    model: kq.Model,
    data: kq.Samples,
    layers: list[str],
    features: kq.Features,
    other_layers: list[str],
    other_features: kq.Features,
    seed: int,
    *,
    components: kq.Count = 20,
) -> dict[tuple[str, str], dict[str, Any]]:
    """Whether two layers' channels span the same directions."""
    most, order = min(components, len(data) // SAMPLES_PER_COMPONENT), fitting.shuffled(data.ids, seed)

    def bases(own: kq.Features, names: list[str]) -> dict[str, np.ndarray]:
        return by_layer(lambda x: basis(x[order], most), {name: own.pooled(name) for name in names}, model)

    ours = bases(features, layers)
    theirs = ours if other_features is features else bases(other_features, other_layers)
    found = by_layer(lambda x: {b: correlate(x, y) for b, y in theirs.items()}, ours, model)
    return {(a, b): found[a][b] for a in ours for b in theirs}


@cca.check
def has_samples(data: kq.Samples) -> None:
    require("cca", data, 2 * SAMPLES_PER_COMPONENT)


def basis(x: np.ndarray, most: int) -> np.ndarray:
    """The leading principal components, orthonormal. Those that are only float32's rounding are left out."""
    if not varies(x):
        return x[:, :0]
    centred, is_tall = x - x.mean(axis=0, dtype=float), len(x) > x.shape[1]
    powers, axes = np.linalg.eigh(centred.T @ centred if is_tall else centred @ centred.T)
    kept = np.flatnonzero(powers > 1e-12 * np.square(x, dtype=float).sum())[::-1][:most]
    return np.linalg.qr(centred @ axes[:, kept]).Q if is_tall else axes[:, kept]


def correlate(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    n = len(x)
    if not x.size or not y.size:
        return dict.fromkeys(("correlation", "null"), kq.Estimate.undefined(CONSTANT, n))
    left, rho, right = np.linalg.svd(x.T @ y, full_matrices=False)
    u, v = x @ left, y @ right.T
    influence = n * (u * v - rho * (u**2 + v**2) / 2)
    rng = np.random.default_rng(0)
    chance = np.array([np.linalg.svdvals(x.T @ rng.permutation(y)).mean() for _ in range(SHUFFLES)])
    # Chance adds to the squared correlation, as it does to a regression's R squared.
    beyond_chance = np.sqrt(max(0, 1 - (1 - rho.mean() ** 2) / max(1 - chance.mean() ** 2, 1e-12)))
    terms = kq.PerSample((rho + influence).mean(axis=1), bias=min(beyond_chance - rho.mean(), 0))
    return {
        "correlation": terms.mean(may_be_counts=False),
        # The range of one shuffle, and not of their mean: a correlation inside it may be chance.
        "null": kq.Estimate.with_error(chance.mean(), chance.std(ddof=1), n, SHUFFLES - 1),
        "correlations": rho,
    }
