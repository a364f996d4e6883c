"""Which rows are samples, which columns are inputs, and which one is the label."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from data.signatures import image_model, table_model, text_model, whole
from PIL import Image

from kq.data import Dataset
from kq.errors import Error

FRAME = pd.DataFrame({"id": ["007", "8", "9"], "mass": [0.1, -2.5, 3e-7], "rings": [4, 5, 60], "label": list("bab")})
ROWS = FRAME[["mass", "rings"]].to_numpy(np.float32)


@pytest.fixture
def read(tmp_path):
    def read(text, name="sheet.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return Dataset.read(tmp_path / name, **options)

    return read


def sentences(data):
    return data._inputs.bind(text_model(), [])[0]


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl", "frame"])
def test_every_format_gives_the_same_samples(tmp_path, suffix):
    path = tmp_path / f"sheet.{suffix}"
    if suffix == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["Shells from the bay"]}).to_excel(book, sheet_name="cover", index=False)
            FRAME.to_excel(book, startrow=2, index=False)
    elif suffix == "parquet":
        pytest.importorskip("pyarrow")
        FRAME.set_index("id").to_parquet(path)
    else:
        path.write_text("\n".join(map(json.dumps, FRAME.to_dict("records"))))
    batch = whole(Dataset.read(FRAME if suffix == "frame" else path), table_model())
    assert np.array_equal(batch.inputs, ROWS) and (batch.ids, batch.labels.tolist()) == (["007", "8", "9"], [1, 0, 1])


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl"])
def test_a_damaged_file_is_named(read, suffix):
    with pytest.raises(Error, match=f"sheet.{suffix}"):
        read("mass,rings\n1,2\n", f"sheet.{suffix}")


def test_a_cell_can_be_a_document_and_the_csv_module_is_left_alone(read, request):
    before = csv.field_size_limit(1000)
    request.addfinalizer(lambda: csv.field_size_limit(before))
    assert sentences(read(f"text,label\n{'word ' * 50_000}end,1\n"))[0].endswith("word end")
    assert csv.field_size_limit() == 1000


def test_columns_by_name():
    frame = FRAME.rename(columns={"label": "kind"})
    for data, model in (
        (Dataset(frame, columns=["rings", "Mass"], label="kind"), table_model()),
        (Dataset(frame, label="kind"), table_model(names=("rings", "mass"))),
    ):
        batch = whole(data, model)
        assert np.array_equal(batch.inputs, ROWS[:, ::-1]) and batch.labels.tolist() == [1, 0, 1]
    with pytest.raises(Error, match="Did you mean 'rings'"):
        Dataset(frame, columns=["ringz"])
    with pytest.raises(Error, match="both an input and the label"):
        Dataset(frame, columns=["mass", "rings"], label="rings")


@pytest.mark.parametrize("header", ["class", "category", "target", "y", "index", "name"])
def test_a_feature_with_the_name_of_a_role(read, header):
    text = f"weight,{header},sold\n1.5,1,0\n2.5,0,1\n3.5,1,1\n"
    with pytest.raises(Error, match="label="):
        read(text).prepare(table_model(n_classes=2))
    batch = whole(read(text, label="sold"), table_model(n_classes=2))
    assert batch.inputs.tolist() == [[1.5, 1], [2.5, 0], [3.5, 1]] and batch.labels.tolist() == [0, 1, 1]


def test_a_class_column_that_nothing_rivals_is_the_label(read):
    assert whole(read("class,a,b\n1,0.5,70\n0,1.5,20\n"), table_model(n_classes=2)).labels.tolist() == [1, 0]


def test_a_frame_that_fits_the_model_is_all_input():
    frame = pd.DataFrame({"y": [1.0, 0], "class": [0, 1]})
    assert whole(Dataset(frame, labels=[1, 1]), table_model()).inputs.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "body,mark\ngood,5\ntext,3\nlabel,1\n", ["good", "text", "label"]),
        ("a.csv", "text,label\nup,0\ndown,1\ntotal,1\n", ["up", "down", "total"]),
        ("a.tsv", 'text\tlabel\n"so\t1\nwe\t0\nsaid"\t1\n', ['"so', "we", 'said"']),
        ("a.tsv", 'text\tlabel\n"No" he said\t1\n', ['"No" he said']),
        ("a.tsv", 'text\tlabel\n"two\nlines, ""quoted"""\t1\n', ['two\nlines, "quoted"']),
        ("a.csv", "text\nNA\nnull\n007\n", ["NA", "null", "007"]),
        ("a.csv", "hypothesis,premise,label\nit is wet,it rains,1\n", [("it rains", "it is wet")]),
        ("a.csv", "text,query\nit rains,weather\n", [("weather", "it rains")]),
        ("a.csv", "left,right,label\nit rains,it is wet,1\n", [("it rains", "it is wet")]),
    ],
)
def test_no_sentence_is_lost(read, name, text, expected):
    assert sentences(read(text, name)) == expected


@pytest.mark.parametrize("text", ["so dull\nso long\n", "so dull,bad\nso fine,good\n", "topic,text\nrain,it pours\n"])
def test_sentences_in_doubt(read, text):
    with pytest.raises(Error, match="columns="):
        sentences(read(text))


def test_an_unknown_header_is_settled_by_naming_it(read):
    assert sentences(read("body\nso dull\nso long\n", columns="body")) == ["so dull", "so long"]


@pytest.mark.parametrize(
    "text", ["1990,2000\n0.5,1.5\n2.5,3.5\n", "Made,today\nBy,Ann\n\n1990s,2000s\n0.5,1.5\n2.5,3.5\n"]
)
def test_headers_that_kq_does_not_know(read, text):
    if text[0] == "1":
        with pytest.raises(Error, match="could be a header or a sample"):
            read(text)
    data = read(text, columns=["1990", "2000"] if text[0] == "1" else None)
    assert whole(data, table_model()).inputs.tolist() == [[0.5, 1.5], [2.5, 3.5]]


def test_quotes_that_swallow_rows(read):
    with pytest.raises(Error, match="line 2: a double quote"):
        read('text,label\n"so,1\nwe,0\nsaid",1\n')


def test_a_total_is_left_out_only_if_it_adds_up(read):
    rows = "id,a,b\np,1,2\nq,3,4\n"
    assert len(read(f"{rows}sum,4,7\n")) == 3
    samples = read(f"{rows}sum,4,6\n").prepare(table_model())
    assert samples.ids == ["p", "q"] and samples.notes[0].startswith("sheet.csv, line 4")


def test_lines_are_counted_across_cells_of_several_lines(read):
    with pytest.raises(Error, match="line 5, column 'b'"):
        read('id,a,b\n"p\nq",1,2\n\nr,3,x\n').prepare(table_model())


@pytest.mark.parametrize(
    "text",
    [
        "id,file,label\n1,2.png,0\n2,3.png,1\n3,1.png,2\n",
        "id,image,label\n1,2,0\n2,3,1\n3,1,2\n",
        "id,shot,label\n10,2,0\n11,3,1\n12,1,2\n",
        "2.png,0\n3.png,1\n1.png,2\n",
        "shot,animal\n2.png,ant\n3.png,bee\n1.png,cow\n",
        "id,shot,label\n1,2,0\n2,3,1\n3,1,2\n",
    ],
)
def test_a_join_takes_the_column_that_names_the_files(tmp_path, text):
    for name in "123":
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    (path := tmp_path / "labels.csv").write_text(text)
    if text.startswith("id,shot,label\n1,"):
        with pytest.raises(Error, match="'id' and 'shot' could each"):
            Dataset.read(tmp_path, labels=path)
    else:
        assert whole(Dataset.read(tmp_path, labels=path, preprocess="unit"), image_model()).labels.tolist() == [2, 0, 1]


def test_two_sheets_are_joined_by_the_column_that_they_share(read, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("patient,ill\n0,1\n1,0\n2,0\n")
    data = read("patient,a,b\n2,1,2\n0,3,4\n1,5,6\n", labels=labels, label="ill", columns=["a", "b"])
    assert whole(data, table_model()).labels.tolist() == [0, 1, 0]
    with pytest.raises(Error, match="'id' has gaps or repeats"):
        read("id,a,b\n1,1,2\n1,3,4\n", labels=labels, label="ill")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("hue,age\nred,3\nBlue,4\n", ("hue=blue", "age", "hue=red")),
        ("hue,age\nred,3\nblue,4\n", ("cat__hue_blue", "num__age", "cat__hue_red")),
        ("hue_blue,age,hue_red\n0,3,1\n1,4,0\n", ()),
    ],
)
def test_a_category_is_one_unit(read, text, names):
    batch = whole(read(text), table_model(3, names=names))
    assert batch.inputs.tolist() == [[0, 3, 1], [1, 4, 0]] and batch.data.units.tolist() == [0, 1, 0]
    assert batch.data.cells(0) == ["hue=red", "age=3"]


def test_only_the_first_category_may_be_dropped(read):
    model = table_model(names=("hue_green", "hue_red"))
    batch = whole(read("hue,age\nblue,1\nred,2\n"), model)
    assert batch.inputs.tolist() == [[0, 0], [0, 1]] and "line 2, column 'hue'" in batch.data.notes[0]
    for cell in ("teal", ""):
        with pytest.raises(Error, match=f"line 3, column 'hue': '{cell}'"):
            read(f"hue,age\nred,1\n{cell},2\n").prepare(model)


def test_a_broken_line_of_json_is_named(read):
    with pytest.raises(Error, match=r"rows\.jsonl, line 3"):
        read('{"a": 1}\n\n{"a": 2,}\n', "rows.jsonl")


def test_flags_that_can_hold_together_are_no_category(read):
    assert read("has_cat,has_dog\n1,0\n1,1\n").prepare(table_model()).units is None
