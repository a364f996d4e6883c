"""Sets one model's results against the reference's: a difference for each quantity, and an agreement for each map."""

import math
from dataclasses import asdict, replace

import numpy as np

from kq.data import Samples
from kq.plugin.result import Estimate, PerSample, Quantity, are_whole
from kq.report import AGREEMENT, Report
from kq.report.rows import Row, difference_of, grouped, rows_of
from kq.studies.pairing import Pairs


def add_differences(report: Report, model: str, pairs: Pairs, data: Samples, reference_data: Samples) -> None:
    """Add `model`'s rows against the report's first model, and each sample's agreement as an array."""
    same_units = np.array([data.words(i) == reference_data.words(i) for i in range(len(data))])
    reference, rows = next(iter(report.models)), []
    is_twin = report.models[model].digest == report.models[reference].digest and (
        data is reference_data or data.digests == reference_data.digests
    )
    in_depth_order = {"": ""} | {layer: pairs[layer] for layer in report.models[model].layers}
    for metric in report.metrics:
        alone = [row for row in rows_of(report, metric, [model, reference]) if not row.versus]
        by_side = grouped(alone, lambda row: (row.model, row.metric, row.layer))
        for layer, partner in in_depth_order.items():
            sides = [(model, metric, layer), (reference, metric, partner)]
            own, theirs = ({row.quantity: row for row in by_side.get(side, [])} for side in sides)
            both = {name: (row, theirs[name]) for name, row in own.items() if name in theirs}
            place = {"model": model, "metric": metric, "layer": layer, "item": "", "versus": f"{reference}:{partner}"}
            estimates = _estimates(report, sides, both, same_units, is_twin)
            rows += [place | {"quantity": name} | asdict(estimate) for name, estimate in estimates.items()]
    report.add_rows(rows)


def _estimates(
    report: Report,
    sides: list[tuple[str, str, str]],
    rows: dict[str, tuple[Row, Row]],
    same_units: np.ndarray,
    is_twin: bool,
) -> dict[str, Estimate]:
    """For one metric at a layer of a model, and at its partner in the reference."""
    info, estimates = report.metrics[sides[0][1]], {}
    names = [key[3] for key in report.arrays if key[:3] == sides[0] and (*sides[1], key[3]) in report.arrays]
    arrays = {name: [report.comparable(*side, name) for side in sides] for name in names}
    measured = info.subset or slice(None)
    per_sample = [name for name in rows if name in arrays and all(x.shape == (len(report.ids),) for x in arrays[name])]
    # Two models can give the same classes or counts by luck, but not the same real numbers.
    is_exact = all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in arrays.values()) and (
        is_twin or not are_whole(*(arrays[name][0] for name in per_sample))
    )
    for name, (own, theirs) in rows.items():
        if name in per_sample:
            after, before = (x[measured] for x in arrays[name])
            estimate = difference_of(own, theirs, after, before, is_exact=is_exact)
        else:
            estimate = _unpaired(own, theirs, is_exact=is_exact)
        estimates[name] = _with_status(estimate, [own, theirs])
    for name in names:
        if (declared := info.arrays.get(name)) and declared.map:
            each = agreement(*arrays[name], log=declared.log, same_units=same_units)
            mean = PerSample(**{part: x[measured] for part, x in each.columns().items()}).mean(may_be_counts=False)
            defined = [row for both in rows.values() for row in both if row.status != "undefined"]
            estimates[name + AGREEMENT] = _with_status(mean.within(-1, 1), defined)
            report.arrays[*sides[0], name + AGREEMENT] = np.asarray(each.values)
            description = f"correlation between the two models' {name} maps"
            info.quantities[name + AGREEMENT] = Quantity(description, bounds=(-1, 1))
    return estimates


def _unpaired(own: Row, theirs: Row, *, is_exact: bool) -> Estimate:
    """Newcombe's sum of the two intervals. It cannot use that the samples are the same."""
    value, n = own.value - theirs.value, min(own.n, theirs.n)
    if value == 0 and is_exact:
        return Estimate(0, 0, 0, n)
    below = math.hypot(own.value - own.low, theirs.high - theirs.value)
    above = math.hypot(own.high - own.value, theirs.value - theirs.low)
    return Estimate(value, value - below, value + above, n, reason="the interval is not paired, so it is wide")


def _with_status(estimate: Estimate, sides: list[Row]) -> Estimate:
    """A difference is undefined, or not converged, if either of its sides is."""
    if undefined := [row for row in sides if row.status == "undefined"]:
        return Estimate.undefined(undefined[0].reason)
    is_rough = estimate.status == "ok" and any(row.status == "not_converged" for row in sides)
    return replace(estimate, status="not_converged") if is_rough else estimate


def agreement(own: np.ndarray, theirs: np.ndarray, *, log: bool, same_units: np.ndarray) -> PerSample:
    """Each sample's Pearson correlation between two maps, over the units that both define."""
    values, reasons = np.full(len(own), np.nan), np.full(len(own), "the two models' units differ", object)
    for i in np.flatnonzero(same_units):
        a, b = _aligned(own[i].astype(float), theirs[i].astype(float))
        if a.shape != b.shape and a.size and b.size:
            continue
        with np.errstate(divide="ignore", invalid="ignore"):
            a, b = (np.log(x) if log else x for x in (a, b))
        shared = np.isfinite(a) & np.isfinite(b) if a.shape == b.shape else np.zeros(0, bool)
        if not shared.any():
            reasons[i] = "a map is undefined"
        elif np.array_equal(a := a[shared], b := b[shared]):
            values[i] = 1
        elif np.ptp(a) and np.ptp(b):
            values[i] = np.corrcoef(a, b)[0, 1]
        else:
            reasons[i] = "a map is uniform"
    return PerSample(values, reason=reasons)


def _aligned(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    """Sequences lose their padding, and grids are brought to the finer of the two."""
    if a.ndim == b.ndim == 1:
        have_gaps = a.shape == b.shape and np.isnan(a).sum() != np.isnan(b).sum()
        return [a, b] if have_gaps else [x[~np.isnan(x)] for x in (a, b)]
    if a.ndim != b.ndim:
        return [a, b]
    shape = np.maximum(a.shape, b.shape)
    return [
        x[np.ix_(*((2 * np.arange(n) + 1) * own // (2 * n) for own, n in zip(x.shape, shape, strict=True)))]
        for x in (a, b)
    ]
