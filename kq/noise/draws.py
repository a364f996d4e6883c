"""Draws noise for a batch and measures what it does to a layer: all that the solver asks of a network."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kq.data import Batch
from kq.noise.keyed import KEYS
from kq.noise.solver import Measured, Shares
from kq.noise.step import Distortion, Pass

RUNS_AT_ONCE = 64  # whose keys are drawn
LARGEST_GROUP = 8  # runs whose features are held at once
FLOAT_ROUNDING = 1e-13  # a squared change this small, against the squared features, is float32's own
FAINT = 0.25  # of the first noise: enough to cross a quantiser's steps, and little enough for a linear response
LEAST_ABOVE_FLOOR = 0.05  # of a distortion, as a few unlucky draws could else put the floor above it


@dataclass(frozen=True)
class Trial:
    """A batch's perturbation step, in terms of the levels ln(sigma / scale)."""

    step: Distortion
    batch: Batch
    scale: np.ndarray  # (samples, units), and 0 for what takes no noise
    draws: int  # for each sample in one step
    centred: bool
    thoroughness: int  # how many times the asked draws measure a distortion. It is more where shares are dear

    def keys(self, purpose: str) -> Callable[[int], np.ndarray]:
        """Gives the next (runs, samples, draws). They depend only on the seed, the sample's id and the purpose."""
        streams = [self.batch.rng(i, "noise", purpose) for i in range(len(self.batch))]
        blocks = ([x.integers(KEYS, size=(RUNS_AT_ONCE, self.draws)) for x in streams] for _ in itertools.count())
        each = (keys for block in blocks for keys in np.stack(block, axis=1))
        return lambda runs: np.stack(list(itertools.islice(each, runs)))

    def sigma(self, levels: np.ndarray) -> np.ndarray:
        """From (samples, units) to what the step takes: (samples, 1, units)."""
        sigma = np.zeros((len(levels), 1, self.step.units))
        sigma[:, 0, : levels.shape[1]] = self.scale * np.exp(levels)
        return sigma


class Gauge:
    """The mean distortion at fixed levels. In the centred problem each run is compared with the mean of the earlier."""

    def __init__(self, trial: Trial, levels: np.ndarray, purpose: str) -> None:
        self._trial, self._sigma, self._keys = trial, trial.sigma(levels), trial.keys(purpose)
        self.centre = np.zeros(trial.step.shape, np.float32) if trial.centred else None
        self._runs = 0
        self._count, self._total, self._squares = np.zeros((3, len(levels)))

    def after(self, draws: np.ndarray) -> Measured:
        """Draw on until each sample has had so many. One that sits a run out must not ask for more later."""
        trial = self._trial
        while (active := (lacking := draws * trial.thoroughness - self._count) > 0).any():
            runs = min(math.ceil(lacking[active].min() / trial.draws), LARGEST_GROUP)
            distortion = self._run(self._keys(1 if trial.centred else runs), active)
            self._count += active * trial.draws * len(distortion)
            self._total += distortion.sum(axis=(0, 2))
            self._squares += np.square(distortion).sum(axis=(0, 2))
        mean = self._total / self._count
        return Measured(mean, np.sqrt((self._squares / self._count - mean**2).clip(0) / (self._count - 1).clip(1)))

    def _run(self, keys: np.ndarray, active: np.ndarray) -> np.ndarray:
        trial = self._trial
        found = trial.step.run(keys, self._sigma, active, gradient=False, about=self.centre, features=trial.centred)
        if self.centre is None:
            return found.distortion
        self._runs += 1
        for centre, features in itertools.compress(zip(self.centre, found.features[0], strict=True), active):
            centre += (features - centre) / self._runs
        # The centre has a variance of its own, and the first run has no centre yet.
        return found.distortion[: self._runs - 1] * (1 - 1 / self._runs)


def centred_group(step: Distortion, keys: np.ndarray, sigma: np.ndarray, active: np.ndarray) -> list[Pass]:
    """Each run's gradient, about the mean features of the others.

    The layer's mean moves with sigma far more than its features vary. So a mean from other levels will not do, and
    the runs' changes must add up to zero, which cancels that movement in the sum of their shares.
    """
    features, others = step.run(keys[1:], sigma, active, gradient=False, about=0, features=True).features, len(keys) - 1
    features /= others
    mean = features.sum(axis=0)
    first = step.run(keys[:1], sigma, active, about=mean, features=True)
    mean += first.features[0] / others
    rest = step.run(keys[1:], sigma, active, about=np.subtract(mean, features, out=features))
    return [Pass(run.distortion * others / len(keys), run.shares, run.variances) for run in (first, rest)]


class LayerResponse:
    """The solver's `Response` for a layer. The budget is `given`, or else `ratio` times the distortion at `start`.

    Where the model `rounds`, that puts a floor under every distortion. It is measured first, and taken out of all.
    """

    def __init__(self, trial: Trial, start: np.ndarray, given: np.ndarray | None, ratio: float, rounds: bool) -> None:
        self._trial, self._given, self._ratio, self.draws = trial, given, ratio, trial.draws
        self._uniform, self._keys = Gauge(trial, start, "budget"), trial.keys("solve")
        self._faint = [Gauge(trial, start + np.log(FAINT * times), "floor") for times in (1, 2) if rounds]
        self._floor = Measured(*np.zeros((2, len(start))))

    def uniform(self, draws: np.ndarray) -> Measured:
        """The distortion at `start`. It is 0 where the layer changes by no more than rounding."""
        if self._faint:  # distortion = floor + c sigma^2
            once, twice = (gauge.after(draws) for gauge in self._faint)
            floor = np.clip((4 * once.value - twice.value) / 3, 0, once.value)
            self._floor = Measured(floor, np.hypot(4 * once.error, twice.error) / 3)
        found = self._above_floor(self._uniform.after(draws))
        least = FLOAT_ROUNDING * self._trial.step.energy(self._uniform.centre)
        return Measured(np.where(found.value <= least, 0, found.value), found.error)

    def budget(self, draws: np.ndarray) -> Measured:
        if self._given is not None:
            return Measured(self._given, 0 * self._given)
        uniform = self.uniform(draws)
        return Measured(self._ratio * uniform.value, self._ratio * uniform.error)

    def distortion(self, levels: np.ndarray, draws: np.ndarray, fresh: bool = False) -> Measured:
        """Unless `fresh`, on the draws that set the budget, so that much of their luck cancels."""
        return self._above_floor(Gauge(self._trial, levels, "check" if fresh else "budget").after(draws))

    def shares(self, levels: np.ndarray, active: np.ndarray, draws: int) -> Shares:
        step, sigma = self._trial.step, self._trial.sigma(levels)
        keys = self._keys(draws // self.draws)
        count = math.ceil(len(keys) / LARGEST_GROUP)
        groups = [keys[first::count] for first in range(count)]
        if self._trial.centred:
            found = [one for group in groups for one in centred_group(step, group, sigma, active)]
        else:
            found = [step.run(group, sigma, active) for group in groups]
        parts = zip(*((one.distortion, one.shares, one.variances) for one in found), strict=True)
        distortion, shares, variances = (np.concatenate(part).mean(axis=(0, 2)) for part in parts)
        return Shares(distortion - self._floor.value, shares[:, : levels.shape[1]], variances[:, : levels.shape[1]])

    def _above_floor(self, found: Measured) -> Measured:
        above = np.maximum(found.value - self._floor.value, LEAST_ABOVE_FLOOR * found.value)
        return Measured(above, np.hypot(found.error, self._floor.error))
