import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.signatures import FLOAT, image_model, table_model, whole
from nets import linear

import kq
from kq.data import Dataset
from kq.errors import Error
from kq.signature import Input, Padding, Preprocess, Signature

IMAGES = np.random.default_rng(0).normal(size=(5, 3, 8, 8))
ROWS = np.arange(10.0).reshape(5, 2)


def test_arrays_are_cast_and_batched():
    samples = Dataset(IMAGES, labels=[1.0, 0, 2, 1, 0], masks=IMAGES[:, :1] > 0).prepare(image_model())
    batch = samples.batch([3, 0])
    assert batch.main.dtype == np.float32 and np.array_equal(batch.main, IMAGES[[3, 0]].astype(np.float32))
    assert np.array_equal(batch.masks, IMAGES[[3, 0], 0] > 0)
    assert (batch.ids, batch.labels.tolist(), batch.concepts, len(batch)) == (["3", "0"], [1, 1], None, 2)
    assert samples.has == {"labels", "targets", "masks"} and samples.words(0) is None
    assert [batch.indices for batch in samples.batches(2, indices=[4, 1, 2])] == [[4, 1], [2]]
    assert samples.picture(0).shape == (8, 8, 3) and np.ptp(samples.picture(0)) == 255


def test_scale():
    shifted = (IMAGES + 1e5).astype(np.float32)
    scale = Dataset(shifted).prepare(image_model()).scale
    assert scale.shape == () and scale == pytest.approx(shifted.astype(float).std(), rel=1e-9)
    assert Dataset([[1, 0.1], [3, 0.1]]).prepare(table_model()).scale.tolist() == [1, 0]


@pytest.mark.parametrize("axes", [("batch", "channel", "token"), ("batch", "token", "channel")])
def test_a_series_has_a_scale_for_each_channel(axes):
    series = np.moveaxis(IMAGES[:, :, 0] * [[1], [1e3], [1e-3]] + [[5], [0], [0]], 1, axes.index("channel"))
    samples = Dataset(series).prepare(Signature((Input("x", FLOAT, (None, *series.shape[1:]), axes),)))
    expected = series.std(axis=(0, axes.index("token")), keepdims=True)[0]
    np.testing.assert_allclose(samples.channel_scales / expected, np.ones_like(expected), rtol=1e-5, strict=True)
    assert samples.scale == pytest.approx(series.std())


def test_padding_counts_nowhere_in_a_series():
    series = Input("x", FLOAT, (None, 2, None), ("batch", "channel", "token"))
    model = Signature(
        (series, Input("attention_mask", FLOAT, (None, None), ("batch", "token"))), padding=Padding("attention_mask", 0)
    )
    data = Dataset({"x": [[[1, 3, 99], [1, 3, 99]]], "attention_mask": [[1, 1, 0]]}, masks=[[1, 0, 1]])
    batch = whole(data, model)
    assert batch.data.scale == 1 and batch.main.shape == (1, 2, 3) and batch.masks.tolist() == [[1, 0, -1]]


def test_one_sample_without_a_batch_axis():
    batch = whole(Dataset(IMAGES[0], labels=3, masks=IMAGES[0, 0] > 0), image_model())
    assert (batch.inputs.shape, batch.masks.shape, batch.labels.tolist()) == ((1, 3, 8, 8), (1, 8, 8), [3])


def test_uint8():
    pixels = np.full((2, 3, 8, 8), 51, np.uint8)
    bare = whole(Dataset(pixels), image_model())
    assert (bare.inputs == 51).all() and "as they are" in bare.data.notes[0]
    known = whole(Dataset(pixels), image_model(preprocess=Preprocess((0.0,), (1.0,))))
    assert np.allclose(known.inputs, 0.2) and "preprocessing" in known.data.notes[0]


@pytest.mark.parametrize("side", [3, 4])
@pytest.mark.parametrize("last", [False, True])
def test_narrow_pictures_keep_the_models_layout(side, last):
    pixels = np.random.default_rng(0).integers(0, 256, (2, side, side, 3) if last else (2, 3, side, side), np.uint8)
    model = image_model(side, last=last, preprocess=Preprocess((0.0,), (1.0,)))
    np.testing.assert_allclose(whole(Dataset(pixels), model).inputs, pixels / 255, atol=1e-6)


def test_pixels_as_floats_go_through_the_models_preprocessing_once():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 8))
    model, prepared = image_model(preprocess=Preprocess((0.4,), (0.3,))), (pixels / 255 - 0.4) / 0.3
    for given in (pixels, pixels.astype(np.float32), pixels / 255, prepared):
        np.testing.assert_allclose(whole(Dataset(given), model).inputs, prepared, atol=1e-5)
    with pytest.raises(Error, match="far above"):
        Dataset(pixels * 0.99).prepare(model)


@pytest.mark.parametrize(
    ("inputs", "options", "model", "message"),
    [
        (IMAGES.transpose(0, 2, 3, 1), {}, image_model(), r"transpose\(0, 3, 1, 2\)"),
        (IMAGES, {}, image_model(last=True), r"transpose\(0, 2, 3, 1\)"),
        (IMAGES[:, 0], {}, image_model(channels=1), r"expand_dims\(x, 1\)"),
        (IMAGES, {}, image_model(16), r"\(3, 8, 8\).*\(3, 16, 16\)"),
        (IMAGES, {}, image_model(dtype=np.dtype("uint8")), "cannot hold"),
        (IMAGES, {"masks": np.ones((5, 4, 4))}, image_model(), r"needs \(8, 8\)"),
        (IMAGES, {"concepts": IMAGES[:, 0]}, image_model(), "fractions"),
        ([[0, 1], [np.nan, 1]], {}, table_model(), "'1'.*NaN"),
        ([[0, 1e300]], {}, table_model(), "cannot hold"),
        ([[0, 1j]], {}, table_model(), "real numbers"),
        (ROWS, {"labels": [0, 1]}, table_model(), "5 samples but 2 labels"),
        (ROWS, {"ids": list("abcda")}, table_model(), "id 'a'"),
        (iter(IMAGES), {}, image_model(None, channels=None), "must give batches"),
        (ROWS[:0], {}, table_model(), "empty"),
        ("photos/", {}, table_model(), "Dataset.read"),
        ([Path("a.jpg")], {}, table_model(), "Dataset.read"),
        ({"x_train": ROWS, "x_test": ROWS}, {}, table_model(), "'x_train' and 'x_test' could each be"),
        (["a sentence"], {}, table_model(), "is text"),
        (None, {}, table_model(), "NoneType"),
    ],
)
def test_mistakes_are_named(inputs, options, model, message):
    with pytest.raises(Error, match=message):
        Dataset(inputs, **options).prepare(model)


def test_npy_is_mapped_and_pickled_by_path(tmp_path):
    rows = np.asfortranarray(np.random.default_rng(0).random((20_000, 2), np.float32))
    np.save(tmp_path / "x.npy", rows)
    np.save(tmp_path / "masks.npy", rows > 0.5)
    packed = pickle.dumps(
        Dataset.read(tmp_path / "x.npy", masks=tmp_path / "masks.npy", limit=3).prepare(table_model())
    )
    batch = pickle.loads(packed).batch([2, 1])
    assert len(packed) < 5000 and np.array_equal(batch.inputs, rows[[2, 1]])
    assert np.array_equal(batch.masks, rows[[2, 1]] > 0.5)


def test_npz(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", inputs=ROWS, labels=np.eye(5)[::-1], masks=ROWS > 2, lables=[0])
    batch = whole(Dataset.read(tmp_path / "x.npz", limit=2), table_model())
    assert batch.labels.tolist() == [4, 3] and batch.masks.tolist() == [[0, 0], [0, 1]]
    assert "'lables'" in batch.data.notes[0]
    with pytest.raises(Error, match="Leave it out"):
        Dataset.read(tmp_path / "x.npz", preprocess="unit").prepare(table_model())


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [("x", "y"), ("X", "y"), ("x_test", "y_test"), ("test_images", "test_labels"), ("data", "target"), ("rows", "Y")],
)
def test_the_usual_keys_of_inputs_and_labels(tmp_path, inputs, labels):
    np.savez(tmp_path / "a.npz", **{"y_train": [1], "version": 2, labels: [4, 3, 2, 1, 0], inputs: ROWS})
    for data in (Dataset.read(tmp_path / "a.npz"), Dataset({labels: [4, 3, 2, 1, 0], inputs: ROWS})):
        batch = whole(data, table_model())
        assert len(data) == 5 and np.array_equal(batch.inputs, ROWS) and batch.labels.tolist() == [4, 3, 2, 1, 0]


def test_y_is_not_taken_for_the_labels_where_that_is_in_doubt():
    x, ones = table_model().inputs[0], np.ones((5, 1))
    batch = whole(Dataset({"x": ROWS, "y": ones}), Signature((x, Input("y", FLOAT, (None, 1), x.axes))))
    assert batch.labels is None and np.array_equal(batch.inputs["y"], ones)
    assert whole(Dataset({"x_train": ROWS, "y_test": ones}), table_model()).labels is None
    with pytest.raises(Error, match="'y' and 'target' could each be"):
        Dataset({"x": ROWS, "y": ones, "target": ones}).prepare(table_model()).model_labels()


@pytest.mark.parametrize("source", ["arrays", "loader", "npz"])
@pytest.mark.parametrize(
    ("labels", "cause"),
    [(ROWS[:, 0] / 4, "Label 1 is 0.5"), (ROWS, r"shape \(5, 2\)"), ([0, 1, np.nan, 1, 0], "Label 2 has no class")],
)
def test_labels_that_are_no_classes_stop_only_what_uses_them(tmp_path, source, labels, cause):
    np.savez(tmp_path / "a.npz", x=ROWS, y=labels)
    given = {"arrays": Dataset(ROWS, labels=labels), "loader": Dataset(iter([(ROWS, labels)]))}
    samples = (given | {"npz": Dataset.read(tmp_path / "a.npz")})[source].prepare(table_model())
    assert len(samples) == 5 and "labels" not in samples.has and samples.batch([0]).labels is None
    with pytest.raises(Error, match=cause):
        samples.model_labels()


def test_a_regression_is_measured():
    model, data = kq.load(linear(np.eye(2))), Dataset(ROWS, labels=ROWS[:, 0] / 4)
    report = kq.measure(model, data, "sid")
    assert report.table.equals(kq.measure(model, ROWS, "sid").table)


@pytest.mark.parametrize("label", [{"age": ROWS}, [{"boxes": ROWS}] * 5, (ROWS[:, 0], ROWS)])
def test_a_loaders_labels_in_several_parts(label):
    samples = Dataset(iter([(ROWS, label)])).prepare(table_model())
    assert len(samples) == 5 and "several parts" in samples.notes[0]


@pytest.mark.parametrize(("name", "write"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_truncated_files_are_refused(tmp_path, name, write):
    write(path := tmp_path / name, IMAGES)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(Error, match="Cannot read"):
        Dataset.read(path)


def test_torch_tensors_and_loaders():
    torch = pytest.importorskip("torch")
    rows = torch.tensor(ROWS, requires_grad=True)
    assert np.array_equal(whole(Dataset(rows.bfloat16()), table_model()).inputs, ROWS)
    pairs = torch.utils.data.TensorDataset(rows, torch.arange(5))
    shuffled = torch.utils.data.DataLoader(pairs, batch_size=2, shuffle=True)
    for source in (pairs, shuffled):
        batch = whole(Dataset(source), table_model())
        assert len(batch) == 5 and np.array_equal(batch.inputs, ROWS[batch.labels])
    once, again = (whole(Dataset(shuffled), table_model()) for _ in range(2))
    assert once.ids == again.ids and np.array_equal(once.inputs, again.inputs)
    with pytest.raises(Error, match="shuffles"):
        Dataset(shuffled, masks=ROWS > 2)


def test_jax_arrays():
    jax = pytest.importorskip("jax")
    batch = whole(Dataset(jax.numpy.array(ROWS, "bfloat16"), labels=jax.numpy.arange(5)), table_model())
    assert np.array_equal(batch.inputs, ROWS) and batch.labels.tolist() == [0, 1, 2, 3, 4]


def test_tf_data():
    pairs = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((ROWS, list("edcba")))
    for source in (pairs, pairs.shuffle(5, seed=0).batch(2), pairs.filter(lambda x, y: True).batch(3)):
        batch = whole(Dataset(source), table_model())
        assert batch.data.class_names == tuple("abcde") and np.array_equal(batch.inputs, ROWS[4 - batch.labels])
    with pytest.raises(Error, match="repeats for ever"):
        Dataset(pairs.repeat())


def test_a_loader_that_cycles_ends_at_its_length():
    class Cycle(itertools.cycle):
        def __len__(self):
            return 2

    assert len(Dataset(Cycle([ROWS[:3], ROWS[3:]]))) == 5


def test_any_iterable_of_batches():
    batch = whole(Dataset({"x": ROWS[part], "labels": np.arange(5)[part]} for part in ([0, 1], [4])), table_model())
    assert batch.labels.tolist() == [0, 1, 4] and np.array_equal(batch.inputs, ROWS[[0, 1, 4]])


def test_digests_follow_content_alone():
    def digests(inputs, **options):
        return Dataset(inputs, **options).prepare(table_model()).digests

    assert digests(ROWS) == digests(ROWS[::-1].astype(np.float32))[::-1]
    variants = [
        digests(ROWS),
        digests(ROWS, labels=[0] * 5),
        digests(ROWS, labels=[1] * 5),
        digests(ROWS, masks=ROWS > 1),
    ]
    assert len({digest for variant in variants for digest in variant}) == 20


def test_an_array_that_is_read_in_blocks_is_the_same_as_a_list_of_its_rows(monkeypatch):
    monkeypatch.setattr("kq.data.survey.BLOCK", 4)
    array, rows = (Dataset(x, masks=ROWS > 4).prepare(table_model()) for x in (ROWS, list(ROWS)))
    assert array.digests == rows.digests and np.allclose(array.scale, ROWS.std(axis=0))
    assert np.array_equal(array.batch([4, 1]).inputs, ROWS[[4, 1]])
    with pytest.raises(Error, match=r"Sample '3'.*infinity"):
        Dataset(np.where(ROWS == 7, np.inf, ROWS)).prepare(table_model())


def test_random_numbers_are_keyed_on_seed_id_and_purpose():
    samples = Dataset(ROWS, ids=list("abcde")).prepare(table_model())
    batch = samples.batch([1, 2], seed=7)
    draw = batch.rng(1, "noise", 3).random()
    assert draw == samples.batch([2], seed=7).rng(0, "noise", np.int64(3)).random()
    others = batch.rng(0, "noise", 3), batch.rng(1, "noise", 4), samples.batch([2]).rng(0, "noise", 3)
    assert draw not in [rng.random() for rng in others]
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).rng(1, 'noise', 3).random())"
    assert float(subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(batch))) == draw
