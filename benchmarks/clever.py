"""clever on ResNet-18 against the Adversarial Robustness Toolbox: one rival class, and the same number of points."""

from collections.abc import Iterator

import numpy as np

import kq
from benchmarks import peers, twins
from benchmarks.harness import RESNET18, Row, pets, timed

MAXIMA, DRAWS, RADIUS = 16, 10, 5.0


def run() -> Iterator[Row]:
    model = kq.load(RESNET18)
    twin, x = twins.resnet18(model), twins.pictures(pets(1).prepare(model.signature)).numpy()

    def ours(draws: int) -> kq.Report:
        return kq.measure(model, x, {"clever": {"maxima": MAXIMA, "draws": draws, "radius": RADIUS, "rivals": 1}})

    def theirs(maxima: int) -> float:
        return peers.clever(twin, x[0], [rival], maxima, DRAWS, RADIUS)

    np.random.seed(0)
    rival = int(ours(1).array("clever", "rival")[0])
    theirs(2)
    (seconds, report), (baseline, distance) = timed(lambda: ours(DRAWS)), timed(lambda: theirs(MAXIMA))
    note = f"distances {report.value('clever', 'distance'):.3g} and {distance:.3g}"
    yield Row(f"`clever`, ResNet-18, {MAXIMA * DRAWS} gradients of the margin", seconds, baseline, "ART", 2, note)
