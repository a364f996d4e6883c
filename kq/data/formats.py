"""The cells of a sheet's file, through pandas. Each row's index is its line in the file."""

import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kq.data import headers
from kq.errors import Error, listing

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".ndjson")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path.name} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in a spreadsheet).") from None
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise Error(f"{path.name} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    return text


def read_cells(path: Path, known: Collection[str]) -> tuple[pd.DataFrame, bool]:
    """The cells, and whether the format names their columns. If it does not, they are all text."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return pd.read_parquet(path), True
        if suffix in (".jsonl", ".ndjson"):  # read_json would take numbers under some names for dates
            return pd.json_normalize(list(_records(path))), True
        return _workbook(path, known) if suffix == ".xlsx" else _delimited(read_text(path), path.name, known), False
    except ImportError:
        raise Error(f"{path.name} needs the pyarrow library. Install it with: pip install '.[parquet]'") from None
    except Error:
        raise
    except Exception as error:  # each format's library raises errors of its own
        raise Error(f"Cannot read {path.name} as a {suffix} file ({error}). Save it again.") from None


def head(cells: pd.DataFrame) -> list[list[str]]:
    """The first rows, without the empty cells at their ends."""
    rows = cells.head(headers.HEAD).to_numpy().tolist()
    return [row[: max(n for n, cell in enumerate(row, 1) if cell)] for row in rows]


def _filled(cells: pd.DataFrame) -> pd.DataFrame:
    text = np.frompyfunc(lambda cell: "" if cell != cell else str(cell).strip(), 1, 1)(cells.to_numpy())
    return pd.DataFrame(text, cells.index, dtype=object)[(text != "").any(axis=1)]


def _records(path: Path) -> Iterator[Any]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            yield from [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise Error(f"{path.name}, line {number}: {error.msg}. Each line must hold one JSON object.") from None


def _workbook(path: Path, known: Collection[str]) -> pd.DataFrame:
    pages = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    pages = {name: cells for name, page in pages.items() if len(cells := _filled(page.set_axis(page.index + 1)))}
    headed = {name: cells for name, cells in pages.items() if any(headers.count_known(r, known) for r in head(cells))}
    if len(pages := headed or pages) > 1:
        raise Error(f"{path.name} has the sheets {listing(pages)}. Save the one with the data in a file of its own.")
    return next(iter(pages.values()), pd.DataFrame())


def _delimited(text: str, name: str, known: Collection[str]) -> pd.DataFrame:
    top = "\n".join(text[:1_000_000].split("\n")[: 4 * headers.HEAD])
    mark = max(",;\t|", key=lambda mark: _fit(top, mark, known))
    quoted = list(_quoted(mark).finditer(text)) if '"' in text else []
    fault = next((found for found in quoted if not found[1]), None)
    # Two quotes that were meant as text can also swallow whole rows between them.
    if wide := next((found for found in quoted if "\n" in found[0] and mark in found[0]), None):
        rows = [line.split(mark) for line in text.split("\n") if line.strip()]
        is_even = len(set(map(len, rows))) == 1
        if is_even and (
            mark == "\t" or any(all(headers.number(row[n]) is not None for row in rows[1:]) for n in (0, -1))
        ):
            fault = fault or wide
    if fault and mark != "\t":  # between tabs, many programs quote nothing
        line = text.count("\n", 0, fault.start()) + 1
        raise Error(
            f"{name}, line {line}: a double quote is out of place. Quote the whole cell, and double the quotes in it."
        )
    return _split(text, mark, quotes=not fault)


def _quoted(mark: str) -> re.Pattern:
    """A quote at the start of a cell, and as a group the rest of the cell, if it is closed properly."""
    return re.compile(rf'(?<![^{mark}\n]) *"((?:[^"]++|"")*+" *(?![^{mark}\n]))?')


def _split(text: str, mark: str, quotes: bool) -> pd.DataFrame:
    width = 1 + max(
        line.count(mark) for line in (_quoted(mark).sub("", text) if quotes and '"' in text else text).split("\n")
    )
    options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True, "quoting": 0 if quotes else 3}
    cells = pd.read_csv(io.StringIO(text), sep=mark, names=range(width), dtype=object, **options)
    heights = pd.Series(["".join(row).count("\n") + 1 for row in cells.to_numpy()], dtype=int)
    return _filled(cells.set_axis(heights.cumsum() - heights + 1))


def _fit(top: str, mark: str, known: Collection[str]) -> tuple[int, float, bool]:
    """How well a delimiter splits the top of a file: known headers, then rows of one width, then rarity in text."""
    cells = _split(_quoted(mark).sub(lambda found: found[0] if found[1] else "", top), mark, quotes=True)
    if not (rows := head(cells)):
        return 0, 0, False
    start, _ = headers.locate(rows, cells.index, known)
    width, named = max(map(len, rows[start:])), headers.count_known(rows[start], known)
    even = sum(len(row) == width for row in rows[start:]) / len(rows)
    return named, even if width > 1 or named else 0, mark != ","
