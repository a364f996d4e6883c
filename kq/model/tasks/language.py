"""The next token, at each position of a text."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy

from kq.data import tokens
from kq.errors import Error
from kq.graph.build import Tensor
from kq.model.passes import Backward
from kq.model.tasks.aim import Aim, Target
from kq.model.tasks.base import Task
from kq.model.tasks.classification import as_logits, divergence, through_softmax
from kq.plugin.result import Estimate, Quantity

if TYPE_CHECKING:
    from kq.data import Batch, Samples
    from kq.model.adapter import Model

LEAK = 0.1  # the most that a later token may move earlier logits, as a share of its own. Rounding moves them a little


class Language(Task):
    """The answer is the logits, as (samples, positions, vocabulary)."""

    name = "language"
    loss_in_nats = has_odds = True
    quantities: ClassVar = {
        "loss": Quantity("mean loss on a token of the text, or of the reference", "nats", "lower", (0, math.inf)),
        "perplexity": Quantity("exp of that loss", "", "lower", (1, math.inf)),
    }

    @property
    def width(self) -> int:
        return self.layer.shape[-1] or 0

    def misfit(self) -> str:
        return "" if len(self.layer.shape) == 3 and self.width else "the next token's scores at each position"

    def read(self, y: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return as_logits(y, self.form)

    def check(self, model: Model, data: Samples) -> None:
        batch = data.longest()
        if not model.signature.inputs[0].is_token_ids:
            raise Error("A perplexity needs a model that takes token ids. Choose another task with task=.")
        places, other = np.flatnonzero(self.real(batch)), _by_name(batch)
        ids = other[model.signature.inputs[0].name]
        ids[0, places[-1]] = ids[0, places[-1]] - 1 if ids[0, places[-1]] > 1 else ids[0, places[-1]] + 1
        moved = np.abs(model.answer(other) - model.answer(batch.inputs))[0, places].max(axis=1)
        if moved[:-1].max(initial=0) > LEAK * moved[-1]:
            raise Error("The model sees the tokens that it should predict, so it has no perplexity. Use a causal one.")

    def judge(self, answer: np.ndarray, batch: Batch) -> dict[str, Any]:
        each = zip(answer, batch.main, self.real(batch), strict=True)
        return self.losses((logits[real][:-1], ids[real][1:]) for logits, ids, real in each)

    def losses(self, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
        """From each sample's logits, and the tokens that they should predict."""
        totals = []
        for logits, following in pairs:
            logits = logits - logits.max(axis=1, keepdims=True)  # scipy's logsumexp takes several times as long
            losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), following]
            totals.append((losses.sum(dtype=float), len(losses)))
        return dict(zip(("_loss", "_tokens"), np.transpose(totals), strict=True))

    def score(self, values: dict[str, np.ndarray], data: Samples, seed: int) -> dict[str, Any]:
        loss = Estimate.ratio_of_sums(values["_loss"], values["_tokens"], "no text has two tokens")
        with np.errstate(over="ignore"):
            value, low, high = np.exp([loss.value, loss.low, loss.high])
        return {"loss": loss, "perplexity": replace(loss, value=value, low=low, high=high)}

    def errors(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        counted = self._followed(batch)
        wrong = (self.decide(answer) != np.roll(batch.main, -1, axis=1)) & counted
        return wrong.sum(axis=1) / np.maximum(counted.sum(axis=1), 1)

    def training_gradient(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        true = self.marks(np.roll(batch.main, -1, axis=1))
        return (scipy.special.softmax(answer, axis=2) - true) * self._followed(batch)[..., None]

    def decide(self, answer: np.ndarray) -> np.ndarray:
        return answer.argmax(axis=2)

    def distance(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
        each = zip(reference, other, self.counted(reference, batch), strict=True)
        return np.array([divergence(first[real], second[real], axis=1).mean() for first, second, real in each])

    def changed(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
        return np.mean(self.decide(reference) != self.decide(other), axis=1, where=self.counted(reference, batch))

    def loss(self, answer: Tensor, reference: Tensor, weights: Tensor) -> Tensor:
        return answer.op.LogSoftmax(answer, axis=2) * -weights

    def aim(self, model: Model, batch: Batch, target: Target) -> Aim:
        return Continuation(self, model, batch, target)

    def explained(self, answer: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The log-probability of the tokens."""
        used = weights.any(axis=(0, 2))
        return super().explained(scipy.special.log_softmax(answer[:, used], axis=2), weights[:, used])

    def log_odds(self, answer: np.ndarray, weights: np.ndarray) -> np.ndarray:
        chance = self.explained(answer.astype(float), weights)
        return chance - np.log(np.maximum(-np.expm1(chance), np.finfo(float).eps))

    def cotangent(self, aim: Aim) -> np.ndarray:
        cotangent, used = aim.weights.copy(), aim.weights.any(axis=2)
        cotangent[used] -= scipy.special.softmax(aim.answer[used], axis=1)
        return cotangent

    def response(self, answer: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(answer, axis=2)

    def response_gradient(self, answer: np.ndarray, cotangent: np.ndarray, batch: Batch) -> np.ndarray:
        return through_softmax(answer, cotangent, axis=2) * self.counted(answer, batch)[..., None]

    def captions(self, aim: Aim) -> list[str]:
        tokenizer = aim.model.signature.card.tokenizer
        said = (tokens.readable(own[own.any(axis=1)].argmax(axis=1).tolist(), tokenizer) for own in aim.weights)
        return [f"the continuation {' '.join(words)!r}" for words in said]

    def counted(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        """The positions of an answer that are not padding."""
        return self.real(batch)

    def real(self, batch: Batch) -> np.ndarray:
        return self.padding.real(_by_name(batch)) if self.padding else np.ones(batch.main.shape[:2], bool)

    def _followed(self, batch: Batch) -> np.ndarray:
        real = self.real(batch)
        return real & np.pad(real[:, 1:], [(0, 0), (0, 1)])


class Continuation(Aim):
    """The tokens that follow each text. All but the last of them join the input, but no caller sees their positions."""

    def __init__(self, task: Language, model: Model, batch: Batch, target: Target) -> None:
        super().__init__(task, model, batch, target)
        self._ids = None if self.is_default else self._tokens()
        real, count = task.real(batch), 1 if self._ids is None else len(self._ids)
        self._length, self._rows = real.shape[1], np.arange(len(batch))[:, None]
        self._places = (self._length - 1 - real[:, ::-1].argmax(axis=1))[:, None] + np.arange(count)
        self._own: dict[str, np.ndarray] = {}
        if self._ids is not None and count > 1:
            room = [(0, 0), (0, max(0, self._places.max() + 1 - self._length))]
            self.inputs = {name: np.pad(x, room, "edge") for name, x in _by_name(batch).items()}
            for name, x in self.inputs.items():
                onwards = x[self._rows, self._places[:, :1]] + (np.arange(1, count) if name == "position_ids" else 0)
                x[self._rows, self._places[:, 1:]] = (
                    self._ids[:-1] if name == model.signature.inputs[0].name else onwards
                )

    @functools.cached_property
    def weights(self) -> np.ndarray:
        weights = np.zeros(self.answer.shape, np.float32)
        ids = self.answer[self._rows, self._places].argmax(axis=2) if self._ids is None else self._ids
        weights[self._rows, self._places, ids] = 1
        return weights

    def answer_from(self, layer: str, values: np.ndarray) -> np.ndarray:
        return super().answer_from(layer, self._continued(layer, values))

    def backward(
        self, wrt: str | Iterable[str] | None = None, *, weights: Mapping[str, np.ndarray] | None = None
    ) -> Backward:
        found = super().backward(wrt, weights=weights)
        values, gradients = (
            {name: self._cut(name, x) for name, x in named.items()} for named in (found.values, found.gradients)
        )
        return Backward(found.scores, values, gradients)

    def loss(self, layer: str, values: np.ndarray, unit: np.ndarray | float = 1) -> tuple[np.ndarray, np.ndarray]:
        losses, gradient = super().loss(layer, self._continued(layer, values), unit)
        return losses, self._cut(layer, gradient)

    def _tokens(self) -> np.ndarray:
        ids: Any = self.target
        if isinstance(ids, str) and not self.is_label and (tokenizer := self.model.signature.card.tokenizer):
            ids = tokens.load_tokenizer(tokenizer, tokens.MAX_TOKENS).encode(ids, add_special_tokens=False).ids
        ids = np.ravel(ids)
        if ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0 or ids.max() >= self.task.width:
            raise Error(
                f"A language model's target is token ids below {self.task.width}, or text if it has a tokenizer."
            )
        return ids

    def _cut(self, layer: str, x: np.ndarray) -> np.ndarray:
        axes = () if layer in self.model.weights else self.model.layer(layer).axes
        return x[tuple(slice(self._length if role == "token" else None) for role in axes)]

    def _continued(self, layer: str, values: np.ndarray) -> np.ndarray:
        if self._places.shape[1] == 1:
            return values
        if layer not in self._own:
            self._own |= self.model.activations(self.inputs, layer)
        whole = np.broadcast_to(self._own[layer], (len(values), *self._own[layer].shape[1:])).copy()
        real = self.model.real_positions(self.batch.inputs, layer)
        np.copyto(self._cut(layer, whole), values, where=True if real is None else real)
        return whole


def _by_name(batch: Batch) -> dict[str, np.ndarray]:
    """A copy of the inputs."""
    inputs = batch.inputs if isinstance(batch.inputs, dict) else {batch.data.signature.inputs[0].name: batch.inputs}
    return {name: x.copy() for name, x in inputs.items()}
