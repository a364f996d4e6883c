import json

import numpy as np
import pytest
from data.signatures import image_model, whole
from PIL import Image

from kq.data import Dataset
from kq.errors import Error

BLOCK = np.zeros((8, 8), int)
BLOCK[1:4, 2:4] = 1


def read(folder, things, kind="concepts", side=8):
    """The pictures a, which holds the things, and b, which holds none."""
    for name in "ab":
        Image.new("RGB", (8, 8)).save(folder / f"{name}.jpg")
    images = [{"id": n, "file_name": f"val/{name}.jpg", "height": side, "width": side} for n, name in enumerate("ba")]
    things = [{"image_id": 1, "category_id": 1} | thing for thing in things]
    categories = [{"id": n, "name": name} for n, name in ((0, "sky"), (1, "dog"), (255, "ball"))]
    (path := folder / "a.json").write_text(
        json.dumps({"images": images, "annotations": things, "categories": categories})
    )
    return whole(Dataset.read(folder, preprocess="unit", **{kind: path}), image_model())


@pytest.mark.parametrize(
    "thing",
    [
        {"segmentation": [[2, 1, 4, 1, 4, 4, 2, 4]]},
        {"segmentation": [[2, 1, 3, 1, 3, 4, 2, 4], [3, 1, 4, 1, 4, 4, 3, 4]]},
        {"segmentation": {"size": [8, 8], "counts": [17, 3, 5, 3, 36]}},
        {"segmentation": {"size": [8, 8], "counts": "a0350o0"}},
        {"segmentation": [], "bbox": [2, 1, 2, 3]},
        {"bbox": ["2", "1", "2", "3"], "category_id": "0"},
    ],
)
def test_every_way_to_outline_a_thing(tmp_path, thing):
    assert read(tmp_path, [thing], "masks").masks.tolist() == [BLOCK.tolist(), (0 * BLOCK).tolist()]


def test_a_slanted_edge_keeps_the_pixels_whose_centres_it_holds(tmp_path):
    found = read(tmp_path, [{"segmentation": [[0, 0, 8.2, 0, 0, 8.2]]}]).concepts[0]
    assert np.array_equal(found, np.add.outer(range(8), range(8)) < 8)


def test_a_small_thing_shows_on_a_large_one(tmp_path):
    batch = read(tmp_path, [{"category_id": 255, "bbox": [2, 1, 2, 3]}, {"bbox": [0, 0, 8, 8]}])
    assert np.array_equal(batch.concepts[0], 1 + 254 * BLOCK) and batch.data.concept_names == {1: "dog", 255: "ball"}


def test_a_category_numbered_0_is_still_a_concept(tmp_path):
    batch = read(tmp_path, [{"category_id": 0, "bbox": [2, 1, 2, 3]}])
    assert np.array_equal(batch.concepts[0], BLOCK) and batch.data.concept_names[1] == "sky"


@pytest.mark.parametrize(
    ("thing", "side", "message"),
    [
        ({"bbox": [2, 1, 2, 3]}, 16, r"drawn on \(16, 16\)"),
        ({"segmentation": {"size": [8, 8], "counts": [1, 2]}}, 8, "malformed"),
        ({"bbox": [2, 1, 2, np.nan]}, 8, "not a finite number"),
        ({"category_id": None}, 8, "not COCO"),
    ],
)
def test_annotations_that_do_not_fit(tmp_path, thing, side, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, [thing], side=side)
