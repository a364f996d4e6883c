"""Linear centred kernel alignment (Kornblith et al., 2019), pooled over blocks of samples (Nguyen et al., 2021)."""

from typing import Annotated, Any

import numpy as np

import kq
from kq import fitting
from kq_similarity.pairs import CONSTANT, require, varies

SLICE_VALUES = 2**20  # of a layer in memory at a time: few enough to stay in the cache
SHARES = 4  # of the slices, which are summed side by side


@kq.metric(
    quantities={"cka": kq.Quantity("alignment of the two layers' similarities between samples", bounds=(-1, 1))},
    citation="Kornblith, Norouzi, Lee and Hinton (2019), Similarity of neural network representations revisited",
    version=2,
)
def cka(
    model: kq.Model,
    data: kq.Samples,
    layers: list[str],
    features: kq.Features,
    other_data: kq.Samples,
    other_layers: list[str],
    other_features: kq.Features,
    seed: int,
    *,
    unbiased: bool = True,
    block: Annotated[int, kq.Range(at_least=10, at_most=2048)] = 256,
) -> dict[tuple[str, str], dict[str, Any]]:
    """Whether two layers find the same samples alike."""
    terms: dict[tuple[str, str], list[np.ndarray]] = {(a, b): [] for a in layers for b in other_layers}
    threads = model.device.threads
    for part in np.array_split(fitting.shuffled(data.ids, seed), -(-len(data) // block)):
        ours = kernels(features, data, part, unbiased, threads)
        theirs = ours if other_features is features else kernels(other_features, other_data, part, unbiased, threads)
        for (a, b), found in terms.items():
            x, y = ours[a], theirs[b]
            found.append(np.stack([hsic(x, y, unbiased), hsic(x, x, unbiased), hsic(y, y, unbiased)]))
    return {pair: {"cka": alignment(np.hstack(found))} for pair, found in terms.items()}


@cka.check
def has_samples(data: kq.Samples) -> None:
    require("cka", data, 5)


def kernels(
    features: kq.Features, data: kq.Samples, part: np.ndarray, unbiased: bool, threads: int
) -> dict[str, np.ndarray]:
    # The nth tokens of two sentences have nothing to do with each other.
    pool = data.signature.inputs[0].is_token_ids or len(set(data.shapes)) > 1
    layers = {name: features.pooled(name)[part] for name in features.layers} if pool else features.of(part)
    return {name: centred(gram(x, threads), unbiased) for name, x in layers.items()}


def gram(features: Any, threads: int) -> np.ndarray:
    n, channels, *positions = features.shape
    step = -(-SLICE_VALUES // (n * int(np.prod(positions))))

    def of_share(share: int) -> np.ndarray:
        total = np.zeros((n, n))
        for first in range(share * step, channels, SHARES * step):
            x = features[:, first : first + step].reshape(n, -1)
            if varies(x) or not np.isfinite(x).all():
                x -= x.mean(axis=0)  # changes no result, and keeps float32's digits for the differences
                total += x @ x.T
        return total

    return np.sum(fitting.side_by_side(of_share, range(SHARES), threads), axis=0)


def centred(kernel: np.ndarray, unbiased: bool) -> np.ndarray:
    """The unbiased form leaves out each sample's similarity to itself."""
    n = len(kernel)
    kept = 1 - unbiased * np.eye(n)
    sums = (kernel * kept).sum(axis=0) / (n - 2 * unbiased)
    return (kernel - sums - sums[:, None] + sums.sum() / (n - unbiased)) * kept


def hsic(x: np.ndarray, y: np.ndarray, unbiased: bool) -> np.ndarray:
    """One term a sample. Their mean is the HSIC of two centred kernels, and their scatter gives its error."""
    n, rows = len(x), np.einsum("ij,ij->i", x, y)
    if not unbiased:
        return (2 * n * rows - rows.sum()) / n**2
    left_out = (rows.sum() - 2 * rows * (n - 2) / (n - 3)) / ((n - 1) * (n - 4))
    return rows.sum() / (n - 3) - (n - 1) * left_out


def alignment(terms: np.ndarray) -> kq.Estimate:
    xy, xx, yy = terms.mean(axis=1)
    if not xx * yy > 0:
        return kq.Estimate.undefined(CONSTANT, terms.shape[1])
    slopes = np.array([1, -xy / xx / 2, -xy / yy / 2]) / np.sqrt(xx * yy)
    return kq.Estimate.of_mean(xy / np.sqrt(xx * yy) + slopes @ terms)
