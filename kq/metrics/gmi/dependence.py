"""Estimates geometric mutual information between groups of columns, by setting real rows against decoupled ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

import kq
from kq.metrics.gmi.trees import crossings

BLOCK = 4000  # the most samples in a tree, whose time and memory grow with their square
Z_WIDTH, Z_WEIGHT = 3, 0.5  # Z's columns in a tree, and their length beside X's and Y's
SAMPLES_PER_REGRESSOR = 10
NEGLIGIBLE = 1e-5  # a relative spread that float32's rounding can make
JITTER = 1e-3  # parts equal rows at random, which adds no dependence

Tree = tuple[int, int, int, int]  # 0 for real and 1 for shuffled X, the split, X's group and Y's


@dataclass(frozen=True)
class Dependence:
    """The estimate for each pair of an X and a Y group, and their mean."""

    pairs: np.ndarray
    mean: kq.Estimate


def estimate(
    xs: list[np.ndarray], ys: list[np.ndarray], conditional: bool, splits: int, rng: np.random.Generator
) -> tuple[Dependence, Dependence]:
    """I(X; Y | the other Ys) or I(X; Y) for every X and Y, and the same with the rows of X shuffled."""
    total = len(xs[0])
    pairs, variances = np.zeros((2, len(xs), len(ys))), np.zeros(2)
    for block in np.array_split(rng.permutation(total), math.ceil(total / BLOCK)):
        n, share = len(block), len(block) / total
        per_edge = n / (2 * (n // 2) * (n - n // 2))
        by_point = np.zeros((2, splits, n))
        trees = clouds([x[block] for x in xs], [y[block] for y in ys], conditional, splits, rng)
        for (shuffled, split, i, j), crosses in crossings(trees, n):
            pairs[shuffled, i, j] += share / splits * (1 - per_edge * crosses.sum())
            by_point[shuffled, split] += per_edge * crosses / pairs[0].size
        # Splits reuse the samples, so their mean is given the variance of one.
        variances += share**2 * n * by_point.var(axis=2).mean(axis=1)
    real, null = (
        Dependence(own, kq.Estimate.with_error(own.mean(), math.sqrt(variance), total))
        for own, variance in zip(pairs, variances, strict=True)
    )
    return real, null


def clouds(
    xs: list[np.ndarray], ys: list[np.ndarray], conditional: bool, splits: int, rng: np.random.Generator
) -> Iterator[tuple[Tree, np.ndarray]]:
    """The points of each tree. A constant depends on nothing, so its pairs get no tree, and stay 0."""
    xs, ys = [*map(standardised, xs)], [*map(standardised, ys)]
    every_x, cuts = np.hstack(xs), np.cumsum([x.shape[1] for x in xs])[:-1]
    orders = [rng.permutation(len(every_x)) for _ in range(splits)]
    shuffles = [rng.permutation(len(every_x)) for _ in range(splits)]
    for j, y in enumerate(ys):
        others = ys[:j] + ys[j + 1 :] if conditional else []
        x, y, z = _conditioned(every_x, y, np.hstack(others)) if others else (every_x, y, y[:, :0])
        groups = {i: _spread_out(group, rng) for i, group in enumerate(np.hsplit(x, cuts)) if group.any()}
        for split in range(splits if y.any() else 0):
            order = orders[split]
            yz = _decoupled(_spread_out(y[order], rng), Z_WEIGHT * _spread_out(z[order], rng), rng)
            for shuffled, rows in enumerate((order, shuffles[split])):
                yield from (((shuffled, split, i, j), np.hstack([group[rows], yz])) for i, group in groups.items())


def standardised(columns: np.ndarray) -> np.ndarray:
    """Each column at mean 0 and variance 1, or all 0 if it never varies."""
    columns = columns.astype(float)
    mean, spread = columns.mean(axis=0), columns.std(axis=0)
    return (columns - mean) / np.where(spread > NEGLIGIBLE * np.abs(mean), spread, np.inf)


def _conditioned(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X and Y less their linear fits on Z, and the few directions of Z that predict them best.

    A wide Z drowns the signal, and one that is merely cut short lets through what the rest of it explains. Taking a
    function of Z from X or Y leaves I(X; Y | Z) as it is, and closes that leak for linear links.
    """
    z = _leading(z, len(z) // SAMPLES_PER_REGRESSOR)
    x_fit, y_fit = z.T @ x, z.T @ y
    x_rest, y_rest = (rest * (rest.std(axis=0) > NEGLIGIBLE) for rest in (x - z @ x_fit, y - z @ y_fit))
    if z.shape[1] > Z_WIDTH:
        z = z @ _leading(np.hstack([fit / math.sqrt(fit.shape[1]) for fit in (x_fit, y_fit)]), Z_WIDTH)
    return x_rest, y_rest, z


def _leading(matrix: np.ndarray, most: int) -> np.ndarray:
    """An orthonormal basis of the strongest directions among the columns."""
    is_tall = len(matrix) >= matrix.shape[1]
    powers, directions = np.linalg.eigh(matrix.T @ matrix if is_tall else matrix @ matrix.T)
    kept = np.flatnonzero(powers > NEGLIGIBLE**2 * powers[-1])[::-1][:most]
    return matrix @ directions[:, kept] / np.sqrt(powers[kept]) if is_tall else directions[:, kept]


def _spread_out(group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A group at a total variance of 1, so that its width does not set its weight, and with no equal rows."""
    points = group / (math.sqrt(group.var(axis=0).sum()) or 1)
    points[:, :1] += JITTER * rng.random(points[:, :1].shape)
    return points


def _decoupled(y: np.ndarray, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The columns of Y and Z, after each row of the second half has traded its Y with one that is near in Z."""
    half = len(y) // 2
    donors = half + (_partners(z[half:]) if z.size else rng.permutation(len(y) - half))
    return np.hstack([np.vstack([y[:half], y[donors]]), z])


def _partners(z: np.ndarray) -> np.ndarray:
    """Pairs the rows off, nearest first. A row that gave its Y twice would plant near twins in one half."""
    partners, single = np.arange(len(z)), np.arange(len(z))
    while len(single) > 1:
        nearest = scipy.spatial.KDTree(z[single]).query(z[single], [2])[1][:, 0]
        mutual = nearest[nearest] == np.arange(len(single))
        if not mutual.any():
            break
        partners[single[mutual]] = single[nearest[mutual]]
        single = single[~mutual]
    return partners
