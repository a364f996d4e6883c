"""Checks a caller's arrays against a network's inputs, and casts them to the types that it takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kq.errors import Error, listing
from kq.graph.network import Network
from kq.signature import DECODER_IDS, PADDING_MASK, PIXEL_MASK, Input, as_array, is_decoders

OPTIONAL = {"token_type_ids": 0, PIXEL_MASK: 1}  # inputs that may be left out, and their value at every position


def checked_feeds(network: Network, x: Any) -> dict[str, np.ndarray]:
    """One array for each input, from an array, a dict, or a tuple in the order of the graph's inputs.

    A decoder's text may be left out, where the model can write its own.
    """
    names = network.input_names
    if not isinstance(x, Mapping):
        arrays = x if isinstance(x, tuple) else (x,)
        if len(arrays) > len(names):
            raise Error(f"A tuple holds one array for each of the inputs {listing(names)}, not {len(arrays)} arrays.")
        x = dict(zip(names, arrays, strict=False))
    main = network.inputs[0]
    if network.card.decoder and DECODER_IDS not in x:
        names = [name for name in names if not is_decoders(name)]
    if network.card.most_samples and PADDING_MASK not in x and main.name in x:
        x = {**x, PADDING_MASK: np.ones(np.shape(x[main.name]), bool)}
    if missing := [name for name in names if name not in x and (name not in OPTIONAL or name == main.name)]:
        raise Error(f"The model's inputs are {listing(names)}. Give a dict that also holds {listing(missing)}.")
    feeds = {main.name: (first := _checked(main, x[main.name]))}
    if 0 < (most := network.card.most_samples) < first.shape[1]:
        raise Error(f"The model hears {most / network.card.sample_rate:g} s at most. Split the recording.")
    positions = [size for size, role in zip(first.shape, main.axes, strict=True) if role != "channel"]
    for other in (other for other in network.inputs[1:] if other.name in names):
        feeds[other.name] = _checked(
            other, x[other.name] if other.name in x else np.full(positions, OPTIONAL[other.name])
        )
    if len({len(array) for array in feeds.values()}) > 1:
        raise Error(f"The inputs {listing(names)} must all hold the same number of samples.")
    return feeds


def _checked(expected: Input, value: Any) -> np.ndarray:
    array, what = as_array(value, f"input {expected.name!r}"), f"The input {expected.name!r}"
    sizes = zip(expected.shape, array.shape, strict=False)
    if array.ndim != len(expected.shape) or not array.size or any(size not in (None, got) for size, got in sizes):
        wanted = ", ".join(str(size or role) for size, role in zip(expected.shape, expected.axes, strict=True))
        raise Error(f"{what} must have the shape ({wanted}), not {array.shape}.")
    if array.dtype.kind not in "fiub":
        raise Error(f"{what} takes numbers, not {array.dtype}. kq.Dataset takes sentences.")
    cast = array.astype(expected.dtype, copy=False)
    if expected.dtype.kind != "f" and cast is not array and (altered := array[cast != array]).size:
        raise Error(f"{what} takes whole numbers that fit {expected.dtype}, not {altered[0]}.")
    return cast
