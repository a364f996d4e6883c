"""A row for each channel: the input made for it, and its top samples cropped to where it fires."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

import kq
from kq_attribution.parts import parts_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIDE, GAP, MARGIN = 56, 4, (80, 24)  # pixels. The page has little room for photographs in PNG
COLOUR_STEP = 8
CROP_CELLS, LEAST_CROP = 3, 0.2  # a crop spans this many of the layer's cells, and at least this share of a side


def gallery(
    model: kq.Model,
    data: kq.Samples,
    found: dict[str, Any],
    best: np.ndarray,
    made: np.ndarray | None,
    matched: np.ndarray | None,
    originals: list[int],
) -> Callable[[], "Figure"]:
    """`made` and `matched` are inputs with their channels first, and `originals` the samples that were matched."""
    rows: dict[str, list[Any]] = {}
    colours = np.zeros(0) if made is None else _colours(model, data)
    for row, channel in enumerate(found["channels"]):
        places: Any = found["places"][channel] if "places" in found else [None] * best.shape[1]
        crops = [_cropped(data.picture(i), place) for i, place in zip(best[channel], places, strict=True)]
        middle = None if places[0] is None else places[0] - places[0].mean(axis=1, keepdims=True) + 0.5
        rows[f"channel {channel}"] = [None if made is None else _cropped(_painted(made[row], colours), middle), *crops]
    for i, x in zip(originals, () if matched is None else matched, strict=False):
        rows[f"to match\n{data.ids[i][-10:]}"] = [_painted(x, colours), data.picture(i)]
    return functools.partial(_figure, rows, best.shape[1] + 1)


def _figure(rows: dict[str, list[Any]], columns: int) -> "Figure":
    from matplotlib.figure import Figure

    step = SIDE + GAP
    sheet = Image.new("RGB", (MARGIN[0] + step * columns, MARGIN[1] + step * len(rows)), "white")
    figure = Figure(np.divide(sheet.size, 100).tolist(), dpi=100)
    style: dict[str, Any] = {"transform": None, "fontsize": 8, "va": "center", "parse_math": False}
    for row, (title, pictures) in enumerate(rows.items()):
        figure.text(MARGIN[0] - GAP, (len(rows) - row - 0.5) * step, title, ha="right", **style)
        for column, picture in enumerate(pictures):
            if picture is not None:
                tile = Image.fromarray(picture).resize((SIDE, SIDE))
                sheet.paste(tile, (MARGIN[0] + column * step, MARGIN[1] + row * step))
    for column, title in enumerate(["made", "samples"]):
        figure.text(MARGIN[0] + column * step, sheet.height - MARGIN[1] / 2, title, **style)
    figure.figimage(np.array(sheet) | COLOUR_STEP - 1)
    return figure


def _cropped(picture: Any, place: np.ndarray | None) -> np.ndarray:
    if place is None:
        return picture
    size, span = np.array(picture.shape[:2]), np.clip(CROP_CELLS * np.ptp(place, axis=1), LEAST_CROP, 1)
    start = np.clip(place.mean(axis=1) - span / 2, 0, 1 - span)
    return picture[tuple(map(slice, (start * size).astype(int), np.ceil((start + span) * size).astype(int)))]


def _colours(model: kq.Model, data: kq.Samples) -> np.ndarray:
    """The affine map that turns a sample into its picture, whatever the preprocessing was."""
    x, picture = parts_of(model, data.batch([0]), 1).values[0], np.asarray(data.picture(0))
    return np.linalg.lstsq(np.c_[x.reshape(len(x), -1).T, np.ones(x[0].size)], picture.reshape(-1, 3), rcond=1e-5)[0]


def _painted(x: np.ndarray, colours: np.ndarray) -> np.ndarray:
    return (np.moveaxis(x, 0, -1) @ colours[:-1] + colours[-1]).clip(0, 255).astype(np.uint8)
