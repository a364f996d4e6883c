"""The usable bits about the targets at each layer, and which layer or model to take."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

import kq
from kq import fitting
from kq.metrics.probe import targets as kinds
from kq.metrics.probe.linear import FOLDS, Design, held_out

Pool = Literal["mean", "first", "last"]
FEWEST_SAMPLES = 4 * FOLDS
TRIFLING = 0.01  # a smaller share of the best layer's bits decides nothing, however clear


@kq.metric(
    quantities={
        "bits": kq.Quantity("what a linear probe can read of the targets, on held-out samples", "bits"),
        "score": kq.Quantity("the probe's held-out accuracy, or its R² for real targets", "", "higher", (-math.inf, 1)),
        "shortfall": kq.Quantity("bits fewer than the best layer has, sample by sample", "bits"),
        "null": kq.Quantity("bits with the targets shuffled", "bits", baseline=True),
    },
    default_passes=1,
    citation="Xu, Zhao, Song, Stewart and Ermon (2020), A theory of usable information under computational constraints",
)
def probe(
    model: kq.Model, data: kq.Samples, layers: list[str], seed: int, *, pool: Pool = "mean", kind: kinds.Kind = "auto"
) -> dict[str, dict[str, Any]]:
    """How much of the labels a linear head could read from each layer."""
    targets, order = kinds.of(model, data, kind), fitting.shuffled(data.ids, seed)
    swaps = np.empty_like(order)
    swaps[order] = fitting.shuffled(data.ids, seed + 1)
    stored = _pooled(model, data, layers, pool)

    def results(design: Design, own: kinds.Values) -> tuple[np.ndarray, np.ndarray]:
        folds = np.argsort(order[np.argsort(own.strata[order], kind="stable")]) % FOLDS  # the same for every layer
        return own.results(held_out(design, own, folds))

    def fit(layer: str) -> dict[str, Any]:
        if layer not in stored:
            return dict.fromkeys(probe.quantities, kq.Estimate.undefined("the layer's features are not finite"))
        bits, score = results(design := Design(stored[layer], targets.width), targets)
        return {"bits": bits, "score": score, "null": results(design, targets.shuffled(swaps))[0]}

    found = dict(zip(layers, fitting.side_by_side(fit, layers, model.device.threads), strict=True))
    defined = {layer: own["bits"] for layer, own in found.items() if "shortfall" not in own}
    for layer, bits in defined.items():
        found[layer]["shortfall"] = max(defined.values(), key=np.mean) - bits
    return found


@probe.check
def has_targets(model: kq.Model, data: kq.Samples, kind: kinds.Kind) -> None:
    kinds.of(model, data, kind)
    if len(data) < FEWEST_SAMPLES:
        raise kq.Error(f"probe needs {FEWEST_SAMPLES} samples or more, and there are {len(data)}.")


@probe.verdicts
def which_to_take(report: kq.Report) -> Iterator[kq.Verdict]:
    bits: dict[str, dict[str, np.ndarray]] = {}
    for (model, metric, layer, name), array in report.arrays.items():
        if (metric, name) == ("probe", "bits"):
            bits.setdefault(model, {})[layer] = array
    if not bits:
        return
    peaks = {model: max(own.values(), key=np.mean) for model, own in bits.items()}
    model, layer = _best(peaks), _best(bits[_best(peaks)])
    if kq.PerSample(peaks[model]).mean().low <= 0:
        evidence = f"The most is {_stated(peaks[model])}, at {layer}."
        remedy = "Check the labels and the preprocessing, or give more samples."
        yield kq.Verdict("No layer holds anything about the targets that a probe can read.", evidence, remedy, "doubt")
        return
    if len(peaks) > 1:
        yield _which_model(peaks)
    if len(bits[model]) > 1:
        yield _which_layer(bits[model], f" of {model!r}" * (len(peaks) > 1))


def _which_model(peaks: dict[str, np.ndarray]) -> kq.Verdict:
    best = _best(peaks)
    second = _best({name: peak for name, peak in peaks.items() if name != best})
    evidence = f"At their best layers, it leads {second!r} by {_stated(peaks[best] - peaks[second])}."
    if rivals := ", ".join(repr(name) for name in _as_good(peaks) if name != best):
        text = f"{best!r} holds the most about the targets, but {rivals} cannot be told from it."
        return kq.Verdict(text, evidence, "Take the cheapest of them, or give more samples.")
    return kq.Verdict(f"{best!r} holds the most about the targets.", evidence, f"Take {best!r}.")


def _which_layer(bits: dict[str, np.ndarray], whose: str) -> kq.Verdict:
    best, first = _best(bits), _as_good(bits)[0]
    advice = f"Take features from {first}, or put a new head on it."
    if first == best:
        evidence = f"It has {_stated(bits[best])}, and no earlier layer is as good."
        return kq.Verdict(f"{best} is the best layer{whose} for these targets.", evidence, advice)
    evidence = f"It is {_stated(bits[best] - bits[first])} short of {best}, which has {bits[best].mean():z.2f}."
    return kq.Verdict(f"{first} is the shallowest layer{whose} that is as good as the best.", evidence, advice)


def _best(bits: dict[str, np.ndarray]) -> str:
    return max(bits, key=lambda name: bits[name].mean())


def _as_good(bits: dict[str, np.ndarray]) -> list[str]:
    """Those whose paired difference from the best is unclear or trifling."""
    best = bits[_best(bits)]
    gaps = {name: kq.PerSample(best - own).mean() for name, own in bits.items()}
    return [name for name, gap in gaps.items() if gap.low <= 0 or gap.value < TRIFLING * best.mean()]


def _stated(each: np.ndarray) -> str:
    bits = kq.PerSample(each).mean()
    return f"{bits.value:z.2f} bits [{bits.low:z.2f}, {bits.high:z.2f}]"


def _pooled(model: kq.Model, data: kq.Samples, layers: list[str], pool: Pool) -> dict[str, kq.Stored]:
    """One row a sample for each layer whose features are finite, from one pass, and on disk."""
    stored: dict[str, kq.Stored] = {}
    broken: set[str] = set()

    def store(indices: list[int]) -> None:
        inputs = data.batch(indices).inputs
        for name, values in model.activations(inputs, layers).items():
            layer, real = model.layer(name), model.real_positions(inputs, name)
            if pool != "mean" and "spatial" in layer.axes:
                raise kq.Error(f"probe.pool={pool} takes a token, and {name!r} has none. Use the mean.")
            x, real = (layer.channels_first(a) for a in np.broadcast_arrays(values, True if real is None else real))
            x, real = x.reshape(*x.shape[:2], -1), real[:, :1].reshape(len(x), 1, -1)
            if pool != "mean":
                real = real & (real.cumsum(axis=2) == (1 if pool == "first" else real.sum(axis=2, keepdims=True)))
            if name not in stored:
                stored[name] = kq.Stored((len(data), x.shape[1]))
            stored[name].write(indices, pooled := x.mean(axis=2) if real.all() else x.mean(axis=2, where=real))
            if not np.isfinite(pooled).all():
                broken.add(name)

    first, *others = data.groups(model.batch_size(data.batch([0]).inputs))
    store(first)
    model.device.map(store, others)
    return {name: rows for name, rows in stored.items() if name not in broken}
