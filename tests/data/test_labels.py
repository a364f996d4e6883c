"""Targets, several labels a sample, the way to the model's classes, and what a limit keeps."""

import numpy as np
import pandas as pd
import pytest
from data.signatures import image_model, table_model, whole
from PIL import Image

from kq.data import Dataset
from kq.data.sources import Pictures
from kq.errors import Error

X = np.zeros((3, 2))
PETS = ("dog", "cat", "fish")
FLAGS = [[1, 1, 0], [0, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize("labels", [[0.5, -2, 7], [3, 40, 3], [[0.5, 1], [2, 3], [4, 5]]])
def test_numbers_are_targets_as_they_were_given(labels):
    batch = Dataset(X, labels=labels).prepare(table_model()).batch([2, 0])
    assert batch.targets.tolist() == np.reshape(labels, (3, -1))[[2, 0]].tolist()


def test_a_target_with_a_decimal_comma(tmp_path):
    (tmp_path / "a.csv").write_text("a;b;price\n1;2;0,5\n3;4;12\n")
    samples = Dataset.read(tmp_path / "a.csv", label="price").prepare(table_model())
    assert samples.targets.tolist() == [[0.5], [12]] and samples.target_names == ("price",)


@pytest.mark.parametrize(
    "options",
    [
        {"labels": FLAGS},
        {"labels": [["cat", "dog"], [], {"fish", "Cat"}]},
        {"labels": [[0, 1], [], [2, 1]]},
        {"labels": ["cat;dog", "", "fish|cat"]},
        {"labels": pd.DataFrame(FLAGS, columns=PETS).iloc[:, ::-1]},
        {"labels": [["pug", "tom"], [], ["cod", "tom"]], "class_map": {"pug": "dog", "tom": 1, "cod": "fish"}},
    ],
)
def test_several_labels_a_sample(options):
    assert Dataset(X, **options).prepare(table_model(classes=PETS)).model_flags(3).tolist() == FLAGS


def test_several_label_columns():
    frame = pd.DataFrame(FLAGS, columns=PETS).assign(a=1.5, b=2.5)
    samples = Dataset(frame, label=sorted(PETS)).prepare(table_model(classes=PETS))
    assert samples.model_flags(3).tolist() == FLAGS and samples.batch([0]).inputs.tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize("labels", [[0.5, 1, 0], [[0.5, 1, 0]] * 3, [["cat", "emu"], [], []]])
def test_what_is_not_the_models_labels(labels):
    with pytest.raises(Error):
        Dataset(X, labels=labels).prepare(table_model(classes=PETS)).model_flags(3)


@pytest.mark.parametrize("form", ["dict", "breed,model\npug,dog\ntom,1\nboxer,dog\n", "pug,dog\ntom,cat\nboxer,dog\n"])
def test_a_class_map(tmp_path, form):
    (path := tmp_path / "map.csv").write_text(form)
    class_map = {"pug": "dog", "tom": 1, "boxer": 0} if form == "dict" else path
    model = table_model(n_classes=3, classes=PETS)
    samples = Dataset(X, labels=["tom", "pug", "boxer"], class_map=class_map).prepare(model)
    assert samples.model_labels().tolist() == [1, 0, 0] and len(set(samples.labels)) == 3
    assert [samples.label_name(i) for i in range(3)] == ["cat", "dog", "dog"]
    with pytest.raises(Error, match="'manx'"):
        Dataset(X, labels=["tom", "pug", "manx"], class_map=class_map).prepare(model).model_labels()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"n_classes": 2}, [0, 0, 1]),
        ({"n_classes": 3}, [1, 0, 2]),
        ({"n_classes": 3, "classes": ("b", "x", "a")}, [2, 2, 0]),
        ({"n_classes": 3, "classes": ("a", "b", "A")}, [0, 2, 1]),
    ],
)
def test_the_model_shows_whether_case_counts(model, expected):
    assert Dataset(X, labels=["a", "A", "b"]).prepare(table_model(**model)).model_labels().tolist() == expected


def folders(root, names, each=1):
    for shade, name in enumerate(names):
        (root / name).mkdir()
        for n in range(each):
            Image.new("L", (8, 8), 10 * shade + n).save(root / name / f"{n}.png")
    return root


@pytest.mark.parametrize(("form", "message"), [("Breeds,\n,\npug,dog\ntom,cat\n", "title"), ("pug=0,pug=1", "twice")])
def test_a_class_map_in_doubt(tmp_path, form, message):
    (path := tmp_path / "map.csv").write_text(form)
    with pytest.raises(Error, match=message):
        Dataset(X, labels=["tom", "pug", "pug"], class_map=form if "=" in form else path)


def classes_by_shade(root, class_map=None, **model):
    batch = whole(Dataset.read(root, preprocess="raw", class_map=class_map), image_model(**model))
    return batch.data.model_labels()[batch.inputs[:, 0, 0, 0].argsort()].tolist()


def test_numbered_folders_are_counted_as_declared(tmp_path):
    names, as_text = [str(n) for n in range(11)], [0, 1, *range(3, 11), 2]
    folders(tmp_path, names)
    with pytest.raises(Error, match="class_map="):
        classes_by_shade(tmp_path, n_classes=11)
    assert classes_by_shade(tmp_path, "numbers", n_classes=11) == list(range(11))
    assert classes_by_shade(tmp_path, "sorted", n_classes=11) == as_text
    assert classes_by_shade(tmp_path, n_classes=11, classes=tuple(sorted(names))) == as_text


@pytest.mark.parametrize(
    ("names", "width", "expected"), [(["0", "7"], 10, [0, 7]), (["02", "11"], 12, [2, 11]), (["1", "2"], 2, [0, 1])]
)
def test_numbered_folders_with_one_reading(tmp_path, names, width, expected):
    assert classes_by_shade(folders(tmp_path, names), n_classes=width) == expected


def test_splits_are_no_classes(tmp_path):
    assert whole(Dataset.read(folders(tmp_path, ["test", "train"]), preprocess="raw"), image_model()).labels is None


def test_a_limit_takes_from_every_class_and_keeps_the_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(Pictures, "for_scale", 5)
    folders(tmp_path, "abc", each=4)
    few, more, every = (Dataset.read(tmp_path, preprocess="raw", limit=n).prepare(image_model()) for n in (3, 6, None))
    assert few.ids == ["a/0", "b/0", "c/0"] and more.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert few.scale == more.scale == every.scale > 0 and few.digests == every.digests[::4]
    remote = few.outline().holding(few.read([2]))
    assert (remote.batch([2]).inputs == 20).all()


def test_a_tables_scale_counts_the_rows_beyond_the_limit(tmp_path):
    rows = np.array([[1, 0], [2, 0], [3, 0], [np.nan, 8]])
    np.save(tmp_path / "x.npy", rows)
    scale = Dataset.read(tmp_path / "x.npy", limit=2).prepare(table_model()).scale
    assert scale == pytest.approx(np.nanstd(rows, axis=0))


def test_names_that_differ_by_a_number_are_counted_as_declared(tmp_path):
    folders(tmp_path, ["grade 1", "grade 2", "grade 10"])
    with pytest.raises(Error, match="class_map="):
        classes_by_shade(tmp_path, n_classes=3)
    assert classes_by_shade(tmp_path, "numbers", n_classes=3) == [0, 1, 2]
    assert classes_by_shade(tmp_path, "sorted", n_classes=3) == [0, 2, 1]


def test_a_sheet_of_labels_may_be_one_hot():
    sheet = pd.DataFrame({"id": [2, 0, 1], "fish": [0, 1, 0], "dog": [1, 0, 0], "cat": [0, 0, 1]})
    rows = pd.DataFrame({"id": [0, 1, 2], "a": 1.5, "b": 2.5})
    samples = Dataset.read(rows, labels=sheet).prepare(table_model(n_classes=3, classes=PETS))
    assert samples.model_labels().tolist() == [2, 1, 0]


def test_no_limit_changes_the_samples_that_set_a_layers_scale(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(600.0).reshape(300, 2))
    few, every = (Dataset.read(tmp_path / "x.npy", limit=n).prepare(table_model()).for_scale() for n in (3, None))
    assert few.digests == every.digests and len(few) == 100
    assert few.batch(range(100)).inputs.mean() == pytest.approx(300, rel=0.15)
