"""Ridge regression from streamed rows, with penalties chosen on training data alone."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import scipy

PENALTIES = (math.inf, 100, 10, 1, 0.1, 0.01, 1e-3, 1e-4, 0)
ROUNDING = 1e-6  # of a product of float32 rows. A penalty of this order keeps the equations positive definite
SKETCH = 64  # a penalty is chosen on this many random mixtures of the targets


@dataclasses.dataclass(frozen=True)
class Moments:
    """All that least squares needs to know of some rows. Moments add, so the rows can come in pieces."""

    gram: np.ndarray  # x' x
    cross: np.ndarray  # x' y
    count: int

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> Self:
        """From (rows, columns) and (rows, targets)."""
        return cls((x.T @ x).astype(float), x.T @ y, len(x))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.gram + other.gram, self.cross + other.cross, self.count + other.count)

    def solve(self, penalty: float | np.ndarray) -> np.ndarray:
        """The weights that minimise the mean squared error plus penalty x weight^2.

        There is one penalty for all columns, or one for each. An infinite one leaves its column out.
        """
        used, gram = self._penalised(np.broadcast_to(penalty, len(self.gram)))
        weights = np.zeros_like(self.cross)
        weights[used] = _solve(gram, self.cross[used])
        return weights

    def explained(self, weights: np.ndarray) -> float:
        """By how much these weights lower the rows' summed squared error, against predicting zero."""
        return float(np.sum(weights * (2 * self.cross - _product(self.gram, weights))))

    def _penalised(self, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns whose penalty is finite, and the matrix of their equations."""
        used = np.flatnonzero(np.isfinite(penalties))
        gram = self.gram.take(used, axis=0).take(used, axis=1)
        squares = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
        gram.flat[:: len(used) + 1] += penalties[used] * self.count + ROUNDING * math.sqrt(len(used)) * squares
        return used, gram


def cross_fit(folds: Sequence[Moments], blocks: Sequence[int]) -> list[np.ndarray]:
    """For each of three or more folds, weights from the other folds alone.

    The first column is the constant, which has no penalty. The rest have about unit size, and come in `blocks`.
    One block after another gets the penalty that does best on one of the training folds, or stays out if none helps.
    """
    targets = folds[0].cross.shape[1]
    mixtures = np.random.default_rng(0).standard_normal((targets, SKETCH), np.float32)
    sketches = [dataclasses.replace(x, cross=x.cross @ mixtures) for x in folds] if targets > SKETCH else folds

    def without(parts: Sequence[Moments], *left_out: int) -> Moments:
        return functools.reduce(operator.add, (part for k, part in enumerate(parts) if k not in left_out))

    weights = []
    for held in range(len(folds)):
        judge = (held + 1) % len(folds)
        penalties = _penalties(without(sketches, held, judge), sketches[judge], blocks)
        weights.append(without(folds, held).solve(penalties))
    return weights


def _penalties(training: Moments, judge: Moments, blocks: Sequence[int]) -> np.ndarray:
    chosen = np.repeat([0, math.inf], [1, sum(blocks)])
    for end, width in zip(1 + np.cumsum(blocks), blocks, strict=True):
        so_far = [Moments(x.gram[:end, :end].copy(), x.cross[:end], x.count) for x in (training, judge)]
        scores = [so_far[1].explained(weights) for weights in _with_each_penalty(so_far[0], chosen[: end - width])]
        chosen[end - width : end] = PENALTIES[np.argmax(scores)]
    return chosen


def _with_each_penalty(moments: Moments, settled: np.ndarray) -> Iterator[np.ndarray]:
    """The weights for each of `PENALTIES` on the last columns. The `settled` ones are eliminated once for them all."""
    width = len(moments.gram) - len(settled)
    yield moments.solve(np.append(settled, np.full(width, PENALTIES[0])))
    used, gram = moments._penalised(np.append(settled, np.zeros(width)))
    kept = len(used) - width
    equations = np.hstack([gram[:, kept:], moments.cross[used]])
    first = _solve(gram[:kept, :kept], equations[:kept])
    rest = equations[kept:] - _product(gram[kept:, :kept], first)
    for penalty in PENALTIES[1:]:
        last = _solve(rest[:, :width] + penalty * moments.count * np.eye(width), rest[:, width:])
        weights = np.zeros_like(moments.cross)
        weights[used] = np.vstack([first[:, width:] - _product(first[:, :width], last), last])
        yield weights


def _solve(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Rows that nearly repeat can leave more rounding than the penalty covers. The diagonal then grows to suit."""
    lift = ROUNDING * np.abs(gram.diagonal()).mean()
    while True:
        try:
            factor = scipy.linalg.cho_factor(gram.T, lower=True, check_finite=False)
            return scipy.linalg.cho_solve(factor, cross, check_finite=False)
        except np.linalg.LinAlgError:
            if not 0 < lift < math.inf:
                raise
            gram, lift = gram + lift * np.eye(len(gram)), 10 * lift


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """By scipy, as `_solve` uses its threads, and those of numpy would fight them for the cores."""
    if left.flags.f_contiguous:
        return scipy.linalg.blas.dgemm(1, left, right)
    return scipy.linalg.blas.dgemm(1, left.T, right, trans_a=True)


def principal_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal columns that span about the `count` directions in which centred rows vary most."""
    axes = np.random.default_rng(0).standard_normal((rows.shape[1], min(count, *rows.shape)), np.float32)
    for _ in range(2):
        axes = np.linalg.qr(rows.T @ (rows @ axes)).Q
    return axes
