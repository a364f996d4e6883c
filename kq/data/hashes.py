"""A 64-bit hash for each of many samples at once."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
from pandas.util import hash_array


def of_rows(arrays: Mapping[str, np.ndarray], *facts: object) -> np.ndarray:
    """Of a sample's row in every array, and of the facts that all samples share."""
    layout = [(name, array.dtype.str, array.shape[1:]) for name, array in arrays.items()]
    key = hashlib.sha256(repr([facts, layout]).encode()).hexdigest()[:16]
    rows = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays.values()])
    return hash_array(rows.view(f"V{rows.shape[1]}").ravel().astype(object), hash_key=key, categorize=False)


def of_texts(texts: Iterable[str]) -> np.ndarray:
    """A file's name need not be valid Unicode."""
    return hash_array(np.array([text.encode(errors="surrogatepass") for text in texts], object), categorize=False)
