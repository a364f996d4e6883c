"""Keys for stored work. A key stands for all that decides a result: code, options, model and samples."""

import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from kq.data import Samples, hashes
from kq.model import Model
from kq.plugin import hooks
from kq.plugin.contract import Metric

IMPORT = re.compile(rb"\n[ \t]*+(?:from|import) (\w+)")
DECIDE_NOTHING = {("kq", "cli"), ("kq", "report"), ("kq", "convert")}  # an export counts through the model's digest


def digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def samples(data: Samples) -> np.ndarray:
    """A number that stands for each sample, with its id."""
    return hashes.of_rows({"id": hashes.of_texts(data.ids), "digest": np.array(data.digests, np.uint64)})


def code(metric: Metric) -> str:
    """The source of kq, the metric, the plugins that change models, and all that they import.

    A released library counts by its version. The rest may be edited without a new version, so its files are read.
    """
    own = {function.__module__.partition(".")[0] for function in [*metric.stages.values(), *hooks.shaping_models()]}
    found: dict[str, list[str]] = {}
    waiting = own | {"kq"}
    while waiting:
        found[name := waiting.pop()] = []
        spec = None if name in {*sys.stdlib_module_names, "__main__"} else importlib.util.find_spec(name)
        for place in map(Path, (spec and (spec.submodule_search_locations or [spec.origin or ""])) or ()):
            releases = [] if name in {*own, "kq"} else sorted(place.parent.glob(f"{name}*.dist-info"))
            sources = [] if releases else [file.read_bytes() for file in _files(place)]
            found[name] += [release.name for release in releases] + [hashlib.sha256(x).hexdigest() for x in sources]
            if name in {*own, "kq"} or "site-packages" not in place.parts:
                waiting |= {x.decode() for source in sources for x in IMPORT.findall(b"\n" + source)} - found.keys()
    return digest([metric.name, metric.version, found])


def _files(place: Path) -> Iterable[Path]:
    files = [place] if place.is_file() else sorted(place.rglob("*.py"))
    return (file for file in files if file.parts[len(place.parts) - 1 :][:2] not in DECIDE_NOTHING)


def plain(value: Any) -> Any:
    """An option as JSON. What is too large to show is given as a hash of its content."""
    if isinstance(value, Model):
        return f"model {value.compiler.network.digest}"
    if isinstance(value, onnx.ModelProto):
        return f"model {hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()[:32]}"
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):  # noqa: PTH113
        content = Path(value).read_bytes() if Path(value).is_file() else b""
        return f"{Path(value).name} {hashlib.sha256(content).hexdigest()[:16]}"
    if isinstance(value, np.ndarray | np.generic):
        if value.size <= 64 and np.isfinite(value).all():
            return value.tolist()
        return f"array {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)
