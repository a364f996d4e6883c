"""The noise problem's baselines in PyTorch, and the score that every answer is judged by.

An answer's sigma is scaled until it spends the budget on held-out noise, so all are compared at one true distortion.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

import kq

GRID, NOISE, ALPHA = 16, 0.1, 1.5
SCORING_DRAWS = 24
Features = Callable[[torch.Tensor], torch.Tensor]


class Baseline:
    """The distortion of each of some pictures, as a function of sigma / scale."""

    layout = torch.channels_last

    def __init__(self, features: Features, x: np.ndarray, scale: float) -> None:
        self.features, self.x, self.scale = features, torch.as_tensor(x), scale
        self.start = torch.full((len(x), 1, GRID, GRID), NOISE)
        with torch.no_grad():
            self.clean = features(self.x)
            self.uniform = self.distortion(self.start, 4)

    def distortion(self, sigma: torch.Tensor, draws: int) -> torch.Tensor:
        spread = torch.nn.functional.interpolate(self.scale * sigma, self.x.shape[2:])
        noisy = self.x + spread * torch.randn(draws, *self.x.shape)
        noisy = noisy.flatten(0, 1).contiguous(memory_format=self.layout)
        change = self.features(noisy).unflatten(0, (draws, -1)) - self.clean
        return change.square().sum([0, *range(2, change.ndim)]) / draws


def adam(
    features: Features, x: np.ndarray, scale: float, rate: float, draws: int, marks: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yields ln(sigma / scale) after each number of passes in `marks`."""
    problem = Baseline(features, x, scale)
    level = problem.start.log().requires_grad_()
    optimiser = torch.optim.Adam([level], rate)
    for step in range(1, marks[-1] // draws + 1):
        optimiser.zero_grad()
        spent = problem.distortion(level.exp(), draws) / (ALPHA * problem.uniform)
        (spent - 1.2 * level.mean((1, 2, 3))).sum().backward()
        optimiser.step()
        level.data.clamp_(max=0)
        if step * draws in marks:
            yield level.numpy(force=True).copy()


def authors(features: Features, x: np.ndarray, scale: float) -> np.ndarray:
    """SGD on sigma, 100 steps of 8 draws, with the rate rescaled for noise 0.1."""
    problem = Baseline(features, x, scale)
    sigma = problem.start.requires_grad_()
    optimiser = torch.optim.SGD([sigma], 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        (problem.distortion(sigma, 8) / problem.uniform - 10 * sigma.log().mean((1, 2, 3))).sum().backward()
        optimiser.step()
        sigma.data.clamp_(1e-3, 1)
    return sigma.detach().log().numpy()


def scorer(model: kq.Model, layer: str, x: np.ndarray, scale: float) -> Callable[[np.ndarray], float]:
    """Gives the mean of ln(sigma / (0.1 scale)) over the pictures, once each spends exactly its budget."""
    units = kq.Units.of(x.shape[1:], model.signature.inputs[0].axes[1:], GRID)
    step = model.distortion(x, layer, units.index, draws=SCORING_DRAWS)
    keys = np.random.default_rng(1).integers(2**40, size=(len(x), SCORING_DRAWS))

    def log_distortion(levels: np.ndarray) -> np.ndarray:
        sigma = np.repeat(scale * np.exp(np.minimum(levels, 0))[:, None], SCORING_DRAWS, axis=1)
        return np.log(step.forward(keys, sigma).mean(axis=1, keepdims=True))

    budget = log_distortion(np.full((len(x), GRID**2), math.log(NOISE))) + math.log(ALPHA)

    def score(levels: np.ndarray) -> float:
        """By the secant method. One step is not enough, as shallow layers' scores differ in the fourth place."""
        levels, slope = np.reshape(levels, (len(x), -1)), np.full((len(x), 1), 1.5)
        miss = budget - log_distortion(levels)
        for _ in range(6):
            if np.abs(miss).max() < 5e-4:
                break
            levels, before = levels + (shift := miss / slope), miss
            miss = budget - log_distortion(levels)
            np.divide(before - miss, shift, out=slope, where=np.abs(shift) > 1e-4)
        return float(np.minimum(levels + miss / slope, 0).mean() - math.log(NOISE))

    return score
