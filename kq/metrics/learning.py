"""How knowledge points are learned over a training run (Cheng et al., 2020)."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

import kq

POINTS = "knowledge_points"
ROUGH = "it rests on knowledge points that have not converged"


@dataclasses.dataclass(frozen=True)
class Path(kq.Options):
    """Whose path is measured: by default the trainable weights', where the export recorded which those are."""

    weights: Literal["trainable", "all floating-point initializers"] = "trainable"

    def resolve(self, model: kq.Model, data: kq.Samples, layers: list[str], context: kq.Context) -> Self:
        return self if model.trainable else dataclasses.replace(self, weights="all floating-point initializers")

    def of(self, model: kq.Model) -> dict[str, np.ndarray]:
        names = model.trainable if self.weights == "trainable" else None
        return {name: model.weights[name] for name in names or model.weights}


PATH = Path()


@kq.metric(
    quantities={
        "distance_mean": kq.Quantity(
            "how far the weights travel until an image has its most foreground points", "", None, (0, math.inf)
        ),
        "distance_variance": kq.Quantity("variance of that distance among the images", "", None, (0, math.inf)),
        "stability": kq.Quantity("share of the foreground points ever learned that remain", "", None, (0, 1)),
    },
    arrays={
        "step": "how far the weights moved from the checkpoint before",
        "norm": "the norm of the weights",
        "distance": "the weights' path length at each checkpoint, over the norm of the first weights",
    },
    needs=["masks"],
    uses=[POINTS],
    citation="Cheng, Rao, Chen and Zhang (2020), Explaining knowledge distillation by quantifying the knowledge",
)
def learning(model: kq.Model, previous: kq.Model | None, *, path: Path = PATH) -> dict[str, Any]:
    """How fast, how simultaneously and how directly a training run learns its knowledge points."""
    now, before = path.of(model), path.of(previous or model)
    return {
        "step": _norm(np.subtract(x, before[name], dtype=float) for name, x in now.items()),
        "norm": _norm(now.values()),
    }


@learning.check
def of_one_network(model: kq.Model, previous: kq.Model | None, path: Path) -> None:
    now, before = ({name: x.shape for name, x in path.of(one).items()} for one in (model, previous or model))
    if now != before:
        raise kq.Error("learning follows one network's weights, and this model's are not those of the one before.")


@learning.across
def over_the_run(report: kq.Report, layer: str) -> dict[str, Any]:
    models = list(report.models)
    if len(models) < 2:
        return dict.fromkeys(learning.quantities, kq.Estimate.undefined("it takes two or more checkpoints"))
    steps = [report.array("learning", "step", model=name) for name in models]
    distance = np.cumsum(steps) / (report.array("learning", "norm", model=models[0]) or math.nan)
    points = np.stack([report.array(POINTS, "points", layer, name) for name in models])
    table = report.table
    converged = not (table.status[(table.metric == POINTS) & (table.layer == layer)] == "not_converged").any()
    return summarised(distance, points, report.array(POINTS, "mask", layer, models[-1]), converged)


def summarised(distance: np.ndarray, points: np.ndarray, mask: np.ndarray, converged: bool = True) -> dict[str, Any]:
    points = points.reshape(len(distance), len(mask), -1)  # checkpoints, samples, units
    known = np.isfinite(points).any(axis=2)
    on_object = (points == 1) & (mask.reshape(points.shape[1:]) == 1)

    best = on_object.sum(axis=2).argmax(axis=0)
    reached = np.where(known.any(axis=0), distance[best], np.nan)
    # The true peak lies anywhere between the checkpoints.
    coarseness = np.gradient(np.nan_to_num(distance, posinf=0))[best] / math.sqrt(12)
    with np.errstate(invalid="ignore"):
        remaining = np.where(known[-1], on_object[-1].sum(axis=1) / on_object.any(axis=0).sum(axis=1), np.nan)

    def each(values: np.ndarray, defined: np.ndarray, otherwise: str) -> kq.PerSample:
        reason = np.select(
            [~defined, np.isnan(values)], ["the knowledge points are undefined", otherwise], "" if converged else ROUGH
        )
        return kq.PerSample(values, converged=converged, reason=reason)

    no_distance = "the first weights are all 0, or some weights are not finite"
    distances = dataclasses.replace(each(reached, known.any(axis=0), no_distance), error=coarseness)
    return {
        "distance_mean": distances,
        "distance_variance": each((reached - distances.mean().value) ** 2, known.any(axis=0), no_distance),
        "stability": each(remaining, known[-1], "no checkpoint has a foreground point"),
        "distance": distance,
    }


def _norm(arrays: Iterable[np.ndarray]) -> float:
    return math.sqrt(sum(np.square(x, dtype=float).sum() for x in arrays))
