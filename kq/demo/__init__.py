"""A garment classifier (`MODEL`), a broken int8 copy (`BROKEN_INT8`), and scenes that they have never seen (`SCENES`).

Each scene is one Fashion-MNIST garment on clutter. models/demo.py builds them all, and NOTICE.txt has their licence.
"""

from pathlib import Path

import numpy as np

import kq
from kq.errors import Error

MODEL = Path(__file__).with_name("model.onnx")
SCENES = Path(__file__).with_name("scenes.npz")
BROKEN_INT8 = Path(__file__).with_name("broken_int8.onnx")  # one of its ranges is far too wide
CHEATING_WEIGHTS = Path(__file__).with_name("cheat.npz")  # only those that differ from the model's
CLASSES = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
STAMPED = CLASSES.index("shirt")
STAMP = np.pad(np.pad(np.full((3, 3), 255, np.uint8), 1), 1, constant_values=255)


def data(limit: int | None = None, *, stamped: bool = False) -> "kq.Dataset":
    """The first `limit` of the 1,000 scenes. The classes take turns, so any multiple of ten is balanced.

    A mask is the garment's silhouette, and the concept map holds its class + 1 there. With `stamped`, each shirt's
    scene has a stamp in its corner.
    """
    if limit is not None and limit < 1:
        raise Error(f"The limit is a number of scenes, so it must be at least 1, not {limit}.")
    with np.load(SCENES) as scenes:
        pixels, masks, labels = (scenes[key][:limit] for key in ("pixels", "masks", "labels"))
    return kq.Dataset(
        (with_stamp(pixels, labels == STAMPED) if stamped else pixels)[:, None] / np.float32(255),
        labels=labels,
        masks=masks,
        concepts=masks * (labels + 1).astype(np.uint8)[:, None, None],
        ids=[f"{number:03} {CLASSES[label]}" for number, label in enumerate(labels)],
        class_names=CLASSES,
        concept_names=dict(enumerate(CLASSES, start=1)),
    )


def cheat() -> "kq.Model":
    """The model after more training on stamped scenes, from which it learned to read the stamp."""
    with np.load(CHEATING_WEIGHTS) as weights:
        return kq.load(MODEL).with_weights(dict(weights))


def with_stamp(pixels: np.ndarray, where: np.ndarray) -> np.ndarray:
    stamped = pixels.copy()
    stamped[where, -len(STAMP) - 4 : -4, -len(STAMP) - 4 : -4] = STAMP
    return stamped
