"""gmi's spanning trees against cdist with scipy's tree, on the very same points."""

from collections.abc import Iterator

import numpy as np

import kq
from benchmarks import peers
from benchmarks.harness import Row, race
from kq.metrics.gmi import gmi
from kq.metrics.gmi.dependence import clouds
from kq.metrics.gmi.trees import crossings

LAYERS, SAMPLES, GROUPS = ["block2", "block3"], 1000, 8


def run() -> Iterator[Row]:
    model, data = kq.load(kq.demo.MODEL), kq.demo.data(SAMPLES)
    features = kq.Features(model, data.prepare(model.signature), LAYERS, keep=False)
    ys, xs = (np.array_split(features.pooled(layer), GROUPS, axis=1) for layer in LAYERS)
    real = [(tree, points) for tree, points in clouds(xs, ys, True, 1, np.random.default_rng(0)) if not tree[0]]
    counts = {}
    ours, direct, whole = race(
        lambda: counts.update(kq=[crosses.sum() for _, crosses in crossings(real, SAMPLES)]),
        lambda: counts.update(direct=[peers.crossing_edges(points) for _, points in real]),
        lambda: kq.measure(model, data, gmi, layers=LAYERS),
        rounds=3,
    )
    same = f"{np.equal(counts['kq'], counts['direct']).sum()} of {len(real)} counts are the same"
    job = f"`gmi`, demo model, {SAMPLES:,} samples, {GROUPS} x {GROUPS} groups"
    yield Row(f"{job}: distances and trees", ours, direct, "cdist and scipy's tree on the upper triangle", 30, same)
    yield Row(f"{job}: the whole `kq.measure`", whole, note="with the forward pass, the null's trees and the plot")
