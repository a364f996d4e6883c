"""The baseline of `ru`: Adam finds the noise, and the decoders have kq's closed form."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

import kq
from benchmarks.adam import GRID, TUNED, Problem
from benchmarks.jobs.subjects import BLOCK, Job, Subject, scenes
from kq import fitting
from kq.fitting.ridge import PENALTIES, ROUNDING, SKETCH
from kq.metrics.ru.decoder import FOLDS, MOST_ROWS
from kq.metrics.ru.patches import HIDDEN, MOST_AROUND

PASSES = 128  # fewer than Adam needs to draw level in the benchmark `noise`


def solve(gram: torch.Tensor, cross: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    used = int(penalties.isfinite().sum())
    ridge = penalties[:used] * gram[0, 0] + ROUNDING * used**0.5 * gram.diagonal()[:used].clamp(min=1)
    factor = torch.linalg.cholesky(gram[:used, :used] + ridge.diag())
    return functional.pad(torch.cholesky_solve(cross[:used], factor), (0, 0, 0, len(gram) - used))


def cross_fit(grams: torch.Tensor, crosses: torch.Tensor, linear: int) -> list[torch.Tensor]:
    sketches, weights = crosses @ torch.randn(crosses.shape[2], SKETCH).double(), []
    for held in range(FOLDS):
        judge, chosen = (held + 1) % FOLDS, torch.full((grams.shape[1],), torch.inf).double()
        gram, chosen[0] = grams.sum(0) - grams[held], 0
        inner = gram - grams[judge], sketches.sum(0) - sketches[held] - sketches[judge]
        for block in (slice(1, linear), slice(linear, None)):
            scores = []
            for penalty in PENALTIES:
                chosen[block] = penalty
                w = solve(*inner, chosen)
                scores.append(float((w * (2 * sketches[judge] - grams[judge] @ w)).sum()))
            chosen[block] = PENALTIES[np.argmax(scores)]
        weights.append(solve(gram, crosses.sum(0) - crosses[held], chosen).float())
    return weights


@torch.no_grad()
def decoder(images: torch.Tensor, features: torch.Tensor, folds: torch.Tensor) -> Callable[..., torch.Tensor]:
    """The same columns, rows and search for penalties. The decoder takes features and their folds."""
    _, channels, side, _ = features.shape
    examples, patch = features[:160].permute(0, 2, 3, 1).flatten(0, 2), images.shape[2] // side
    mean, spread = examples.mean(0), examples.std(0).clamp(min=1e-3)
    axes = torch.svd_lowrank((examples - mean) / spread, MOST_AROUND // 8, niter=1)[2]
    place = torch.arange(side) * 8 // side
    fixed = functional.pad(functional.one_hot(place[:, None] * 8 + place).flatten(0, 1), (1, 0), value=1).float()
    gains = torch.tensor([0.7, 0, channels**-0.5, 0.5 * (8 * channels) ** -0.5])
    gains = gains.repeat_interleave(torch.tensor([1, 64, channels, MOST_AROUND]))
    mixing = torch.randn(len(gains), HIDDEN) * gains[:, None]

    def rows(values: torch.Tensor, chosen: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        standard = (functional.pad(values.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)) - mean) / spread
        reduced, places = standard @ axes, fixed.view(side, side, -1).expand(len(values), -1, -1, -1)
        around = [reduced[:, i : i + side, j : j + side] for i in range(3) for j in range(3) if (i, j) != (1, 1)]
        x = torch.cat([places, standard[:, 1:-1, 1:-1], *around], 3).flatten(0, 2)[chosen]
        return torch.cat([x, (x @ mixing).relu_()], 1)

    width, targets, share = len(gains) + HIDDEN, images.shape[1] * patch**2, MOST_ROWS / (len(images) * side**2)
    grams, crosses = torch.zeros(FOLDS, width, width).double(), torch.zeros(FOLDS, width, targets).double()
    for fold in range(FOLDS):
        for part in (folds == fold).nonzero()[:, 0].split(48):
            chosen = torch.randperm(len(part) * side**2)[: round(share * len(part) * side**2)]
            patches = images[part].unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
            x = rows(features[part], chosen)
            grams[fold] += x.T @ x
            crosses[fold] += x.T @ patches.reshape(-1, targets)[chosen]
    weights = cross_fit(grams, crosses, len(gains))

    def decode(values: torch.Tensor, folds: torch.Tensor) -> torch.Tensor:
        patches = torch.empty(len(values), side**2, targets)
        for fold in folds.unique():
            patches[folds == fold] = (rows(values[folds == fold]) @ weights[fold]).view(-1, side**2, targets)
        return functional.fold(patches.transpose(1, 2), images.shape[2:], patch, stride=patch)

    return decode


@Job(scenes, (10, 100), [BLOCK], "entropy", 0.1)
def ru(s: Subject, draws: int = 4) -> float:
    x, twin, folds, scale = s.x, s.twin, torch.from_numpy(fitting.folds(s.ids, FOLDS)), float(s.x.std())
    decode = decoder(x, *twin.activations(x, [BLOCK]), folds)
    levels = TUNED[BLOCK].solve(Problem(twin.up_to(BLOCK), x, scale, twin.batch), PASSES)
    sigma = functional.interpolate(scale * levels.exp(), x.shape[2:])
    noisy = (twin.activations(x + sigma * torch.randn_like(x), [BLOCK])[0] for _ in range(draws))
    squares = sum((decode(features, folds) - x).square() for features in noisy) / draws / scale**2
    return functional.adaptive_avg_pool2d(squares, GRID).log().mean().item() / 2 + kq.GAUSSIAN_ENTROPY
