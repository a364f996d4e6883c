"""CLEVER (Weng et al., 2018): the margin over an extreme-value estimate of its Lipschitz constant in a ball."""

from typing import Annotated, Any, Literal

import numpy as np

import kq

DUAL = {1: np.inf, 2: 2, np.inf: 1}
CANDIDATES = 16  # the classes with the highest scores, among which the rivals are sought
CHUNK_VALUES = 2**22
# The fit's grid. Without a limit on the shape, a few dozen maxima would often put the end of the range at infinity.
SHAPES, OVERSHOOTS = np.geomspace(1, 10, 24)[:, None, None], np.geomspace(1e-3, 10, 200)[:, None]


@kq.metric(
    quantities={
        "distance": kq.Quantity("estimated distance to the nearest other class", "input units", None, (0, np.inf)),
        "lipschitz": kq.Quantity("largest slope of the margin to that class", "per input unit", None, (0, np.inf)),
    },
    arrays={"rival": "the nearest other class"},
    needs=["classifier", "gradients"],
    citation="Weng et al. (2018), Evaluating the robustness of neural networks: an extreme value theory approach",
)
def clever(
    model: kq.Model,
    batch: kq.Batch,
    *,
    norm: Literal[1, 2, "inf"] = 2,
    radius: kq.Positive = 5.0,
    rivals: kq.Count = 2,
    maxima: Annotated[int, kq.Range(at_least=8)] = 16,
    draws: kq.Count = 8,
) -> dict[str, Any]:
    """How large a change of the input it takes to change the predicted class."""
    samples = batch.data.batches(1, seed=batch.seed, indices=batch.indices)
    found = model.device.map(lambda x: nearest(model, x, float(norm), radius, rivals, maxima, draws), samples)
    margin, lipschitz, error, rival = np.transpose(found)
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = margin / lipschitz
        inside = ~(distance > radius)
        reason = np.select([np.isnan(distance), ~inside], ["the margin has no slope", "held at the radius"], "")
        own = np.where(inside, distance * error / lipschitz, 0)
    return {
        "distance": kq.PerSample(np.minimum(distance, radius), own, inside, reason),
        "lipschitz": kq.PerSample(lipschitz, error),
        "rival": rival.astype(int),
    }


def nearest(
    model: kq.Model, sample: kq.Batch, norm: float, radius: float, rivals: int, maxima: int, draws: int
) -> tuple[float, float, float, int]:
    """The margin, its Lipschitz constant, that constant's error, and the class, for one sample's nearest rival."""
    centre = model.activations(sample.inputs, model.entry)[model.entry]
    real = model.real_positions(sample.inputs, model.entry)
    real = np.broadcast_to(True if real is None else real, centre.shape)[0]
    size = int(real.sum())
    scores = model.scores(sample.inputs)[0].astype(float)
    top, others = np.split(np.argsort(-scores)[: 1 + max(CANDIDATES, rivals)], [1])

    def slopes(points: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Of the margin to each class. `classes` broadcasts to the result's shape, (passes, points)."""
        marks = np.equal.outer(np.broadcast_to(classes, (len(classes), len(points))), np.arange(len(scores)))
        cotangents = (np.arange(len(scores)) == top) - marks.astype(np.float32)
        gradients = model.backward_each(sample.inputs, cotangents, start={model.entry: points})
        return np.linalg.norm(gradients.reshape(*marks.shape[:2], -1), DUAL[norm], axis=2)

    def drawn(number: int) -> np.ndarray:
        point = centre[0].copy()
        point[real] += radius * in_ball(sample.rng(0, number), size, norm)
        return point

    [here] = slopes(np.repeat(centre, len(others), axis=0), others[None])
    margins = scores[top] - scores[others]
    with np.errstate(divide="ignore", invalid="ignore"):
        closest = np.argsort(margins / here)[:rivals]

    numbers, step = np.arange(maxima * draws), max(1, CHUNK_VALUES // centre.size)
    found = [
        slopes(np.stack([*map(drawn, part)]), others[closest, None]) for part in np.split(numbers, numbers[step::step])
    ]
    largest = np.hstack(found).reshape(-1, maxima, draws).max(axis=2).astype(float)
    estimates = [
        (margins[k], np.maximum(end, here[k]), error, others[k])
        for k, (end, error) in zip(closest, map(weibull_end, largest), strict=True)
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        return min(estimates, key=lambda estimate: estimate[0] / estimate[1])


def in_ball(rng: np.random.Generator, size: int, norm: float) -> np.ndarray:
    """A uniform draw from the unit ball."""
    if norm == np.inf:
        return 2 * rng.random(size, np.float32) - 1
    direction = rng.standard_normal(size, np.float32) if norm == 2 else rng.laplace(size=size)
    return direction * (rng.random() ** (1 / size) / np.linalg.norm(direction, norm))


def weibull_end(maxima: np.ndarray) -> tuple[float, float]:
    """The upper end of the likeliest reverse Weibull distribution, and its standard error."""
    span = np.ptp(maxima)
    if not span > 1e-5 * maxima.max():
        return maxima.max(), 0.0
    gaps = OVERSHOOTS + (maxima.max() - maxima) / span
    # The log-likelihood of each draw, with the scale at its optimum for each shape and end.
    likelihood = np.log(SHAPES / (gaps**SHAPES).mean(axis=2, keepdims=True)) + (SHAPES - 1) * np.log(gaps)
    profile, ends = likelihood.sum(axis=2).max(axis=0), maxima.max() + span * OVERSHOOTS[:, 0]
    return ends[profile.argmax()], np.ptp(ends[profile > profile.max() - 2]) / 4
