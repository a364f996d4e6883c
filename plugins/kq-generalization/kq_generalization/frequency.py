"""The frequency principle (Xu, 2018), by the filtering method of Xu et al. (2020)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

import kq
from kq_generalization.pairs import products

MOST_SAMPLES = 10_000
HALVINGS = 10  # of the range of ln(delta), which leaves it within a few per cent
NEGLIGIBLE = 1e-10  # a part with this share of the targets' energy is float32's rounding
FAR = 40  # exp(-FAR) counts as nothing. Much smaller numbers are slow to multiply


@kq.metric(
    quantities={
        "low_error": kq.Quantity("relative error in the targets' smooth part", "", "lower", (0, math.inf)),
        "high_error": kq.Quantity("relative error in the rest, which changes quickly", "", "lower", (0, math.inf)),
    },
    arrays={"delta": "the variance of the Gaussian filter", "low": "the smooth part of each sample's targets"},
    needs=["score"],
    citation="Xu, Zhang, Luo, Xiao and Ma (2020), Frequency principle: Fourier analysis sheds light on deep networks",
)
def frequency(model: kq.Model, data: kq.Samples, *, delta: kq.Positive | None = None) -> dict[str, Any]:
    """Whether the model has learned the smooth part of its targets, and the rest."""
    distances, targets, responses = gathered(model, data)
    delta = delta or balanced(distances, targets)
    misses = responses - targets
    low, low_misses = np.hsplit(filtered(distances, np.hstack([targets, misses]), delta), 2)
    least = NEGLIGIBLE * np.square(targets, dtype=float).sum()
    return {
        "low_error": relative(low_misses, low, least),
        "high_error": relative(misses - low_misses, targets - low, least),
        "delta": delta,
        "low": low,
    }


@frequency.check
def has_targets(model: kq.Model, data: kq.Samples) -> None:
    if not 3 <= len(data) <= MOST_SAMPLES:
        raise kq.Error(f"frequency compares every pair of samples, and takes 3 to {MOST_SAMPLES:,}, not {len(data):,}.")
    model.task.truth(data.batch([0]))


def gathered(model: kq.Model, data: kq.Samples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The squared distances between the inputs, the targets, and what the model says in their place."""
    entry, first = model.layer(model.entry), data.batch([int(np.argmin(data.ids))])
    is_ragged = model.signature.inputs[0].is_token_ids or len(set(data.shapes)) > 1

    def points(batch: kq.Batch) -> np.ndarray:
        x = batch.main if batch.main.dtype == np.float32 else model.activations(batch.inputs, entry.name)[entry.name]
        if is_ragged:
            real = model.real_positions(batch.inputs, entry.name)
            over = tuple(axis for axis, role in enumerate(entry.axes) if axis and role != "channel")
            x = x.mean(over, where=True if real is None else real)
        return x.reshape(len(x), -1)

    # Products of points that lie far from their origin would lose precision.
    origin, width = np.nan_to_num(points(first)), model.task.truth(first).size
    stored, (targets, responses) = kq.Stored((len(data), origin.size)), np.empty((2, len(data), width), np.float32)

    def store(indices: list[int]) -> None:
        offsets = points(batch := data.batch(indices)) - origin
        offsets[np.isnan(offsets)] = 0
        stored.write(indices, offsets)
        targets[indices], responses[indices] = model.task.truth(batch), model.task.response(model.answer(batch.inputs))

    model.device.map(store, data.groups(model.batch_size(first.inputs)))
    distances = np.empty((len(data), len(data)), np.float32)
    for rows, columns, block in products(stored):
        distances[rows, columns] = block
    squares = distances.diagonal().copy()
    distances *= -2
    distances += squares
    distances += squares[:, None]
    return np.maximum(distances, 0, out=distances), targets, responses


def filtered(distances: np.ndarray, values: np.ndarray, delta: float) -> np.ndarray:
    """Each sample's mean of all the values, weighted by a Gaussian of the distance."""
    low = np.empty_like(values)
    for start in range(0, len(values), 64):
        weights = np.exp(np.maximum(distances[start : start + 64] * np.float32(-0.5 / delta), -FAR))
        low[start : start + 64] = weights @ values / weights.sum(axis=1, keepdims=True)
    return low


def balanced(distances: np.ndarray, targets: np.ndarray) -> float:
    """The filter that leaves the targets' two parts with equal variance. The model has no say in it."""
    centred, widest = targets - targets.mean(axis=0), math.log(distances.max() or 1)
    ends = [widest - 16, widest]
    for _ in range(HALVINGS):
        low = filtered(distances, centred, math.exp(middle := sum(ends) / 2))
        ends[int(np.linalg.norm(low) < np.linalg.norm(centred - low))] = middle
    return math.exp(sum(ends) / 2)


def relative(misses: np.ndarray, part: np.ndarray, least: float) -> kq.Estimate:
    above, below = (np.square(x, dtype=float).sum(axis=1) for x in (misses, part))
    found = kq.Estimate.ratio_of_sums(above, below * (below.sum() > least), "the targets have no such part")
    value, low, high = np.sqrt(np.maximum([found.value, found.low, found.high], 0)).tolist()
    return replace(found, value=value, low=low, high=high)
