"""net2vec on coco against 30 epochs of SGD for each concept in PyTorch, both from cached activations."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import kq
from benchmarks.harness import LAST_STAGE, RESNET18, THREADS, Row, assets, race, timed
from kq.metrics.net2vec.concepts import Concept, ConceptMaps, runs_of
from kq.metrics.net2vec.filters import Filters
from kq.metrics.net2vec.metric import Scorer, net2vec

TOP, MIN_IMAGES = (net2vec.options[name].default for name in ("top", "min_images"))
EPOCHS, BATCH, MOMENTUM = 30, 64, 0.9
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


def run() -> Iterator[Row]:
    torch.set_num_threads(THREADS)
    folder, model = assets() / "data/coco", kq.load(RESNET18)
    dataset = kq.Dataset.read(folder / "images", concepts=folder / "masks")
    data = dataset.prepare(model.signature)
    activations = kq.Features(model, data, [LAST_STAGE], keep=True)[LAST_STAGE]
    labels = np.concatenate([batch.concepts for batch in data.batches(16)])
    maps = ConceptMaps([*map(runs_of, labels)], labels.shape[1:])
    concepts = [c for c in maps.concepts(data.ids, data.concept_names, 0, None) if len(c.images) >= MIN_IMAGES]
    filters = Filters(LAST_STAGE, activations, maps, TOP)
    given = fired(torch.from_numpy(activations[:])), torch.from_numpy(labels)

    learned = {}
    fit, everything, direct = race(
        lambda: learned.update(kq=[filters.together(concept)[0] for concept in concepts]),
        lambda: Scorer(maps, concepts, data.ids, 0).score(Filters(LAST_STAGE, activations, maps, TOP)),
        lambda: learned.update(sgd=[sgd(*given, concept) for concept in concepts]),
        rounds=3,
    )

    ours, theirs = (np.array([*map(partial(iou, *given), concepts, learned[way])]) for way in ("kq", "sgd"))
    gain = kq.PerSample(ours - theirs).mean()
    note = f"mean IoU {ours.mean():.4f} against {theirs.mean():.4f} (difference {gain.low:+.4f} to {gain.high:+.4f})"
    job, against = f"`net2vec`, ResNet-18's last stage, coco, {len(concepts)} concepts", "30 epochs of SGD in PyTorch"
    yield Row(f"{job}: the weights", fit, direct, against, 5, note)
    yield Row(f"{job}: every score", everything, direct, against, 5, "the baseline learns the weights only")
    whole, _ = timed(lambda: kq.measure(model, dataset, net2vec, layers=LAST_STAGE))
    yield Row(f"{job}: the whole `kq.measure`", whole, note="with reading the files, the forward pass and the plots")
