"""The report as one HTML file that needs no network."""

import math
import re
from typing import Any

import jinja2
import numpy as np

from kq.report.changes import divergences
from kq.report.contents import FEW_MODELS, Contents
from kq.report.findings import findings_of
from kq.report.opening import opening
from kq.report.page import charts, maps
from kq.report.page.svg import svg
from kq.report.privacy import inputs_held
from kq.report.rows import by_quantity, distinct, grouped, rows_of, short_names, spaced, writer
from kq.report.store import plain
from kq.report.tables import cell, counted, footnotes, subject_of, tables_of

# These hold the page under 10 MB, whatever the number of samples.
MAP_BYTES, PICTURE_BYTES = 3_500_000, 1_500_000
MOST_NUMBERS, MOST_NAMES, MOST_ITEMS = 150_000, 5000, 2000

COMMAND = re.compile(r"`(kq[ .][^`]+)`")  # any other backtick may be part of a user's name or word

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kq.report.page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,  # which takes longer than it saves
)
TEMPLATES.filters.update({f.__name__: f for f in (counted, svg, maps.data_uri, maps.photograph, maps.outline)})
TEMPLATES.filters["split_at_commands"] = COMMAND.split


def page(report: Contents, *, framed: bool = False) -> str:
    """`framed` leaves out the links within the page, which in a frame would lead to the page around it."""
    galleries = sum(len(maps.map_names(report, metric)) for metric in report.metrics)
    sections = [_section(report, metric, MAP_BYTES // max(galleries, 1)) for metric in report.metrics]
    previews, diverged = report.previews[: maps.MOST_SAMPLES], divergences(report)
    return TEMPLATES.get_template("page.html").render(
        report=report,
        subject=subject_of(report),
        inputs=inputs_held(report),
        framed=framed,
        sections=sections,
        glance=next(((one["name"], gallery) for one in sections for gallery in one["galleries"]), None),
        divergences=diverged,
        verdicts=opening(report, diverged),
        previews=previews,
        previews_by_id={report.ids[preview.index]: preview for preview in previews},
        short=short_names(distinct(layer for model in report.models.values() for layer in model.layers)),
        shades=maps.shades(),
        browser=_browser(report),
        statuses=report.table["status"].value_counts().to_dict(),
        provenance=plain(report.provenance),
    )


def _section(report: Contents, metric: str, map_bytes: int) -> dict[str, Any]:
    quantities, items = by_quantity(report, metric), rows_of(report, metric, items=True)
    findings = [(rows[0], findings_of(report, rows)) for rows in quantities.values() if not rows[0].declared.baseline]
    findings = [(row, own) for row, own in findings if own]
    caveats = distinct(finding.caveat for _, own in findings for finding in own if not finding.aside)
    writers = {name: writer(rows) for name, rows in grouped(items, lambda row: row.quantity).items()}
    pictures = [(key[0], key[2], png) for key, png in report.pictures.items() if key[1] == metric]
    sizes = np.cumsum([len(png) for *_, png in pictures]) * 4 / 3
    room = PICTURE_BYTES / max(1, len({key[1] for key in report.pictures}))
    return {
        "name": metric,
        "info": report.metrics[metric],
        "findings": findings,
        "caveat": caveats[0] if len(caveats) == 1 else "",  # said once where it holds for them all
        "charts": [
            chart for rows in quantities.values() for chart in charts.charts_of(report, rows) if chart.is_telling
        ],
        "tables": tables_of(report, metric),
        "footnotes": footnotes(report, metric),
        "items": [(row, cell(row, writers[row.quantity])) for row in items[: MOST_ITEMS // len(report.metrics)]],
        "item_count": len(items),
        "pictures": pictures[: np.searchsorted(sizes, room)],
        "picture_count": len(pictures),
        "shapes": {key[3]: array.shape for key, array in report.arrays.items() if key[1] == metric},
        "galleries": [maps.gallery(report, metric, name, map_bytes) for name in maps.map_names(report, metric)],
    }


def _browser(report: Contents) -> dict[str, Any] | None:
    """Each sample's own numbers, in one view for each model and layer, for browser.js to sort and filter."""
    keys = [
        key
        for key, array in report.arrays.items()
        if key[3] in report.metrics[key[1]].quantities and array.shape == (len(report.ids),)
    ]
    if not keys or not report.ids:
        return None
    models = spaced(distinct(key[0] for key in keys), FEW_MODELS)
    keys = [key for key in keys if key[0] in models]
    count = max(1, min(len(report.ids), MOST_NAMES, MOST_NUMBERS // len(keys)))
    views = [
        {
            "name": (f"{model}: " if len(report.models) > 1 else "") + (layer or "whole model"),
            "columns": [{"metric": k[1], "name": k[3], "values": _rounded(report.arrays[k][:count])} for k in group],
        }
        for (model, layer), group in grouped(keys, lambda key: (key[0], key[2])).items()
    ]
    shown = report.previews[: maps.MOST_SAMPLES]
    return {
        "ids": report.ids[:count],
        "labels": {preview.index: preview.label for preview in shown if preview.label not in report.ids[preview.index]},
        "pictured": [preview.index for preview in shown if preview.picture is not None],
        "views": views,
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values.astype(float).tolist()]
