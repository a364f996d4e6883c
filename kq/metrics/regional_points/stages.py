"""The three fits behind regional points (Li, Wang and Zhang, 2021). None of them sees a label.

Regions are (samples, regions, channels), and `probabilities` the model's own, (samples, classes).
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy

from kq import fitting

DIMENSIONS = 3
TEMPERATURE = 4
SHARPNESS = 5  # of the similarity between two samples' class probabilities
OTHERS = 100
GAIN = 1000 / 512  # for each channel: the authors' 1,000 suits 512 of them
ALIGNMENT = 0.1
WEIGHT_STEPS, WEIGHT_RATE = 20, 0.2
PROJECTION_STEPS, PROJECTION_RATE, QUERIES = 100, 0.2, 8
SHRINKAGE = 1  # of the mean eigenvalue. Full whitening would blow faint channels up into points
SHORTEST = 1e-3


def kappa(length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The von Mises-Fisher concentration of a vector of this length under unit Gaussian noise, and its derivative."""
    length = np.clip(length, SHORTEST, 1 / SHORTEST, dtype=float)
    area, bell = scipy.special.erf(length / math.sqrt(2)), math.sqrt(2 / math.pi) * np.exp(-(length**2) / 2)
    resultant = (1 - 1 / length**2) * area + bell / length
    slope, rest = 2 * (area / length - bell) / length**2, 1 - resultant**2
    return resultant * (3 - resultant**2) / rest, slope * (3 + resultant**4) / rest**2


class Polar:
    """Vectors as directions, and as those directions stretched by kappa."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.length = np.maximum(_length(vectors), SHORTEST)
        self.kappa, self.slope = (x.astype(vectors.dtype) for x in kappa(self.length))
        self.direction = vectors / self.length
        self.stretched = self.kappa * self.direction

    def backward(self, by_stretched: np.ndarray, by_direction: np.ndarray | float = 0.0) -> np.ndarray:
        """A loss's gradient in the vectors, from its gradients in the two forms."""
        turn = (self.kappa * by_stretched + by_direction) / self.length
        return turn + self.direction * _dot(self.direction, self.slope * by_stretched - turn)


@dataclass(frozen=True)
class Mixture:
    """Stage 1: the samples in three dimensions, and a direction and a prior for each class."""

    samples: np.ndarray
    directions: np.ndarray
    priors: np.ndarray

    def posterior(self, vectors: np.ndarray) -> np.ndarray:
        return softmax(np.log(self.priors) + Polar(vectors).stretched @ self.directions.T)

    @classmethod
    def fit(cls, logits: np.ndarray) -> Self:
        targets = np.maximum(softmax(logits.astype(float) / TEMPERATURE), 1e-30)
        centred = logits - logits.mean(axis=1, keepdims=True, dtype=float)
        left, sizes, _ = np.linalg.svd(centred - centred.mean(axis=0), full_matrices=False)
        left = left[:, sizes > 1e-5 * sizes[0]]
        basis = np.column_stack([left * np.sign((left**3).sum(axis=0)) * math.sqrt(len(left)), np.ones(len(left))])
        start = np.eye(basis.shape[1], DIMENSIONS)
        start[-1] = 0

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = sample_loss(basis @ flat.reshape(start.shape), targets)
            return value, (basis.T @ slope).ravel()

        best = scipy.optimize.minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 300}).x
        samples = basis @ best.reshape(start.shape)
        return cls(samples, unit(targets.T @ Polar(samples).stretched), targets.mean(axis=0))


def sample_loss(samples: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The cross-entropy of the mixture whose directions and priors follow from the targets, and its gradient."""
    polar = Polar(samples)
    sums = targets.T @ polar.stretched
    directions = unit(sums)
    guesses = scipy.special.log_softmax(np.log(targets.mean(axis=0)) + polar.stretched @ directions.T, axis=1)
    by_score = (np.exp(guesses) - targets) / len(samples)
    by_direction = by_score.T @ polar.stretched
    by_sum = (by_direction - directions * _dot(directions, by_direction)) / np.maximum(_length(sums), 1e-30)
    return -np.vdot(targets, guesses) / len(samples), polar.backward(by_score @ directions + targets @ by_sum)


def region_weights(regions: np.ndarray, probabilities: np.ndarray, threads: int) -> np.ndarray:
    """Stage 2: how much each region counts in its sample's likeness to the first `OTHERS` others."""
    regions, profiles = unit(regions), unit(probabilities).astype(np.float32)
    anchors = regions[: OTHERS + 1]
    stacked, (count, size, channels) = anchors.reshape(-1, regions.shape[2]), anchors.shape

    def weights_of(i: int) -> np.ndarray:
        others = np.delete(np.arange(count), min(i, count - 1))
        matches = (regions[i] @ stacked.T).reshape(size, count, size).argmax(axis=2)[:, others] + others * size
        products = stacked.take(matches, axis=0)
        products *= regions[i, :, None]
        target = softmax(SHARPNESS * profiles[others] @ profiles[i])
        start = np.zeros(size + channels, np.float32)
        scores = fitting.adam(
            partial(weight_loss_gradient, products, target), start, steps=WEIGHT_STEPS, rate=WEIGHT_RATE
        )
        return softmax(scores[:size])

    return np.array(fitting.side_by_side(weights_of, range(len(regions)), threads), np.float32)


def weight_loss_gradient(products: np.ndarray, target: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`products` of each region with its matches are (regions, others, channels). Softmax turns `scores` to w, v."""
    size, _, channels = products.shape
    flat, w, v = products.reshape(-1, channels), softmax(scores[:size]), softmax(scores[size:])
    likeness = (flat @ v).reshape(size, -1) * (GAIN * channels)
    by_score = softmax(w @ likeness) - target
    by_w, by_v = likeness @ by_score, np.outer(w, by_score).ravel() @ flat * (GAIN * channels)
    return np.concatenate([w * (by_w - w @ by_w), v * (by_v - v @ by_v)])


def projection(
    regions: np.ndarray, weights: np.ndarray, probabilities: np.ndarray, samples: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Stage 3: the matrix that takes a region to three dimensions. `samples` are stage 1's.

    Descent starts from the regression of the samples on their regions, and moves in whitened coordinates.
    """
    count, _, channels = regions.shape
    flat = regions.reshape(-1, channels)
    profiles, aims = unit(probabilities).astype(np.float32), unit(samples).astype(np.float32)
    pulls = (weights[..., None] * aims[:, None]).reshape(-1, DIMENSIONS)
    moments = fitting.Moments.of(flat, pulls)
    sizes, axes = np.linalg.eigh(moments.gram / moments.count)
    whitening = ((axes / np.sqrt(sizes + SHRINKAGE * (sizes.mean() or 1))) @ axes.T).astype(np.float32)
    # With under four classes the samples lie in a plane. The jitter lets the regions leave it.
    start = unit((whitening.T @ moments.cross).ravel()) + 0.1 * unit(rng.standard_normal(channels * DIMENSIONS))
    start = start.reshape(channels, DIMENSIONS).astype(np.float32)
    start /= max(_length(flat @ (whitening @ start)).mean(), SHORTEST)

    ring, taken = np.concatenate([regions, regions[:OTHERS]]), min(count, OTHERS + 1)

    def gradient(matrix: np.ndarray) -> np.ndarray:
        first = rng.integers(count)  # the samples' order is random, so a run of them is a draw that needs no copy
        drawn, rows = (first + np.arange(taken)) % count, ring[first : first + taken]
        # A product for each sample is small enough for BLAS to skip its packing, which takes most of a thin one's time.
        slope = region_loss(rows @ (whitening @ matrix), weights[drawn], profiles[drawn], aims[drawn])[1]
        return ((slope.transpose(0, 2, 1) @ rows).sum(axis=0) @ whitening).T

    matrix = whitening @ fitting.adam(gradient, start, steps=PROJECTION_STEPS, rate=PROJECTION_RATE / channels**0.5)
    # Only the weak alignment term feels a rotation, so descent leaves it adrift. The best one has a closed form.
    return matrix @ scipy.linalg.orthogonal_procrustes(unit(flat @ matrix), pulls)[0]


def region_loss(
    vectors: np.ndarray, weights: np.ndarray, profiles: np.ndarray, aims: np.ndarray
) -> tuple[float, np.ndarray]:
    """The loss of the first `QUERIES` samples against all the others, and its gradient in the regions' vectors."""
    count = len(vectors)
    queries, polar = min(QUERIES, count), Polar(vectors)
    keys, weighted = polar.direction.reshape(-1, DIMENSIONS), weights[:queries, :, None] * polar.stretched[:queries]
    matches = best_matches(polar.direction, queries)
    matched = keys.take(matches, axis=0)
    itself = np.where(np.eye(queries, count, dtype=bool), np.float32(-1e30), np.float32(0))
    guesses = scipy.special.log_softmax((matched @ weighted[..., None]).sum(axis=(1, 3)) + itself, axis=1)
    targets = softmax(SHARPNESS * profiles[:queries] @ profiles.T + itself)
    by_score = (np.exp(guesses) - targets) / queries

    by_stretched = np.zeros_like(vectors)
    by_stretched[:queries] = weights[:queries, :, None] * (by_score[:, None, None] @ matched)[:, :, 0]
    pulls = (by_score[:, None] * weighted[..., axis, None] for axis in range(DIMENSIONS))
    by_key = np.stack([np.bincount(matches.ravel(), pull.ravel(), len(keys)) for pull in pulls], axis=1)
    aligning = ALIGNMENT / count * weights[..., None] * aims[:, None]
    loss = -np.vdot(targets, guesses) / queries - np.vdot(aligning, polar.direction)
    return loss, polar.backward(by_stretched, by_key.reshape(vectors.shape).astype(vectors.dtype) - aligning)


def best_matches(regions: np.ndarray, queries: int) -> np.ndarray:
    """Each sample's likest region to each of the first samples', as (queries, regions, samples) of flat indices.

    This is an argmax, which over many short rows takes four times as long as two maxima down the first axis.
    """
    count, size, _ = regions.shape
    keys = regions.transpose(1, 0, 2).reshape(size * count, -1)
    countdown = np.arange(size, dtype=np.min_scalar_type(size - 1))[::-1, None, None]
    from_last = np.empty((queries, size, count), int)
    for query in range(queries):
        likeness = (keys @ regions[query].T).reshape(size, count, size)
        from_last[query] = ((likeness == likeness.max(axis=0)) * countdown).max(axis=0).T
    return np.arange(1, count + 1) * size - 1 - from_last


def softmax(scores: np.ndarray) -> np.ndarray:
    """Along the last axis. On these short rows scipy's takes five times as long, all of it under Python's lock."""
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(_length(vectors), 1e-30)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", first, second)[..., None]


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(vectors, vectors))
