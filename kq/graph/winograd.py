"""A 3 x 3 convolution in a quarter of the multiplications, by Winograd's minimal filtering on tiles of 4 x 4.

Direct convolution already runs at the processor's peak, so only less arithmetic is quicker. The result is good to about
two parts in a million.
"""

import math
from collections.abc import Sequence

import numpy as np

from kq.graph.blocked import BLOCK, to_blocked
from kq.graph.build import Call, Tensor

POINTS = np.array([0, 1, -1, 2, -0.5])  # where the polynomials are sampled, besides infinity
TILE, PATCH = 4, 6  # a tile of the output needs a patch of the input, which has a point for each pixel
FEWEST_CHANNELS = 64  # with fewer, the transforms cost more than they save
FEWEST_TILES = 16  # the kernels grow fourfold, and fewer tiles cannot repay reading them
MANY_TILES = 48  # from here on a matrix product, which packs its kernels anew in each run, beats a grouped Conv
LARGEST_NARROW = 2**20  # values. A larger image of few channels waits for memory, and not for arithmetic
# With it, a transform is quicker as one large product than as two small ones, each with its pass over memory.
HAS_AVX512 = not {"AVX512F", "X86_V4"}.isdisjoint(np.show_config("dicts")["SIMD Extensions"].get("found", ()))


def _sampling(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Along one axis
OF_PATCH, OF_KERNEL, TO_TILE = np.linalg.inv(_sampling(PATCH)).T, _sampling(3), _sampling(TILE).T


def rewrite(outputs: Sequence[Tensor]) -> None:
    """Speed up the convolutions of a finished graph, except its `exact` ones. On a GPU that is cuDNN's job."""
    op = outputs[0].op
    for call in op.behind(outputs)[0]:
        if op.for_cpu and call.op_type == "Conv" and call not in op.exact and _pays(call):
            x, w, *bias = call.reads
            op.redirect(call, to_blocked(_convolve(x, w.value), *bias))


def _pays(conv: Call) -> bool:
    x, w, *_ = conv.reads
    plain = all(np.all(np.equal(conv.attributes.get(name, 1), 1)) for name in ("group", "strides", "dilations"))
    padded = list(conv.attributes.get("pads", [])) == [1] * 4
    if not (plain and padded and w.is_constant and w.shape[2:] == (3, 3) and x.is_static):
        return False
    narrowest, tiles = min(w.shape[:2]), x.shape[0] * math.prod(_tiles(x))
    is_wide = narrowest >= FEWEST_CHANNELS * (1 if x.size <= LARGEST_NARROW else 2)
    is_filled = 2 * math.prod(x.shape[2:]) > TILE**2 * math.prod(_tiles(x))
    return is_wide and is_filled and tiles >= FEWEST_TILES and all(channels % BLOCK == 0 for channels in w.shape[:2])


def _tiles(x: Tensor) -> list[int]:
    return [math.ceil(size / TILE) for size in x.shape[2:]]


def _convolve(x: Tensor, w: np.ndarray) -> Tensor:
    """`Conv(x, w)` with one pixel of padding all round. Each pixel's channels move as one row of a table."""
    op, (samples, channels, height, width), grid = x.op, x.shape, (x.shape[0], *_tiles(x))
    pixels = x.transpose(0, 2, 3, 1).reshape(samples * height * width, channels).pad(0, 0, 1)  # the last row is zeros

    down, across, sample, row, column = np.indices((PATCH, PATCH, *grid), sparse=True)
    row, column = TILE * row + down - 1, TILE * column + across - 1
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    patches = op.Gather(pixels, np.where(inside, (sample * height + row) * width + column, -1).ravel())

    points = _both_ways(OF_PATCH, patches).reshape(PATCH**2, -1, channels)
    tiles = _both_ways(TO_TILE, _products(points, w)).reshape(-1, len(w))

    sample, row, column = np.indices((samples, height, width), sparse=True)
    place = (row % TILE, column % TILE, sample, row // TILE, column // TILE)
    return op.Gather(tiles, np.ravel_multi_index(place, (TILE, TILE, *grid))).transpose(0, 3, 1, 2)


def _both_ways(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Transform down and then across. The first values of `x` are those of a patch's first point."""
    if HAS_AVX512:
        return np.kron(matrix, matrix) @ x.reshape(PATCH**2, -1)
    return matrix @ (matrix @ x.reshape(PATCH, -1)).reshape(len(matrix), PATCH, -1)


def _products(points: Tensor, w: np.ndarray) -> Tensor:
    """From (points, tiles, channels) to (points, tiles, filters)."""
    count, tiles, channels = points.shape
    # Not by BLAS, whose rounding varies with its number of threads.
    kernels = np.einsum("pk,kn->pn", np.kron(OF_KERNEL, OF_KERNEL).astype(np.float32), w.reshape(-1, 9).T.copy())
    if tiles >= MANY_TILES:
        return points @ kernels.reshape(count, -1, channels).transpose(0, 2, 1)
    row = points.transpose(1, 0, 2).reshape(1, 1, tiles, -1).transpose(0, 3, 1, 2)
    products = points.op.Conv(row, kernels.reshape(-1, channels, 1, 1), group=count).transpose(0, 2, 3, 1)
    return products.reshape(tiles, count, len(w)).transpose(1, 0, 2)
