"""The noise problem in hand-tuned PyTorch, and the score by which its answers and kq's are both judged."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch.nn import functional

GRID, NOISE, ALPHA = 16, 0.1, 1.5
GAUGING, SCORING = 4, 16  # draws that measure a distortion, within a solve and for its score
BLUR = 1.5  # cells
OFFSETS = 2**20


@dataclass
class Problem:
    """`sid` on pictures: a layer's variance as a function of the levels, which are ln(sigma / scale)."""

    net: torch.nn.Module  # up to the layer
    x: torch.Tensor
    scale: float
    rows: int  # in a batch
    precision: torch.dtype = torch.float32  # of the network

    draws, cap = 2, 0.0  # in a step, and of a level

    def __post_init__(self) -> None:
        self.bank = torch.randn(OFFSETS + max(self.rows, SCORING) * self.x[0].numel())  # slicing beats drawing

    def in_bfloat16(self) -> Self:
        return replace(self, net=copy.deepcopy(self.net).bfloat16(), precision=torch.bfloat16)

    def features(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x.to(self.precision)).float()

    def start(self) -> torch.Tensor:
        return torch.full((len(self.x), 1, GRID, GRID), math.log(NOISE))

    def budget(self, draws: int) -> torch.Tensor:
        return ALPHA * self.measure(self.start(), draws)

    def noise(self, *shape: int) -> torch.Tensor:
        return self.bank[int(torch.randint(OFFSETS, ())) :][: math.prod(shape)].view(shape)

    def distortion(self, levels: torch.Tensor, part: torch.Tensor, draws: int) -> torch.Tensor:
        x = self.x[part].permute(0, 2, 3, 1)  # channels last
        sigma = functional.interpolate(self.scale * levels[part].exp(), x.shape[1:3]).permute(0, 2, 3, 1)
        noisy = torch.addcmul(x, sigma, self.noise(draws, *x.shape)).flatten(0, 1).permute(0, 3, 1, 2)
        features = self.features(noisy).unflatten(0, (draws, -1))
        changes = (features[0] - features[1])[None] if draws == 2 else features - features.mean(0)
        return changes.square().sum([0, *range(2, changes.ndim)]) / (2 if draws == 2 else draws - 1)

    def parts(self, draws: int) -> tuple[torch.Tensor, ...]:
        return torch.arange(len(self.x)).split(max(1, self.rows // draws))

    @torch.no_grad()
    def measure(self, levels: torch.Tensor, draws: int) -> torch.Tensor:
        return _column(torch.cat([self.distortion(levels, part, draws) for part in self.parts(draws)]), levels)

    def smooth(self, values: torch.Tensor) -> torch.Tensor:
        kernel = torch.softmax(-(((torch.arange(GRID)[:, None] - torch.arange(GRID)) / BLUR) ** 2) / 2, 1)
        return kernel @ values @ kernel.T


class WordProblem(Problem):
    """`word_information` on embedded sentences of one length."""

    draws, cap = 1, math.log(10)
    BUDGET = 0.05

    def start(self) -> torch.Tensor:
        return torch.full((*self.x.shape[:2], 1), math.log(NOISE))

    @torch.no_grad()
    def budget(self, draws: int) -> torch.Tensor:
        self.clean = self.features(self.x)
        self.spread = self.clean.flatten(0, 1).std(0, correction=0)
        return torch.full((len(self.x), 1, 1), self.BUDGET)

    def distortion(self, levels: torch.Tensor, part: torch.Tensor, draws: int) -> torch.Tensor:
        noisy = torch.addcmul(x := self.x[part], self.scale * levels[part].exp(), self.noise(draws, *x.shape))
        change = self.features(noisy.flatten(0, 1)).unflatten(0, (draws, -1)) - self.clean[part]
        return (change / self.spread).square().mean((0, 2, 3))

    def smooth(self, values: torch.Tensor) -> torch.Tensor:
        return values


@dataclass(frozen=True)
class Adam:
    """Along the budget's surface, with a decaying rate, a smoothed gradient and a running average of the levels."""

    rate: float = 0.2
    decay: float = 0.25  # the rate falls with this power of the step's number
    momentum: float = 0.5
    detail: float = 0.3  # the share of the gradient's fine grain that is kept
    averaging: float = 3  # step t enters the answer with this weight, over t

    def steps(self, problem: Problem) -> Iterator[torch.Tensor]:
        """The answer after each step, before it is scaled to the budget."""
        budget, levels = problem.budget(GAUGING), problem.start().requires_grad_()
        optimiser, average = torch.optim.Adam([levels], betas=(self.momentum, 0.99)), problem.start()
        for t in itertools.count(1):
            optimiser.zero_grad()
            spent = []
            for part in problem.parts(problem.draws):
                (distortion := problem.distortion(levels, part, problem.draws)).sum().backward()
                spent.append(distortion.detach())
            with torch.no_grad():
                free, before = levels < problem.cap, levels.clone()
                pull = levels.grad - _mean(levels.grad, free)
                levels.grad = problem.smooth(pull).lerp(pull, self.detail) / budget
                optimiser.param_groups[0]["lr"] = self.rate * t**-self.decay
                optimiser.step()
                unspent = torch.log(budget / _column(torch.cat(spent), levels)) / 2
                levels += unspent / t**0.5 - _mean(levels - before, free)
                average = average.lerp(levels.clamp_(max=problem.cap), min(1, self.averaging / t))
            yield average

    def solve(self, problem: Problem, passes: int) -> torch.Tensor:
        return next(itertools.islice(self.steps(problem), passes // problem.draws - 1, None))


# By layer, as `python -m benchmarks.noise` prints them
TUNED = {
    "resnet.embedder": Adam(rate=0.05, decay=0.25, momentum=0.0, detail=0.3, averaging=1.5),
    "resnet.encoder.stages.0": Adam(rate=0.05, decay=0.25, momentum=0.0, detail=0.1, averaging=3),
    "resnet.encoder.stages.1": Adam(rate=0.1, decay=0.25, momentum=0.0, detail=0.1, averaging=3),
    "resnet.encoder.stages.2": Adam(rate=0.2, decay=0.25, momentum=0.5, detail=0, averaging=8),
    "resnet.encoder.stages.3": Adam(rate=0.2, decay=0, momentum=0.5, detail=0, averaging=8),
    "classifier": Adam(rate=0.2, decay=0, momentum=0.8, detail=0, averaging=8),
    "block2": Adam(rate=0.2, decay=0.25, momentum=0.5, detail=0.1, averaging=3),
    "bert.encoder.layer.0": Adam(rate=0.2, decay=0.25, momentum=0.0, detail=0.3, averaging=3),
    "bert.encoder.layer.3": Adam(rate=0.1, decay=0, momentum=0.0, detail=0.3, averaging=3),
    "bert.encoder.layer.7": Adam(rate=0.1, decay=0, momentum=0.0, detail=0.3, averaging=1.5),
}
CHOICES = {
    "rate": (0.025, 0.05, 0.1, 0.2, 0.4, 0.8),
    "detail": (0, 0.1, 0.3, 0.6, 1),
    "momentum": (0.0, 0.5, 0.8),
    "decay": (0, 0.25, 0.5, 1),
    "averaging": (1.5, 3, 8),
}


def tuned(problem: Problem, passes: int) -> Adam:
    """Each setting in turn moves to a neighbouring choice for as long as that raises the score."""
    score, best = scorer(problem), Adam()

    def tried(adam: Adam) -> float:
        torch.manual_seed(0)
        return score(adam.solve(problem, passes))

    highest = tried(best)
    for name, choices in CHOICES.items():
        first = choices.index(getattr(best, name))
        for way in (choices[first + 1 :], choices[:first][::-1]):
            for choice in way:
                if (found := tried(candidate := replace(best, **{name: choice}))) <= highest:
                    break
                best, highest = candidate, found
            if getattr(best, name) != choices[first]:
                break
    return best


def scorer(problem: Problem) -> Callable[[np.ndarray | torch.Tensor], float]:
    """The mean level of an answer, once it is scaled to spend the budget on noise that no solve has seen."""

    def held_out(function: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return function(*arguments, SCORING).log()

    budget = held_out(problem.budget)

    def score(levels: np.ndarray | torch.Tensor) -> float:
        """By the secant method. A guessed slope will not do, as shallow layers' scores differ in the third place."""
        levels = torch.as_tensor(levels, dtype=torch.float32).reshape(problem.start().shape)
        miss, slope = budget - held_out(problem.measure, levels), torch.full_like(budget, 1.7)
        while True:
            levels, before = levels + (shift := miss / slope), miss
            miss = budget - held_out(problem.measure, levels.clamp(max=problem.cap))
            slope = ((before - miss) / shift).where(shift.abs() > 1e-4, slope).clamp(0.3, 4)
            if miss.abs().max() < 0.01:
                return float((levels + miss / slope).clamp(max=problem.cap).mean())

    return score


def _column(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _mean(values: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    return _column((values * among).flatten(1).sum(1) / among.flatten(1).sum(1).clamp(min=1), values)
