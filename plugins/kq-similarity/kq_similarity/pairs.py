"""What the three measures share."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

import kq
from kq import fitting

T = TypeVar("T")
CONSTANT = "a layer is the same for every sample, or not finite"


def require(metric: str, data: kq.Samples, least: int) -> None:
    if len(data) < least:
        raise kq.Error(f"{metric} needs at least {least} samples, and the data has {len(data)}.")


def by_layer(function: Callable[[np.ndarray], T], layers: dict[str, np.ndarray], model: kq.Model) -> dict[str, T]:
    """The layers side by side, as a small decomposition cannot use several cores."""
    return dict(zip(layers, fitting.side_by_side(function, layers.values(), model.device.threads), strict=True))


def varies(features: np.ndarray) -> bool:
    """By more than float32's rounding."""
    low, high = features.min(axis=0), features.max(axis=0)
    return bool((high - low).max() > 1e-6 * max(high.max(), -low.min()))
