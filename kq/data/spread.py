"""How much a model's input varies over a data set, which sets the scale of the noise."""

import numpy as np

from kq.signature import Input

Moments = tuple[int, np.ndarray, np.ndarray]  # a count, a mean, and the sum of squares about it


class Spread:
    """A running standard deviation, by Chan's update, which a large mean does not upset. NaN until a sample is added.

    A table's columns and a series' channels may each have a unit of their own, so they are kept apart.
    """

    def __init__(self, spec: Input) -> None:
        self._axes = axes = spec.axes[1:]
        self._apart = axes.index("channel") if "channel" in axes and "spatial" not in axes else None
        self._count, self._mean, self._squares = 0, np.zeros(()), np.zeros(())

    def moments(self, sample: np.ndarray) -> Moments:
        values = sample.astype(np.float64)
        values = values.ravel() if self._apart is None else np.atleast_2d(np.moveaxis(values, self._apart, -1))
        values -= (mean := values.mean(axis=0))
        return len(values), mean, np.square(values, out=values).sum(axis=0)

    def add(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        step, share = mean - self._mean, count / (self._count + count)
        self._squares = self._squares + squares + step**2 * self._count * share
        self._mean = self._mean + step * share
        self._count += count

    def by_channel(self) -> np.ndarray:
        """One for each column or channel that is kept apart, shaped to broadcast against a sample. Else one number."""
        deviations = np.asarray(np.sqrt(self._squares / (self._count or np.nan)))
        return deviations[:, None] if self._axes == ("channel", "token") else deviations

    def scale(self) -> np.ndarray:
        """One for each column of a table. Else one number, over all values together."""
        if self._axes == ("channel",) or self._apart is None:
            return self.by_channel()
        return np.asarray(np.sqrt(np.mean(self.by_channel() ** 2) + self._mean.var()))
