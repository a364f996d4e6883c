"""The part of the data that a costly metric gets when nobody asked for it by name."""

import dataclasses
from collections.abc import Container

import numpy as np

from kq import fitting
from kq.data import Samples
from kq.engine.outcome import Outcome
from kq.graph.cost import multiplications
from kq.model import Model

BUDGET = 2e12  # multiplications for one metric: about half a minute on two cores
CHEAP_PASSES = 2  # a metric that takes no more gets every sample
FEWEST, MOST = 4, 256  # samples. On a small network the time goes elsewhere than on multiplying


def in_turn(data: Samples, seed: int) -> np.ndarray:
    """The samples in a random order in which the classes take turns, so that any leading part stands for them all."""
    order = fitting.shuffled(data.ids, seed)
    if data.labels is None:
        return order
    by_class = order[np.argsort(labels := data.labels[order], kind="stable")]
    turn = np.empty(len(data), int)
    turn[by_class] = np.arange(len(data)) - np.searchsorted(np.sort(labels), data.labels[by_class])
    return order[np.argsort(turn[order], kind="stable")]


def affordable(passes: int, model: Model, data: Samples, seed: int) -> list[int] | None:
    """The samples that fit the budget, or None if all do. It is counted and not timed, so every machine agrees."""
    if passes <= CHEAP_PASSES:
        return None
    inputs = data.batch([max(range(len(data)), key=data.shapes.__getitem__)]).inputs
    count = int(np.clip(BUDGET / passes / max(multiplications(model.compiler.network, inputs), 1), FEWEST, MOST))
    return sorted(in_turn(data, seed)[:count].tolist()) if count < len(data) else None


def widened(outcome: Outcome, subset: list[int], count: int, apart: Container[str]) -> Outcome:
    """With a row for every sample in each array that has one for each of the subset. The others are NaN, or empty.

    The arrays that are set `apart` have rows for something else, such as classes, however many those are.
    """

    def widen(name: str, array: np.ndarray) -> np.ndarray:
        if name in apart or array.shape[:1] != (len(subset),):
            return array
        blank, dtype = ("", array.dtype) if array.dtype.kind == "U" else (np.nan, np.result_type(array, np.float32))
        whole = np.full((count, *array.shape[1:]), blank, dtype)
        whole[subset] = array
        return whole

    return dataclasses.replace(outcome, arrays={key: widen(key[1], array) for key, array in outcome.arrays.items()})
