"""Untidy files give the same report as the clean arrays that they hold."""

import numpy as np
import pytest
from nets import graph
from onnx_text import normal
from PIL import Image

import kq

NET = graph("(float[N, 3, 8, 8] x) => (float[N, 2] y) { f = Flatten(x)  y = MatMul(f, w) }", w=normal(192, 2))
METRICS = {"knowledge_points": {"passes": 8}, "success_rate": {}}


def test_an_untidy_folder(tmp_path):
    greys = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    masks, ids = greys > 127, ["007", "a b", "c", "猫"]
    turned = Image.Exif()
    turned[0x0112] = 3
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "._007.png").write_bytes(b"junk")
    Image.fromarray(greys[0].astype(np.uint16) * 257).save(tmp_path / "photos/007.PNG")
    Image.fromarray(greys[1]).convert("CMYK").save(tmp_path / "photos/a b.tiff")
    Image.fromarray(greys[2, ::-1, ::-1]).save(tmp_path / "photos/c.webp", lossless=True, exif=turned)
    Image.fromarray(greys[3]).convert("P").save(tmp_path / "photos/猫.bmp")
    for name, mask in zip(ids, [*masks[:2], masks[2, ::-1, ::-1], masks[3]], strict=True):
        Image.fromarray(mask * np.uint8(255)).save(tmp_path / f"masks/{name}_mask.png")
    sheet = "\ufeffPets\r\n\r\nFile;CLASS\r\n猫.bmp;Cat\r\nc;dog\r\n;\r\nA B;cat\r\n7;dog\r\n"
    (tmp_path / "labels.csv").write_bytes(sheet.encode())
    kq.export(NET, tmp_path / "net.onnx", preprocess="raw", classes=["dog", "cat"])

    files = kq.Dataset.read(tmp_path / "photos", masks=tmp_path / "masks", labels=tmp_path / "labels.csv")
    clean = kq.Dataset(np.stack([greys] * 3, 1).astype(float), masks=masks, labels=[0, 1, 0, 1], ids=ids)
    found, expected = (kq.measure(tmp_path / "net.onnx", data, METRICS).table for data in (files, clean))
    assert found.value.notna().any() and found.value.tolist() == pytest.approx(expected.value.tolist(), nan_ok=True)
