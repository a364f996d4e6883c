"""Stiffness (Fort et al., 2019): whether a gradient step on one sample also helps another."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import scipy

import kq
from kq_generalization.pairs import products

MOST_SAMPLES = 20_000
PAIRS = {"": "all pairs of samples", "_within": "pairs of one class", "_between": "pairs of different classes"}


@kq.metric(
    quantities={
        kind + pairs: kq.Quantity(f"mean {what} of two loss gradients, over {which}", "", None, (-1, 1))
        for kind, what in (("sign", "sign of the product"), ("cosine", "cosine"))
        for pairs, which in PAIRS.items()
    },
    arrays={
        "sign_by_class": "the mean sign for each pair of the classes that the data holds, in sorted order",
        "cosine_by_class": "the same for the cosine",
    },
    needs=["score", "errors", "weight gradients"],
    citation="Fort, Nowak, Jastrzebski and Narayanan (2019), Stiffness: a new perspective on generalization",
)
def stiffness(
    model: kq.Model, data: kq.Samples, seed: int, *, sketch: Annotated[int, kq.Range(at_least=64)] = 32768
) -> dict[str, Any]:
    """Whether learning from one sample helps on the others."""
    has_classes = "classifier" in model.task.offers
    given = data.model_labels() if has_classes else np.zeros(len(data))
    classes, first, labels = np.unique(given, return_index=True, return_inverse=True)
    own = labels[:, None] == np.arange(len(classes))
    stored, moves, error = directions(model, data, sketch, seed)

    # For each sample and class, totals over its partners: their number, signs, cosines, and the signs in doubt.
    totals, numbers = np.zeros((4, *own.shape)), np.arange(len(data))
    for rows, columns, block in products(stored):
        paired = moves[rows, None] & moves[columns] & (numbers[rows, None] != numbers[columns])
        cosine = paired * block
        doubt = (cosine != 0) * scipy.special.erfc(np.abs(cosine) / (error * np.sqrt(2)))
        totals[:, rows] += [term @ own[columns].astype(float) for term in (paired, np.sign(cosine), cosine, doubt)]

    results: dict[str, Any] = {}
    counts, signs, cosines, doubts = totals
    for kind, sums, unsure in (("sign", signs, doubts), ("cosine", cosines, 0 * doubts)):
        terms = np.stack([counts, sums, unsure])
        results[kind] = mean(terms.sum(axis=2))
        if not has_classes:
            continue
        same = (terms * own).sum(axis=2)
        each = {data.label_name(i): mean(same[:, own[:, k]]) for k, i in enumerate(first)}
        results |= {
            f"{kind}_within": {"": mean(same)} | each,
            f"{kind}_between": mean(terms.sum(axis=2) - same),
            f"{kind}_by_class": own.T @ sums / np.where(own.T @ counts, own.T @ counts, np.nan),
        }
    return results


@stiffness.check
def has_weights(model: kq.Model, data: kq.Samples) -> None:
    if not model.learned():
        raise kq.Error("stiffness needs floating-point weights, and the model has none. Measure it before quantising.")
    if not 3 <= len(data) <= MOST_SAMPLES:
        raise kq.Error(f"stiffness compares every pair of samples, and takes 3 to {MOST_SAMPLES:,}, not {len(data):,}.")


def directions(model: kq.Model, data: kq.Samples, sketch: int, seed: int) -> tuple[kq.Stored, np.ndarray, float]:
    """Each sample's gradient at unit length, whether it has one, and the error that the sketch gives a cosine."""
    task, names = model.task, model.learned()
    length = sum(model.weights[name].size for name in names)
    stored, moves = kq.Stored((len(data), min(length, sketch))), np.empty(len(data), bool)
    shortened = folding(length, sketch, seed) if length > sketch else np.asarray

    def store(indices: list[int]) -> None:
        feeds = model.feeds((batch := data.batch(indices)).inputs)
        pulls = task.training_gradient(model.answer(feeds), batch)

        def store_one(row: int) -> None:
            sample = {name: x[row, None] for name, x in feeds.items()}
            gradients = model.backward(sample, pulls[row, None], wrt=names, task=task).gradients.values()
            way = shortened(np.concatenate([gradient.ravel() for gradient in gradients]))
            size = np.sqrt(np.square(way).sum())  # a norm by BLAS would wake its threads, which then fight ours
            moves[indices[row]] = size != 0
            stored.write([indices[row]], way[None] / (size or 1))

        model.device.map(store_one, range(len(batch)))

    model.device.map(store, data.groups(model.batch_size(data.batch([0]).inputs)))
    return stored, moves, sketch**-0.5 if length > sketch else 1e-30


def folding(length: int, sketch: int, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Folds a long vector onto `sketch` values, which keeps cosines to 1 / sqrt(sketch)."""
    rng, pieces = np.random.default_rng(abs(seed)), []
    for start in range(0, length, sketch):
        count = min(sketch, length - start)
        flips = np.unpackbits(np.frombuffer(rng.bytes(count // 8 + 1), np.uint8), count=count)
        pieces.append((start, int(rng.integers(sketch)), 1 - 2 * flips.view(np.int8)))

    def fold(whole: np.ndarray) -> np.ndarray:
        folded = np.zeros(2 * sketch, np.float32)
        for start, shift, signs in pieces:
            folded[shift:][: len(signs)] += whole[start : start + sketch] * signs
        return folded[:sketch] + folded[sketch:]

    return fold


def mean(terms: np.ndarray) -> kq.Estimate:
    """Over pairs, from each sample's totals. The interval is widened by the signs that the sketch may have flipped."""
    (counts, sums, _), (count, total, unsure) = terms, terms.sum(axis=1)
    if not (count > 2 * counts).all():
        return kq.Estimate.undefined("too few such samples have a gradient", len(counts))
    found = kq.Estimate.from_jackknife(total / count, (total - 2 * sums) / (count - 2 * counts))
    return kq.Estimate(found.value, found.low - unsure / count, found.high + unsure / count, found.n)
