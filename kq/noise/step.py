"""The perturbation step as one graph: noise in, the layer's distortion and each unit's share of it out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kq.autodiff.reverse import backward, unbroadcast
from kq.graph.build import Tensor
from kq.graph.layers import Layer
from kq.model import Model
from kq.model.compiler import Compiled, Draft, count_of, take
from kq.model.passes import FORWARD_ONLY, STRAIGHT_THROUGH, Gradients
from kq.noise import differences, keyed
from kq.runtime import Feeds

NOISE, SIGMA, REFERENCE, WEIGHTS, GAINS = "kq:noise", "kq:sigma", "kq:reference", "kq:weights", "kq:gains"
NOTHING = np.zeros(0)
FINEST_GRID = 256  # cells along an axis, for which a matrix product beats a gather


@dataclass(frozen=True)
class UnitMap:
    """The unit of each coordinate of a sample, hashable so that it can key a compiled graph."""

    shape: tuple[int, ...]
    content: bytes = field(repr=False)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int64).reshape(self.shape)

    def expand(self, sigma: Tensor) -> Tensor:
        """From one value a unit to one a coordinate.

        A grid is expanded by a product along each axis. Unlike a gather's, its gradient is quick, and on a GPU it adds
        up in the same order in every run.
        """
        index, rows = self.array, sigma.shape[0]
        edges = [np.moveaxis(index, axis, -1)[(0,) * (index.ndim - 1)] for axis in range(index.ndim)]
        cells = [np.unique(edge, return_inverse=True)[1] for edge in edges]
        counts = [int(along.max()) + 1 for along in cells]
        coarse = [axis for axis, along in enumerate(cells) if (along != np.arange(len(along))).any()]
        is_grid = np.array_equal(np.ravel_multi_index(np.ix_(*cells), counts), index)
        if not is_grid or any(counts[axis] > FINEST_GRID for axis in coarse):
            return sigma.op.Gather(sigma, index.ravel(), axis=1).reshape(rows, *self.shape)
        sigma = sigma.reshape(rows, *counts)
        for axis in coarse:
            sigma = (sigma.moveaxis(axis + 1, -1) @ np.eye(counts[axis])[:, cells[axis]]).moveaxis(-1, axis + 1)
        return sigma


@dataclass(frozen=True)
class NoiseStep:
    """The distortion, with `gradient` the shares and the steepness, and last the features."""

    layer: Layer
    site: Layer  # where the noise enters
    units: UnitMap
    weights: tuple[int, ...] | None = None  # one sample's shape, where there is such an input. So too the next two
    gains: tuple[int, ...] | None = None
    real: tuple[int, ...] | None = None
    keyed: bool = True  # whether the graph makes the noise itself
    gradient: bool = False

    @property
    def layers(self) -> Sequence[Layer]:
        return self.layer, self.site

    def build(self, draft: Draft) -> list[Tensor]:
        layer, site, made = self.layer, self.site, []

        def add_noise(x: Tensor) -> Tensor:
            op, clean = x.op, site.samples_first(x)
            sigma = op.input(SIGMA, (draft.rows, int(self.units.array.max()) + 1))
            draw = keyed.noise(op, clean.shape, site.axes, self.real) if self.keyed else op.input(NOISE, clean.shape)
            made.extend([sigma, expanded := self.units.expand(sigma), added := draw * expanded])
            added = added if self.gains is None else added * op.input(GAINS, (draft.rows, *self.gains))
            return site.graph_order(clean + added)

        tracer = draft.trace(self.layers, {site.tensor: add_noise}, gradient=self.gradient)
        op, features = tracer.op, layer.samples_first(tracer.tensors[layer.tensor])
        weight = None if self.weights is None else op.input(WEIGHTS, (draft.rows, *self.weights))
        change = features - op.input(REFERENCE, features.shape)
        change = change * weight if weight else change
        distortion = op.ReduceSumSquare(op.Flatten(change), [1], keepdims=0)
        if not self.gradient:
            return [distortion, features]
        (sigma, expanded, added), rules = made, draft.compiler.rules
        slope, by_coordinate = backward(features, change * weight if weight else change, [sigma, added], rules)
        [steepness] = backward(expanded, unbroadcast(by_coordinate * by_coordinate, expanded.shape), [sigma], rules)
        op.exact.clear()  # the noise moves features across kinks far more than rounding does
        return [distortion, 2 * sigma * slope, steepness, features]


@dataclass(frozen=True)
class Pass:
    """What some runs find. Arrays start with (runs, samples, draws), and are empty where they were not asked for."""

    distortion: np.ndarray
    shares: np.ndarray = field(default_factory=NOTHING.copy)  # d distortion / d ln sigma, by unit
    variances: np.ndarray = field(default_factory=NOTHING.copy)  # of those between draws, from the squared gradient
    features: np.ndarray = field(default_factory=NOTHING.copy)


class Distortion:
    """|f(x + sigma * noise) - f(x)|^2 for some samples, with a fixed number of draws for each.

    A call takes `sigma` (samples, draws, units) and the draws. These are noise (samples, draws, *sample shape), or
    whole numbers (samples, draws) as keys, from which the device makes standard normal noise. The samples and their
    clean features stay on the device, and one number a draw and unit comes back. Samples outside `active` get zeros.

    Noise enters at the input, or at the layer `at`. `units` numbers the unit of each coordinate there from 0, and
    broadcasts to one sample. `weights` multiply the features before they are compared, and `gains`, which have a
    sample's axes, the noise. Padding counts nowhere.
    """

    def __init__(
        self,
        model: Model,
        x: Any,
        layer: str,
        units: np.ndarray,
        *,
        draws: int = 1,
        at: str | None = None,
        weights: np.ndarray | None = None,
        gains: np.ndarray | None = None,
        gradients: Gradients = "auto",
    ) -> None:
        feeds, units = model.feeds(x, [layer]), np.asarray(units)
        target, site = model.layer(layer), model.layer(at or model.entry)
        self.units, self._samples, self._draws = int(units.max()) + 1, count_of(feeds), draws
        self._method = model.gradient_method(layer, at=at, gradients=gradients)
        if (counted := model.real_positions(feeds, layer)) is not None:
            weights = counted if weights is None else counted * weights
        if weights is not None:
            weights = weights.reshape((1,) * (len(target.shape) - weights.ndim) + weights.shape)
            weights = np.broadcast_to(weights, (self._samples, *weights.shape[1:]))
        if gains is not None:
            gains = np.broadcast_to(gains, (self._samples, *gains.shape))
        real = model.real_positions(feeds, site.name)
        given = {"weights": weights, "gains": gains, "real": real}
        shapes: dict[str, Any] = {name: array.shape[1:] for name, array in given.items() if array is not None}
        unit_map = UnitMap(units.shape, units.astype(np.int64).tobytes())
        self._request = NoiseStep(target, site, unit_map, **shapes)
        self._compile = functools.partial(model.compiler.compile, feeds=feeds, count=self._samples * draws)
        self._bound: dict[tuple[bool, bool, bool], Bound] = {}
        factors = {WEIGHTS: weights, GAINS: gains}
        self._resident = dict(feeds) | {name: x.astype(np.float32) for name, x in factors.items() if x is not None}
        if real is not None:
            self._resident[keyed.PLACES] = keyed.places(real)
        self._clean: dict[bool, np.ndarray] = {}

    def forward(self, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None = None) -> np.ndarray:
        """The distortion of each draw."""
        return self.run(draws[None], sigma, active, gradient=False).distortion[0]

    def __call__(
        self, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distortion of each draw, and its derivative with respect to each unit's ln sigma."""
        found = self.run(draws[None], sigma, active)
        return found.distortion[0], found.shares[0]

    def run(
        self,
        draws: np.ndarray,
        sigma: np.ndarray,
        active: np.ndarray | None = None,
        *,
        gradient: bool = True,
        about: np.ndarray | float | None = None,
        features: bool = False,
    ) -> Pass:
        """Several runs at once, which share the cores: `draws` starts with (runs, samples, draws).

        `about` stands in for the clean features, and broadcasts to those of all the runs.
        """
        size, is_keyed = draws.shape[:3], draws.ndim == 3
        sigma = np.broadcast_to(sigma, (*size, sigma.shape[-1]))
        if gradient and self._method == FORWARD_ONLY:
            forward = functools.partial(self.run, draws, active=active, gradient=False, about=about)
            shares = differences.shares(lambda changed: forward(changed).distortion, sigma)
            found = forward(sigma, features=features)
            return replace(found, shares=shares, variances=differences.RELATIVE_VARIANCE * shares**2)
        feeds = {SIGMA: sigma.reshape(-1, sigma.shape[-1]).astype(np.float32)}
        if is_keyed:
            feeds[keyed.STARTS] = keyed.starts(draws)
        else:
            feeds[NOISE] = draws.reshape(-1, *draws.shape[3:]).astype(np.float32, copy=False)
        if about is not None:
            each = self.shape[2:]
            feeds[REFERENCE] = np.broadcast_to(np.asarray(about, np.float32), (*size, *each)).reshape(-1, *each)
        if (kind := (is_keyed, gradient, about is None)) not in self._bound:
            self._bound[kind] = self._bind(*kind)
        results = self._bound[kind](feeds, np.ones(self._samples, bool) if active is None else active, features)
        distortion, *rest = (result.reshape(*size, *result.shape[1:]) for result in results)
        found = Pass(distortion.astype(float), features=rest[-1] if features else NOTHING)
        return replace(found, shares=rest[0].astype(float), variances=4 * sigma**2 * rest[1]) if gradient else found

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the features of all the samples and draws."""
        return self._samples, self._draws, *self._compile(self._request).session.shapes[REFERENCE][1:]

    def energy(self, features: np.ndarray | None = None) -> np.ndarray:
        """Each sample's weighted sum of squares of some features, by default the clean ones."""
        features = self._features(False) if features is None else features[:, 0]
        weighted = (features * self._resident.get(WEIGHTS, 1)).reshape(self._samples, -1)
        return np.einsum("ij,ij->i", weighted, weighted, dtype=float)

    def _features(self, gradient: bool) -> np.ndarray:
        """Without noise."""
        if gradient not in self._clean:
            compiled = self._compile(replace(self._request, gradient=gradient))
            silence = {
                name: np.broadcast_to(np.float32(0), (self._samples, *compiled.session.shapes[name][1:]))
                for name in (SIGMA, REFERENCE)
            }
            keys = {keyed.STARTS: keyed.starts(np.zeros(self._samples))}
            self._clean[gradient] = compiled(self._resident | silence | keys)[-1]
        return self._clean[gradient]

    def _bind(self, is_keyed: bool, gradient: bool, from_clean: bool) -> "Bound":
        compiled = self._compile(replace(self._request, keyed=is_keyed, gradient=gradient))
        # The other graph's kernels round otherwise, and across a quantiser's steps that would count as distortion.
        clean = {REFERENCE: self._features(gradient and self._method == STRAIGHT_THROUGH)} if from_clean else {}
        return Bound(compiled, self._resident | clean, self._draws)


class Bound:
    """A step's graph with the samples on the device. As samples finish, later runs move up to keep its rows full."""

    def __init__(self, compiled: Compiled, resident: Feeds, draws: int) -> None:
        self._compiled, self._resident, self._draws = compiled, resident, draws
        self._active = np.zeros(0, bool)
        self._held: dict[bytes, dict[str, Any]] = {}  # by the samples in the rows

    def __call__(self, feeds: Feeds, active: np.ndarray, features: bool) -> list[np.ndarray]:
        session, count = self._compiled.session, count_of(feeds)
        if not np.array_equal(active, self._active):
            self._active, self._held = active.copy(), {}
        owners = np.arange(count) // self._draws % len(active)
        wanted = np.flatnonzero(active[owners])
        shapes = [(), *[session.shapes[SIGMA][1:]] * (len(session.outputs) - 2), session.shapes[REFERENCE][1:]]
        results = [np.zeros((count, *shape), np.float32) for shape in shapes[: None if features else -1]]

        def run(chunk: np.ndarray) -> None:
            rows = wanted[chunk]
            if (key := owners[rows].tobytes()) not in self._held:
                self._held[key] = session.upload({name: take(x, owners[rows]) for name, x in self._resident.items()})
            given = self._held[key] | {name: take(x, rows) for name, x in feeds.items()}
            for result, part in zip(results, session.run(given, len(results)), strict=True):
                result[rows] = part

        session.device.map(run, self._compiled.chunks(len(wanted)))
        return results
