"""A report as files and back. docs/reports.md defines the format; a saved folder must open in every later kq."""

import io
import json
import math
import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from kq.errors import Error
from kq.plugin.result import Array, Quantity
from kq.plugin.verdict import Verdict
from kq.report.contents import COLUMNS, TEXT_COLUMNS, Contents, MetricInfo, ModelInfo, Preview
from kq.report.store import folder

# What a spreadsheet would run. A plain number, such as the class -1, is harmless.
FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?\Z)(\s*[-+=@]|[\t\r])")
REPEATABLE = 1e-4  # one request gives the same values to this share, whatever the threads


def save(report: Contents, path: Path, page: str) -> Path | None:
    """Returns where another run's report was moved to, if there was one."""
    arrays: dict[str, np.ndarray] = {}
    pictures: dict[str, np.ndarray] = {}
    document = _summary(report) | {
        "ids": report.ids,
        "remarks": {reason: list(map(asdict, parts)) for reason, parts in report.remarks.items()},
        "arrays": [
            {"model": key[0], "metric": key[1], "layer": key[2], "name": key[3], "key": _put(arrays, key, array)}
            for key, array in report.arrays.items()
        ],
        "previews": [
            vars(preview)
            | {part: _put(pictures, (part, preview.index), getattr(preview, part)) for part in ("picture", "mask")}
            for preview in report.previews
        ],
        "pictures": [
            {"model": model, "metric": metric, "caption": caption}
            | {"key": _put(pictures, ("png", number), np.frombuffer(png, np.uint8))}
            for number, ((model, metric, caption), png) in enumerate(report.pictures.items())
        ],
    }
    files = {
        "arrays.npz": _npz(arrays),
        "pictures.npz": _npz(pictures),
        "table.csv": _csv(report.table).encode(errors="backslashreplace"),
        "report.html": page.encode(errors="backslashreplace"),
    }
    manifest = plain(document, tagged=True)
    return folder.write(path, files, manifest, supersedes=lambda earlier: _supersedes(manifest, earlier))


def _supersedes(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether a manifest repeats an earlier one's request, or adds to it, and has all its results."""

    has_grown = len(new["models"]) > len(old.get("models", ()))

    def request(manifest: dict[str, Any]) -> list[Any]:
        digests = [manifest["models"][name]["digest"] for name in old["models"]]
        options = [manifest["metrics"][name]["options"] for name in old["metrics"]]  # some are given by model
        facts = [manifest["provenance"][key] for key in ("seed", "data") if key in old["provenance"]]
        return [manifest["ids"], facts, digests, has_grown or options]

    def values(manifest: dict[str, Any]) -> dict[tuple[str, ...], float]:
        defined = (row for row in manifest["table"] if row["status"] != "undefined" and isinstance(row["value"], float))
        return {tuple(row[column] for column in COLUMNS[:6]): row["value"] for row in defined}

    try:
        now = values(new)
        # Results across all the models stand under the last one, so they move on as a study grows.
        staying = {key[:2] for key in (now if has_grown else values(old))}
        return request(new) == request(old) and all(
            math.isclose(now[key], value, rel_tol=REPEATABLE, abs_tol=REPEATABLE**2)
            for key, value in values(old).items()
            if key[:2] in staying
        )
    except (KeyError, TypeError):
        return False


def load(path: Path) -> dict[str, Any]:
    """The arguments of the `Report` that was saved in `path`."""
    try:
        manifest, files = folder.read(path, ("arrays.npz", "pictures.npz"))
        saved = json.loads(json.dumps(manifest), object_hook=_untagged)
        remarks = saved.get("remarks", {})
        saved["provenance"].pop("study", None)  # 0.2.0 named the call that made the report
        arrays, pictures = (np.load(io.BytesIO(content), allow_pickle=False) for content in files)
        return {
            "rows": [{x: row[x] for x in COLUMNS} | {"remarks": remarks.get(row["reason"])} for row in saved["table"]],
            "arrays": {(a["model"], a["metric"], a["layer"], a["name"]): arrays[a["key"]] for a in saved["arrays"]},
            "metrics": {name: _metric(metric) for name, metric in saved["metrics"].items()},
            "models": {name: _build(ModelInfo, model) for name, model in saved["models"].items()},
            "verdicts": [_build(Verdict, verdict) for verdict in saved.get("verdicts", ())],
            "previews": [
                _build(Preview, p, **{part: p[part] and pictures[p[part]] for part in ("picture", "mask")})
                for p in saved["previews"]
            ],
            "pictures": {(p["model"], p["metric"], p["caption"]): bytes(pictures[p["key"]]) for p in saved["pictures"]},
        } | {part: saved[part] for part in ("ids", "provenance", "notes")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        cause = f"{folder.MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        raise Error(f"The report in {path} is damaged: {cause}. Restore it from a copy, or measure again.") from error


def to_json(report: Contents) -> str:
    return json.dumps(plain(_summary(report)), indent=2, allow_nan=False)


def plain(value: Any, *, tagged: bool = False) -> Any:
    """`value` in strict JSON's types. NaN and the infinities become null or, if `tagged`, {"$float": "nan"}."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item, tagged=tagged) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is str else plain(item, tagged=tagged) for item in value]  # ids are many
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)} if tagged else None
    return value if isinstance(value, str | int | float | None) else str(value)


def _untagged(entries: dict[str, Any]) -> Any:
    return float(entries["$float"]) if list(entries) == ["$float"] else entries


def _summary(report: Contents) -> dict[str, Any]:
    return {
        "provenance": report.provenance,
        "verdicts": list(map(asdict, report.verdicts)),
        "notes": report.notes,
        "models": {name: asdict(model) for name, model in report.models.items()},
        "metrics": {name: asdict(metric) for name, metric in report.metrics.items()},
        "table": report.table.to_dict("records"),
    }


def _build(kind: type, saved: dict[str, Any], **decoded: Any) -> Any:
    """Keys that a later kq has added are passed over, and fields that an earlier one lacked take their defaults."""
    return kind(**{field.name: saved[field.name] for field in fields(kind) if field.name in saved} | decoded)


def _metric(saved: dict[str, Any]) -> MetricInfo:
    quantities = {name: _build(Quantity, q, bounds=tuple(q["bounds"])) for name, q in saved["quantities"].items()}
    implied = {"sigma": {"relative_to": "scale"}}  # 0.2.0 did not declare it
    arrays = {name: _build(Array, implied.get(name, {}) | array) for name, array in saved["arrays"].items()}
    return _build(MetricInfo, saved, quantities=quantities, arrays=arrays)


def _put(archive: dict[str, np.ndarray], parts: tuple[object, ...], array: np.ndarray | None) -> str | None:
    """Add `array` to `archive`, and return its key there."""
    if array is None:
        return None
    key = "/".join(quote(str(part), safe="", errors="surrogatepass") for part in parts)
    if array.dtype.hasobject:
        raise Error(f"The array {key} holds Python objects, which a report cannot store. Return numbers or strings.")
    archive[key] = array
    return key


def _npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # compressing measured floats takes many times as long, and saves a tenth
    return buffer.getvalue()


def _csv(table: pd.DataFrame) -> str:
    inert = {column: [f"'{text}" if FORMULA.match(text) else text for text in table[column]] for column in TEXT_COLUMNS}
    return table.assign(**inert).to_csv(index=False, lineterminator="\r\n")
