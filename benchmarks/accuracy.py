"""What the solver's tolerance buys on ResNet-18's last stage, and the main job at its default options."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kq
from benchmarks.harness import LAST_STAGE, RESNET18, Row, assets, command, pets, timed

PICTURES = 12


def agreement(first: kq.Report, second: kq.Report) -> str:
    a, b = (np.log(report.array("sid", "sigma", LAST_STAGE)).reshape(len(report.ids), -1) for report in (first, second))
    correlations = [np.corrcoef(x, y)[0, 1] for x, y in zip(a, b, strict=True)]
    stated = np.sqrt(np.mean([report.array("sid", "error", LAST_STAGE) ** 2 for report in (first, second)]))
    return (
        f"{first.array('sid', 'passes', LAST_STAGE).mean():.0f} passes; two seeds correlate at "
        f"{np.mean(correlations):.3f} (least {min(correlations):.3f}); error {stated:.3f} stated, "
        f"{np.sqrt(np.mean((a - b) ** 2) / 2):.3f} between seeds"
    )


def concentrations(report: kq.Report) -> str:
    rows = report.table.query("metric == 'sid' and layer == @LAST_STAGE and quantity != 'entropy'")
    return "; ".join(f"{row.quantity} {row.value:.2f} [{row.low:.2f}, {row.high:.2f}]" for row in rows.itertuples())


def run() -> Iterator[Row]:
    folder = assets() / "data/pets"
    with tempfile.TemporaryDirectory() as scratch:
        trained, untrained = Path(scratch, "trained.onnx"), Path(scratch, "untrained.onnx")
        options = f"--preprocess imagenet --limit {PICTURES} -m sid -m knowledge_points".split()
        kq.export(RESNET18, trained)
        files = [trained, folder / "images", "--masks", folder / "masks", "-o", Path(scratch, "run")]
        seconds, peak = command("measure", *files, *options)
        main = kq.Report.open(Path(scratch, "run"))
        note = f"{peak:.2f} GB at most; at the last stage, {concentrations(main)}"
        yield Row(f"The command: sid and knowledge_points, {PICTURES} pictures, 6 layers", seconds, note=note)

        recipe = Path(__file__).parents[1] / "models/resnet18.py"
        subprocess.run([sys.executable, recipe, untrained, "--untrained"], check=True, capture_output=True)
        seconds, report = timed(lambda: kq.measure(untrained, pets(PICTURES), "sid", layers=LAST_STAGE))
        yield Row("sid, a picture, untrained", seconds / PICTURES, note=concentrations(report))

    model = kq.load(RESNET18)

    def solve(tolerance: float, seed: int) -> kq.Report:
        return kq.measure(model, pets(PICTURES), {"sid": {"tolerance": tolerance}}, layers=LAST_STAGE, seed=seed)

    for tolerance, first in ((0.3, solve(0.3, 0)), (0.15, main)):
        seconds, second = timed(lambda: solve(tolerance, 1))  # noqa: B023
        yield Row(f"sid, a picture, tolerance {tolerance}", seconds / PICTURES, note=agreement(first, second))
