"""Masks, boxes and concept maps, as they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from kq.data import coco, formats, headers
from kq.data.files import Folder, key_column, match
from kq.data.pictures import open_picture
from kq.data.sheets import Sheet
from kq.errors import Error, listing

_CORNERS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
)
_EXTENTS = tuple(
    (*corner, *size)
    for corner in (("x", "y"), ("left", "top"), ("xmin", "ymin"))
    for size in (("width", "height"), "wh")
)
_OVERSHOOT = 0.1  # of the picture's side; a box further out was drawn on another picture


@dataclass(frozen=True)
class Boxes:
    """One picture's boxes, as rows of left, top, right and bottom."""

    corners: np.ndarray
    relative: bool

    @classmethod
    def read(cls, path: Path, wanted: Sequence[str], every: bool) -> list[Self | None]:
        sheet = Sheet.read(path, chain(*_CORNERS, *_EXTENTS))
        names = next((four for four in _CORNERS + _EXTENTS if all(sheet.find(n) is not None for n in four)), None)
        if names is None:
            raise Error(
                f"{path} has no boxes; its columns are {listing(sheet.header)}. "
                "Head them 'xmin', 'ymin', 'xmax' and 'ymax', or 'x', 'y', 'width' and 'height'."
            )
        columns = list(map(sheet.named, names))
        corners = sheet.numbers(columns).copy()
        relative = bool(corners.max() <= 1 and (corners % 1).any())
        if names in _EXTENTS:
            if relative and names[0] == "x":
                raise Error(f"In {path}, x and y could be a box's centre or its corner. Give xmin, ymin, xmax, ymax.")
            corners[:, 2:] += corners[:, :2]
        if (flat := np.flatnonzero((corners[:, 2:] <= corners[:, :2]).any(axis=1))).size:
            raise Error(f"{sheet.place(flat[0])}: the box has no area. Check the order of the columns.")
        found = match(wanted, sheet.column(key_column(sheet, wanted, *columns)), path, "box", every)
        return [cls(corners[rows], relative) if rows else None for rows in found]

    def draw(self, height: int, width: int) -> np.ndarray:
        sides = np.array([width, height] * 2)
        corners = self.corners * sides if self.relative else self.corners
        if (np.abs(corners / sides - 0.5) > 0.5 + _OVERSHOOT).any():
            raise Error(f"A box lies outside the picture of {width} x {height}. Give boxes in the file's own pixels.")
        mask = np.zeros((height, width), np.uint8)
        for left, top, right, bottom in np.ceil(corners - 0.5).clip(0).astype(int):
            mask[top:bottom, left:right] = 1
        return mask


def find_maps(path: Path, kind: str, wanted: Sequence[str], every: bool) -> tuple[Sequence[Any], dict[int, str]]:
    """The mask or concept map of each wanted name, and the concepts' names. Unless `every` is set, some may be None."""
    if path.suffix.lower() == ".json":
        return coco.read(path, wanted, every)
    if kind == "masks" and path.suffix.lower() in (*formats.SUFFIXES, ".txt"):
        return Boxes.read(path, wanted, every), {}
    names = read_concept_names(path) if kind == "concepts" else {}
    if path.is_file() and len(wanted) == 1:
        return [path], names
    folder = Folder.read(path)
    folder, root = folder.without(folder.pairs()), folder.root.resolve()
    found = match(wanted, folder.names, path, "mask" if kind == "masks" else "concept map", every)
    return [root / folder.names[rows[0]] if rows else None for rows in found], names


def read_concept_names(maps: Path) -> dict[int, str]:
    """The names in a concepts.csv that lies in or beside the folder of maps."""
    path = next((p for p in (maps / "concepts.csv", maps.absolute().parent / "concepts.csv") if p.is_file()), None)
    if path is None:
        return {}
    sheet = Sheet.read(path)
    values = sheet.require(sheet.find(*headers.VALUE, "id", "index", "classid"), "values", ("value", "id"))
    names = sheet.require(sheet.find("name", "concept", *headers.NAME, *headers.LABEL), "names", ("name", "concept"))
    named: dict[int, str] = {}
    for row, (value, name) in enumerate(zip(sheet.numbers([values])[:, 0], sheet.column(names), strict=True)):
        if value % 1 or named.setdefault(int(value), name) != name:
            raise Error(f"{sheet.place(row)}: give each concept a whole number of its own, not {value:g}.")
    return {value: name for value, name in named.items() if name}


def load_map(entry: Any, kind: str, shape: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """A map's whole numbers, and whether its file says which way is up. Boxes are drawn on `shape`."""
    if entry is None:
        raise Error(f"Nothing among the {kind} bears its name. Add what is missing, or remove the sample.")
    if isinstance(entry, coco.Scene):
        return entry.draw(shape) if kind == "concepts" else (entry.draw(shape) > 0).astype(np.uint8), False
    if isinstance(entry, Boxes):
        if len(shape) != 2:
            raise Error("Boxes mark pictures, and the model takes none. Give the masks as an array.")
        return entry.draw(*shape), False
    if isinstance(entry, Path):
        image, orientation = open_picture(entry)
        return _whole(_levels(image, kind, entry), kind), orientation != 1
    array = np.asarray(entry)
    if array.ndim == len(shape) + 1 and 1 in (array.shape[0], array.shape[-1]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    return _whole(array, kind), False


def _levels(image: Image.Image, kind: str, path: Path) -> np.ndarray:
    if kind == "concepts" and image.format == "JPEG":
        raise Error(f"{path} is a JPEG, which changes the concepts' numbers. Save concept maps as PNG.")
    if kind == "masks" and image.mode == "P" and (image.getpalette() or [])[:6] == [255] * 3 + [0] * 3:
        return np.asarray(image) == 0  # an optimiser may put white first in the palette
    if len(image.getbands()) == 1:
        return np.asarray(image)
    pixels = np.asarray(image.convert("RGBA"))
    if kind == "masks" and pixels[..., 3].min() < 255:
        return pixels[..., 3]
    if (pixels[..., 1:3] != pixels[..., :1]).any():
        painted = pixels[..., :3].max(axis=-1) > 0
        if kind == "masks" and not painted.all() and not np.ptp(pixels[painted], axis=0).any():  # one colour on black
            return painted
        raise Error(f"{path} is in colour, and its colours have no known meaning. Save it as a grey or palette PNG.")
    return pixels[..., 0]


def _whole(array: np.ndarray, kind: str) -> np.ndarray:
    if array.dtype.kind not in "biu" and not (array.dtype.kind == "f" and np.isfinite(array).all()):
        raise Error(f"The {kind} hold NaN or other values that are no numbers. Use 0 for nothing and -1 to ignore.")
    if array.dtype.kind == "f":
        if kind == "concepts" and (array % 1).any():
            raise Error("The concepts hold fractions. Give a whole number for each concept, and 0 for none.")
        array = np.rint(array)
    return array.astype(np.uint8 if array.dtype in (bool, np.uint8) else np.int32)
