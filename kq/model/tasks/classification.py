"""One class a sample."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy

from kq.data.classes import model_classes
from kq.errors import Error
from kq.graph.build import Tensor
from kq.graph.head import Form
from kq.model.tasks.aim import Aim
from kq.model.tasks.base import Task
from kq.model.tasks.rates import better_order, evenness, rates
from kq.plugin.result import Quantity

if TYPE_CHECKING:
    from kq.data import Batch, Samples
    from kq.model.adapter import Model

TINY = 1e-30  # keeps the logarithm of a probability finite
TRIED = 32  # samples that show whether the answers fall among the data's classes
K = Quantity("mean of the classes' success rates", "", "higher", (0, 1))
ACCURACY = Quantity("share of the answers that are right", "", "higher", (0, 1))


class Classification(Task):
    """The answer is the logits, as (samples, classes). A single logit z counts as the two scores 0 and z."""

    name = "classification"
    loss_in_nats = has_odds = True
    quantities: ClassVar = {
        "k": K,
        "evenness": Quantity("entropy of the normalised success rates", "nats", "higher", (0, math.inf)),
        "accuracy": ACCURACY,
    }
    arrays: ClassVar = {
        "per_class": "each class's success rate, NaN for a class without samples",
        "predicted": "what the model says of each sample",
        "class_map": "where the classes seem to be in another order, each with the output that stands for it",
    }

    @property
    def offers(self) -> set[str]:
        return super().offers | {"classifier"}

    @property
    def width(self) -> int:
        return max(2, super().width)

    @property
    def explains_in_one_pass(self) -> bool:
        return super().width > 1

    def misfit(self) -> str:
        if super().width == 1 and self.form == "one-signed":
            return "a logit or a probability, but it never crosses 0"
        return "one score a class" if self.layer.has_positions else super().misfit()

    def read(self, y: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return class_scores(super().read(y, inputs), self.form)

    def decide(self, answer: np.ndarray) -> np.ndarray:
        return answer.argmax(axis=1)

    def check(self, model: Model, data: Samples) -> None:
        """An embedding's largest entry falls anywhere, and a classifier's mostly among the data's few classes."""
        used, card = np.unique(data.model_labels()), model.signature.card
        is_known = card.task or card.classes or data.class_map or "distribution" in self.final_form
        if is_known or used[-1] + 1 != len(used) or not 1 < len(used) <= min(self.width / 4, len(data) / 2):
            return
        batches = data.batches(TRIED, indices=range(0, len(data), -(-len(data) // TRIED)))
        if np.mean(np.concatenate([self.decide(model.answer(x.inputs)) for x in batches]) < len(used)) < 0.5:
            raise Error(
                f"The labels run from 0 to {used[-1]}, but the model gives {self.width} numbers, and the largest is "
                "mostly none of those. If that is an embedding, give task='embedding' and use probe. If they are "
                "class scores, give class_map=, or task='classification'."
            )

    def judge(self, answer: np.ndarray, batch: Batch) -> dict[str, Any]:
        return {"predicted": self.decide(answer)}

    def score(self, values: dict[str, np.ndarray], data: Samples, seed: int) -> dict[str, Any]:
        labels, n = data.model_labels(), len(data)
        totals = np.bincount(labels, minlength=self.width)
        hits = np.bincount(labels[values["predicted"] == labels], minlength=len(totals))
        seen = np.flatnonzero(totals)
        last = dict(zip(labels.tolist(), range(n), strict=True))  # a sample of each class
        names = [data.label_name(last[label]) for label in seen]
        is_declared = data.class_map or model_classes(data.signature)
        outputs = None if is_declared else better_order(labels, values["predicted"])
        return ({} if outputs is None else {"class_map": np.column_stack([names, outputs.astype(str)])}) | {
            "k": rates(hits[seen], totals[seen], names, n),
            "evenness": evenness(hits[seen], totals[seen], seed),
            "accuracy": values["predicted"] == labels,
            "per_class": np.where(totals > 0, hits / np.maximum(totals, 1), np.nan),
        }

    def errors(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        return (self.decide(answer) != batch.data.model_labels()[batch.indices]).astype(float)

    def truth(self, batch: Batch) -> np.ndarray:
        return self.marks(batch.data.model_labels()[batch.indices])

    def training_gradient(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        """The cross-entropy's p - y, divided by 1 - p(y), as it would vanish for a confident sample."""
        true = self.truth(batch)
        return scipy.special.softmax(np.where(true, -np.inf, answer), axis=1) - true

    def distance(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
        return divergence(reference, other, axis=1)

    def loss(self, answer: Tensor, reference: Tensor, weights: Tensor) -> Tensor:
        return answer.op.LogSoftmax(answer, axis=1) * -answer.op.Relu(weights)

    def response(self, answer: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(answer, axis=1)

    def response_gradient(self, answer: np.ndarray, cotangent: np.ndarray, batch: Batch) -> np.ndarray:
        return through_softmax(answer, cotangent, axis=1)

    def pick(self, aim: Aim) -> np.ndarray:
        if aim.is_default:
            classes = self.decide(aim.answer)
        elif aim.is_label:
            classes = aim.batch.data.model_labels()[aim.batch.indices]
        else:
            classes = np.full(len(aim.batch), self.number(aim.target))
        marks = self.marks(classes)  # a single logit z speaks for class 1, and -z for 0
        return marks if self.explains_in_one_pass else 2 * marks - 1

    def log_odds(self, answer: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (answer * (weights > 0)).sum(axis=1) - np.logaddexp.reduce(
            np.where(weights > 0, -np.inf, answer), axis=1
        )

    def captions(self, aim: Aim) -> list[str]:
        return [f"class {self.name_of(number)}" for number in aim.weights.argmax(axis=1)]


def as_logits(y: Tensor, form: Form) -> Tensor:
    """For a model that gives probabilities with no logits behind them, as an ensemble's mean does."""
    if form == "distribution":
        return y.op.Log(y + TINY)
    return y.op.Log(y + TINY) - y.op.Log(y.op.Abs(1 - y) + TINY) if form == "probability" else y


def class_scores(y: Tensor, form: Form) -> Tensor:
    """Logits of two or more classes, which lie on axis 1."""
    return as_logits(y, form).pad(1, int(y.shape[1] == 1), 0)


def divergence(reference: np.ndarray, other: np.ndarray, axis: int) -> np.ndarray:
    """The Kullback-Leibler divergence between the distributions of two sets of logits."""
    first, second = (scipy.special.log_softmax(x.astype(float), axis=axis) for x in (reference, other))
    with np.errstate(invalid="ignore"):  # a class that both rule out
        return np.maximum(np.where(first == -np.inf, 0, np.exp(first) * (first - second)).sum(axis=axis), 0)


def through_softmax(logits: np.ndarray, cotangent: np.ndarray, axis: int) -> np.ndarray:
    p = scipy.special.softmax(logits.astype(float), axis=axis)
    return p * (cotangent - (cotangent * p).sum(axis=axis, keepdims=True))
