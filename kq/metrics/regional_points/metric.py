"""Knowledge points as discriminative regions (Li, Wang and Zhang, 2021)."""

import functools
import math
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import numpy as np

import kq
from kq import fitting
from kq.metrics.regional_points.picture import embedding_picture
from kq.metrics.regional_points.stages import DIMENSIONS, Mixture, projection, region_weights, softmax

FOLDS = 4
FEWEST_SAMPLES = 5 * FOLDS
MOST_FITTED = 600  # samples. The rest are only scored, so neither time nor memory of the fits grows with the data
MOST_REGIONS = 256
ODDS = 6  # against the largest prior. For ten equal classes this gives the authors' tau of 0.4


@kq.metric(
    quantities={
        "count": kq.Quantity("regions of a sample that point clearly to one class", "points", bounds=(0, math.inf)),
        "reliable_ratio": kq.Quantity("share of the points whose class is the true one", "", "higher", (0, 1)),
    },
    arrays={
        "points": kq.Array("the regions that point clearly to one class", map=True),
        "predicted": "the class that each region points to, as an index into the model's output",
        "embedding": "each region in three dimensions",
        "weights": "how much each region counts in the fit; NaN for a sample that had no part in it",
        "extent": "where the regions begin and end on each axis, as shares of the input",
        "tau": "the probability that a point must reach",
    },
    needs=["classifier", "labels", "spatial layers", "features"],
    citation="Li, Wang and Zhang (2021), Visualizing the emergence of intermediate visual patterns in DNNs",
    version=3,
)
def regional_points(
    model: kq.Model,
    data: kq.Samples,
    features: kq.Features,
    layers: list[str],
    seed: int,
    *,
    tau: Annotated[float, kq.Range(above=0, below=1)] | None = None,
    grid: kq.Count = 7,
) -> dict[str, dict[str, Any]]:
    """How many regions of each layer tell the classes apart, and how many of them are right."""
    labels, order = data.model_labels(), fitting.shuffled(data.ids, seed)
    classes, rank, fitted = np.unique(labels), np.argsort(order), order[:MOST_FITTED]
    features.require_finite(model.logits, *layers)
    stored = features.pooled(model.logits).reshape(-1, *filter(None, model.layer(model.logits).shape))
    logits = model.scores(data.batch([0]).inputs, start={model.logits: stored[order]})[:, classes]
    mixture, probabilities = Mixture.fit(logits), softmax(logits[:MOST_FITTED])
    tau = _threshold(tau, mixture.priors.max())

    regions, threads = Regions(model, data, layers, grid), model.device.threads
    weights = region_weights(regions.read(features, layers[-1], fitted), probabilities, threads)
    all_weights = np.pad(weights, [(0, len(data) - len(fitted)), (0, 0)], constant_values=np.nan)[rank]
    names = dict(zip(labels.tolist(), map(data.label_name, range(len(data))), strict=True))
    results = {}
    for layer in layers:
        vectors = _embed(regions, features, layer, order, weights, probabilities, mixture, seed, threads)[rank]
        vectors /= max(np.linalg.norm(vectors, axis=2).mean(), 1e-30)
        best = [(p.argmax(axis=1), p.max(axis=1)) for p in map(mixture.posterior, vectors)]
        predicted, points = classes[np.array([x for x, _ in best])], np.array([x for _, x in best]) >= tau
        reliable = points & (predicted == labels[:, None])
        results[layer] = {
            "count": points.sum(axis=1),
            "reliable_ratio": kq.Estimate.ratio_of_sums(
                reliable.sum(axis=1), points.sum(axis=1), f"no region reaches {tau:.2g}"
            ),
            "points": regions.as_map(features, layer, points),
            "predicted": predicted.reshape(-1, *regions.grid),
            "embedding": vectors.reshape(-1, *regions.grid, DIMENSIONS),
            "weights": all_weights.reshape(-1, *regions.grid),
            "extent": regions.extent,
            "tau": tau,
            "regions in three dimensions": functools.partial(
                embedding_picture,
                mixture,
                vectors[order],
                points[order],
                np.searchsorted(classes, labels[order]),
                [*map(names.get, classes)],
            ),
        }
    return results


@regional_points.check
def can_classify(model: kq.Model, data: kq.Samples, layers: list[str], tau: float | None, grid: int) -> None:
    counts = np.unique(data.model_labels(), return_counts=True)[1]
    if len(data) < FEWEST_SAMPLES:
        raise kq.Error(
            f"regional_points compares samples with one another, so it needs at least {FEWEST_SAMPLES}, not "
            f"{len(data)}. Give more samples; hundreds are better."
        )
    if len(counts) < 2:
        raise kq.Error("regional_points tells classes apart, and the labels hold only one. Add samples of another.")
    _threshold(tau, counts.max() / len(data))
    Regions(model, data, layers, grid)


def _threshold(tau: float | None, prior: float) -> float:
    if tau is None:
        return float(ODDS * prior / (ODDS * prior + 1 - prior))
    if tau <= prior:
        raise kq.Error(
            f"regional_points.tau is {tau:g}, and the largest class has a prior of {prior:.2g}, so even a blank region "
            "would be a point. Raise tau, or leave it out."
        )
    return tau


class Regions:
    """The one grid that all the layers are pooled to. A sequence is cut into stretches, without its padding."""

    def __init__(self, model: kq.Model, data: kq.Samples, layers: list[str], most: int) -> None:
        batch, main = data.longest(), model.signature.inputs[0]
        self._is_ragged = len(set(data.shapes)) > 1 or model.real_positions(batch.inputs, main.name) is not None
        self._places: dict[str, kq.Positions] = {}
        for name in layers:
            if (place := model.positions(batch.inputs, name)) is None:
                raise kq.Error(f"The positions of {name!r} are no regions of the input. Leave that layer out.")
            self._places[name] = place
        starts, ends = np.transpose([place.extent for place in self._places.values()])
        self.extent = np.column_stack([starts.max(axis=1), ends.min(axis=1)]).clip(0, 1)  # what all the layers see
        if (np.diff(self.extent) <= 0).any():
            raise kq.Error("The layers look at different parts of the input. Measure them one at a time.")
        self.grid = np.min([place.grid for place in self._places.values()], axis=0).clip(max=most).tolist()
        if math.prod(self.grid) > MOST_REGIONS:
            raise kq.Error(f"{math.prod(self.grid)} regions pass the limit of {MOST_REGIONS}. Choose a coarser grid.")

    def chunks(self, features: kq.Features, layer: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        """(samples, regions, channels), piece by piece."""
        place = self._places[layer]
        part = (self.extent - place.extent[:, :1]) / np.diff(place.extent)
        for _, values in features[layer].chunks(indices):
            lined_up = place.arrange(values)
            if self._is_ragged:
                cells = np.stack([fitting.pooled(own[:, _span(own)], self.grid) for own in lined_up])
            else:
                cells = fitting.pooled(lined_up, self.grid, part)
            yield np.ascontiguousarray(cells.reshape(*cells.shape[:2], -1).transpose(0, 2, 1))

    def read(self, features: kq.Features, layer: str, indices: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.chunks(features, layer, indices)))

    def as_map(self, features: kq.Features, layer: str, values: np.ndarray) -> np.ndarray:
        """One value a region, but for sequences of unequal length one a position, with NaN at padding."""
        if not self._is_ragged:
            return values.reshape(-1, *self.grid)
        maps = np.full((len(values), self._places[layer].grid[0]), np.nan, np.float32)
        for indices, chunk in features[layer].chunks():
            for i, span in zip(indices, map(_span, self._places[layer].arrange(chunk)), strict=True):
                length = span.stop - span.start
                maps[i, span] = values[i, (2 * np.arange(length) + 1) * self.grid[0] // (2 * length)]
        return maps


def _span(sequence: np.ndarray) -> slice:
    """Features are zero at padding."""
    used = np.asarray(sequence.any(axis=0))
    return slice(used.argmax(), len(used) - used[::-1].argmax())


def _embed(
    regions: Regions,
    features: kq.Features,
    layer: str,
    order: np.ndarray,
    weights: np.ndarray,
    probabilities: np.ndarray,
    mixture: Mixture,
    seed: int,
    threads: int,
) -> np.ndarray:
    """The regions of the samples in `order`, each by a projection that was fitted to the other folds."""
    fitted, folds = regions.read(features, layer, order[:MOST_FITTED]), np.arange(len(order)) % FOLDS

    def without(fold: int) -> np.ndarray:
        rest, rng = np.flatnonzero(folds[:MOST_FITTED] != fold), np.random.default_rng([abs(seed), fold])
        return projection(fitted[rest], weights[rest], probabilities[rest], mixture.samples[rest], rng)

    matrices = fitting.side_by_side(without, range(FOLDS), threads)
    later = regions.chunks(features, layer, order[MOST_FITTED:]) if len(order) > MOST_FITTED else ()
    samples = (own for chunk in chain([fitted], later) for own in chunk)
    return np.stack([own @ matrices[fold] for own, fold in zip(samples, folds, strict=True)])
