"""A report is made to be sent, so it keeps no more of the inputs, or of the machine, than it needs."""

import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from kq.report.contents import TEXT_COLUMNS, Contents, Preview
from kq.report.tables import counted

PATH_START = re.compile(r"(?<![\w.:/\\-])(?:file://|[A-Za-z]:)?[/\\]")
QUOTED_END = re.compile(r"""\s('.*'|".*")$""")
SEPARATOR = re.compile(r"[/\\]+")


def withhold(report: Contents, *, keep_inputs: bool) -> None:
    """Take from a new report the folders of this machine, and the inputs that it does not need or may not keep."""
    report.previews = _drawn_on(report)
    if not keep_inputs:
        drop_inputs(report)
    report.notes = without_folders(report.notes)
    report.metrics = {name: replace(x, options=without_folders(x.options)) for name, x in report.metrics.items()}
    reasons = {reason: without_folders(reason) for reason in set(report.table["reason"])}
    report.table["reason"] = report.table["reason"].replace(reasons)
    report.remarks = without_folders(report.remarks)


def drop_inputs(report: Contents) -> None:
    """Each part is replaced and not changed, so a shallow copy spares its original."""
    report.previews, report.pictures, hidden = [], {}, _showing_inputs(report)
    report.arrays = {key: array for key, array in report.arrays.items() if key not in hidden}
    report.verdicts = [replace(x, evidence=x.evidence.replace(x.quote, ""), quote="") for x in report.verdicts]


def shorten_names(report: Contents) -> None:
    """Models and samples that are named by paths keep the last parts. As above, a shallow copy spares its original."""
    short = _told_apart(report.ids)
    report.ids = [short.get(name, name) for name in report.ids]
    if not (models := _told_apart(list(report.models))):
        return
    paths = re.compile("|".join(map(re.escape, sorted(models, key=len, reverse=True))))

    def renamed(text: str) -> str:
        return paths.sub(lambda path: models[path[0]], text)

    report.table = report.table.assign(**{column: report.table[column].map(renamed) for column in TEXT_COLUMNS})
    for part in ("models", "metrics", "arrays", "pictures", "provenance", "verdicts", "notes", "remarks"):
        setattr(report, part, _rewritten(getattr(report, part), renamed))


def _told_apart(names: list[str]) -> dict[str, str]:
    """For the names that are paths on this machine, as few of their last parts as keep all the names distinct."""
    trails = {name: SEPARATOR.split(name) for name in names if PATH_START.match(name) and _cut(name) != name}
    folders = zip(*(trail[:-1] for trail in trails.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, folders)))
    for length in range(1, max(map(len, trails.values()), default=0)):
        short = {name: "/".join(trail[shared:][-length:]) for name, trail in trails.items()}
        if len({short.get(name, name) for name in names}) == len(set(names)):
            return short
    return {}


def _showing_inputs(report: Contents) -> list[tuple[str, str, str, str]]:
    names = {(metric, name) for metric, x in report.metrics.items() for name in x.arrays if x.arrays[name].shows_inputs}
    return [key for key, array in report.arrays.items() if (key[1], key[3]) in names or quotes_text(array)]


def quotes_text(array: np.ndarray) -> bool:
    """Whether it holds captions such as "the model's text 'Good morning'", which may spell out an input."""
    return array.dtype.kind == "U" and any(map(QUOTED_END.search, array.ravel().tolist()))


def _drawn_on(report: Contents) -> list[Preview]:
    """The previews that a map is drawn on, each without the words that no map shades."""
    maps = [report.arrays[key] for key in report.map_keys()]
    kept = []
    for preview in report.previews:
        own = [x[preview.index] for x in maps if preview.index < len(x) and np.isfinite(x[preview.index]).any()]
        shades_words = any(x.ndim == 1 and preview.has_a_word_for_each(x) for x in own)
        if own:
            kept.append(preview if shades_words else replace(preview, words=None))
    return kept


def inputs_held(report: Contents) -> str:
    """A sentence on what the report shows of the inputs, or "" if it shows nothing."""
    shown = sum(preview.picture is not None or bool(preview.words) for preview in report.previews)
    parts = [f"{shown} of the inputs, under their maps"] * bool(shown)
    parts += [f"{counted(len(report.pictures), 'picture')} that metrics drew, perhaps from the inputs"] * bool(
        report.pictures
    )
    parts += [f"{counted(len(arrays), 'array')} with parts of inputs"] if (arrays := _showing_inputs(report)) else []
    return f"This report holds {', and '.join(parts)}." if parts else ""


def without_folders(value: Any) -> Any:
    """Text, or anything that holds text, in which each path on this machine is cut to its last part."""
    return _rewritten(value, _cut)


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_rewritten(vars(value), rewrite))
    if isinstance(value, Mapping):
        return {_rewritten(key, rewrite): _rewritten(item, rewrite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_rewritten(item, rewrite) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return rewrite(value) if isinstance(value, str) else value


def _cut(value: str) -> str:
    for start in reversed([*PATH_START.finditer(value)]):
        # The disk tells a path from a layer such as /encoder/Add, and where a name with spaces ends.
        first = start.start() + len("file://") * start[0].startswith("file")
        ends = (cut.end() for cut in SEPARATOR.finditer(value, start.end() + 1))
        if last := max((end for end in ends if os.path.isdir(value[first:end])), default=0):  # noqa: PTH112
            value = value[: start.start()] + re.sub(r"^[^\s'\"]*[/\\]", "", value[last:])
    return value
