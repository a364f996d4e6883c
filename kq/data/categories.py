"""Categorical columns that a model takes one-hot, under names such as colour=red or colour_red."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kq.data.headers import MISSING, key, number
from kq.data.labels import plain
from kq.data.sheets import Sheet
from kq.errors import Error, listing


@dataclass(frozen=True)
class Feature:
    """One of a table model's input columns."""

    column: int  # in the sheet
    name: str
    category: str | None = None  # it is 1 where the sheet's column holds this

    @classmethod
    def named(cls, sheet: Sheet, name: str) -> Self:
        own = {key(header) for header in sheet.header}
        if key(name) not in own:
            bare = name.rpartition("__")[2]  # scikit-learn puts a transformer's name in front
            for stem, category in [(bare, None), *_splits(bare)]:
                if key(stem) in own:
                    return cls(column := sheet.named(stem), sheet.header[column], category)
        return cls(column := sheet.named(name), sheet.header[column])


def encode(
    sheet: Sheet, features: Sequence[Feature], gaps: bool, notes: list[str]
) -> tuple[np.ndarray, tuple[Feature, ...]]:
    """The model's input, and its columns, with those that the sheet already holds one-hot known as such."""
    numeric = [n for n, feature in enumerate(features) if feature.category is None]
    values = np.zeros((len(sheet), len(features)))
    values[:, numeric] = sheet.numbers([features[n].column for n in numeric], gaps)
    for column in {feature.column for feature in features if feature.category is not None}:
        places = [n for n, feature in enumerate(features) if feature.column == column]
        values[:, places] = _one_hot(sheet, column, [str(features[n].category) for n in places], notes)

    stems: dict[str, dict[int, str]] = defaultdict(dict)
    known = list(features)
    for n in (n for n in numeric if np.isin(values[:, n], (0, 1)).all()):
        for stem, category in _splits(features[n].name):
            stems[stem][n] = category
    for stem, members in stems.items():
        if len(members) > 1 and (values[:, list(members)].sum(axis=1) == 1).all():
            for n, category in members.items():
                known[n] = Feature(features[min(members)].column, stem, category)
    return values, tuple(known)


def units_of(features: Sequence[Feature]) -> np.ndarray | None:
    """The unit of each input column, if some share one."""
    units = {column: n for n, column in enumerate(dict.fromkeys(feature.column for feature in features))}
    return np.array([units[feature.column] for feature in features]) if len(units) < len(features) else None


def captions(features: Sequence[Feature], values: np.ndarray) -> list[str]:
    """A sample as "column=value", one for each unit."""
    found: dict[int, str] = {}
    for feature, value in zip(features, values, strict=True):
        if feature.category is None:
            found[feature.column] = f"{feature.name}={value:.4g}"
        elif value or feature.column not in found:
            found[feature.column] = f"{feature.name}={feature.category if value else 'other'}"
    return list(found.values())


def _splits(name: str) -> list[tuple[str, str]]:
    """Each way to read a name as a column and a category, the longest column first."""
    return [(name[: mark.start()], name[mark.end() :]) for mark in re.finditer("[=_]", name)][::-1]


def _one_hot(sheet: Sheet, column: int, categories: list[str], notes: list[str]) -> np.ndarray:
    """An encoder may drop the first category in sorted order, which is then all zeros. Any other must be known."""

    def value(cell: str) -> tuple[bool, float | str]:
        found = number(cell)
        return (True, "nan" if cell.lower() in MISSING else plain(cell)) if found is None else (False, found)

    cells, known = sheet.column(column), list(map(value, categories))
    rows = {
        cell: [cell == one for one in categories] if cell in categories else [value(cell) == one for one in known]
        for cell in dict.fromkeys(cells)
    }
    strange = [cell for cell, row in rows.items() if not any(row)]
    if len(strange) == 1 and strange[0].lower() not in MISSING and value(strange[0]) < min(known):
        notes.append(  # it names no cell, as notes go into reports
            f"{sheet.place(cells.index(strange.pop()))}, column {sheet.header[column]!r}: the model does not know "
            "this category. It sorts first, so it was taken for the one that an encoder drops, which is all zeros."
        )
    if strange:
        cell = max(strange, key=lambda cell: (cell.lower() in MISSING, value(cell)))
        raise Error(
            f"{sheet.place(cells.index(cell))}, column {sheet.header[column]!r}: {cell!r} is not among the model's "
            f"categories, {listing(categories)}. Correct it, or remove the row."
        )
    return np.array([rows[cell] for cell in cells], float)
