"""Where a model diverges from the reference: the first layer that does, and the samples that change most."""

import math
from typing import NamedTuple

import numpy as np

from kq.plugin.result import CONFIDENCE
from kq.plugin.verdict import Level, Verdict
from kq.report.contents import AGREEMENT, FEW_MODELS, Contents
from kq.report.rows import Row, distinct, grouped, rows_of, spaced

ROUNDING = 1e-3  # a difference below this share of the values is no divergence, however consistent
NOTABLE = 0.05  # a smaller change of a sample, in standard deviations, is not pointed out
SMALL, LARGE = 0.2, 1.0  # differences, in the samples' standard deviations. The first never matters, the second always
BESIDE = 0.25  # between those, one matters if it is at least this share of the largest
ALIKE = 0.9  # two seeds' maps of one model correlate a little better than this


class Change(NamedTuple):
    """How much a sample changed, and the result in which it changed most."""

    sample: str
    change: float
    metric: str
    quantity: str
    layer: str
    reference: float
    value: float


class Divergence(NamedTuple):
    """How one model differs from the reference, if at all."""

    model: str
    layer: str | None  # the first that diverges
    verdict: Verdict
    changes: list[Change]  # of all the samples, the largest first
    unit: str = "s.d."  # of their sizes

    @property
    def most(self) -> list[Change]:
        return [change for change in self.changes[:5] if change.change > NOTABLE]


def compared(report: Contents) -> list[str]:
    """The models that have rows against another."""
    return distinct(report.table["model"][report.table["versus"] != ""])


def divergences(report: Contents, models: list[str] | None = None) -> list[Divergence]:
    """One for each of `models` that has differences from the reference. By default, for a few of them all."""
    models = models or spaced(compared(report), FEW_MODELS - 1)
    return list(filter(None, (_divergence(report, model) for model in models)))


def _divergence(report: Contents, model: str) -> Divergence | None:
    """A verdict that names the layer, or finds the model healthy, outranks the differences between results."""
    rows = _differences(report, model)
    verdict = next((x for x in report.verdicts if x.compared == model), None)
    if verdict and (verdict.onset or verdict.level == "fine" or not rows):
        if losses := _losses(report, verdict):
            return Divergence(model, verdict.onset or None, verdict, losses, unit="")
        return Divergence(model, verdict.onset or None, verdict, _changes(report, rows))
    return _by_differences(report, rows) if rows else None


def _differences(report: Contents, model: str) -> list[Row]:
    """With the agreements of maps, and without baselines or the rows of metrics that take two models."""
    rows = [row for metric in report.metrics for row in rows_of(report, metric, [model]) if not row.declared.baseline]
    agreements = {(metric, name + AGREEMENT) for metric, info in report.metrics.items() for name in info.arrays}
    return [x for x in rows if x.other != model and (x.relation == "minus" or (x.metric, x.quantity) in agreements)]


def _diverges(row: Row, size: float, tests: int) -> bool:
    """Bonferroni's correction keeps the many layers and quantities from making a divergence by chance."""
    from scipy.special import stdtrit

    if row.relation != "minus":
        return row.high < ALIKE
    wider, usual = stdtrit(row.n - 1, 1 - (1 - CONFIDENCE) / 2 / np.array([tests, 1]))
    margin = (row.value - row.low if row.value > 0 else row.high - row.value) * wider / usual
    return bool(abs(row.value) > margin and abs(row.value) > ROUNDING * abs(size))


def _that_matter(rows: list[Row], theirs: dict[tuple[str, str, str], Row]) -> list[Row]:
    """With enough samples any difference is clear, so the size decides. The largest comes first."""

    def size(row: Row) -> float:
        if row.relation != "minus":
            return math.sqrt(max(0, 2 - 2 * row.value))
        own = theirs.get((row.metric, row.other_layer, row.quantity))
        deviation = (own.high - own.low) * math.sqrt(own.n) / 4 if own else 0
        return abs(row.value) / deviation if deviation > 0 else LARGE

    least = np.clip(BESIDE * max(map(size, rows), default=0), SMALL, LARGE)
    return sorted((row for row in rows if size(row) >= least), key=size, reverse=True)


def _stated(row: Row) -> str:
    number = f"{row.value:.3g} [{row.low:.3g}, {row.high:.3g}]"
    if row.relation != "minus":
        return f"the {row.quantity.removesuffix(AGREEMENT)} maps of {row.metric} correlate at {number}"
    return f"the {row.quantity.replace('_', ' ')} of {row.metric} differs by {number}"


def _by_differences(report: Contents, rows: list[Row]) -> Divergence:
    model, reference, defined = rows[0].model, rows[0].other, [row for row in rows if row.status != "undefined"]
    theirs = {row[1:4]: row for metric in report.metrics for row in rows_of(report, metric, [reference])}
    sizes = {place: row.value for place, row in theirs.items()}
    diverging = [x for x in defined if _diverges(x, sizes.get((x.metric, x.other_layer, x.quantity), 0), len(defined))]
    clear = grouped(_that_matter(diverging, theirs), lambda row: row.layer)
    layers = [layer for layer in (*report.models[model].layers, "") if any(row.layer == layer for row in defined)]
    first = next((layer for layer in layers if layer in clear), None)
    changed = {row.layer for row in defined if row.value != (0 if row.relation == "minus" else 1)}
    same = next((at for at, layer in enumerate(layers) if layer in changed), len(layers))
    evidence = f"They are identical up to {layers[same - 1]}. " if 0 < same < len(layers) else ""
    unlike: Level = "advice" if report.axis == "model" else "doubt"  # a series of models is meant to change
    level: Level = unlike if first is not None else "fine" if defined else "doubt"
    if first is not None:
        headline = f"{model} {'first diverges' if first else 'differs'} from {reference}" + f" at {first}" * bool(first)
        evidence += f"{'There' if first else 'Over the whole model'}, {_stated(clear[first][0])}."
        evidence += " Not every result there has converged." * (clear[first][0].status != "ok")
    elif not defined:
        headline = f"Every difference between {model} and {reference} is undefined"
    elif same == len(layers):
        headline, evidence = f"{model} gives the same results as {reference}", "Every difference is exactly 0."
    else:
        headline = f"{model} does not clearly diverge from {reference}"
        small = "Every clear difference is small beside the samples' own scatter."
        evidence += small if diverging else "No difference passes what chance explains on these samples."
    next_step = "Look at the samples that changed most." * (first is not None)
    verdict = Verdict(f"{headline}.", evidence.strip(), next_step, level)
    return Divergence(model, first or None, verdict, _changes(report, rows))


def _losses(report: Contents, verdict: Verdict) -> list[Change]:
    """By the last result that the verdict's metric has for each sample and the whole model."""
    rows = [row for row in rows_of(report, verdict.metric, [verdict.compared]) if not row.layer]
    if not (row := next((row for row in reversed(rows) if row[:4] in report.arrays), None)):
        return []
    values = report.arrays[row[:4]].tolist()
    order = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")
    return [Change(report.ids[i], values[i], row.metric, row.quantity, "", 0.0, values[i]) for i in order]


def _changes(report: Contents, rows: list[Row]) -> list[Change]:
    """A sample's change is the root mean square of its differences, each in its quantity's standard deviations."""
    places, sizes, values = [], [], []
    for row in rows:
        after = report.arrays.get(row[:4])
        before = report.arrays.get((row.other, row.metric, row.other_layer, row.quantity))
        if after is None or after.shape != (len(report.ids),):
            continue
        if row.relation != "minus":  # two standardised maps that correlate at r lie sqrt(2 - 2r) apart
            before, size = np.ones_like(after), np.sqrt(np.maximum(2 - 2 * after, 0))
        elif before is not None:
            spread = np.ma.masked_invalid([before, after]).std()
            size = np.where(np.isnan(before) == np.isnan(after), abs(after - before) / (spread or 1), 1)
        else:
            continue
        places.append((row.metric, row.quantity, row.layer))
        sizes.append(size)
        values.append((before, after))
    if not places:
        return []
    known = np.ma.masked_invalid(sizes)
    total, largest = np.sqrt((known**2).mean(axis=0)).filled(np.nan), known.argmax(axis=0)
    return [
        Change(report.ids[i], float(total[i]), *places[largest[i]], *(float(x[i]) for x in values[largest[i]]))
        for i in np.argsort(-total, kind="stable")
    ]
