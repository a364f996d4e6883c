"""The worst classes' pieces, in the pictures that they were cut from and enlarged, and each class's mean map."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from kq.metrics.shortcuts.pieces import Piece, Pieces
from kq.metrics.shortcuts.trials import CHOSEN, Finding
from kq.metrics.shortcuts.verdict import CARRIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN, MAPS_A_ROW = 3, 6
TILE, ZOOM, GAP, TITLE, LABEL = 144, 72, 6, 32, 20  # pixels
WIDTH, ROW = CHOSEN * (TILE + GAP) + GAP, TITLE + TILE + ZOOM + 2 * GAP
MAP = (WIDTH - GAP) // MAPS_A_ROW - GAP
COLOUR_STEP = 8  # the page has little room for photographs in PNG
FRAME = "#ff3b30"
Views = tuple[Image.Image, Image.Image]  # the picture with a frame around the piece, and the piece alone


def gallery(pieces: Pieces, found: list[Finding], names: list[str], maps: np.ndarray) -> Callable[[], "Figure"]:
    """The data is read now, and the figure is drawn only if somebody looks at it."""
    each = list(zip(names, found, strict=True))
    worst = [(name, x) for name, x in each if x.carry.value - x.baseline.value >= CARRIES][:MOST_SHOWN] or each[:1]
    shown = [(name, one, [_views(pieces, piece) for piece in one.pieces]) for name, one in worst]
    return functools.partial(_drawn, shown, names, maps)


def _drawn(shown: list[tuple[str, Finding, list[Views]]], names: list[str], maps: np.ndarray) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    below = ROW * len(shown) + TITLE
    sheet = Image.new("RGB", (WIDTH, below + math.ceil(len(maps) / MAPS_A_ROW) * (MAP + LABEL + GAP)), "white")
    figure = Figure(np.divide(sheet.size, 100).tolist(), dpi=100)

    def write(left: int, top: int, text: str, size: int = 13) -> None:
        figure.text(left / WIDTH, 1 - (top + GAP) / sheet.height, text, fontsize=size, va="top", parse_math=False)

    for row, (name, one, views) in enumerate(shown):
        write(GAP, row * ROW, f"{name[:24]}: carry {one.carry.value:.0%}, random pieces {one.baseline.value:.0%}")
        for column, (whole, cut) in enumerate(views):
            left, top = GAP + column * (TILE + GAP), row * ROW + TITLE
            sheet.paste(whole, (left, top))
            sheet.paste(cut, (left, top + whole.height + GAP))
    write(GAP, below - TITLE, "Each class's mean map")
    for number, (name, mean) in enumerate(zip(names, maps, strict=True)):
        left, top = GAP + number % MAPS_A_ROW * (MAP + GAP), below + number // MAPS_A_ROW * (MAP + LABEL + GAP)
        glow = Image.fromarray(colormaps["magma"](mean / (mean.max() or 1), bytes=True))
        sheet.paste(glow.resize(ImageOps.contain(whole, (MAP, MAP)).size, Image.Resampling.NEAREST), (left, top))
        write(left, top + MAP - GAP // 2, name[:11], 10)
    figure.figimage(np.asarray(sheet), origin="upper", zorder=-1)
    return figure


def _views(pieces: Pieces, piece: Piece) -> Views:
    picture, corners = Image.fromarray(np.asarray(pieces.data.picture(piece.sample))), pieces.extent(piece).T[:, ::-1]
    whole, cut = _fitted(picture, TILE), picture.crop(tuple((corners * picture.size).round().ravel()))
    ImageDraw.Draw(whole).rectangle((corners * whole.size + [[-2], [1]]).ravel().tolist(), outline=FRAME, width=2)
    return whole, _fitted(cut, ZOOM)


def _fitted(picture: Image.Image, height: int) -> Image.Image:
    """Enlarged with its pixels sharp, or reduced smoothly."""
    method = Image.Resampling.NEAREST if picture.height <= height else Image.Resampling.LANCZOS
    fitted = ImageOps.contain(picture, (TILE, height), method)
    return fitted.point(lambda level: level // COLOUR_STEP * COLOUR_STEP)
