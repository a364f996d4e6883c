"""The success rate of each class, and how evenly it is spread."""

import math
from typing import Any

import numpy as np
import scipy

import kq

REPLICATES = 2000


@kq.metric(
    quantities={
        "k": kq.Quantity("mean of the classes' success rates", "", "higher", (0, 1)),
        "evenness": kq.Quantity("entropy of the normalised success rates", "nats", "higher", (0, math.inf)),
        "accuracy": kq.Quantity("share of the samples that are classified correctly", "", "higher", (0, 1)),
    },
    arrays={
        "per_class": "each class's success rate, NaN for a class without samples",
        "predicted": "each sample's class",
    },
    needs=["labels", "classifier"],
    citation="Valsamara, Mademlis and Pitas, Quantifying the knowledge in deep neural networks: an overview, eq. 6-8",
)
def success_rate(model: kq.Model, batch: kq.Batch) -> dict[str, Any]:
    """How often the model is right, class by class."""
    scores = model.activations(batch.inputs, model.logits)[model.logits].reshape(len(batch), -1)
    if not np.isfinite(scores.max(axis=1)).all():
        raise kq.Error("The model's output is not finite. Check the inputs' preprocessing.")
    return {"predicted": scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)}


@success_rate.summary
def by_class(values: dict[str, np.ndarray], model: kq.Model, data: kq.Samples, seed: int) -> dict[str, Any]:
    labels, n = data.model_labels(), len(data)
    totals = np.bincount(labels, minlength=model.signature.n_classes or 0)
    hits = np.bincount(labels[values["predicted"] == labels], minlength=len(totals))
    seen = np.flatnonzero(totals)
    rates = hits[seen] / totals[seen]
    names = dict(zip(labels.tolist(), map(data.label_name, range(n)), strict=True))

    # Wilson's interval for the number of samples that would give k its variance, were they one class.
    effective = len(seen) ** 2 / (1 / totals[seen]).sum()
    k = kq.Estimate.of_share(rates.mean() * effective, effective, n=n)
    evenness = kq.Estimate.undefined("no sample is classified correctly", n)
    if rates.any():
        redrawn = np.random.default_rng(abs(seed)).beta(
            hits[seen] + 0.5, (totals - hits)[seen] + 0.5, (REPLICATES, len(seen))
        )
        evenness = kq.Estimate.from_replicates(_entropy(rates[None])[0], _entropy(redrawn), n)
    return {
        "k": {"": k} | {names[label]: kq.Estimate.of_share(hits[label], totals[label]) for label in seen},
        "evenness": evenness,
        "accuracy": values["predicted"] == labels,
        "per_class": np.where(totals > 0, hits / np.maximum(totals, 1), np.nan),
    }


def _entropy(rates: np.ndarray) -> np.ndarray:
    return scipy.special.entr(rates / rates.sum(axis=1, keepdims=True)).sum(axis=1)
