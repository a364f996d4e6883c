"""The baseline of `regional_points`: the same four stages, with PyTorch's autograd."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from benchmarks.harness import LAST_STAGE
from benchmarks.jobs.subjects import Job, Subject, pets
from kq.metrics.regional_points import stages
from kq.metrics.regional_points.metric import FOLDS

TAU = 0.85


def stretched(vectors: torch.Tensor) -> torch.Tensor:
    length = vectors.norm(dim=-1, keepdim=True).double().clamp(min=stages.SHORTEST)
    mean = (1 - length**-2) * (length / 2**0.5).erf() + (2 / math.pi) ** 0.5 * (-(length**2) / 2).exp() / length
    return vectors * (mean * (3 - mean**2) / (1 - mean**2) / length).to(vectors.dtype)


def adam(loss: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, steps: int, rate: float) -> torch.Tensor:
    optimiser = torch.optim.Adam([x.requires_grad_()], rate, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.zero_grad()
        loss(x).backward()
        optimiser.step()
    return x.detach()


def mixture(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    targets, centred = (logits / stages.TEMPERATURE).softmax(1), logits - logits.mean(1, keepdim=True)
    left = torch.linalg.svd(centred - centred.mean(0), full_matrices=False).U[:, :-1]
    basis = torch.cat([left * len(left) ** 0.5, torch.ones(len(left), 1)], 1)
    matrix = torch.cat([torch.eye(left.shape[1], 3), torch.zeros(1, 3)]).requires_grad_()
    optimiser = torch.optim.LBFGS([matrix], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        samples = stretched(basis @ matrix)
        value = cross_entropy(targets.mean(0).log() + samples @ normalize(targets.T @ samples).T, targets)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    samples = basis @ matrix.detach()
    return samples, normalize(targets.T @ stretched(samples)), targets.mean(0)


def weights_of(regions: torch.Tensor, profiles: torch.Tensor, i: int) -> torch.Tensor:
    count, size, channels = regions[: stages.OTHERS + 1].shape
    stacked, others = regions[:count].flatten(0, 1), torch.from_numpy(np.delete(np.arange(count), min(i, count - 1)))
    matches = (regions[i] @ stacked.T).view(size, -1, size).max(2).indices[:, others] + others * size
    products = stacked.index_select(0, matches.flatten()).view(size, -1, channels).mul_(regions[i][:, None])
    target = (stages.SHARPNESS * profiles[others] @ profiles[i]).softmax(0)

    def loss(x: torch.Tensor) -> torch.Tensor:
        return cross_entropy(x[:size].softmax(0) @ (products @ x[size:].softmax(0)) * stages.GAIN * channels, target)

    return adam(loss, torch.zeros(size + channels), stages.WEIGHT_STEPS, stages.WEIGHT_RATE)[:size].softmax(0)


def projection(regions: torch.Tensor, weights: torch.Tensor, profiles: torch.Tensor, aims: torch.Tensor):
    (count, size, channels), flat, queries = regions.shape, regions.flatten(0, 1), stages.QUERIES
    pulls, gram = (weights[..., None] * aims[:, None]).flatten(0, 1), flat.T @ flat / len(flat)
    sizes, axes = torch.linalg.eigh(gram)
    whitening = (axes / (sizes + stages.SHRINKAGE * sizes.mean()).sqrt()) @ axes.T
    start, jitter = whitening.T @ (flat.T @ pulls), torch.randn(channels, 3)
    start, ring = start / start.norm() + 0.1 * jitter / jitter.norm(), torch.cat([regions, regions[: stages.OTHERS]])

    def loss(matrix: torch.Tensor) -> torch.Tensor:
        first = int(torch.randint(count, ()))
        drawn = (first + torch.arange(min(count, stages.OTHERS + 1))) % count
        vectors, w, p = ring[first : first + len(drawn)] @ (whitening @ matrix), weights[drawn], profiles[drawn]
        keys, weighted = normalize(vectors, dim=2), stretched(vectors[:queries]) * w[:queries, :, None]
        with torch.no_grad():  # the gradient needs only the best matches
            best = (keys[:queries].flatten(0, 1) @ keys.flatten(0, 1).T).view(-1, len(drawn), size).max(2).indices
        matched = keys.flatten(0, 1).index_select(0, (best + torch.arange(len(drawn)) * size).flatten())
        likeness = (matched.view(queries, size, -1, 3) @ weighted[..., None]).sum((1, 3))
        itself = torch.eye(queries, len(drawn)) * -1e30
        fit = cross_entropy(likeness + itself, (stages.SHARPNESS * p[:queries] @ p.T + itself).softmax(1))
        return fit - stages.ALIGNMENT * (w[..., None] * keys * aims[drawn, None]).sum() / len(drawn)

    start /= (flat @ (whitening @ start)).norm(dim=1).mean()
    matrix = whitening @ adam(loss, start, stages.PROJECTION_STEPS, stages.PROJECTION_RATE / channels**0.5)
    left, _, right = torch.linalg.svd(normalize(flat @ matrix).T @ pulls)
    return matrix @ left @ right


@Job(pets, (20, 200), [LAST_STAGE], "reliable_ratio", 0.05, options={"tau": TAU})
def regional_points(s: Subject) -> float:
    maps, logits = s.twin.activations(s.x, s.twin.layers[-2:])
    regions = maps.flatten(2).transpose(1, 2).contiguous()
    samples, directions, priors = mixture(logits)
    profiles, aims, units = normalize(logits.softmax(1)), normalize(samples), normalize(regions, dim=2)
    weights = torch.stack([weights_of(units, profiles, i) for i in range(len(regions))])
    vectors, folds = torch.empty(*regions.shape[:2], 3), torch.arange(len(regions)) % FOLDS
    for held in (folds == fold for fold in range(FOLDS)):
        vectors[held] = regions[held] @ projection(regions[~held], weights[~held], profiles[~held], aims[~held])
    best = (priors.log() + stretched(vectors / vectors.norm(dim=2).mean()) @ directions.T).softmax(2).max(2)
    return float((best.indices == s.labels[:, None])[best.values >= TAU].float().mean())
