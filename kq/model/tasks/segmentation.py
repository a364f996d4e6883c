"""One class for each position of the input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import scipy

from kq.errors import Error, listing
from kq.graph.build import Tensor
from kq.model.tasks.aim import Aim
from kq.model.tasks.base import Task, per_sample
from kq.model.tasks.classification import ACCURACY, class_scores, divergence, through_softmax
from kq.plugin.result import Estimate, Quantity

if TYPE_CHECKING:
    from kq.data import Batch, Samples
    from kq.model.adapter import Model

BACKGROUND = "background"


class Segmentation(Task):
    """The answer is the logits, as (samples, classes, *positions). A single logit z counts as the scores 0 and z."""

    name = "segmentation"
    loss_in_nats = True
    quantities: ClassVar = {
        "iou": Quantity("a class's intersection over union, over the whole data set", "", "higher", (0, 1)),
        "accuracy": ACCURACY,
    }

    @property
    def channels(self) -> int:
        return self.layer.shape[self.layer.axes.index("channel")] or 0 if "channel" in self.layer.axes else 1

    @property
    def width(self) -> int:
        return max(2, self.channels)

    def misfit(self) -> str:
        return "" if "spatial" in self.layer.axes and self.channels else "a map of scores for each class"

    def read(self, y: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        axes = self.layer.axes
        y = y.moveaxis(axes.index("channel"), 1) if "channel" in axes else y.reshape(y.shape[0], 1, *y.shape[1:])
        return class_scores(y, self.form)

    def decide(self, answer: np.ndarray) -> np.ndarray:
        return _largest(iter(answer.swapaxes(0, 1)))  # argmax would first copy the classes to the last axis

    def check(self, model: Model, data: Samples) -> None:
        self._true(data.batch([0]))

    def judge(self, answer: np.ndarray, batch: Batch) -> dict[str, Any]:
        counts = np.empty((3, len(batch), self.width))
        for i, (logits, true) in enumerate(zip(answer, self._true(batch), strict=True)):
            said = _largest(_interpolated(one, true.shape) for one in logits)[known := true >= 0]
            true = true[known]
            counts[:, i] = [np.bincount(x, minlength=self.width) for x in (true[said == true], true, said)]
        return {"_both": counts[0], "_true": counts[1], "_either": counts[1] + counts[2] - counts[0]}

    def score(self, values: dict[str, np.ndarray], data: Samples, seed: int) -> dict[str, Any]:
        seen = np.flatnonzero(values["_either"].any(axis=0))
        both, either, n = values["_both"][:, seen], values["_either"][:, seen], len(data)
        accuracy = Estimate.ratio_of_sums(both.sum(axis=1), values["_true"].sum(axis=1), "no pixel has a class")
        if not len(seen):
            return {"iou": accuracy, "accuracy": accuracy}
        iou = both.sum(axis=0) / either.sum(axis=0)
        influence = ((both - iou * either) / either.mean(axis=0)).mean(axis=1)
        error = np.sqrt((influence**2).sum() / (n * (n - 1))) if n > 1 else np.nan
        names = {number: data.concept_names.get(value) for value, number in self._classes(data).items()}
        each = {
            names.get(number) or self.name_of(number): Estimate.ratio_of_sums(both[:, k], either[:, k], "")
            for k, number in enumerate(seen.tolist())
        }
        return {"iou": {"": Estimate.with_error(iou.mean(), error, n, n - 1)} | each, "accuracy": accuracy}

    def errors(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        counts = self.judge(answer, batch)
        pixels = counts["_true"].sum(axis=1)
        return (pixels - counts["_both"].sum(axis=1)) / np.maximum(pixels, 1)

    def training_gradient(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        true = np.array([_nearest(one, answer.shape[2:]) for one in self._true(batch)])
        return (scipy.special.softmax(answer, axis=1) - np.moveaxis(self.marks(true), -1, 1)) * (true >= 0)[:, None]

    def distance(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
        return per_sample(divergence(reference, other, axis=1)).mean(axis=1)

    def loss(self, answer: Tensor, reference: Tensor, weights: Tensor) -> Tensor:
        return answer.op.LogSoftmax(answer, axis=1) * -answer.op.Relu(weights)

    def response(self, answer: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(answer, axis=1)

    def response_gradient(self, answer: np.ndarray, cotangent: np.ndarray, batch: Batch) -> np.ndarray:
        return through_softmax(answer, cotangent, axis=1)

    def pick(self, aim: Aim) -> np.ndarray:
        """The class's mean logit where the model gives it, or everywhere if it gives it nowhere."""
        weights, unnamed = np.zeros(aim.answer.shape, np.float32), self._background(aim.batch.data)
        for own, said in zip(weights, self.decide(aim.answer), strict=True):
            areas = np.bincount(said.ravel(), minlength=self.width).astype(float)
            areas[unnamed] = np.minimum(areas[unnamed], 0.5)  # it is the main class only where there is no other
            number = areas.argmax() if aim.is_default else self.number(aim.target)
            where = said == number if areas[number] else np.ones(said.shape)
            own[number] = where / where.sum()
        return weights - weights[:, ::-1] if self.channels == 1 else weights

    def captions(self, aim: Aim) -> list[str]:
        totals = aim.weights.reshape(*aim.weights.shape[:2], -1).sum(axis=2)
        return [f"the pixels of class {self.name_of(number)}" for number in totals.argmax(axis=1)]

    def _background(self, data: Samples) -> list[int]:
        """The classes that stand for no concept."""
        if len(self.names) == self.width:
            return [n for n, name in enumerate(self.names) if name.strip("_").lower() == BACKGROUND]
        return [] if sorted(data.concept_names) == list(range(1, self.width + 1)) else [0]

    def _classes(self, data: Samples) -> dict[int, int]:
        """The model's class for each value of the concept maps."""
        background = dict(enumerate(self._background(data)[:1]))
        if len(self.names) == self.width and data.concept_names:
            numbers = {name.lower(): n for n, name in enumerate(self.names)}
            named = {value: name.lower() for value, name in data.concept_names.items()}
            return background | {value: numbers[name] for value, name in named.items() if name in numbers}
        first = 0 if background or self.names else 1
        return {n + first: n for n in range(self.width)}

    def _true(self, batch: Batch) -> np.ndarray:
        """Each position's class, and -1 where it has none."""
        if self.width == 2 and batch.concepts is None and batch.masks is not None:
            return batch.masks.astype(int)
        batch.data.require("concepts", "A segmentation's score")
        assert batch.concepts is not None
        classes, (places, values) = self._classes(batch.data), pd.factorize(batch.concepts.ravel())
        if strange := sorted({x for x in (*values.tolist(), *batch.data.concept_names) if x > 0} - classes.keys()):
            raise Error(
                f"The concepts {listing(batch.data.concept_names.get(x, x) for x in strange)} are not among the "
                f"model's {self.width} classes. Give the maps the model's own numbers, or the same names as it has."
            )
        return np.array([classes.get(x, -1) for x in values.tolist()])[places].reshape(batch.concepts.shape)


def _largest(maps: Iterator[np.ndarray]) -> np.ndarray:
    """Which of the maps is largest at each position. Only one at a time is in memory."""
    best = next(maps)
    numbers = np.zeros(best.shape, np.int32)
    for number, values in enumerate(maps, 1):
        numbers, best = np.maximum(numbers, (values > best) * np.int32(number)), np.maximum(best, values)
    return numbers


def _interpolated(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Linearly, and one axis at a time, which is many times quicker than scipy's zoom."""
    for axis in reversed(range(values.ndim)):
        if (own := values.shape[axis]) != shape[axis]:
            share, before = np.modf(((np.arange(shape[axis]) + 0.5) * own / shape[axis] - 0.5).clip(0, own - 1))
            first, second = (values.take(before.astype(int) + n, axis, mode="clip") for n in (0, 1))
            values = first + (second - first) * share.astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values


def _nearest(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape == shape:
        return values
    return scipy.ndimage.zoom(values, np.divide(shape, values.shape), order=0, mode="nearest", grid_mode=True)
