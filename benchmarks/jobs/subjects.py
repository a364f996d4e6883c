"""The models and samples of the races, and the list of the jobs."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
import torch

import kq
from benchmarks import twins
from benchmarks.harness import LAST_STAGE, assets
from kq import fitting
from models import breeds

STAGES, BLOCK = ["resnet.encoder.stages.2", LAST_STAGE], "block2"
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    twin: Any  # the same network in PyTorch
    x: torch.Tensor
    annotations: dict[str, torch.Tensor] = field(default_factory=dict)  # labels, and concepts

    @property
    def labels(self) -> torch.Tensor:
        return self.annotations["labels"]

    @property
    def ids(self) -> list[str]:
        return [str(n) for n in range(len(self.x))]

    def first(self, count: int) -> Self:
        return replace(self, x=self.x[:count], annotations={kind: x[:count] for kind, x in self.annotations.items()})


@dataclass(frozen=True)
class Job:
    """As a decorator, it enters the baseline of the metric that has the function's name."""

    subject: Callable[[], Subject]
    sizes: tuple[int, int]
    layers: Sequence[str]
    answer: str  # a quantity, whose rows are averaged, or an array
    tolerance: float | None  # None where the baseline is another method, so the two need not agree
    against: str = "PyTorch"
    options: dict[str, Any] = field(default_factory=dict)
    score: Callable[[np.ndarray], float] | None = None  # of both sides' arrays

    def __call__(self, baseline: Callable[[Subject], Any]) -> None:
        JOBS[baseline.__name__] = self, baseline


JOBS: dict[str, tuple[Job, Callable[[Subject], Any]]] = {}


@functools.cache
def pets() -> Subject:
    """For the metrics that take a pass or two a sample: ResNet-18, with a head for three breeds."""
    path, folder = SCRATCH / "breeds.onnx", assets() / "data/pets"
    ir.save(breeds.build(folder), path)
    model = kq.load(path)
    data = breeds.breeds(folder).prepare(model.signature)
    order = fitting.shuffled(data.ids)
    labels = torch.from_numpy(data.model_labels()[order])
    return Subject("ResNet-18", path, twins.resnet18(model), twins.pictures(data, order), {"labels": labels})


@functools.cache
def scenes() -> Subject:
    """For those that take many passes a sample, or need concepts."""
    model = kq.load(kq.demo.MODEL)
    batch = kq.demo.data().prepare(model.signature).batch(range(1000))
    annotations = {"labels": torch.from_numpy(batch.labels.astype(int)), "concepts": torch.from_numpy(batch.concepts)}
    return Subject("Demo", kq.demo.MODEL, twins.demo(model), torch.from_numpy(batch.main), annotations)


@functools.cache
def unfolded_scenes() -> Subject:
    """For those that need batch normalisation's own weights."""
    return replace(scenes(), twin=twins.demo(kq.load(kq.demo.MODEL), fold=False))


def orange_skin() -> Subject:
    """The table of Chen et al. (2018): only the first four of its ten columns count."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]> skin (float[N, 10] x) => (float[N, 1] y)
        <float[10, 1] w = {1, 1, 1, 1, 0, 0, 0, 0, 0, 0}, float[1] b = {-4}> { s = Mul(x, x)  y = Gemm(s, w, b) }""")
    kq.export(kq.load(model, task="classification"), path := SCRATCH / "skin.onnx")
    table = np.random.default_rng(0).standard_normal((1000, 10), np.float32)
    return Subject("A table", path, lambda x: x[:, :4].square().sum(1) - 4, torch.from_numpy(table))
