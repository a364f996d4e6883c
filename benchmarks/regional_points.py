"""`regional_points` on pets for ResNet-18's last stage, against the same fit with PyTorch's autograd."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch.nn.functional import cross_entropy, normalize

import kq
from benchmarks import twins
from benchmarks.harness import LAST_STAGE, Row, assets, race, timed
from kq import fitting
from kq.metrics.regional_points import stages
from kq.metrics.regional_points.metric import FOLDS, regional_points
from models import breeds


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


def direct(maps: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor, tau: float) -> float:
    """The reliable ratio. The samples must be in a random order."""
    regions = maps.flatten(2).transpose(1, 2).contiguous()
    samples, directions, priors = mixture(logits)
    profiles, aims, units = normalize(logits.softmax(1)), normalize(samples), normalize(regions, dim=2)
    weights = torch.stack([weights_of(units, profiles, i) for i in range(len(regions))])
    vectors, folds = torch.empty(*regions.shape[:2], 3), torch.arange(len(regions)) % FOLDS
    for held in (folds == fold for fold in range(FOLDS)):
        vectors[held] = regions[held] @ projection(regions[~held], weights[~held], profiles[~held], aims[~held])
    best = (priors.log() + stretched(vectors / vectors.norm(dim=2).mean()) @ directions.T).softmax(2).max(2)
    return float((best.indices == labels[:, None])[best.values >= tau].float().mean())


def run() -> Iterator[Row]:
    torch.manual_seed(0)
    pets = assets() / "data/pets"
    model, dataset = kq.load(ir.to_proto(breeds.build(pets))), breeds.breeds(pets)
    data, found = dataset.prepare(model.signature), {}
    order, twin = fitting.shuffled(data.ids), twins.resnet18(model)
    labels = torch.from_numpy(data.model_labels()[order])

    def our_pass() -> None:
        found["features"] = kq.Features(model, data, [LAST_STAGE], keep=True)
        found["features"].pooled(model.logits)

    def their_pass() -> None:
        found["regions"] = twin.activations(twins.pictures(data, order), twin.layers[-2:])

    def our_fit() -> None:
        found["kq"] = regional_points(model, data, found["features"], [LAST_STAGE], 0)[LAST_STAGE]

    def their_fit() -> None:
        found["torch"] = direct(*found["regions"], labels, found["kq"]["tau"])

    passes, fits = np.split(np.array(race(our_pass, their_pass, our_fit, their_fit, rounds=1)), 2)
    job, against = "`regional_points`, pets, ResNet-18's last stage", "the same fit in PyTorch"
    note = f"reliable ratio {found['kq']['reliable_ratio'].value:.3f} against {found['torch']:.3f}"
    yield Row(f"{job}: the four stages", *fits, against, 2, note)
    yield Row(f"{job}: with the forward pass", *(passes + fits), against, 2)
    seconds, _ = timed(lambda: kq.measure(model, dataset, regional_points, layers=LAST_STAGE))
    yield Row(f"{job}: the whole `kq.measure`", seconds, note="the limit is 600 s")
