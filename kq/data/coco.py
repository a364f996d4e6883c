"""COCO's JSON annotations: polygons, run lengths and boxes, drawn as one map a picture."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kq.data.files import match
from kq.data.formats import read_text
from kq.errors import Error

MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError)


@dataclass(frozen=True)
class Scene:
    """One picture's annotations, each with its concept's number."""

    size: tuple[int, int]  # the height and width on which they were drawn
    things: list[tuple[int, dict[str, Any]]]

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Where things overlap, the smaller one shows."""
        if shape not in (self.size, self.size[::-1]):
            raise Error(f"Its annotations were drawn on {self.size[::-1]} pixels, but it has {shape[::-1]}.")
        concepts = np.zeros(self.size, np.int32)
        try:
            regions = [(value, _region(thing, *self.size)) for value, thing in self.things]
            for value, region in sorted(regions, key=lambda pair: -pair[1].sum()):
                concepts[region] = value
        except MALFORMED as error:
            raise Error(f"One of its COCO annotations is malformed ({error!r}). Export them again.") from None
        return concepts


def read(path: Path, wanted: Sequence[str], every: bool) -> tuple[list[Scene | None], dict[int, str]]:
    """The scene of each wanted name, and the names of the categories."""
    try:
        file = json.loads(read_text(path))
        shift = any(int(thing["category_id"]) == 0 for thing in file["annotations"])  # in a concept map, 0 is nothing
        things = defaultdict(list)
        for thing in file["annotations"]:
            things[str(thing["image_id"])].append((int(thing["category_id"]) + shift, thing))
        scenes = [Scene((int(one["height"]), int(one["width"])), things[str(one["id"])]) for one in file["images"]]
        offered = [str(one["file_name"]) for one in file["images"]]
        names = {int(one["id"]) + shift: str(one["name"]) for one in file.get("categories", [])}
    except MALFORMED as error:
        raise Error(f"{path.name} is not COCO's JSON, with 'images' and 'annotations' ({error!r}).") from None
    found = match(wanted, offered, path.name, "entry", every)
    if twice := next((name for name, rows in zip(wanted, found, strict=True) if rows[1:]), None):
        raise Error(f"{path.name} lists {twice!r} twice among its images. Keep one of them.")
    return [scenes[rows[0]] if rows else None for rows in found], {n: name for n, name in names.items() if n}


def _region(thing: dict[str, Any], height: int, width: int) -> np.ndarray:
    outline = thing.get("segmentation")
    if isinstance(outline, dict):
        runs = _runs(outline["counts"]) if isinstance(outline["counts"], str) else outline["counts"]
        if sum(runs) != height * width or list(outline["size"]) != [height, width]:
            raise ValueError("the run lengths do not fill the picture")
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
    if not outline:
        x, y, wide, tall = map(float, thing["bbox"])
        outline = [[x, y, x + wide, y, x + wide, y + tall, x, y + tall]]
    return np.any([_inside(np.reshape(corners, (-1, 2)).astype(float), height, width) for corners in outline], axis=0)


def _inside(corners: np.ndarray, height: int, width: int) -> np.ndarray:
    """The pixels whose centres have an odd number of the polygon's edges to their left."""
    if not np.isfinite(corners).all():
        raise ValueError("a corner is not a finite number")
    (x0, y0), (x1, y1), centres = corners.T, np.roll(corners, 1, axis=0).T, np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((y0 <= centres) != (y1 <= centres))
    crossings = x0[edges] + (rows + 0.5 - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    flips = np.zeros((height, width + 1), bool)
    np.logical_xor.at(flips, (rows, np.floor(crossings + 0.5).clip(0, width).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :width]


def _runs(text: str) -> list[int]:
    """Each length is signed, in characters of five bits. From the fourth on, it is relative to the last but one."""
    runs: list[int] = []
    value = bits = 0
    for code in (ord(character) - 48 for character in text):
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= (1 << bits) if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs
