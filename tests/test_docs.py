import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from command_line import run
from nets import graph
from PIL import Image

import kq
from kq import cli, engine
from kq.cli.shared import Shared
from kq.plugin import hooks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
COMMANDS = typer.main.get_command(cli.app).commands
NEEDS_MORE = re.compile(r"hf:|--scheduler|--workers|cuda")  # a download, a cluster or a GPU


def title(page):
    return page.relative_to(ROOT).as_posix()


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def without_numbers(text):
    return " ".join(re.sub(r"-?\b\d[\d.]*", "0", text).split())


def sections(page):
    return page.read_text().split("\n## ")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    """What follows `kq` on each line of the page's shell examples."""
    script = "".join(examples(page, "sh")).replace("\\\n", "")
    return [shlex.join(shlex.split(line, comments=True)) for line in re.findall(r"^kq (.*)", script, re.MULTILINE)]


def parse(line, also=()):
    """Raise unless the options exist, and the metrics with their settings. Those in `also` are taken on trust."""
    name, *words = shlex.split(line)
    given = COMMANDS[name].make_context(name, words).params
    settings = [setting for setting in given.get("settings") or () if setting.split(".")[0] not in also]
    asked = Shared(metrics=given.get("metrics"), settings=settings).asked("default")
    if asked := {metric: options for metric, options in asked.items() if metric not in also}:
        engine.measurements(asked)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples name: some of the demo's scenes as files, and small models of colour pictures."""
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for name in ("photos", "masks", "checkpoints"):
        (folder / name).mkdir()
    with np.load(kq.demo.SCENES) as scenes:
        chosen = np.flatnonzero(scenes["labels"] < 2)[:20]
        pixels, masks, labels = (scenes[key][chosen] for key in ("pixels", "masks", "labels"))
    for i in range(len(chosen)):
        Image.fromarray(pixels[i]).save(folder / f"photos/{i}.png")
        Image.fromarray(masks[i].astype(np.uint8) * 255).save(folder / f"masks/{i}.png")
    (folder / "labels.csv").write_text("id,label\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels)))
    text = """(float[N, 3, 8, 8] x) => (float[N, 2] y) {
        a = Conv(x, u)  block = Relu(a)  b = GlobalAveragePool(block)  c = Flatten(b)  y = MatMul(c, v)
    }"""
    model = graph(text, u=rng.normal(size=(8, 3, 3, 3)), v=rng.normal(size=(8, 2)))
    for name in ("model", "float", "int8", "a", "b", "teacher", "student", "checkpoints/1", "checkpoints/2"):
        kq.export(model, folder / f"{name}.onnx", preprocess="imagenet")
    sales = "".join(f"{i % 2},{('red', 'blue')[i % 3 % 2]},{i % 2 + rng.random()}\n" for i in range(20))
    (folder / "sales.csv").write_text("sold,colour,price\n" + sales)
    table = graph("(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=rng.normal(size=(3, 2)))
    kq.export(table, folder / "table.onnx")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=title)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    """A page's examples run in order, in one namespace and an empty folder. Processors may differ in the digits."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    printed = without_numbers(capsys.readouterr().out)
    for part in "...".join(examples(page, "text")).split("..."):
        assert without_numbers(part) in printed


@pytest.mark.parametrize("line", [line for page in PAGES for line in command_lines(page)])
def test_the_command_lines_run(line, files, tmp_path, monkeypatch):
    parse(line)
    if not NEEDS_MORE.search(line):
        monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
        done = run(line)
        assert done.code == 0, done.out + done.err


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_the_commands_in_the_text_exist_with_their_options(page):
    text = page.read_text()
    for name, rest in re.findall(r"`kq ([a-z]+)([^`]*)`", text):
        assert name in COMMANDS
        if " -" in rest:
            parse(name + rest, also=re.findall(r"^def (\w+)", text, re.MULTILINE))


def test_the_reference_is_current_and_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert text == runpy.run_path(str(ROOT / "docs/reference.py"))["page"](), "Run python docs/reference.py"
    assert [name for name in dir(kq) if not re.search(rf"`kq\.{name}\b", text)] == []


def test_every_metric_has_a_section_that_names_its_quantities_and_its_own_options():
    pages = [ROOT / "docs/measures.md", *ROOT.glob("plugins/*/README.md")]
    missing = []
    for name, [(_, metric)] in hooks.metrics().items():
        [(opening, text)] = [(x[0], y) for x in map(sections, pages) for y in x if y.startswith(f"{name}\n")]
        text = opening + text + "".join(x for x in sections(pages[0]) if x.startswith("The noise problem"))
        missing += [f"{name}.{x}" for x in [*metric.quantities, *metric.options] if not re.search(rf"`{x}\b", text)]
    assert missing == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=title)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_pages_that_the_code_names_exist():
    files = [
        file for folder in ("kq", "plugins", "benchmarks", "models", "tests") for file in (ROOT / folder).rglob("*.py")
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
