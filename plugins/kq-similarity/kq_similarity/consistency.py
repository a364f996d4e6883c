"""Knowledge consistency (Liang et al., 2020), with infinitely wide ReLU layers, whose best fit has a closed form."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

import kq
from kq import fitting
from kq_similarity.pairs import CONSTANT, by_layer, require, varies

WAYS = ("linearly", "through up to one ReLU", "through up to two ReLUs")
RIDGES = np.geomspace(1e-9, 1e3, 25)  # in units of the kernel's largest eigenvalue
MOST_SCORED = 4000


@kq.metric(
    quantities={
        f"{name}_{order}": kq.Quantity(f"share of {whose}, {way}", bounds=(-np.inf, 1))
        for name, whose in (
            ("order", "this layer's variance that the other rebuilds"),
            ("reverse", "the other layer's variance that this one rebuilds"),
        )
        for order, way in enumerate(WAYS)
    },
    citation="Liang, Li, Li, Wang and Zhang (2020), Knowledge consistency between neural networks and beyond",
    version=2,
)
def consistency(
    model: kq.Model,
    data: kq.Samples,
    layers: list[str],
    features: kq.Features,
    other_layers: list[str],
    other_features: kq.Features,
    seed: int,
    *,
    train: Annotated[int, kq.Range(at_least=10, at_most=4000)] = 1500,
) -> dict[tuple[str, str], dict[str, Any]]:
    """How much of one layer's features can be rebuilt from another's, on held-out samples."""
    train = min(train, len(data) * 3 // 4)
    order = fitting.shuffled(data.ids, seed)[: train + MOST_SCORED]
    ours = {name: features.pooled(name)[order] for name in layers}
    theirs = {name: other_features.pooled(name)[order] for name in other_layers}
    forth = by_layer(lambda source: shares(source, ours, train), theirs, model)
    back = forth if other_features is features else by_layer(lambda source: shares(source, theirs, train), ours, model)
    return {
        (a, b): dict(zip(consistency.quantities, [*forth[b][a], *back[a][b]], strict=True))
        for a in ours
        for b in theirs
    }


@consistency.check
def has_samples(data: kq.Samples) -> None:
    require("consistency", data, 20)


def shares(source: np.ndarray, targets: dict[str, np.ndarray], train: int) -> dict[str, list[kq.Estimate]]:
    """For each target, the share that is rebuilt at each order. The first `train` samples fit, and the others score."""
    fits = [Ridge(kernel) for kernel in kernels(source, train)] if varies(source[:train]) else []
    results = {name: [kq.Estimate.undefined(CONSTANT, len(source) - train)] * len(WAYS) for name in targets}
    for name, target in targets.items():
        if fits and varies(target):
            y, best = target - target[:train].mean(axis=0, dtype=float), np.inf
            for order, fit in enumerate(fits):
                risk, rebuilt = fit.predict(y[:train])
                if risk < best:  # a deeper fit has to earn its place, on the training samples alone
                    best, results[name][order:] = risk, [explained(y[train:], rebuilt)] * (len(WAYS) - order)
    return results


def kernels(x: np.ndarray, train: int) -> Iterator[np.ndarray]:
    """Every sample against the training samples: linear, and then after each ReLU layer (Cho and Saul, 2009)."""
    x = x - x[:train].mean(axis=0, dtype=float)
    kernel, energy = x @ x[:train].T, (x**2).sum(axis=1)
    yield kernel
    for _ in WAYS[1:]:
        bias = energy[:train].mean() / 4
        energy = energy + bias
        lengths = np.sqrt(np.outer(energy, energy[:train]))
        cosine = np.clip((kernel + bias) / lengths, -1, 1)
        kernel = lengths * (np.sqrt(1 - cosine**2) + (np.pi - np.arccos(cosine)) * cosine) / np.pi
        yield kernel


class Ridge:
    """Kernel regression with an intercept. Generalised cross-validation chooses the ridge for each target."""

    def __init__(self, kernel: np.ndarray) -> None:
        n = kernel.shape[1]
        kernel = kernel - kernel[:n].mean(axis=0)
        kernel -= kernel.mean(axis=1, keepdims=True)
        values, self.vectors = np.linalg.eigh(kernel[:n])
        self.held_out = kernel[n:] @ self.vectors
        self.damped = values + RIDGES[:, None] * values[-1]
        self.unfitted = 1 - values / self.damped

    def predict(self, y: np.ndarray) -> tuple[float, np.ndarray]:
        """For centred training targets: the estimated error, and the held-out samples' predictions."""
        along = self.vectors.T @ y
        freedom = self.unfitted.sum(axis=1) - 1
        risks = self.unfitted**2 @ (along**2).sum(axis=1) / np.where(freedom > 1, freedom, np.nan) ** 2
        best = np.nanargmin(risks)
        return risks[best], self.held_out @ (along / self.damped[best, :, None])


def explained(y: np.ndarray, rebuilt: np.ndarray) -> kq.Estimate:
    missed, total = ((y - rebuilt) ** 2).sum(axis=1), (y**2).sum(axis=1)
    left_out = 1 - (missed.sum() - missed) / (total.sum() - total)
    return kq.Estimate.from_jackknife(1 - missed.sum() / total.sum(), left_out)
