"""The object that a measurement returns."""

import copy
import html
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from kq.errors import Error, listing, unknown
from kq.report import store
from kq.report.changes import Change, Divergence, compared, divergences
from kq.report.contents import Contents
from kq.report.privacy import drop_inputs, inputs_held, shorten_names
from kq.report.rows import by_quantity, distinct, grouped, rows_of
from kq.report.tables import as_text, counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("kq")


class Report(Contents):
    """A run's `table`, `verdicts` and `notes`, with its `metrics`, `models`, `ids` and `provenance`."""

    def value(
        self,
        metric: str,
        quantity: str,
        layer: str | None = None,
        model: str | None = None,
        *,
        versus: str | None = None,
    ) -> float:
        """The aggregate number, NaN if it is undefined. `layer` and `model` may be left out where there is only one.

        `versus`, as "model" or "model:layer", picks a paired row.
        """
        quantities = by_quantity(self, _choose("metric", metric, self.metrics))
        if not (rows := [x for x in quantities[_choose(f"{metric} quantity", quantity, quantities)] if not x.item]):
            raise Error(f"{metric} has {quantity!r} only for each item. Read those rows from report.table.")
        if against := [row for row in rows if versus and row.other == versus]:
            rows, versus = against, None
        else:
            rows = [row for row in rows if row.versus == (versus or "")] or rows
        for column, given in {"model": model, "layer": layer, "versus": versus}.items():
            chosen = _choose(column, given, (getattr(row, column) for row in rows))
            rows = [row for row in rows if getattr(row, column) == chosen]
        return float(rows[0].value)

    def scalars(self, model: str | None = None) -> dict[str, float]:
        """A model's aggregate numbers for a logger, as {"sid/entropy/block2": -0.47}. By default the last model's.

        A difference from the reference is "sid/entropy_diff/block2". What is undefined is left out.
        """
        model = _choose("model", model or [*self.models][-1], self.models)
        rows = [row for metric in self.metrics for row in rows_of(self, metric, [model])]
        named = grouped(rows, lambda row: (row.metric, row.quantity + "_diff" * (row.relation == "minus"), row.layer))
        return {
            "/".join(filter(None, [*key, row.other_layer * (len(group) > 1)])): float(row.value)
            for key, group in named.items()
            for row in group
            if math.isfinite(row.value)
        }

    def image(
        self, metric: str, name: str, layer: str | None = None, model: str | None = None, sample: int = 0
    ) -> np.ndarray:
        """A sample's map over its input, as RGB bytes of the shape (height, width, 3). By default the last model's."""
        from kq.report.page import maps

        _choose(f"{metric} map", name, maps.map_names(self, _choose("metric", metric, self.metrics)))
        keys = [key for key in self.map_keys() if (key[1], key[3]) == (metric, name)]
        model = _choose("model", model or keys[-1][0], (key[0] for key in keys))
        layer = _choose("layer", layer, (key[2] for key in keys if key[0] == model))
        if sample not in range(len(self.ids)):
            raise Error(f"There is no sample {sample!r}. Give a position from 0 to {len(self.ids) - 1}.")
        return maps.overlay(self, (model, metric, layer, name), sample)

    def array(self, metric: str, name: str, layer: str | None = None, model: str | None = None) -> np.ndarray:
        """One array, samples first where it is per sample. Each per-sample quantity is an array too."""
        _choose("metric", metric, self.metrics)
        keys = [key for key in self.arrays if key[1] == metric]
        for place, what, given in ((3, f"{metric} array", name), (0, "model", model), (2, "layer", layer)):
            if what == "layer" and given is None and _all_equal([self.arrays[key] for key in keys]):
                break
            chosen = _choose(what, given, (key[place] for key in keys))
            keys = [key for key in keys if key[place] == chosen]
        return self.arrays[keys[0]]

    def first_divergence(self, model: str | None = None) -> str | None:
        """In a comparison, the first of a model's layers that clearly differs from the reference's, if any does."""
        return self._divergence(model).layer

    def most_changed(self, model: str | None = None) -> pd.DataFrame:
        """In a comparison, the samples by how much their results differ from the reference's, the most first."""
        return pd.DataFrame(self._divergence(model).changes, columns=Change._fields)

    @property
    def passed(self) -> bool:
        """Whether no metric failed, and every requirement of a comparison is met."""
        met = all(requirement["met"] for requirement in self.provenance.get("requirements", ()))
        return met and not self.provenance.get("failures")

    def _divergence(self, model: str | None) -> Divergence:
        models = compared(self)
        if not models or not (found := divergences(self, [_choose("model", model, models)])):
            raise Error("This report holds no differences between models. Use kq.compare, with a metric such as sid.")
        return found[0]

    def figure(self, metric: str, quantity: str | None = None) -> "Figure":
        """A new matplotlib figure with the charts of one quantity, or of all the metric's."""
        from kq.report.page import charts, figure

        quantities = by_quantity(self, _choose("metric", metric, self.metrics))
        names = quantities if quantity is None else [_choose(f"{metric} quantity", quantity, quantities)]
        chosen = [chart for name in names for chart in charts.charts_of(self, quantities[name])]
        if not chosen:
            raise Error(f"{metric} has no rows in the table to draw. Its arrays are in report.array().")
        return figure.figure(chosen)

    def save(self, folder: str | os.PathLike[str], *, keep_inputs: bool = True) -> None:
        """Write report.html, table.csv and all that `open` needs. Another run's report in `folder` is moved aside.

        Without `keep_inputs`, the files hold no picture, word or cell of the inputs.
        """
        from kq.report.page import page

        saved = copy.copy(self)
        shorten_names(saved)
        if not keep_inputs:
            drop_inputs(saved)
        store.folder.check_folder(folder)
        is_first = not (Path(folder) / store.folder.MANIFEST).exists()
        if aside := store.save(saved, Path(folder), page(saved)):
            log.warning(f"{folder} held the report of another run, which is now in {aside}.")
        if held := inputs_held(saved):  # a study that saves after each epoch warns once
            remedy = "To leave them out, pass keep_inputs=False, or --no-inputs."
            log.log(logging.WARNING if is_first or aside else logging.INFO, f"{held} {remedy}")

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """The report that was saved in `folder`."""
        return cls(**store.load(Path(folder)))

    def to_json(self) -> str:
        """The table, the declarations and the provenance as strict JSON, in which NaN and the infinities are null."""
        return store.to_json(self)

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<kq.Report: {listing(self.metrics)} of {listing(self.models)} on {counted(len(self.ids), 'sample')}>"

    def _repr_html_(self) -> str:
        from kq.report.page import page

        # A frame keeps the page's styles and the notebook's apart.
        return (
            '<iframe title="kq report" sandbox="allow-scripts" style="width:100%;height:720px;border:0" '
            f'srcdoc="{html.escape(page(self, framed=True))}"></iframe>'
        )


def _all_equal(arrays: list[np.ndarray]) -> bool:
    return all(np.array_equal(arrays[0], x, equal_nan=x.dtype.kind == "f") for x in arrays[1:])


def _choose(what: str, given: str | None, among: Iterable[str]) -> str:
    choices, given = distinct(among), getattr(given, "name", given)  # a model's Layer will do for its name
    if given is None and len(choices) > 1:
        raise Error(f"Say which {what}: pass {what}= with one of {listing(choices, 'or')}.")
    if given is not None and given not in choices:
        if choices == [""]:
            raise Error(f"This result has no {what}. Leave {what}= out.")
        raise unknown(what, str(given), choices)
    return choices[0] if given is None else given
