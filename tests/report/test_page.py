import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from report.synthetic import LAYERS, SID, curve, photographs, report_of, row, sentences

import kq
from kq.plugin.result import Quantity
from kq.report import MetricInfo, Preview
from kq.report.page import maps, page

MARKUP = '</script></style><b id="leak">"$x^{$'


def decoded(uri):
    return base64.b64decode(uri.partition(",")[2])


def test_what_is_kept_is_bright_on_one_scale_for_all_layers():
    shallow, deep = np.full((1, 2, 3), 1.0), np.full((1, 2, 3), 10.0)
    deep[0, 0, 2], deep[0, 1, 0] = 1, np.nan
    arrays = {("net", "m", "L1", "sigma"): deep, ("net", "m", "L0", "sigma"): shallow}
    (sample,) = maps.gallery(report_of(curve([1, 2]), arrays, metrics={"m": SID}), "m", "sigma", 10**6).samples
    first, second = (np.asarray(Image.open(io.BytesIO(decoded(tile.image)))) for tile in sample.tiles["net"])
    assert (first == second[0, 2]).all()
    assert second[0, 2, :3].mean() > 200 > 20 > second[0, 0, :3].mean()
    assert second[1, 0, 3] == 0


def test_the_outline_runs_around_the_foreground():
    mask = np.zeros((4, 6), np.int8)
    mask[1:3, 2:5] = 1
    assert b'd="M2 1h3M2 3h3M2 1v2M5 1v2"' in decoded(maps.outline(mask))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("padded_mask", [False, True])
def test_words_line_up_with_their_shades_and_mask(left, padded_mask):
    mask = np.pad(np.arange(7) == 4, ((2, 0) if left else (0, 2)) if padded_mask else 0).astype(np.int8)
    (sample,) = maps.gallery(sentences(mask=mask, left=left), "m", "sigma", 10**6).samples
    words = sample.tiles["net"][-1].words
    assert max(words, key=lambda word: word.shade).text == "dull"
    assert [word.text for word in words if word.foreground] == ["lifeless"]


def test_names_stay_text():
    names = dict.fromkeys(["model", "metric", "layer", "quantity", "reason"], MARKUP)
    info = MetricInfo(MARKUP, {MARKUP: Quantity(MARKUP, MARKUP)}, SID.arrays, {MARKUP: MARKUP}, MARKUP)
    report = report_of(
        [row(1, **names), row(2, **names | {"layer": "b"}), row(1, item=MARKUP, **names)],
        {(MARKUP, MARKUP, MARKUP, "sigma"): np.ones((1, 1)), (MARKUP,) * 4: np.ones(1)},
        metrics={MARKUP: info},
        ids=[MARKUP],
        previews=[Preview(0, words=[MARKUP], label=MARKUP)],
        provenance={MARKUP: {MARKUP: [MARKUP]}},
        notes=[MARKUP],
        verdicts=[kq.Verdict(MARKUP, MARKUP, MARKUP)],
        pictures={(MARKUP,) * 3: b""},
    )
    text = page(report)
    assert "<b id=" not in text
    assert MARKUP in html.unescape(text)
    assert report._repr_html_().count("<") == 2


def test_a_command_is_set_as_code_and_other_backticks_stay():
    verdict = kq.Verdict("A fault.", "The word is '`<i>`'.", "Run `kq repair <b>` on it.")
    text = page(report_of(curve([1]), verdicts=[verdict]))
    assert "Run <code>kq repair &lt;b&gt;</code> on it." in text and "`&lt;i&gt;`" in text


def test_a_map_is_captioned_and_every_declared_array_is_listed():
    declared = {"heat": kq.Array("the evidence", map=True, captions="why"), "why": kq.Array("what each map is for")}
    arrays = {("net", "m", "L0", "heat"): np.ones((2, 3, 3)), ("net", "m", "L0", "why"): np.array(["cat", "dog"])}
    text = page(report_of(curve([1]), arrays, metrics={"m": MetricInfo("", {}, declared)}))
    assert re.findall("explains (.*?)<", text) == ["cat", "cat", "dog"]
    assert "<dd>what each map is for</dd>" in text


def test_a_map_lies_over_its_extent_and_nowhere_without_one():
    declared = {"heat": kq.Array("the evidence", map=True), "extent": kq.Array("what it covers")}
    arrays = {("net", "m", layer, "heat"): np.ones((2, 2, 2)) for layer in ("L0", "L1")}
    arrays["net", "m", "L0", "extent"] = np.array([[0, 1], [0.5, 1]])
    image = report_of(curve([1, 2]), arrays, metrics={"m": MetricInfo("", {}, declared)}).image("m", "heat")
    left, right = np.split(image, 2, axis=1)
    assert (left == 255).all() and not (right == 255).all(axis=2).any()


def test_a_caveat_that_all_findings_share_is_said_once():
    rows = [r for name in "ab" for r in curve([1, 2], quantity=name, status="not_converged")]
    assert page(report_of(rows)).count("<mark>") == 1
    assert page(report_of([*rows, *curve([1, 2])])).count("<mark>") == 2


def test_a_thousand_samples_with_maps_of_noise_stay_under_10_mb():
    report, rng = photographs(1000, ("a", "b")), np.random.default_rng(0)
    noise = rng.random((1000, 64, 64), np.float32)
    report.arrays |= {key: noise for key in report.arrays if key[3] in ("sigma", "points")}
    text = page(report)
    assert len(text.encode()) < 10e6
    assert "of the 1,000 samples" in text
    assert text.count("data:image/jpeg") == 48


PROBE = """<iframe src="report.html" style="width:%dpx"></iframe><output></output><script>onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  all("details").forEach((details) => (details.open = true));
  all("#samples th button")[0].click();
  document.querySelector("output").textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    broken: all("img").filter((image) => !image.naturalWidth).length,
    maps: all(".tile img").filter((image) => image.clientWidth > 50).length,
    samples: all("#samples tbody th").map((cell) => cell.textContent),
  });
}</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_works_in_a_browser(width, tmp_path):
    report = photographs(3, ids=["a.png", MARKUP, "c" * 200])
    report.save(tmp_path)
    (tmp_path / "probe.html").write_text(PROBE % width)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, check=True)
    seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", dom.stdout)[1]))
    by_entropy = [f"{report.ids[index]} disc" for index in np.argsort(-report.array("sid", "entropy", "logits"))]
    assert seen == {"overflow": 0, "broken": 0, "maps": (3 * 2 + 1) * len(LAYERS), "samples": by_entropy}
