"""Decoders that give the input back from a layer. Arrays are (samples, channels, *positions)."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Self

import numpy as np

import kq
from kq import fitting
from kq.metrics.ru.patches import HIDDEN, Design, Tiling, place_over

FOLDS = 5
MOST_ROWS = 2**16  # about 50 for each weight. Beyond this, a random share of each sample's cells is used
CHUNK_VALUES, CHUNK_ROWS, EXAMPLE_VALUES = 2**24, 2**13, 2**23


@dataclass(frozen=True)
class Site:
    """What is reconstructed: the input, the embeddings of token ids, or the layer at which noise enters."""

    name: str
    scale: np.ndarray  # one number, or one for each column or channel, channels first

    def read(self, model: kq.Model, batch: kq.Batch) -> tuple[np.ndarray, np.ndarray]:
        """The values, and which of their positions are no padding: (samples, 1, *positions)."""
        is_input = self.name == model.signature.inputs[0].name
        values = batch.main if is_input else model.activations(batch.inputs, self.name)[self.name]
        real, layer = model.real_positions(batch.inputs, self.name), model.layer(self.name)
        real = np.broadcast_to(True if real is None else real, values.shape)
        return layer.channels_first(values).astype(np.float32, copy=False), layer.channels_first(real)[:, :1]

    @property
    def inverse_scale(self) -> np.ndarray:
        return np.divide(1, self.scale, out=np.zeros_like(self.scale), where=self.scale > 0).astype(np.float32)


def own_layout(layer: kq.Layer, values: np.ndarray) -> np.ndarray:
    """The inverse of `layer.channels_first`."""
    return np.moveaxis(values, 1, layer.axes.index("channel")) if "channel" in layer.axes else values[:, 0]


class Means:
    """The mean input of all folds but one, which is the guess that a decoder has to beat."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._totals, self._counts = np.zeros((FOLDS, *shape)), np.zeros((FOLDS, 1, *shape[1:]))

    def add(self, fold: int, values: np.ndarray, real: np.ndarray | np.bool_) -> None:
        size = self._totals.shape[2:]
        self._totals[fold] += fitting.window(values.sum(axis=0, dtype=float, where=real), size)
        self._counts[fold] += fitting.window(real.sum(axis=0), size) if real.ndim else len(values)

    def held_out(self) -> np.ndarray:
        """For each fold, the other folds' mean. A position that none of them reaches gets the mean of all positions."""
        totals, counts = (x.sum(axis=0) - x for x in (self._totals, self._counts))
        axes = tuple(range(2, totals.ndim))
        overall = totals.sum(axes, keepdims=True) / np.maximum(counts.sum(axes, keepdims=True), 1)
        return np.where(counts > 0, totals / np.maximum(counts, 1), overall).astype(np.float32)


@dataclass(frozen=True)
class Ridge:
    """One set of weights for each fold, fitted in closed form to the other folds."""

    design: Design
    weights: list[np.ndarray]
    origin: np.ndarray  # the targets are (input - origin) / scale
    scale: np.ndarray

    def __call__(self, features: np.ndarray, folds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        rows = self.design.rows(features, shape[2:]).reshape(len(features), -1, len(self.weights[0]))
        patches = np.empty((*rows.shape[:2], self.weights[0].shape[1]), np.float32)
        for fold in np.unique(folds):
            own = rows[folds == fold] if len(features) > 1 else rows
            patches[folds == fold] = (own.reshape(-1, own.shape[2]) @ self.weights[fold]).reshape(*own.shape[:2], -1)
        return self.design.tiling.join(patches, shape) * self.scale + self.origin

    @classmethod
    def fit(
        cls, model: kq.Model, data: kq.Samples, features: kq.Features, layer: str, site: Site, linear: bool, seed: int
    ) -> tuple[Self, Means]:
        largest = site.read(model, longest := data.longest())[0]
        is_ragged = len(set(data.shapes)) > 1 or model.real_positions(longest.inputs, site.name) is not None
        kept = None if is_ragged else features[site.name]  # or each layer's fit would decode all the pictures again
        order, stored = fitting.shuffled(data.ids, seed), features[layer]
        features.require_finite(layer)
        place = place_over(model, longest, layer, site.name)
        tiling = Tiling.of(stored[order[:1]], largest, place, len(data), is_ragged)
        design = Design.of(tiling, _examples(features, layer, order, tiling), 0 if linear else HIDDEN, seed)

        # Any origin near the inputs will do, since the constant's weight is free. It only spares float32's digits.
        first, real = site.read(model, data.batch([order[0]]))
        apart = [axis for axis, size in enumerate(site.scale.shape, 1) if size > 1] or [1]
        origin = first.mean(axis=tuple(set(range(first.ndim)) - set(apart)), keepdims=True, where=real)
        cells = math.prod(tiling.cells(tiling.size))
        share = min(1, MOST_ROWS / (len(data) * cells)) if tiling.is_local else 1
        per_sample = max(math.prod(stored.shape[1:]), largest.size)
        size = max(1, min(CHUNK_VALUES // per_sample, int(CHUNK_ROWS / (cells * share))))
        means, rng = Means(largest.shape[1:]), np.random.default_rng(abs(seed))

        def drawn(group: list[int]) -> np.ndarray:
            used = np.arange(len(group) * cells)
            if is_ragged:
                used = np.flatnonzero(tiling.cut(site.read(model, data.batch(group))[1].astype(np.float32)).any(axis=1))
            return np.sort(rng.choice(used, math.ceil(share * len(used)), replace=False))

        pieces = [[(group, drawn(group)) for group in data.groups(size, order[fold::FOLDS])] for fold in range(FOLDS)]

        def of_piece(fold: int, group: list[int], chosen: np.ndarray) -> fitting.Moments:
            inputs, real = site.read(model, data.batch(group)) if kept is None else (kept[group], np.True_)
            means.add(fold, inputs, real)
            inputs = inputs - origin
            inputs *= site.inverse_scale * real
            targets = tiling.cut(inputs)[chosen]
            return fitting.Moments.of(design.rows(stored[group], inputs.shape[2:], chosen), targets)

        def of_fold(fold: int) -> fitting.Moments:
            return functools.reduce(operator.add, (of_piece(fold, *piece) for piece in pieces[fold]))

        moments = fitting.side_by_side(of_fold, range(FOLDS), model.device.threads)
        return cls(design, fitting.cross_fit(moments, design.blocks), origin, site.scale.astype(np.float32)), means


def _examples(features: kq.Features, layer: str, order: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Some of the layer's feature vectors, from as many samples as fit: (rows, channels)."""
    stored = features[layer]
    count = max(64, EXAMPLE_VALUES // math.prod(stored.shape[1:]))
    rows, rng = [], np.random.default_rng(0)
    for _, values in stored.chunks(order[:count]):
        arranged = tiling.arrange(values, tiling.size)
        vectors = arranged.reshape(-1, arranged.shape[-1])
        if tiling.is_local:
            used = np.flatnonzero(vectors.any(axis=1))  # borders and padding are zero
            vectors = vectors[rng.permutation(used)[:CHUNK_ROWS]] if len(used) else vectors[:1]
        rows.append(vectors)
    return np.concatenate(rows)


@dataclass(frozen=True)
class Given:
    """The user's own decoder: a model from the layer to the input, each in the measured model's layout."""

    decoder: kq.Model
    layer: kq.Layer
    site: kq.Layer

    def __call__(self, features: np.ndarray, folds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        wanted = own_layout(self.site, np.broadcast_to(0, shape)).shape
        try:
            decoded = self.decoder.predict(own_layout(self.layer, features))
        except kq.Error as error:
            remedy = "Choose the layer that it was trained for, or give a dict of decoders by layer."
            raise kq.Error(f"The decoder does not take {self.layer.name!r}. {error} {remedy}") from None
        if decoded.shape != wanted:
            raise kq.Error(f"The decoder must give the input's shape {wanted[1:]}, not {decoded.shape[1:]}.")
        return self.site.channels_first(decoded)


def mean_inputs(model: kq.Model, data: kq.Samples, site: Site, seed: int) -> Means:
    order, longest = fitting.shuffled(data.ids, seed), data.longest()
    means = Means(site.read(model, longest)[0].shape[1:])
    for fold in range(FOLDS):
        for batch in data.batches(model.batch_size(longest.inputs), indices=order[fold::FOLDS]):
            means.add(fold, *site.read(model, batch))
    return means
