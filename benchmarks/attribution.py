"""saliency and gradcam on ResNet-18 against Captum, which is told the classes and gets its faster batch size."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import kq
from benchmarks import peers, twins
from benchmarks.harness import LAST_STAGE, RESNET18, Row, pets, race

SAMPLES, BATCH_SIZES = 32, (2, 8)


def run() -> Iterator[Row]:
    model = kq.load(RESNET18)
    twin, x = twins.resnet18(model), twins.pictures(pets(SAMPLES).prepare(model.signature))
    classes = twin.logits(x).argmax(1)

    def ours(metric: str) -> np.ndarray:
        return kq.measure(model, x.numpy(), metric, layers=LAST_STAGE).array(metric, "map")

    for metric, peer in {"saliency": peers.saliency, "gradcam": partial(peers.gradcam, layer=LAST_STAGE)}.items():
        contenders = [partial(peer, twin, x, classes, size) for size in BATCH_SIZES]
        seconds, *baselines = race(partial(ours, metric), *contenders, rounds=3)
        expected = contenders[0]()
        note = f"the maps differ by {np.linalg.norm(ours(metric) - expected) / np.linalg.norm(expected):.0e}"
        yield Row(f"`{metric}`, ResNet-18, {SAMPLES} photographs", seconds, min(baselines), "Captum", 1, note)
