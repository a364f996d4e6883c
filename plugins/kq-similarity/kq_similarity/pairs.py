"""What the three measures share."""

import numpy as np

import kq

CONSTANT = "a layer is the same for every sample, or not finite"


def require(metric: str, data: kq.Samples, least: int) -> None:
    if len(data) < least:
        raise kq.Error(f"{metric} needs at least {least} samples, and the data has {len(data)}.")


def varies(features: np.ndarray) -> bool:
    """By more than float32's rounding."""
    return bool(np.ptp(features, axis=0).max() > 1e-6 * np.abs(features).max())
