"""States the noise problem for a batch, and has it solved once for all the measures that share it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from kq.data import Batch, Samples
from kq.errors import Error
from kq.graph.layers import Layer
from kq.model import Model
from kq.model.passes import FORWARD_ONLY, REVERSE_MODE, Gradients
from kq.noise.constants import FEWEST_USUAL, USUAL_WORK
from kq.noise.differences import PASSES_PER_UNIT
from kq.noise.draws import LayerResponse, Trial
from kq.noise.solution import Solution
from kq.noise.solver import Effort, gauged, solve
from kq.noise.step import Distortion
from kq.noise.units import Units
from kq.plugin.context import Context
from kq.plugin.options import Count, Options, Positive, Range

LIGHT_WEIGHTS = 10**6
SMALL_SAMPLE = 1024  # values. One draw a run would be all overhead, so it gets enough to need only MOST_RUNS
MOST_RUNS = 256
FORWARD_DEARNESS = 8  # shares by forward passes cost far more, so fewer are drawn, and each distortion gets more


@dataclass(frozen=True, eq=False)
class NoiseSolver(Options):
    """Where noise enters, in which units, and how precisely to solve. As a metric's keyword, its fields are options."""

    TOLERANCE: ClassVar[float] = 0.15
    MOST_PASSES: ClassVar[int] = 1024  # at that tolerance. Half the tolerance gets four times as many
    SCALES_CHANNELS: ClassVar[bool] = False  # whether each channel of a series has a scale of its own

    grid: Count = 16
    units: np.ndarray | None = None
    at: str | None = None
    scale: Positive | np.ndarray | None = None
    tolerance: Annotated[float, Range(at_least=0.001)] | None = None
    passes: Annotated[int, Range(at_least=2)] | None = None
    gradients: Gradients = "auto"
    centred: bool = False

    def resolve(self, model: Model, data: Samples, layers: list[str], context: Context) -> Self:
        """Fill in what depends on the model and the data, and refuse what cannot be solved."""
        site = model.layer(self.at or model.entry)
        for layer in layers:
            if not model.compiler.index.depends(model.layer(layer), site):
                raise Error(
                    f"The noise enters at {site.name!r}, which {layer!r} does not depend on. Choose later layers."
                )
        firsts = [data.batch(group[:1]) for group in data.groups(len(data))]
        units = [self.units_of(model, batch) for batch in firsts]
        scale = np.asarray(self._scale(model, data) if self.scale is None else self.scale, float)
        scale = _lined_up(scale, site)
        main = model.signature.inputs[0]
        if main.doubt and (self.units is None or self.scale is None) and site.name == main.name:
            raise Error(main.doubt)
        if not (np.isfinite(scale) & (scale >= 0)).all() or not scale.any():
            raise Error("The inputs do not vary, so they set no scale for the noise. Give more samples, or set scale.")
        methods = {x: model.gradient_method(x, at=self.at, gradients=self.gradients) for x in layers}
        context.gradient_methods.update(methods.values())
        if slow := [x for x in layers if methods[x] == FORWARD_ONLY]:
            why = "as asked" if self.gradients == "forward" else "as the graph has no gradient"
            context.note(
                f"From {slow[0]!r} on, noise levels are found by forward passes only, {why}. Each draw then costs "
                f"{1 + PASSES_PER_UNIT * max(x.count for x in units):,} passes in place of one, and a solve takes 8 "
                "draws or more. Fewer units are faster."
            )
        return dataclasses.replace(self, scale=scale if scale.ndim else float(scale))

    def batch_size(self, model: Model, data: Samples, usual: int) -> int:
        """A solve runs each sample many times over, so its batches are small.

        But on a light network the solver's own arithmetic shows, and more samples must share it.
        """
        size = min(usual, max(4, usual // 2))
        is_light = sum(weight.size for weight in model.weights.values()) < LIGHT_WEIGHTS
        return max(size, min(usual, 16, len(data) // 4)) if is_light else size

    def solve_for(
        self,
        model: Model,
        batch: Batch,
        layer: str,
        *,
        start: float = 0.1,
        budget: np.ndarray | None = None,
        ratio: float = 1.0,
        cap: float = 1.0,
        weights: np.ndarray | None = None,
    ) -> Solution:
        """The largest noise whose distortion is `budget`, or else `ratio` times that of a uniform sigma of `start`.

        `start` and `cap` are in units of `scale`. `weights` multiply the features.
        """
        if self.scale is None:
            resolved = self.resolve(model, batch.data, [layer], batch.context)
            return resolved.solve_for(
                model, batch, layer, start=start, budget=budget, ratio=ratio, cap=cap, weights=weights
            )
        units, top = self.units_of(model, batch), math.log(cap)
        trial, gains = self._trial(model, batch, layer, units, weights)
        present = trial.scale > 0
        rounds = model.gradient_method(layer, at=self.at) != REVERSE_MODE
        response = LayerResponse(trial, np.full(present.shape, math.log(start)), budget, ratio, rounds)
        size = (present * units.total(np.ones((1, *self._shape(model, batch))))).sum(axis=1)

        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            few = gauged(np.sign(size))
            uniform, effort = response.uniform(few).value, self._effort(size * trial.thoroughness**2)
            first = np.minimum(math.log(start) + np.log(response.budget(few).value / uniform) / 2, top)
            first = np.where(present & (uniform > 0)[:, None], first[:, None], np.nan)
            optimum = solve(response, units, first, cap=top, effort=effort, expect=batch.context.expect)

        unspent = np.asarray(((optimum.levels >= top) | ~present).all(axis=1))
        reason = np.select(
            [uniform == 0, unspent, np.isnan(optimum.levels).any(axis=1), ~optimum.converged],
            [
                "the layer changes by no more than rounding, so there is no budget to spend",
                "the budget is not spent even with every unit at the cap",
                "under noise the layer stops changing, or its features or gradients are not finite",
                f"the error is above the tolerance after {effort.most} passes",
            ],
            "",
        )
        return Solution.of(optimum, units, np.where(present & ~unspent[:, None], trial.scale, np.nan), reason, gains)

    @property
    def _most_passes(self) -> int:
        tightness = self.TOLERANCE / (self.tolerance or self.TOLERANCE)
        return self.passes or max(32, round(self.MOST_PASSES * tightness**2))

    def _effort(self, size: np.ndarray) -> Effort:
        """Unless the user says how far to go, a large sample, whose passes are dear, gets few."""
        usual = np.inf if self.tolerance or self.passes else np.maximum(FEWEST_USUAL, USUAL_WORK / np.sqrt(size))
        return Effort(self.tolerance or self.TOLERANCE, self._most_passes, usual)

    def _at_site(self, model: Model, batch: Batch) -> np.ndarray:
        site = self.at or model.entry
        return batch.main if site == model.signature.inputs[0].name else model.activations(batch.inputs, site)[site]

    def _shape(self, model: Model, batch: Batch) -> tuple[int, ...]:
        """Of one sample, where the noise enters."""
        shape: Any = model.layer(self.at or model.entry).shape[1:]
        return self._at_site(model, batch).shape[1:] if None in shape else shape

    def units_of(self, model: Model, batch: Batch) -> Units:
        """The parts that each get one sigma. The data may join some, such as a category's one-hot columns."""
        site = model.layer(self.at or model.entry)
        by_data = self.units is None and site.name == model.signature.inputs[0].name
        own = batch.units(self.grid) if by_data else self.units
        return Units.of(self._shape(model, batch), site.axes[1:], self.grid, own)

    def foreground(self, model: Model, batch: Batch) -> np.ndarray:
        """The batch's masks by unit. Where the noise enters at a layer, each cell takes what lies under it."""
        masks = np.asarray(batch.masks)
        if self.at and (place := model.positions(batch.inputs, self.at)):
            inside, outside = (place.pool(masks == kind) for kind in (1, 0))
            masks = np.full((len(batch), math.prod(place.shape)), -1)
            masks[:, place.index] = np.where(inside + outside > 0, inside > outside, -1)
            masks = masks.reshape(-1, *place.shape)
        return self.units_of(model, batch).foreground(masks)

    def _scale(self, model: Model, data: Samples) -> np.ndarray:
        """The standard deviation over the data set of what the noise is added to."""
        site = self.at or model.entry
        if site == model.signature.inputs[0].name:
            is_series = "token" in model.layer(site).axes and data.channel_scales.size > 1
            return data.channel_scales if is_series and self.SCALES_CHANNELS else data.scale
        count, total, squares = 0, 0.0, 0.0
        data = data.for_scale()
        for batch in data.batches(model.batch_size(data.batch([0]).inputs) * model.device.threads):
            values, real = self._at_site(model, batch).astype(float), model.real_positions(batch.inputs, site)
            values = values if real is None else values[np.broadcast_to(real, values.shape)]
            count, total, squares = count + values.size, total + values.sum(), squares + np.square(values).sum()
        return np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))

    def _trial(
        self, model: Model, batch: Batch, layer: str, units: Units, weights: np.ndarray | None
    ) -> tuple[Trial, np.ndarray]:
        site = model.layer(self.at or model.entry)
        real = model.real_positions(batch.inputs, site.name)
        own, gains = _lined_up(np.asarray(self.scale, float), site), None
        scale = np.sqrt(units.mean(np.ones((1, *units.index.shape)) * own**2))
        if own.ndim:  # coordinates of unlike scales share a unit's sigma in proportion to them
            shared = units.expand(scale)[0]
            gains = own / np.where(shared > 0, shared, 1)
        scale = scale.reshape(1, -1) * (np.ones((len(batch), 1)) if real is None else units.total(real) > 0)
        is_small = real is None and math.prod(self._shape(model, batch)) <= SMALL_SAMPLE
        is_dear = model.gradient_method(layer, at=self.at, gradients=self.gradients) == FORWARD_ONLY
        dearness = FORWARD_DEARNESS if is_dear else 1
        draws = int(np.clip(self._most_passes // (MOST_RUNS * dearness), 1, 64)) if is_small else 1
        step = Distortion(
            model,
            batch.inputs,
            layer,
            units.index,
            draws=draws,
            at=self.at,
            weights=weights,
            gains=gains,
            gradients=self.gradients,
        )
        return Trial(step, batch, scale, draws, self.centred, dearness), np.ones(()) if gains is None else gains


def _lined_up(scale: np.ndarray, site: Layer) -> np.ndarray:
    """Shaped to broadcast against one sample. A plain list runs along the channels."""
    given, sizes = scale.shape, site.shape[1:]
    if scale.ndim == 1 and "channel" in site.axes:
        scale = scale.reshape([-1 if role == "channel" else 1 for role in site.axes[1:]])
    if scale.ndim not in (0, len(sizes)) or any(
        own not in (1, size) for own, size in zip(scale.shape, sizes, strict=False)
    ):
        raise Error(
            f"scale must be a number, one for each column or channel, or an array that broadcasts to a sample, not of "
            f"the shape {given}. A sample has the shape {sizes}, and the axes {site.axes[1:]}."
        )
    return scale


@dataclass(frozen=True, eq=False)
class NoiseProblem(NoiseSolver):
    """Information discarding: the budget is `alpha` times the distortion of a uniform sigma of `noise` x `scale`."""

    SCALES_CHANNELS: ClassVar[bool] = True

    centred: bool = True  # the mean's shift is a layer's fixed response to grain, and marks blank areas as kept
    noise: Annotated[float, Range(above=0, below=1)] = 0.1
    alpha: Positive = 1.5

    def solve(self, model: Model, batch: Batch, layer: str) -> Solution:
        """Metrics with the same options share one solve of a batch."""
        key = (
            NoiseProblem,
            id(model),
            layer,
            *(np.asarray(str(x) if x is None else x).tobytes() for x in vars(self).values()),
        )
        if key not in batch.cache:
            batch.cache[key] = self.solve_for(model, batch, layer, start=self.noise, ratio=self.alpha)
        return batch.cache[key]
