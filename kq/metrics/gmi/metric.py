"""Geometric mutual information between consecutive layers (Sekeh and Hero, 2019; Ganesh et al., 2020)."""

import functools
import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

import kq
from kq.metrics.gmi.dependence import estimate, standardised
from kq.metrics.gmi.picture import figure_of

FEWEST_SAMPLES = 20
USUAL_PAIRS, MOST_SPLITS = 64, 4
MOST_PICTURES = 12  # of evenly spaced layers. Drawing one takes far longer than its estimate


@kq.metric(
    quantities={
        "dependency": kq.Quantity("dependence on the previous layer, as the mean over pairs of channel groups"),
        "null": kq.Quantity("the same with the layer's samples shuffled, which should be 0", baseline=True),
    },
    arrays={
        "pairs": "the estimate for each pair: (this layer's groups, the previous layer's groups)",
        "importance": "for each channel, the mean dependence of the next layer's groups on the channel's group",
    },
    citation="Sekeh and Hero (2019), Geometric estimation of multivariate dependency; Ganesh, Corso and Sekeh (2020), "
    "MINT: deep network compression via mutual information-based neuron trimming",
)
def gmi(
    data: kq.Samples,
    features: kq.Features,
    layers: list[str],
    seed: int,
    *,
    groups: kq.Count = 8,
    conditional: bool = True,
    splits: kq.Count | None = None,
) -> dict[str, dict[str, Any]]:
    """Which channels pass information from each layer to the next."""
    features.require_finite(*layers)
    rows = distinct(data)
    results: dict[str, dict[str, Any]] = defaultdict(dict)
    pictured = layers[: 0 : -max(1, math.ceil((len(layers) - 1) / MOST_PICTURES))]
    for previous, layer in itertools.pairwise(layers):
        x, y = (features.pooled(name)[rows] for name in (layer, previous))
        xs, ys = (np.array_split(own, min(groups, own.shape[1]), axis=1) for own in (x, y))
        varies = {name: standardised(own).any(axis=0) for name, own in ((previous, y), (layer, x))}
        times = splits or int(np.clip(USUAL_PAIRS // (len(xs) * len(ys)), 1, MOST_SPLITS))
        real, null = estimate(xs, ys, conditional, times, np.random.default_rng(abs(seed)))
        importance = varies[previous] * np.repeat(real.pairs.mean(axis=0), [group.shape[1] for group in ys])
        results[previous]["importance"] = importance
        results[layer] |= {"dependency": real.mean, "null": null.mean, "pairs": real.pairs}
        if constant := [name for name in varies if not varies[name].any()]:
            undefined = kq.Estimate.undefined(f"no channel of {constant[0]!r} varies between the samples", len(rows))
            results[layer] |= {"dependency": undefined, "null": undefined}
        elif layer in pictured:
            figure = functools.partial(figure_of, real, null, importance, previous, layer)
            results[layer]["Dependence between groups of channels"] = figure
    return results


@gmi.check
def has_enough(data: kq.Samples, layers: list[str]) -> None:
    if len(layers) < 2:
        raise kq.Error(
            f"gmi relates each chosen layer to the one before it, and only {layers[0]!r} was chosen. "
            "Choose two or more; `kq layers MODEL` lists them."
        )
    if (count := len(distinct(data))) < FEWEST_SAMPLES:
        raise kq.Error(
            f"gmi needs at least {FEWEST_SAMPLES} different samples, and the data has {count}. "
            "Give more: several hundred make a useful estimate."
        )


def distinct(data: kq.Samples) -> list[int]:
    """The samples in the order of their ids, each once: a copy lies next to its original, and passes for dependence."""
    return list({data.digests[i]: i for i in np.argsort(data.ids).tolist()}.values())
