import json
import subprocess
import sys

import numpy as np
import pytest
from command_line import run
from PIL import Image

import kq
from kq.engine import stages


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """The working folder has a model, pictures and masks."""
    monkeypatch.chdir(tmp_path)
    batch = kq.demo.data(3).prepare(kq.load(kq.demo.MODEL).signature).batch([0, 1, 2])
    for folder, pictures in (("pictures", batch.inputs[:, 0]), ("masks", batch.masks)):
        (tmp_path / folder).mkdir()
        for i, picture in enumerate(pictures):
            Image.fromarray((picture.astype(float) * 255).round().astype(np.uint8)).save(f"{folder}/{i}.png")
    (tmp_path / "model.onnx").write_bytes(kq.demo.MODEL.read_bytes())


def test_measure_prints_a_table_and_writes_a_page(tmp_path):
    line = "measure model.onnx pictures --masks masks -m sid -m knowledge_points --layers stem,block1 -o run"
    code, out, err = run(line)
    assert code == 0
    assert all(word in out for word in ("block1", "excess_concentration", "foreground"))
    assert "report.html" in err
    assert "data:image/" in (tmp_path / "run/report.html").read_text()
    assert (tmp_path / "model.onnx").read_bytes() == kq.demo.MODEL.read_bytes()
    assert run("report run")[1] == out


def test_the_command_gives_the_librarys_numbers():
    _, out, _ = run("measure model.onnx pictures --set sid.noise=0.2 --layers stem --seed 3 --json")
    report = kq.measure("model.onnx", "pictures", {"sid": {"noise": 0.2}}, layers="stem", seed=3)
    assert json.loads(out)["table"][0]["value"] == report.value("sid", "entropy")
    assert report.models["demo"].provider == kq.load("model.onnx").device.provider


def test_layers_and_metrics_are_listed():
    layers = json.loads(run("layers model.onnx --json")[1])
    assert [layer["name"] for layer in layers if layer["default"]][:2] == ["stem", "block1"]
    assert "* block1" in run("layers model.onnx")[1]
    metrics = {metric["name"]: metric for metric in json.loads(run("metrics --json")[1])}
    assert metrics["sid"]["options"]["noise"] == 0.1
    assert "needs: masks" in run("metrics")[1]


def test_export_writes_the_preprocessing_and_classes_into_the_file(tmp_path):
    (tmp_path / "mine.py").write_text("from kq.testing import image_model")
    assert run("export mine.py:image_model() -o out.onnx --preprocess symmetric --classes a,b,c")[0] == 0
    card = kq.load("out.onnx").signature.card
    assert (card.preprocess.mean, card.classes) == ((0.5,), ("a", "b", "c"))


MISTAKES = {
    "measure damaged.onnx pictures": "damaged",
    "measure nowhere.onnx pictures": "no model at nowhere.onnx",
    "measure model.onnx pictures --layers blok1": "Did you mean 'block1'",
    "measure model.onnx pictures -m sidd": "Did you mean 'sid'",
    "measure model.onnx pictures --set sid.nois=0.2": "Did you mean 'noise'",
    "measure model.onnx pictures --set sid.noise=-1": "sid.noise must be greater than 0",
    "measure model.onnx pictures --set noise=1": "METRIC.OPTION=VALUE",
    "measure model.onnx pictures --set sid.units=none.npy": "none.npy",
    "measure model.onnx small.npy": "64",
    "measure model.onnx nan.npy": "NaN",
    "measure model.onnx empty": "empty",
    "measure bare.onnx pictures": "'imagenet'",
    "measure model.onnx pictures --masks masks": "2.png",
    "measure model.onnx pictures -m knowledge_points": "needs masks",
    "measure model.onnx pictures --device gpu": "'cuda'",
    "measure model.onnx pictures -o model.onnx": "model.onnx",
    "export model.onnx -o model.onnx": "the model itself",
    "export model.onnx -o out.onnx --example pictures/0.png": "0.png",
    "report pictures": "report",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_message_before_any_long_work(tmp_path, monkeypatch, line):
    (tmp_path / "damaged.onnx").write_bytes(kq.demo.MODEL.read_bytes()[:5000])
    (tmp_path / "bare.onnx").write_bytes(kq.testing.image_model().SerializeToString())
    (tmp_path / "empty").mkdir()
    (tmp_path / "masks/2.png").unlink()
    np.save("small.npy", np.ones((2, 1, 8, 8)))
    np.save("nan.npy", np.full((2, 1, 64, 64), np.nan))
    monkeypatch.setattr(stages, "measure", lambda *_: pytest.fail("the long work began"))
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert MISTAKES[line] in err


WITHOUT = """
import sys

class Refusal:
    def find_spec(name, path, target=None):
        if name in %r:
            raise ModuleNotFoundError(f"{name} is hidden", name=name)

sys.meta_path.insert(0, Refusal)
from kq.cli import main
main()
"""


def run_without(modules, line):
    """In a new process, in which importing any of `modules` fails."""
    code = WITHOUT % modules.split()
    done = subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True, text=True)
    assert done.returncode == 0 and "left out" not in done.stderr, done.stderr
    return done.stdout


def test_slow_imports_wait_until_they_are_needed():
    assert "--masks" in run_without("numpy", "measure --help")
    slow = "matplotlib jinja2 scipy.optimize scipy.spatial scipy.ndimage scipy.stats"
    assert "entropy" in run_without(slow, "measure model.onnx pictures --layers stem -m sid")
    assert "entropy" in run_without("matplotlib.colors networkx.classes", "measure model.onnx pictures -m sid -o run")


def test_the_demo_needs_no_framework(tmp_path):
    run_without("torch tensorflow keras jax transformers", "demo")
    report = kq.Report.open(tmp_path / "run")
    assert report.value("sid", "excess_concentration", "block3") > report.value("sid", "excess_concentration", "stem")
    assert "shortcut to 'shirt'" in report.verdicts[0].text and "breaks at block2" in report.verdicts[1].text
    copies = kq.Report.open(tmp_path / "run/int8")
    assert copies.value("harm", "changed", model="mended") < 0.03 < 0.2 < copies.value("harm", "changed", model="int8")
