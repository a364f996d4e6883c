"""The arguments that several commands share, and how a command shows its report."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kq

MODEL_HELP = "An .onnx or .keras file, a SavedModel folder, or hf:NAME."
PREPROCESS_HELP = (
    "imagenet, unit, symmetric, raw, or MEAN/STD as in 0.5,0.5,0.5/0.2,0.2,0.2. A size may follow: unit:224."
)

Model = Annotated[str, Argument(help=MODEL_HELP, show_default=False)]
Data = Annotated[Path, Argument(help="A folder of pictures or recordings, a sheet, or a .npy, .npz or .txt file.")]
LayerNames = Annotated[list[str] | None, Option(help="Names or globs, with commas between. Default: about six blocks.")]
Preprocess = Annotated[str | None, Option(help=PREPROCESS_HELP)]
Out = Annotated[Path | None, Option("--out", "-o", help="A folder for the report. An interrupted run resumes from it.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def split(values: list[str] | None) -> list[str] | None:
    """Repeated options, each of which may hold several names with commas between."""
    return values and [name.strip() for value in values for name in value.split(",") if name.strip()]


def show(report: "kq.Report", out: Path | None, as_json: bool) -> None:
    """Print a report, and let the exit status tell if a metric failed (1) or a requirement is not met (3)."""
    print(report.to_json() if as_json else report)
    if out:
        logging.getLogger("kq").info(f"The curves and maps are in {out / 'report.html'}")
    if not report.passed:
        raise typer.Exit(1 if report.provenance.get("failures") else 3)
