"""The perturbation step as one graph: noise in, the layer's distortion and each unit's share of it out."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from kq import noise
from kq.autodiff import finite, winograd
from kq.autodiff.reverse import QUANTISERS, STEPS, NoGradient, backward, path, unbroadcast
from kq.compiler import Compiled, Compiler, Request, take
from kq.graph.build import Call, Tensor
from kq.graph.layers import Layer
from kq.runtime import Feeds

Gradients = Literal["auto", "reverse", "forward"]
FORWARD_ONLY, STRAIGHT_THROUGH = "forward passes only", "straight-through"
NOISE, SIGMA, REFERENCE, WEIGHTS, GAINS = "kq:noise", "kq:sigma", "kq:reference", "kq:weights", "kq:gains"
FINEST_GRID = 256  # cells along an axis, for which a matrix product beats a gather


@dataclass(frozen=True)
class UnitMap:
    """The unit of each coordinate of a sample, hashable so that it can key a compiled graph."""

    shape: tuple[int, ...]
    content: bytes = field(repr=False)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int64).reshape(self.shape)

    def spread(self, sigma: Tensor) -> Tensor:
        """From one value a unit to one a coordinate.

        A grid is spread by a product along each axis. Unlike a gather's, its gradient is quick, and on a GPU it adds up
        in the same order in every run.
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


def _step(
    request: Request,
    layers: Sequence[Layer],
    units: UnitMap,
    weights: tuple[int, ...] | None,
    gains: tuple[int, ...] | None,
    real: tuple[int, ...] | None,
    keyed: bool,
    gradient: bool,
) -> tuple[list[Tensor], str]:
    """The distortion, with `gradient` the shares and the steepness, and the features where they serve as reference."""
    layer, site = layers
    made: list[Tensor] = []

    def add_noise(x: Tensor) -> Tensor:
        op, clean = x.op, site.samples_first(x)
        sigma = op.input(SIGMA, (request.rows, int(units.array.max()) + 1))
        draw = noise.keyed(op, clean.shape, site.axes, real) if keyed else op.input(NOISE, clean.shape)
        draw = draw if gains is None else draw * op.input(GAINS, (request.rows, *gains))
        made.extend([sigma, spread := units.spread(sigma), added := draw * spread])
        return site.graph_order(clean + added)

    tracer = request.trace(layers, {site.tensor: add_noise}, gradient=gradient)
    op, features = tracer.op, layer.samples_first(tracer.tensors[layer.tensor])
    weight = None if weights is None else op.input(WEIGHTS, (request.rows, *weights))
    change = features - op.input(REFERENCE, features.shape)
    change = change * weight if weight else change
    distortion = op.ReduceSumSquare(op.Flatten(change), [1], keepdims=0)
    if not gradient:
        return [distortion, features], ""
    calls, varying = path(made[:1], features)
    on_path = {call.op_type for call in calls}
    truncates = any(c.op_type == "Cast" and c.reads[0] in varying and _is_truncation(c) for c in op.tape)
    if truncates or on_path & (STEPS - {"Sign"}):
        raise NoGradient("The model rounds its features, which a gradient cannot see. Use gradients='forward'.")
    (sigma, spread, added), rules = made, request.compiler.rules
    slope, by_coordinate = backward(features, change * weight if weight else change, [sigma, added], rules)
    [steepness] = backward(spread, unbroadcast(by_coordinate * by_coordinate, spread.shape), [sigma], rules)
    winograd.rewrite(op)
    outputs = [distortion, 2 * sigma * slope, steepness]
    return ([*outputs, features], STRAIGHT_THROUGH) if on_path & QUANTISERS else (outputs, "reverse mode")


def _is_truncation(cast: Call) -> bool:
    return cast.reads[0].dtype.kind == "f" and cast.outputs[0].dtype.kind in "iu"


def method(compile: Compiler, layer: Layer, site: Layer, gradients: Gradients) -> str:
    """How the shares are had for a layer. Raises where a gradient is asked for and there is none."""
    if gradients != "forward":
        with contextlib.suppress(*([NoGradient] if gradients == "auto" else [])):
            one_unit = UnitMap((1,) * (len(site.shape) - 1), bytes(8))
            return compile.note(_step, [layer, site], one_unit, None, None, None, False, True)
    return FORWARD_ONLY


class Distortion:
    """|f(x + sigma * noise) - f(x)|^2 for some samples, with a fixed number of draws for each.

    A call takes `sigma` (samples, draws, units) and the draws. These are noise (samples, draws, *sample shape), or
    whole numbers (samples, draws) as keys, from which the device makes standard normal noise. The samples and their
    clean features stay on the device, and one number a draw and unit comes back. Samples outside `active` get zeros.
    """

    def __init__(
        self,
        compile: Compiler,
        feeds: Feeds,
        layer: Layer,
        site: Layer,
        units: np.ndarray,
        *,
        draws: int,
        weights: np.ndarray | None,
        gains: np.ndarray | None,
        real: np.ndarray | None,
        method: str,
    ) -> None:
        self.units = int(units.max()) + 1
        self._samples, self._draws, self._method = len(next(iter(feeds.values()))), draws, method
        unit_map = UnitMap(units.shape, units.astype(np.int64).tobytes())
        shapes = (None if x is None else x.shape[1:] for x in (weights, gains, real))
        self._compile = functools.partial(
            compile, _step, feeds, self._samples * draws, [layer, site], unit_map, *shapes
        )
        self._bound: dict[tuple[bool, bool], Bound] = {}
        factors = {WEIGHTS: weights, GAINS: gains}
        self._resident = dict(feeds) | {name: x.astype(np.float32) for name, x in factors.items() if x is not None}
        if real is not None:
            self._resident[noise.PLACES] = noise.places(real)
        self._reference = self._features(self._compile(True, False))
        weighted = (self._reference if weights is None else self._reference * weights).reshape(self._samples, -1)
        self.energy = np.einsum("ij,ij->i", weighted, weighted, dtype=float)  # |f(x)|^2

    def forward(self, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None = None) -> np.ndarray:
        """The distortion of each draw."""
        return self._run(False, draws, sigma, active)[0]

    def __call__(
        self, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distortion of each draw, and its derivative with respect to each unit's ln sigma."""
        distortion, shares, _ = self.in_full(draws, sigma, active)
        return distortion, shares

    def in_full(self, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None = None) -> list[np.ndarray]:
        """Those two, and the steepness: the squared gradient summed over each unit, or 0 without gradients."""
        if self._method != FORWARD_ONLY:
            return self._run(True, draws, sigma, active)
        shares = finite.shares(lambda changed: self.forward(draws, changed, active), sigma)
        return [self.forward(draws, sigma, active), shares, np.zeros_like(shares)]

    def _features(self, compiled: Compiled) -> np.ndarray:
        """Without noise."""
        shapes = compiled.session.shapes
        silence = {
            name: np.broadcast_to(np.float32(0), (self._samples, *shapes[name][1:]))
            for name in shapes.keys() & {NOISE, SIGMA, REFERENCE}
        }
        return compiled(self._resident | silence | {noise.STARTS: noise.starts(np.zeros(self._samples))})[-1]

    def _run(self, gradient: bool, draws: np.ndarray, sigma: np.ndarray, active: np.ndarray | None) -> list[np.ndarray]:
        count, keyed = self._samples * self._draws, draws.ndim == 2
        feeds = {SIGMA: sigma.reshape(count, -1).astype(np.float32)}
        if keyed:
            feeds[noise.STARTS] = noise.starts(draws)
        else:
            feeds[NOISE] = draws.reshape(count, *draws.shape[2:]).astype(np.float32, copy=False)
        if (keyed, gradient) not in self._bound:
            self._bound[keyed, gradient] = self._bind(self._compile(keyed, gradient), gradient)
        results = self._bound[keyed, gradient](feeds, np.ones(self._samples, bool) if active is None else active)
        return [result.reshape(self._samples, self._draws, *result.shape[1:]) for result in results]

    def _bind(self, compiled: Compiled, gradient: bool) -> "Bound":
        # The other graph's kernels round otherwise, and across a quantiser's steps that would count as distortion.
        own_rounding = gradient and self._method == STRAIGHT_THROUGH
        resident = self._resident | {REFERENCE: self._features(compiled) if own_rounding else self._reference}
        return Bound(compiled, resident, self._draws, outputs=3 if gradient else 1)


class Bound:
    """A step's graph with the samples on the device. As samples finish, the others move up to keep each run full."""

    def __init__(self, compiled: Compiled, resident: Feeds, draws: int, outputs: int) -> None:
        self._compiled, self._resident, self._draws, self._outputs = compiled, resident, draws, outputs
        self._active = np.zeros(0, bool)
        self._runs: list[tuple[np.ndarray, Callable[[Feeds], list[np.ndarray]]]] = []

    def __call__(self, feeds: Feeds, active: np.ndarray) -> list[np.ndarray]:
        if not np.array_equal(active, self._active):
            self._active, self._runs = active.copy(), []
            wanted = np.flatnonzero(active.repeat(self._draws))
            for chunk in self._compiled.chunks(len(wanted)):
                held = {name: take(value, wanted[chunk] // self._draws) for name, value in self._resident.items()}
                self._runs.append((wanted[chunk], self._compiled.session.bind(held, self._outputs)))
        results = [np.zeros(len(feeds[SIGMA])), *np.zeros((self._outputs - 1, *feeds[SIGMA].shape))]

        def run(rows_and_graph: tuple[np.ndarray, Callable[[Feeds], list[np.ndarray]]]) -> None:
            rows, graph = rows_and_graph
            for result, part in zip(results, graph({name: take(x, rows) for name, x in feeds.items()}), strict=True):
                result[rows] = part

        self._compiled.session.device.map(run, self._runs)
        return results
