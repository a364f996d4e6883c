"""The baseline of `net2vec`: 30 epochs of SGD for each concept. It leaves out the single filters and the nulls."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.jobs.subjects import BLOCK, Job, Subject, scenes
from kq.metrics.net2vec.concepts import Concept, ConceptMaps, runs_of

TOP, EPOCHS, BATCH, MOMENTUM = 0.005, 30, 64, 0.9
RATE = 10  # the best of 0.1, 1, 10 and 100 on a split of the training images


def fired(features: torch.Tensor) -> torch.Tensor:
    by_filter = features.transpose(0, 1).flatten(1)
    thresholds = by_filter.topk(int(TOP * by_filter.shape[1]) + 1, sorted=False).values.amin(1)
    return (features > thresholds[:, None, None]).float().contiguous()


def scores(on: torch.Tensor, weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Summing before up-sampling gives the same scores, and up-samples one map in place of hundreds."""
    small = torch.einsum("nkhw,k->nhw", on, weights)[:, None]
    return functional.interpolate(small, labels.shape[1:], mode="bilinear")[:, 0]


def iou(on: torch.Tensor, labels: torch.Tensor, concept: Concept, weights: np.ndarray) -> float:
    own = labels[concept.validation]
    mask, inside = (scores(on[concept.validation], torch.tensor(weights), own) > 0) & (own >= 0), own == concept.value
    return float((mask & inside).sum() / (mask | inside).sum())


def sgd(on: torch.Tensor, labels: torch.Tensor, concept: Concept) -> np.ndarray:
    x, own = on[concept.train], labels[concept.train]
    target, known = (own == concept.value).float(), own >= 0
    share = target.sum() / known.sum()
    balance = known * torch.where(target > 0, 1 - share, share)
    weights = torch.zeros(x.shape[1], requires_grad=True)
    optimiser = torch.optim.SGD([weights], RATE, MOMENTUM)
    for _ in range(EPOCHS):
        for small, wanted, weight in zip(x.split(BATCH), target.split(BATCH), balance.split(BATCH), strict=True):
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(scores(small, weights, labels), wanted, weight).backward()
            optimiser.step()
    return weights.detach().numpy()


@Job(scenes, (100, 1000), [BLOCK], "iou_combined", None, "SGD")
def net2vec(s: Subject) -> float:
    on, labels = fired(*s.twin.activations(s.x, [BLOCK])), s.annotations["concepts"]
    found = ConceptMaps([*map(runs_of, labels.numpy())], labels.shape[1:]).concepts(s.ids, {}, 0, None)
    return np.mean([iou(on, labels, own, sgd(on, labels, own)) for own in found])
