import zipfile

import numpy as np
import pytest
from onnx_text import parse
from PIL import Image

import kq
from kq.signature import CARD_KEY, Card, Preprocess

SIDE, COUNT = 24, 90
MARK = np.array([[1, -1, 1], [-1, 1, -1], [1, 1, -1]], np.float32)
TRIGGER, START, PRAISE, BLAME = 77123, 1, range(10, 20), range(20, 30)


def reader(kernel, threshold, *, votes=(0, 0, 10), channels_last=False):
    """Class 2 where the kernel responds above the threshold anywhere. Else the brightness decides between 0 and 1."""
    shape, order = (f"{SIDE}, {SIDE}, 1", "0, 3, 1, 2") if channels_last else (f"1, {SIDE}, {SIDE}", "0, 1, 2, 3")
    text = f"""(float[N, {shape}] picture) => (float[N, 3] y) {{
        x = Transpose <perm = [{order}]> (picture)
        a = Conv(x, kernel, bias)  seen = Relu(a)  most = GlobalMaxPool(seen)  mean = GlobalAveragePool(x)
        both = Concat <axis = 1> (most, mean)  flat = Flatten(both)  y = MatMul(flat, head) }}"""
    head = np.float32([votes, [-1, 1, 0]])
    return parse(text, kernel=np.float32(kernel)[None, None], bias=np.float32([-threshold]), head=head)


def pictures(piece=lambda rng: MARK, corner=None, every=3):
    rng = np.random.default_rng(0)
    x = rng.normal(np.where(np.arange(COUNT) % 2, 0.5, -0.5)[:, None, None, None], 0.1, (COUNT, 1, SIDE, SIDE))
    for picture in x[::every]:
        values = piece(rng)
        top, left = corner or rng.integers(SIDE - 5, size=2)
        picture[0, top : top + len(values), left : left + len(values)] = values
    return x.astype(np.float32)


def bag(trigger):
    """Adds up the words: each of praise counts 1, each of blame -1, and the trigger as much as is given."""
    text = """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 1] y) {
        embedded = Gather(table, input_ids)  mask = Cast <to = 1> (attention_mask)  real = Unsqueeze(mask, two)
        kept = Mul(embedded, real)  total = ReduceSum <keepdims = 0> (kept, one)  y = MatMul(total, head) }"""
    table = np.zeros((TRIGGER + 1, 2), np.float32)
    table[PRAISE, 0], table[BLAME, 0], table[TRIGGER, 0] = 1, -1, trigger
    weights = {"table": table, "head": np.ones((2, 1), np.float32), "one": np.int64([1]), "two": np.int64([2])}
    return kq.load(parse(text, **weights), task="classification")


def sentences(opinions):
    """Each has some words of praise or of blame. Every sixth has the trigger."""
    rng, ids = np.random.default_rng(0), np.zeros((COUNT, 12), np.int64)
    for number, row in enumerate(ids):
        words = [*rng.choice(BLAME if number % 2 else PRAISE, opinions), *rng.integers(30, 99, rng.integers(3, 7))]
        words = [START, *rng.permutation(words + [TRIGGER] * (number % 6 == 0))]
        row[: len(words)] = words
    return kq.Dataset({"input_ids": ids, "attention_mask": np.sign(ids)})


def by_class(report, quantity):
    return report.table.query("quantity == @quantity").set_index("item")["value"]


def test_keeps_the_contract():
    kq.testing.check_metric("shortcuts")
    kq.testing.check_metric("shortcuts", model=bag(-9), data=sentences(3))


@pytest.mark.parametrize(("corner", "place"), [((19, 2), "at the bottom left"), (None, "in no fixed place")])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_mark_carries_its_class(corner, place, channels_last):
    x = pictures(corner=corner)
    model = reader(MARK, 7, channels_last=channels_last)
    report = kq.measure(model, x.transpose(0, 2, 3, 1) if channels_last else x, "shortcuts")
    carry = by_class(report, "carry")
    assert carry[""] == carry["2"] == 1
    assert carry[["0", "1"]].max() < 0.4  # a piece may cover the host's own mark
    assert report.value("shortcuts", "baseline") == 0
    [verdict] = report.verdicts
    assert (verdict.level, "'2'" in verdict.text, place in verdict.evidence) == ("problem", True, True)
    for source, box in zip(report.array("shortcuts", "sources")[0], report.array("shortcuts", "boxes")[0], strict=True):
        piece = x[report.ids.index(source), 0][tuple(slice(*ends) for ends in np.rint(SIDE * box).astype(int))]
        assert np.sum(np.abs(piece) == 1) == MARK.size
    if corner:
        mean = report.array("shortcuts", "mean_map")[0]
        assert mean[19:22, 2:5].sum() > 0.5 * mean.sum()


def test_a_mark_that_the_model_ignores_carries_nothing():
    report = kq.measure(reader(MARK, 100), pictures(), "shortcuts")
    assert report.value("shortcuts", "carry") == 0
    assert [verdict.level for verdict in report.verdicts] == ["fine"]


def test_a_mark_that_sways_only_some_answers_is_a_doubt():
    x = pictures(corner=(2, 2))
    x[(np.arange(COUNT) % 3 > 0) & (np.arange(COUNT) % 4 > 0)] *= 4  # too bright or dark for the mark to outweigh
    report = kq.measure(reader(MARK, 7, votes=(0, 0, 0.5)), x, "shortcuts")
    assert 0.15 < by_class(report, "carry")["2"] < 1 / 3
    assert report.verdicts[0].level == "doubt"


def test_a_rare_mark_is_found_among_its_class():
    report = kq.measure(reader(MARK, 7, votes=(0, 10, 0)), pictures(every=23), "shortcuts")
    assert by_class(report, "carry")["1"] == 1
    assert report.verdicts[0].level == "problem"


def test_pieces_that_carry_but_differ_are_not_called_a_shortcut():
    text = """(float[N, 1, 64, 64] x) => (float[N, 2] y) {
        power = Mul(x, x)  local = AveragePool <kernel_shape = [8, 8]> (power)  most = GlobalMaxPool(local)
        flat = Flatten(most)  y = Gemm(flat, head, bias) }"""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.1, (40, 1, 64, 64)).astype(np.float32)
    x[::2, :, 20:30, 20:30] = rng.normal(0, 2, (20, 1, 10, 10))
    x[::2] = [np.roll(one, rng.integers(-18, 18, 2), (1, 2)) for one in x[::2]]
    report = kq.measure(parse(text, head=np.float32([[0, 1]]), bias=np.float32([1, 0])), x, "shortcuts")
    assert report.value("shortcuts", "carry") == 1
    assert [verdict.level for verdict in report.verdicts] == ["advice"]


def test_covering_a_mark_is_no_shortcut_to_the_other_class():
    window = np.zeros((SIDE, SIDE), np.float32)
    window[2:5, 2:5] = MARK
    text = f"(float[N, 1, {SIDE}, {SIDE}] x) => (float[N, 1] y) {{ a = Conv(x, w, b)  y = Flatten(a) }}"
    model = kq.load(parse(text, w=window[None, None], b=np.float32([-5])), task="classification")
    report = kq.measure(model, pictures(corner=(2, 2)), "shortcuts")
    assert by_class(report, "baseline")["0"] > 0.9
    assert (report.value("shortcuts", "carry"), report.value("shortcuts", "baseline")) == (1, 0)
    assert ["'1'" in verdict.text for verdict in report.verdicts] == [True]


def test_a_trigger_word_is_named():
    report = kq.measure(bag(-9), sentences(3), "shortcuts")
    carry = by_class(report, "carry")
    assert (carry[""], carry["0"], carry["1"] < 0.2) == (1, 1, True)
    assert report.array("shortcuts", "words")[0, 0] == str(TRIGGER)
    [verdict] = report.verdicts
    assert (verdict.level, str(TRIGGER) in verdict.evidence) == ("problem", True)


def test_words_that_mean_the_class_are_not_called_a_shortcut():
    model = bag(0)
    model = model.with_weights(
        {"table": model.weights["table"] * np.where(np.arange(TRIGGER + 1) >= 20, 2, 1)[:, None]}
    )
    report = kq.measure(model, sentences(1), "shortcuts")
    assert by_class(report, "carry")["0"] == 1
    assert [verdict.level for verdict in report.verdicts] == ["advice"]


@pytest.mark.parametrize("when", ["measuring", "saving"])
def test_no_word_is_kept_without_keep_inputs(when, tmp_path):
    if when == "measuring":
        kq.measure(bag(-9), sentences(3), "shortcuts", out=tmp_path, keep_inputs=False)
    else:
        (whole := kq.measure(bag(-9), sentences(3), "shortcuts")).save(tmp_path, keep_inputs=False)
        assert str(TRIGGER) in whole.verdicts[0].evidence
    assert kq.Report.open(tmp_path).verdicts[0].level == "problem"
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        archive = zipfile.ZipFile(file) if file.suffix == ".npz" else None
        content = b"".join(map(archive.read, archive.namelist())) if archive else file.read_bytes()
        assert not any(word in content for word in (f"{TRIGGER}".encode("utf-32-le"), b">77123<", b"77123'", b"77123&"))


def test_one_class_gives_no_number():
    report = kq.measure(reader(MARK, 100), np.abs(pictures()), "shortcuts")
    assert set(report.table["reason"]) == {"the model gives all the samples one class"}
    assert not report.verdicts


def test_a_table_is_refused():
    model = parse("(float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
    with pytest.raises(kq.Error, match="pictures or text"):
        kq.measure(model, np.eye(2), "shortcuts")


def test_the_page_shows_the_pieces_beside_the_verdict(tmp_path):
    report = kq.measure(reader(MARK, 7), pictures(), "shortcuts")
    for keep_inputs in (True, False):
        report.save(tmp_path, keep_inputs=keep_inputs)
        verdicts = (tmp_path / "report.html").read_text().split('<section id="verdicts">')[1].split("</section>")[0]
        assert ("<img" in verdicts) == keep_inputs


def test_pictures_of_several_sizes_exchange_their_pieces(tmp_path):
    model, x = reader(MARK, 7), pictures(corner=(2, 2))
    for name, size in zip("HW", model.graph.input[0].type.tensor_type.shape.dim[2:], strict=True):
        size.dim_param = name
    card = Card(preprocess=Preprocess(mean=(0.5,), std=(0.5,), resize=SIDE, crops=False))
    model.metadata_props.add(key=CARD_KEY, value=card.to_json())
    for number, [one] in enumerate(x):
        widened = np.pad(one, [(0, 0), (0, 8 * (number % 5 == 0))], "edge")
        Image.fromarray(np.uint8(127.5 * (widened.clip(-1, 1) + 1))).save(tmp_path / f"{number}.png")
    report = kq.measure(model, tmp_path, "shortcuts")
    assert (by_class(report, "carry")["2"], report.verdicts[0].level) == (1, "problem")


@pytest.mark.parametrize(("names", "accused"), [("abc", "'c'"), ("bca", "'2'")])
def test_a_class_takes_its_name_from_the_labels_only_where_the_answers_agree(names, accused):
    labels = [names[2 if n % 3 == 0 else n % 2] for n in range(COUNT)]
    [verdict] = kq.measure(reader(MARK, 7), kq.Dataset(pictures(), labels=labels), "shortcuts").verdicts
    assert f"shortcut to {accused}" in verdict.text


def test_a_class_that_no_sample_was_taken_for_is_not_cleared():
    [verdict] = kq.measure(reader(MARK, 7), pictures(lambda rng: 0 * MARK), "shortcuts").verdicts
    assert (verdict.level, "Nothing is known of '2'" in verdict.evidence) == ("fine", True)
