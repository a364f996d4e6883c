"""Makes inputs by gradient steps: to excite a channel, or to give a layer the values that a sample gives it."""

from typing import Any

import numpy as np
import scipy

import kq
from kq import fitting
from kq_attribution.parts import as_entry, channels_first, parts_of, usual_values

SEEN = 64  # samples that show the inputs' mean and size
MATCHED = 2
LONGEST_WAVE = 1 / 4  # of a side. Longer ones are favoured no further
RATE, SMOOTH_RATE = 0.3, 0.04  # Adam's. Smoothing adds up the steps of neighbours


class Synthesis:
    """Inputs are the mean input plus an offset, with their channels first. Any other inputs are a real sample's."""

    def __init__(
        self, model: kq.Model, data: kq.Samples, order: np.ndarray, steps: int, seed: int, smooth: bool
    ) -> None:
        self.model, self.steps, self.seed = model, steps, abs(seed)
        self.gains = None
        alike = data.groups(SEEN, order)[0]
        self.matched, self.batch = alike[:MATCHED], data.batch(alike[:MATCHED])
        if not self._lacking():
            parts = parts_of(model, data.batch(alike), 1)
            self.mean, self.deviation = usual_values(model, [parts])
            self.shape = parts.values.shape[1:]
            self.radius = np.sqrt(np.nansum((parts.values - self.mean) ** 2) / len(alike))
            if smooth and model.signature.inputs[0].is_image:
                self.gains = _like_pictures((parts.values - self.mean) / self.deviation)

    def lacking(self, layer: str) -> str:
        """Why no input can be made, if none can."""
        has_gradient = self._lacking() or self.model.gradient_method(layer) != "forward passes only"
        return self._lacking() if has_gradient else "no gradient of the layer reaches the input"

    def exciting(self, layer: str, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Among the inputs as far from the mean as the samples are: directions, inputs, and each channel's mean."""
        parts = np.array_split(channels, min(len(channels), self.model.device.tasks))
        found = self.model.device.map(lambda part: self._climbed(layer, part), parts)
        offsets, reached = map(np.concatenate, zip(*found, strict=True))
        return as_entry(self.model, offsets), self.mean + offsets * self.radius, reached

    def matching(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        """The inputs, and their errors at the layer as a share of the mean input's."""
        wanted = self.model.activations(self.batch.inputs, layer)[layer]
        blank = np.zeros((len(wanted), *self.shape), np.float32)
        sizes = _length(self._values(layer, blank) - wanted)

        def slope(x: np.ndarray) -> np.ndarray:
            offsets = self._smoothed(x) * self.deviation
            misses = (self._values(layer, offsets) - wanted) / np.where(sizes > 0, sizes, 1)
            return self._smoothed(self._gradient(layer, offsets, misses) * self.deviation)

        start = np.random.default_rng(self.seed).standard_normal(blank.shape, np.float32) / 10
        rate = RATE if self.gains is None else SMOOTH_RATE
        offsets = self._smoothed(fitting.adam(slope, start, steps=self.steps, rate=rate)) * self.deviation
        errors = _length(self._values(layer, offsets) - wanted) / np.where(sizes > 0, sizes, np.nan)
        return self.mean + offsets, errors.ravel()

    def _climbed(self, layer: str, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The directions, and the means that they reach."""
        rows, own = np.arange(len(channels)), self.model.layer(layer)
        rngs = [np.random.default_rng([self.seed, channel]) for channel in channels]
        offsets = _unit(self._smoothed(np.stack([rng.standard_normal(self.shape, np.float32) for rng in rngs])))
        cotangent = np.zeros_like(self._values(layer, offsets))
        own.channels_first(cotangent)[rows, channels] = 1
        for left in np.linspace(1, 0, self.steps, endpoint=False).tolist():
            way = self._gradient(layer, offsets * self.radius, cotangent)
            for row in rows[~way.reshape(len(way), -1).any(axis=1)]:  # as behind a ReLU that is off: try elsewhere
                way[row] = rngs[row].standard_normal(self.shape, np.float32)
            offsets = _unit(offsets + left * _unit(self._smoothed(way)))
        reached = own.channels_first(self._values(layer, offsets * self.radius))[rows, channels]
        return offsets, reached.reshape(len(rows), -1).mean(axis=1)

    def _lacking(self) -> str:
        main = self.model.signature.inputs[0]
        return main.doubt or ("whole numbers, such as tokens, cannot be made" if main.dtype.kind != "f" else "")

    def _inputs(self, offsets: np.ndarray) -> Any:
        x, given = as_entry(self.model, self.mean + offsets), self.batch.inputs
        if not isinstance(given, dict):
            return x
        others = {name: np.resize(own, (len(x), *own.shape[1:])) for name, own in given.items()}
        return others | {self.model.signature.inputs[0].name: x}

    def _values(self, layer: str, offsets: np.ndarray) -> np.ndarray:
        return self.model.activations(self._inputs(offsets), layer)[layer]

    def _gradient(self, layer: str, offsets: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        return channels_first(self.model, self.model.gradient(self._inputs(offsets), cotangent, of=layer))

    def _smoothed(self, x: np.ndarray) -> np.ndarray:
        """It is its own transpose."""
        if self.gains is None:
            return x
        colours, waves = self.gains
        mixed = (colours @ x.reshape(*x.shape[:2], -1)).reshape(x.shape)
        return scipy.fft.irfft2(scipy.fft.rfft2(mixed) * waves, x.shape[2:])


def _like_pictures(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mix of channels and the gain of each wave that give white noise these colours, and a 1/f spectrum."""
    flat = np.nan_to_num(np.moveaxis(x, 1, 0).reshape(x.shape[1], -1))
    variances, axes = np.linalg.eigh(flat @ flat.T / flat.shape[1])
    frequencies = np.hypot(np.fft.fftfreq(x.shape[2])[:, None], np.fft.rfftfreq(x.shape[3]))
    waves = 1 / np.maximum(frequencies, 1 / (LONGEST_WAVE * max(x.shape[2:])))
    return axes * np.sqrt(np.maximum(variances, 1e-4)) @ axes.T, (waves / np.sqrt(np.mean(waves**2))).astype(np.float32)


def _length(x: np.ndarray) -> np.ndarray:
    return np.linalg.norm(x.reshape(len(x), -1), axis=1).reshape(-1, *[1] * (x.ndim - 1))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(_length(x), np.float32(1e-30))
