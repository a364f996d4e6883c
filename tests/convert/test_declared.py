"""What a repository of ONNX files or the user declares, and how a file keeps it. No framework exports here."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers
from convert.exported import assert_close, normal
from typer.testing import CliRunner

import kq
from kq.cli import app
from kq.convert import files

WORDS = ["[PAD]", "[UNK]", "a", "dog", "runs"]
TABLE, WEIGHTS, X = normal(len(WORDS), 3), normal(3, 3) + 1, normal(4, 3)
MASKED_SUM = """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,3] logits) {
    words = Gather(table, input_ids)
    mask = Cast<to = 1>(attention_mask)
    logits = Einsum<equation = "nt,ntc->nc">(mask, words)
}"""
# This one divides by the padded length.
LEAKING_MEAN = """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,3] logits)
    <int64[1] one = {1}, int64[1] two = {2}> {
    words = Gather(table, input_ids)
    mask = Cast<to = 1>(attention_mask)
    column = Unsqueeze(mask, two)
    real = Mul(words, column)
    logits = ReduceMean<keepdims = 0>(real, one)
}"""


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def two_layers(weights=WEIGHTS):
    return graph("(float[N,3] x) => (float[N,3] logits) { hidden = Tanh(x) logits = MatMul(hidden, w) }", w=weights)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KQ_CACHE", str(tmp_path / "cache"))
    (tmp_path / "repository" / "onnx").mkdir(parents=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("repository/tokenizer.json")
    configure()


def configure(architecture="BertForSequenceClassification", labels="abc", **settings):
    config = {"architectures": [architecture], "id2label": dict(enumerate(labels)), **settings}
    Path("repository/config.json").write_text(json.dumps(config))


def answers(model, sentences):
    data = kq.Dataset(sentences).prepare(model.signature)
    return np.concatenate([model.predict(data.batch([i]).inputs) for i in range(len(data))])


@pytest.mark.parametrize(("text", "pool"), [(MASKED_SUM, np.sum), (LEAKING_MEAN, np.mean)], ids=["masked", "leaking"])
@pytest.mark.parametrize("tokenizer", [None, "repository", "repository/tokenizer.json"])
def test_sentences_are_padded_only_where_that_changes_nothing(text, pool, tokenizer):
    onnx.save(graph(text, table=TABLE), "repository/onnx/model.onnx")
    kq.export("repository/onnx/model.onnx" if tokenizer else "hf:repository", "out.onnx", tokenizer=tokenizer)
    model = kq.load("out.onnx")
    assert_close(answers(model, ["a dog runs", "dog"]), np.stack([pool(TABLE[2:], axis=0), TABLE[3]]))
    assert model.signature.card.tokenizer.pads == (text is MASKED_SUM)


def test_a_file_in_a_repository_is_chosen_by_its_path():
    onnx.save(two_layers(), "repository/onnx/large.onnx")
    onnx.save(two_layers(-WEIGHTS), "repository/onnx/small.onnx")
    with pytest.raises(kq.Error, match=r"'onnx/large.onnx' and 'onnx/small.onnx'. Add one"):
        kq.load("hf:repository")
    model = kq.load("hf:repository/onnx/small.onnx")
    assert_close(model.predict(X), np.tanh(X) @ -WEIGHTS)
    assert (model.name, model.signature.card.classes) == ("repository/onnx/small.onnx", ("a", "b", "c"))


@pytest.mark.parametrize(
    ("labels", "problem", "task"),
    [
        ("abc", None, "classification"),
        ("abc", "multi_label_classification", "multilabel"),
        ("abc", "regression", "regression"),
        ("a", None, ""),
    ],
)
def test_the_task_follows_the_problem_type(labels, problem, task):
    configure(labels=labels, problem_type=problem)
    text = f"(float[N,3] x) => (float[N,{len(labels)}] logits) {{ logits = MatMul(x, w) }}"
    onnx.save(graph(text, w=normal(3, len(labels))), "repository/model.onnx")
    card = kq.load("hf:repository").signature.card
    assert (card.task, card.output, card.classes) == (task, "logits", () if task == "regression" else tuple(labels))


def test_another_output_does_not_inherit_the_task():
    onnx.save(two_layers(), "repository/model.onnx")
    model = kq.load(classifier := kq.load("hf:repository"), output="hidden")
    assert_close(model.predict(X), np.tanh(X))
    assert (model.signature.card.task, model.signature.card.classes) == ("", ())
    assert_close(classifier.predict(X), np.tanh(X) @ WEIGHTS)


def test_a_model_is_exported_with_its_changed_weights():
    model = kq.load(two_layers(), task="regression").with_weights({"w": 2 * WEIGHTS})
    kq.export(model, "out.onnx", columns=["age", "height, cm", "fare"])
    again = kq.load("out.onnx")
    assert_close(again.predict(X), np.tanh(X) @ (2 * WEIGHTS))
    assert (again.signature.card.task, again.signature.card.columns) == ("regression", ("age", "height, cm", "fare"))


def test_the_command_declares_the_same():
    onnx.save(two_layers(), "in.onnx")
    onnx.save(two_layers(), "out.onnx")
    options = "--task embedding --output hidden --axes batch,channel --columns a,b,c --overwrite"
    assert CliRunner().invoke(app, f"export in.onnx -o out.onnx {options}").exit_code == 0
    card = kq.load("out.onnx").signature.card
    assert (card.task, card.output, card.axes, card.columns) == ("embedding", "hidden", ("batch", "channel"), (*"abc",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "a,b"}, "holds 3 values"),
        ({"columns": "a,b,a"}, "a different name"),
        ({"tokenizer": "repository/tokenizer.json"}, "needs a model of token ids"),
        ({"tokenizer": "repository/config.json"}, "cannot be read"),
    ],
)
def test_declarations_that_do_not_fit(options, message):
    with pytest.raises(kq.Error, match=message):
        kq.export(two_layers(), "out.onnx", **options)


def test_only_a_file_as_kq_wrote_it_is_replaced():
    kq.export(two_layers(), "out.onnx")
    kq.export(two_layers(-WEIGHTS), "out.onnx")
    edited = onnx.load("out.onnx")
    edited.graph.node[0].op_type = "Relu"
    onnx.save(edited, "out.onnx")
    with pytest.raises(kq.Error, match="overwrite=True"):
        kq.export(two_layers(), "out.onnx")
    assert_close(kq.load("out.onnx").predict(X), X.clip(0) @ -WEIGHTS)


def test_an_export_without_a_seal_is_kept_aside(tmp_path):
    older = two_layers()
    onnx.helper.set_model_props(older, {"kq": '{"name": "net", "layers": {}}'})
    onnx.save(older, "out.onnx")
    kq.export(two_layers(-WEIGHTS), "out.onnx")
    kq.export(two_layers(-WEIGHTS), "out.onnx")
    assert [path.read_bytes() for path in tmp_path.glob("out.onnx.*")] == [older.SerializeToString()]
    assert_close(kq.load("out.onnx").predict(X), kq.load(two_layers(-WEIGHTS)).predict(X))
    older.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(older, "quantised.onnx")
    with pytest.raises(kq.Error, match="overwrite=True"):
        kq.export(two_layers(), "quantised.onnx")


def test_external_data_is_spared_too(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_BYTES", 1)
    model = graph("(float[N,20] x) => (float[N,20] y) { y = MatMul(x, w) }", w=normal(20, 20))
    (data := tmp_path / "out.onnx.data").write_text("mine")
    with pytest.raises(kq.Error, match=r"out\.onnx\.data: it exists"):
        kq.export(model, "out.onnx")
    assert data.read_text() == "mine"
    kq.export(model, "out.onnx", overwrite=True)
    kq.export(model, "out.onnx")
    assert data.read_bytes() == normal(20, 20).tobytes()


def test_paths_that_another_exporter_left_are_dropped(tmp_path):
    model = two_layers()
    model.graph.node[0].doc_string = 'File "/home/grace/net.py", line 3'
    model.graph.node[1].metadata_props.add(key="stack", value=r"C:\Users\grace\net.py")
    onnx.helper.set_model_props(model, {"source": "from /home/grace/best.pt", "licence": "https://example.org/a/b"})
    kq.export(model, "out.onnx")
    content = (tmp_path / "out.onnx").read_bytes()
    assert b"grace" not in content
    assert b"https://example.org/a/b" in content


@pytest.mark.parametrize("store", ["hub/blobs/ab", "hub/models--a--b/blobs", "elsewhere"])
def test_data_is_followed_into_the_stores_of_the_hubs_cache_only(tmp_path, store):
    snapshot = tmp_path / "hub/models--a--b/snapshots/revision/onnx"
    for folder in (snapshot, tmp_path / store):
        folder.mkdir(parents=True)
    onnx.save(two_layers(), snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (snapshot / "data").symlink_to(os.path.relpath((snapshot / "data").rename(tmp_path / store / "blob"), snapshot))
    if store == "elsewhere":
        with pytest.raises(kq.Error, match="outside its own folder"):
            kq.load(snapshot / "model.onnx")
    else:
        assert_close(kq.load(snapshot / "model.onnx").predict(X), np.tanh(X) @ WEIGHTS)


def test_a_file_gives_its_name_to_the_model():
    onnx.save(two_layers(), "repository/model.onnx")
    kq.export("hf:repository", "twin.onnx")
    assert (kq.load("hf:repository").name, kq.load("twin.onnx").name) == ("repository", "twin")
