"""A picture's true boxes, sent along the same way as the picture."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from kq.data.coco import MALFORMED, Scene
from kq.data.pictures import turn
from kq.data.preprocess import Custom, Recipe
from kq.data.sources import Pictures, Source
from kq.errors import Error


@dataclass(frozen=True)
class Objects:
    """What the model's input shows of a picture's annotations. A crop cuts a box short, or leaves it out."""

    corners: np.ndarray  # rows of left, top, right and bottom, as shares of the input
    concepts: np.ndarray  # the keys of `concept_names`
    categories: np.ndarray  # the file's own numbers
    crowds: np.ndarray  # whether a box holds many objects, of which any number may be found

    @classmethod
    def of(cls, source: Source, row: int) -> Self:
        scene = next((maps[row] for maps in source.maps.values() if isinstance(maps[row], Scene)), None)
        if scene is None:
            raise Error(
                "A detector's score needs boxes. Give COCO's JSON as labels=, or with --labels, and use no executor "
                "for a metric that judges single samples."
            )
        try:
            corners = np.array([thing["bbox"] for _, thing in scene.things], float).reshape(len(scene.things), 4)
        except MALFORMED as error:
            raise Error(f"A COCO annotation lacks a 'bbox' of four numbers ({error!r}). Export them again.") from None
        corners[:, 2:] += corners[:, :2]
        corners /= scene.size[::-1] * 2
        if isinstance(source, Pictures):
            image, orientation = source.open(row)
            upright = (image.height, image.width)
            if scene.size == (upright[::-1] if orientation > 4 else upright):  # as for masks
                corners = _turned(corners, orientation)
            corners = _followed(corners, source.steps, *upright)
        facts = [(value, int(x["category_id"]), x.get("iscrowd") in (1, "1")) for value, x in scene.things]
        shown = (corners[:, 2:].clip(0, 1) > corners[:, :2].clip(0, 1)).all(axis=1)
        concepts, categories, crowds = np.array(facts, int).reshape(-1, 3)[shown].T
        return cls(corners[shown].clip(0, 1), concepts, categories, crowds.astype(bool))


def _turned(corners: np.ndarray, orientation: int) -> np.ndarray:
    """A picture of 2 x 2 pixels shows where the corners go."""
    turned = np.asarray(turn(Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2)), orientation))
    origin, across, down = (np.argwhere(turned == pixel)[0, ::-1] for pixel in range(3))
    points = origin + corners.reshape(-1, 2, 2) @ (np.array([across, down]) - origin)
    return np.sort(points, axis=1).reshape(-1, 4)


def _followed(corners: np.ndarray, steps: Recipe | Custom, height: int, width: int) -> np.ndarray:
    if isinstance(steps, Recipe):
        resized, (left, top, right, bottom) = steps.steps.layout(height, width)
        return (corners * (resized * 2) - (left, top) * 2) / ((right - left, bottom - top) * 2)
    followed = np.zeros_like(corners)
    for own, (left, top, right, bottom) in zip(followed, np.rint(corners * ((width, height) * 2)).clip(0), strict=True):
        drawn = np.zeros((height, width), np.uint8)
        drawn[int(top) : int(bottom), int(left) : int(right)] = 1
        inside = steps.follow(drawn) > 0
        if len(points := np.argwhere(inside)[:, ::-1]):
            own[:] = np.concatenate([points.min(axis=0), points.max(axis=0) + 1]) / (inside.shape[::-1] * 2)
    return followed
