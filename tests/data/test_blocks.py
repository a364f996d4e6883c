"""Arrays are checked and hashed many samples at a time."""

import tracemalloc

import numpy as np
from onnx_text import normal, parse

import kq


def test_an_input_named_masks_counts_in_the_hash_beside_the_masks():
    text = "(float[N, 1, 4, 4] x, float[N, 1, 4, 4] masks) => (float[N, 16] y) { p = Mul(x, masks)  y = Flatten(p) }"
    signature, x, masks = kq.load(parse(text)).signature, normal(3, 1, 4, 4), np.eye(4, dtype=int)[None].repeat(3, 0)
    first, second = (kq.Dataset({"x": x, "masks": n * x}, masks=masks).prepare(signature).digests for n in (1, 2))
    assert set(first).isdisjoint(second)


def test_a_large_second_input_is_read_in_parts():
    text = "(float[N, 4] a, float[N, 16384] b) => (float[N, 16388] y) { y = Concat<axis = 1>(a, b) }"
    signature, large = kq.load(parse(text)).signature, np.zeros((2000, 16384), np.float32)
    data = kq.Dataset({"a": normal(2000, 4), "b": large})
    tracemalloc.start()
    data.prepare(signature, threads=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 2
