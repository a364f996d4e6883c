"""The table's rows, grouped and worded in the same way for the terminal, the findings and the charts."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from kq.plugin.result import Estimate, PerSample, Quantity, Status, are_hits, paired_difference
from kq.report.contents import Contents

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Row(NamedTuple):
    """A row of the table, with `versus` split into its model and layer."""

    model: str
    metric: str
    layer: str
    quantity: str
    item: str
    versus: str
    value: float
    low: float
    high: float
    n: int
    status: Status
    reason: str
    other: str
    other_layer: str
    relation: str  # "minus" for a difference, "versus" for any other result of two, and else ""
    declared: Quantity

    @property
    def site(self) -> str:
        return self.layer if self.other_layer in ("", self.layer) else f"{self.layer} vs {self.other_layer}"


class Line(NamedTuple):
    """Rows that run along an axis: the layers of one model, the models at one layer, or items."""

    axis: str
    name: str  # what the rows share
    rows: list[Row]

    @property
    def is_grid(self) -> bool:
        """Whether a layer is set against several others."""
        return len(set(map(self.place, self.rows))) > len({getattr(row, self.axis) for row in self.rows})

    def place(self, row: Row) -> str:
        return row.site if self.axis == "layer" else getattr(row, self.axis)


def rows_of(report: Contents, metric: str, models: list[str] | None = None, *, items: bool = False) -> list[Row]:
    """A metric's aggregate rows, or those of its items."""
    table, declared = report.table, report.metrics[metric].quantities
    table = table[(table["metric"] == metric) & ((table["item"] != "") == items)]
    alone = set(table["quantity"][table["versus"] == ""])
    sides = {versus: _split(versus, report.models) for versus in set(table["versus"])}
    rows = []
    for row in table[table["model"].isin(models or report.models)].itertuples(index=False):
        relation = row.versus and ("minus" if row.quantity in alone else "versus")
        rows.append(Row._make((*row, *sides[row.versus], relation, declared.get(row.quantity, Quantity("")))))
    return rows


def by_quantity(report: Contents, metric: str) -> dict[str, list[Row]]:
    return grouped(rows_of(report, metric) + rows_of(report, metric, items=True), lambda row: row.quantity)


def kinds_of(rows: list[Row]) -> tuple[list[Row], list[Row], list[Row]]:
    """The aggregates of one model, the aggregates of two models or layers, and the rows of items."""
    kinds = grouped(rows, lambda row: "item" if row.item else "paired" if row.versus else "own")
    return kinds.get("own", []), kinds.get("paired", []), kinds.get("item", [])


def lines_of(report: Contents, rows: list[Row]) -> list[Line]:
    """Along the report's axis where the rows allow it. Results of whole models always run along the models."""
    by_model = [Line("layer", model, own) for model, own in grouped(rows, lambda row: row.model).items()]
    is_series = len(by_model) > 1 and not any(line.is_grid for line in by_model) and report.axis == "model"
    if is_series or (len(report.models) > 1 and not any(row.layer for row in rows)):
        return [Line("model", site, own) for site, own in grouped(rows, lambda row: row.site).items()]
    return by_model


def difference_of(own: Row, theirs: Row, after: np.ndarray, before: np.ndarray, *, is_exact: bool = False) -> Estimate:
    """One row less another, from their values for each sample. Pairing cancels only the bias that both have."""
    bounds = own.declared.bounds
    found, bias = paired_difference(after, before, bounds, is_exact=is_exact), _bias(own, after) - _bias(theirs, before)
    span = bounds[1] - bounds[0]
    return replace(found, low=found.low + min(bias, 0), high=found.high + max(bias, 0)).within(-span, span)


def _bias(row: Row, values: np.ndarray) -> float:
    """How much further the row's interval leans upwards than its samples explain. See `PerSample.bias`."""
    plain = PerSample(values).mean().within(*row.declared.bounds)
    lean = (row.low + row.high - 2 * row.value) - (plain.low + plain.high - 2 * plain.value)
    return 0 if are_hits(values) or not abs(lean) > 1e-9 * abs(row.value) else lean


def grouped(things: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return groups


def distinct(things: Iterable[K]) -> list[K]:
    return list(dict.fromkeys(things))


def spaced(things: Sequence[T], most: int) -> list[T]:
    """At most `most` of `things`, evenly spaced, with the first and the last."""
    if len(things) <= most:
        return list(things)
    return [things[round(step * (len(things) - 1) / (most - 1))] for step in range(most)]


def short_names(layers: Sequence[str]) -> dict[str, str]:
    """The shortest ending of each path that has a word in it and is no other's: resnet.encoder.stages.3 is stages.3."""

    def shorten(layer: str) -> str:
        endings = [layer[cut.end() :] for cut in re.finditer(r"[./](?=[^\W\d])", layer)]
        others = [other for other in layers if other != layer]
        return next((end for end in reversed(endings) if not any(other.endswith(end) for other in others)), layer)

    return {layer: shorten(layer) for layer in layers}


def writer(rows: Sequence[Row], digits: int = 3) -> Callable[[float], str]:
    """Writes the numbers of a column with the same decimals: `digits` significant ones in its largest value."""
    sizes = [abs(row.value) for row in rows if math.isfinite(row.value) and row.value]
    largest = max(sizes, default=1.0)
    decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
    # Fixed decimals would show the small values of a column that spans magnitudes as 0. That does no harm to a value
    # whose interval holds 0, or to a tiny distance between two models beside a large one.
    spans = any(0 < row.low <= row.high < largest / 10 ** (digits - 1) for row in rows if row.relation != "versus")
    if spans or not 1e-3 <= largest < 1e6:
        return lambda number: f"{float(f'{number:.{digits}g}'):zg}"
    return lambda number: f"{number:z.{decimals}f}"


def _split(versus: str, models: Iterable[str]) -> tuple[str, str]:
    """Names of models (hf:gpt2) and of layers (dense:0) may both hold colons."""
    known = [model for model in models if f"{versus}:".startswith(f"{model}:")]
    model = max(known, key=len, default=versus.partition(":")[0])
    return model, versus[len(model) + 1 :]
