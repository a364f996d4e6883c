"""Tries a graph on samples, and sets its answers against the reference's."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from kq.data import Batch, Samples
from kq.errors import Error
from kq.model import Model
from kq.plugin.result import Estimate
from kq.runtime import Device, Feeds, Program, Session

Run = Callable[[Feeds], list[np.ndarray]]
Result = tuple[float, float, float, float]  # a sample's values of a Trial
STEP = 1 / 255  # of a quantised probability
MANY = 0.2  # so many changed answers are never healthy, however close the calls were


@dataclass(frozen=True)
class Trial:
    """One value a sample. `changed` is NaN for a task without decisions, and `errors` for data without labels."""

    severity: np.ndarray  # the distance from the reference's answer, as a share of the usual one
    changed: np.ndarray
    errors: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, results: Sequence[Result]) -> Self:
        return cls(*np.array(results, float).T)

    def is_healthy(self, tolerance: float) -> bool:
        changed = Estimate.of_share(np.nansum(self.changed), len(self.changed))
        return bool(self.severity.mean() <= tolerance and changed.low <= MANY)


class Expected(NamedTuple):
    batch: Batch
    answer: np.ndarray
    probabilities: np.ndarray | None  # the output, if it holds those
    seconds: float


class Bench:
    """Holds the reference's answers. Samples run singly, as a dynamic quantiser's result depends on its batch."""

    def __init__(self, model: Model, data: Samples, original: Program, quantised: Program) -> None:
        self.model, self.data, index = model, data, model.compiler.index
        self._task = replace(model.task, layer=model.layer(index.name_of(index.head.output)), form=index.head.form)
        theirs, own = ([x.name for x in one.proto.graph.output] for one in (original, quantised))
        names = [layer.tensor for layer in self._task.layers]
        if odd := [x for x in names if x not in theirs or (x not in own and len(own) != len(theirs))]:
            raise Error(f"Both models must have the output {odd[0]!r}. Choose one that they share with output=.")
        self._places = [(own if name in own else theirs).index(name) for name in names]
        self._original, self._original_places = runner(original), [theirs.index(name) for name in names]
        self._inputs = {x.name: x.type.tensor_type for x in quantised.proto.graph.input}
        declared = [x.shape.dim[0].dim_value for x in self._inputs.values() if x.shape.dim]
        self._rows = max([model.compiler.network.rows[0], *declared])
        self.expected: dict[int, Expected] = {}
        self.contrast = math.nan

    def feeds(self, batch: Batch) -> Feeds:
        """One sample, as often as a graph with a fixed batch needs it."""
        arrays = self.model.feeds(batch.inputs)
        arrays = dict(zip(self._inputs, arrays.values(), strict=True)) if len(arrays) == 1 else arrays
        types = {name: tensor_dtype_to_np_dtype(x.elem_type) for name, x in self._inputs.items()}
        return {name: np.repeat(x, self._rows, axis=0).astype(types[name]) for name, x in arrays.items()}

    def learn(self, indices: list[int]) -> Trial:
        """Take the reference's answers. The first samples that come also settle their usual distance."""

        def expect(i: int) -> Expected:
            outputs, seconds = self._outputs(self._original, batch := self.data.batch([i]), self._original_places)
            are_probabilities = self._task.form in ("distribution", "probability")
            return Expected(batch, self._read(batch, outputs), outputs[0] if are_probabilities else None, seconds)

        self.expected |= zip(indices, self.model.device.map(expect, indices), strict=True)
        if math.isnan(self.contrast):
            alike = max(self.data.groups(32, indices), key=len)
            answers = np.concatenate([self.expected[i].answer for i in alike])
            self.contrast = self._task.contrast(answers, self.data.batch(alike)) or 1
        return Trial.of([self._judged(i, self.expected[i].answer, self.expected[i].seconds) for i in indices])

    def trial(self, run: Run, indices: list[int], give_up: float = math.inf) -> Trial:
        """It stops as soon as the mean severity of all the samples must pass `give_up`."""
        results: list[Result] = []
        for first in range(0, len(indices), wave := self.model.device.threads):
            results += self.model.device.map(lambda i: self._judged(i, *self.answer(run, i)), indices[first:][:wave])
            if sum(result[0] for result in results) > give_up * len(indices):
                break
        return Trial.of(results)

    def answer(self, run: Run, i: int) -> tuple[np.ndarray, float]:
        """That of the quantised model or of a repair of it, and the seconds that it took."""
        batch, _, exact, _ = self.expected[i]
        [first, *others], seconds = self._outputs(run, batch, self._places)
        if exact is not None:  # a probability that is rounded to 0 would lie infinitely far from any other
            first = np.where(np.isin(first, (0, 1)), np.clip(exact, first - STEP, first + STEP), first)
        return self._read(batch, [first, *others]), seconds

    def _outputs(self, run: Run, batch: Batch, places: list[int]) -> tuple[list[np.ndarray], float]:
        feeds, started = self.feeds(batch), time.thread_time()
        outputs = run(feeds)
        return [outputs[place][:1] for place in places], time.thread_time() - started

    def _read(self, batch: Batch, outputs: list[np.ndarray]) -> np.ndarray:
        start = {layer.name: x for layer, x in zip(self._task.layers, outputs, strict=True)}
        return self.model.answer(batch.inputs, start=start, task=self._task)

    def _judged(self, i: int, answer: np.ndarray, seconds: float) -> Result:
        (batch, expected, *_), task = self.expected[i], self._task
        with np.errstate(all="ignore"):
            [severity] = task.distance(expected, answer, batch) / self.contrast
            [changed] = [math.nan] if (share := task.changed(expected, answer, batch)) is None else share
        if not math.isfinite(severity):
            severity, changed = 1, np.maximum(changed, 1)  # as far as another sample's answer
        return severity, changed, task.errors(answer, batch)[0] if self._has_labels else math.nan, seconds

    @functools.cached_property
    def _has_labels(self) -> bool:
        """Whether the data has any that suit the task."""
        try:
            self._task.check(self.model, self.data)
            batch, answer, *_ = next(iter(self.expected.values()))
            self._task.errors(answer, batch)
        except Error:
            return False
        return True


def runner(program: Program) -> Run:
    return Session(program, Device()).run
