"""One scalar of each sample's answer, with the passes that explain it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from kq.model.passes import Backward

if TYPE_CHECKING:
    from kq.data import Batch
    from kq.model.adapter import Model
    from kq.model.tasks.base import Task

Target = str | int | np.ndarray  # "predicted", "label", or what the task takes: a class, a continuation, a vector


class Aim:
    """The scalar to explain of each sample's answer, with its `task`, `weights` and `captions`.

    For a batch of one sample, a layer's `values` may have any number of rows.
    """

    def __init__(self, task: Task, model: Model, batch: Batch, target: Target) -> None:
        self.task, self.model, self.batch, self.target, self.inputs = task, model, batch, target, batch.inputs
        self.is_default, self.is_label = (isinstance(target, str) and target == x for x in ("predicted", "label"))

    @functools.cached_property
    def answer(self) -> np.ndarray:
        """The model's own."""
        return self.model.answer(self.inputs, task=self.task)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        return np.asarray(self.task.pick(self), np.float32)

    @property
    def captions(self) -> np.ndarray:
        return np.array(self.task.captions(self))

    def answer_from(self, layer: str, values: np.ndarray) -> np.ndarray:
        """The answer, where the model goes on from these values of a layer."""
        return self.model.answer(self.inputs, start={layer: values}, task=self.task)

    def value(self, layer: str, values: np.ndarray) -> np.ndarray:
        """The scalar, where the model goes on from these values of a layer."""
        return self.task.explained(self.answer_from(layer, values), self.weights)

    def backward(
        self, wrt: str | Iterable[str] | None = None, *, weights: Mapping[str, np.ndarray] | None = None
    ) -> Backward:
        """The answer, some layers, and the scalar's gradient by them. By default, the layer is `model.entry`."""
        cotangent = None if self.is_default and self.task.explains_in_one_pass else self.task.cotangent(self)
        found = self.model.backward(self.inputs, cotangent, wrt=wrt, task=self.task, weights=weights)
        self.answer = found.scores
        if (unanswered := np.isnan(found.scores).reshape(len(found.scores), -1).any(axis=1)).any():
            for name in found.gradients.keys() - self.model.weights.keys():  # a gradient can be finite even so
                found.gradients[name] = np.where(unanswered, np.nan, found.gradients[name].T).T
        return found

    def loss(self, layer: str, values: np.ndarray, unit: np.ndarray | float = 1) -> tuple[np.ndarray, np.ndarray]:
        """The task's loss against the model's own answer, from these values of a layer on, and its gradient by them."""
        reference, weights = (
            np.broadcast_to(x, (len(values), *x.shape[1:])) for x in (self.answer, self.weights / unit)
        )
        return self.model.loss(self.inputs, reference, weights, layer, values, self.task)
