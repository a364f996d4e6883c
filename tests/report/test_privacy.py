"""What a report gives away, and what reaches the terminal."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure
from nets import graph, linear
from studies.subjects import installed

import kq
from kq.report.privacy import without_folders

ESCAPE = "\x1b]0;title\x07"


@kq.metric(quantities={"total": "of the inputs"}, arrays={"size": kq.Array("of each input", map=True)})
def mapped(batch):
    x = batch.inputs
    return {"total": x.sum(axis=1), "size": np.where(x[:, :1] > 2, np.nan, abs(x))}


@kq.metric(quantities={"one": "1"})
def drawing(data):
    return {"one": np.ones(len(data)), "sketch": Figure((1, 1))}


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "people.csv").write_text("age,secret,label\n1,5,0\n2,6,1\n3,7,1\n")
    return kq.Dataset.read(tmp_path / "people.csv")


def files_with(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]


def test_a_report_holds_only_the_inputs_under_its_maps_and_says_so(sheet, tmp_path, caplog):
    kq.measure(linear(np.eye(2)), sheet, "success_rate", out=tmp_path / "plain")
    assert (files_with(tmp_path / "plain", b"secret=5"), "holds" in caplog.text) == ([], False)
    report = kq.measure(linear(np.eye(2)), sheet, mapped, out=tmp_path / "maps")
    assert [preview.words for preview in report.previews] == [["age=1", "secret=5"], ["age=2", "secret=6"]]
    assert "holds 2 of the inputs" in caplog.text


def test_the_inputs_can_be_left_out_of_a_run_and_of_a_save(sheet, tmp_path):
    kq.measure(linear(np.eye(2)), sheet, [mapped, drawing], out=tmp_path / "run", keep_inputs=False)
    whole = kq.measure(linear(np.eye(2)), sheet, [mapped, drawing])
    whole.save(tmp_path / "saved", keep_inputs=False)
    assert (len(whole.previews), len(whole.pictures)) == (2, 1)
    for folder in (tmp_path / "run", tmp_path / "saved"):
        assert files_with(folder, b"secret=5") == files_with(folder, b"\x89PNG") == []
        assert kq.Report.open(folder).array("mapped", "size")[0].tolist() == [1, 5]


@kq.metric(quantities={"one": "1"}, arrays={"explained": "what the model heard", "kind": "its class"})
def transcribed(batch):
    texts = {"explained": "the model's text 'my secret'", "kind": "class lady's slipper"}
    return {"one": np.ones(len(batch))} | {name: np.full(len(batch), text) for name, text in texts.items()}


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_a_caption_that_quotes_a_text_counts_as_an_input(sheet, tmp_path, keep_inputs):
    with installed(transcribed):
        report = kq.measure(linear(np.eye(2)), sheet, "transcribed", out=tmp_path / "run", keep_inputs=keep_inputs)
    found = files_with(tmp_path / "run", "my secret".encode("utf-32-le"))
    assert sorted(found) == ["arrays.npz", "finished.sqlite"] * keep_inputs
    assert report.array("transcribed", "kind")[0] == "class lady's slipper"


def test_no_folder_of_this_machine_goes_into_a_report(sheet, tmp_path):
    (folder := tmp_path / "our client").mkdir()

    @kq.metric(quantities={"one": "1"})
    def reads(data, context, *, source: str = ""):
        context.note(f"Looked in {source}.")
        return {"one": len(Path(source, "lost/table.txt").read_text())}

    report = kq.measure(linear(np.eye(2)), sheet, {"success_rate": {}, reads: {"source": str(folder / "sub")}})
    report.save(tmp_path / "run")
    assert files_with(tmp_path / "run", b"client") == files_with(tmp_path / "run", tmp_path.name.encode()) == []
    assert "'table.txt'" in str(report)


def test_models_and_samples_that_are_named_by_paths_are_saved_without_their_folders(tmp_path):
    (folder := tmp_path / "client").mkdir()
    first, second = (str(folder / run / "net.onnx") for run in ("", "b"))
    data = kq.Dataset(np.eye(2), ids=[str(folder / "x.png"), "/m/01g317"])
    models = {first: linear(np.eye(2)), second: linear(3 * np.eye(2))}
    report = kq.compare(models, data, [mapped, "harm"], require="harm.changed < 1")
    report.save(tmp_path / "run")
    assert list(report.models) == [first, second]
    saved = kq.Report.open(tmp_path / "run")
    assert (list(saved.models), saved.ids) == (["net.onnx", "b/net.onnx"], ["x.png", "/m/01g317"])
    assert saved.value("mapped", "total", model="b/net.onnx", versus="net.onnx") == 0
    assert files_with(tmp_path / "run", b"client") == []


def test_layers_and_addresses_are_not_taken_for_paths():
    text = "'/encoder/layer.0/Add_output_0' and/or 1/2 of hf:org/model, see https://example.org/usr/a"
    assert without_folders(text) == text


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_control_characters_do_not_reach_the_terminal(tmp_path):
    model = graph("(float[N, 2] x) => (float[N, 2] y) { y = Tanh(x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = f"{ESCAPE}y"
    onnx.save(model, path := tmp_path / f"{ESCAPE}net.onnx")
    np.save(data := tmp_path / "x.npy", np.eye(2, dtype="f4"))
    commands = [["layers", path], ["measure", path, data], ["layers", f"{ESCAPE}lost"], ["layers", path, ESCAPE]]
    script = (
        "import contextlib, sys, kq.cli\nfor sys.argv[1:] in {}:\n with contextlib.suppress(SystemExit): kq.cli.main()"
    )
    (screen, terminal), shown = os.openpty(), b""
    code = script.format([list(map(str, command)) for command in commands])
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"entropy" in shown and shown.count(b"title") >= 5
    assert b"\x1b]" not in shown and b"\x07" not in shown
