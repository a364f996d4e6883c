"""The products of all pairs of samples, from vectors that stay on disk."""

from collections.abc import Iterator

import numpy as np

import kq

BLOCK_VALUES, MOST_ROWS = 2**23, 1024  # of the vectors in memory, on each side of a product


def products(vectors: kq.Stored) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Block by block: its rows, its columns, and their products. A block and its mirror image share one product."""
    step = int(np.clip(BLOCK_VALUES // vectors.shape[1], 1, MOST_ROWS))
    parts = [slice(start, start + step) for start in range(0, len(vectors), step)]
    for number, rows in enumerate(parts):
        these = vectors[rows]
        yield rows, rows, these @ these.T
        for columns in parts[number + 1 :]:
            block = these @ vectors[columns].T
            yield rows, columns, block
            yield columns, rows, block.T
