"""Labels: from arrays, sheets and class folders, and onto the classes of a model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from kq.data import sheets
from kq.data.arrays import Mapped, as_array
from kq.data.files import match
from kq.data.sheets import Sheet
from kq.errors import Error, listing
from kq.signature import Signature

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
_MOST_CLASSES = 1_000_000  # above this a named label is a code, and no index


class NotClasses(Error):
    """Labels such as a regression's, or with gaps. Only the measures that use labels need mind."""


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    names: tuple[str, ...] = ()  # by value, and empty for a value that has none
    alphabetical: bool = False  # only names were given, so the values are their rank

    @classmethod
    def of(cls, labels: Any, names: Sequence[str] | None = None) -> Self:
        """From class numbers, one-hot rows or class names."""
        try:
            array = np.atleast_1d(as_array(labels[:] if isinstance(labels, Mapped) else labels, "labels"))
        except Error as error:
            raise NotClasses(error) from None
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
            array = array.argmax(axis=1)
        if array.ndim != 1:
            raise NotClasses(f"The labels have the shape {array.shape}. Give one class number or name a sample.")
        cells = [_text(cell) for cell in array.tolist()]
        parsed = cls.parse(cells, [f"Label {n}" for n in range(len(cells))])
        if names is None:
            return parsed
        named = cls(parsed.values, tuple(map(str, names)))
        if parsed.alphabetical:
            return replace(named, values=parsed._by_name(named.names, "class_names"))
        if ((named.values < 0) | (named.values >= len(names))).any():
            raise Error(f"The labels run from {named._range()}, but there are {len(names)} class_names.")
        return named

    @classmethod
    def parse(cls, cells: Sequence[str], places: Sequence[str]) -> Self:
        """From text. `places` says where each cell stands, for messages."""
        values = [{"true": 1.0, "false": 0.0}.get(cell.lower(), sheets.number(cell)) for cell in cells]
        for cell, value, place in zip(cells, values, places, strict=True):
            if cell.lower() in _MISSING:
                raise NotClasses(f"{place} has no class ({cell!r}). Fill it in, or remove the sample.")
            if value is not None and not (value.is_integer() and abs(value) < 2**53):
                raise NotClasses(f"{place} is {cell}, which is no class. Labels are whole numbers or class names.")
        if None not in values:
            return cls(np.array(values, np.int64))
        spellings = {_plain(cell): cell for cell in sorted(cells, reverse=True)}
        names = sorted(spellings.values())
        ranks = {_plain(name): rank for rank, name in enumerate(names)}
        return cls(np.array([ranks[_plain(cell)] for cell in cells], np.int64), tuple(names), alphabetical=True)

    @classmethod
    def in_sheet(cls, sheet: Sheet, column: int, name_column: int | None, rows: Sequence[int]) -> Self:
        """The labels of some rows. Classes are numbered and named over the whole sheet."""
        asked = set(rows)
        kept = [n for n, cell in enumerate(sheet.column(column)) if n in asked or cell.lower() not in _MISSING]
        places = [f"The label in {sheet.path}, line {sheet.lines[n]}," for n in kept]
        labels = cls.parse([sheet.rows[n][column] for n in kept], places)
        words = [name for name in labels.names if sheets.number(name) is None]
        if 0 < len(words) <= len(labels.names) / 2:
            place = places[int(np.argmax(labels.values == labels.names.index(words[0])))]
            raise NotClasses(f"{place} is {words[0]!r}, among numbers. Use only class numbers, or only names.")
        if name_column is not None and not labels.alphabetical:
            labels = labels._named([sheet.rows[n][name_column] for n in kept], sheet.path)
        return labels.take(np.searchsorted(kept, rows))

    @classmethod
    def read(cls, path: Path, wanted: Sequence[str], count: int) -> Self:
        """The labels of the first `count` wanted names, from a sheet of their own."""
        sheet = Sheet.read(path)
        ids = sheet.id_column()
        column, others = sheet.find(*sheets.LABEL, *sheets.NAME[:-1], "y"), sheet.others(ids)
        if column is None:
            column = others[0] if len(others) == 1 else sheet.find("name")
        column = sheet.require(None if column == ids else column, "labels", ("label", "class"))
        names = sheet.find(*sheets.NAME, "class", "category")
        found = match(wanted, sheet.column(ids), path, "label", count)[:count]
        for name, rows in zip(wanted, found, strict=False):
            if len({sheet.rows[n][column] for n in rows}) > 1:
                lines = " and ".join(str(sheet.lines[n]) for n in rows)
                raise Error(f"{path} gives {name!r} different labels, on lines {lines}. Keep one of them.")
        return cls.in_sheet(sheet, column, None if names in (ids, column) else names, [rows[0] for rows in found])

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, values=self.values[rows])

    def for_model(self, signature: Signature) -> np.ndarray:
        classes, width = model_classes(signature), signature.n_classes
        if self.names and classes:
            return self._by_name(classes, "the model's classes")
        if width and self.names and all(self.names) and len(self.names) != width:
            raise Error(
                f"The data has {len(self.names)} classes ({listing(self.names, most=4)}), but the model has {width} "
                "and no names to match them by. Give the labels as the model's own class numbers, without names."
            )
        if self.values.min() < 0 or (width and self.values.max() >= width):
            allowed = f"run from 0 to {width - 1}" if width else "start at 0"
            raise Error(f"The labels run from {self._range()}, but the model's classes {allowed}. Use its numbering.")
        return self.values

    def _range(self) -> str:
        return f"{self.values.min()} to {self.values.max()}"

    def _named(self, cells: list[str], path: Path) -> Self:
        """With a column of class names, unless it names each sample instead."""
        seen: dict[int, dict[str, str]] = defaultdict(dict)
        for value, cell in zip(self.values.tolist(), cells, strict=True):
            if cell:
                seen[value].setdefault(_plain(cell), cell)
        distinct = len({name for names in seen.values() for name in names})
        if not seen or distinct > max(len(seen), 0.9 * len(cells)):
            return self
        for value, names in seen.items():
            if len(names) > 1:
                raise Error(f"{path} calls class {value} {listing(names.values())}. Give each class one name.")
        if self.values.min() < 0 or self.values.max() > _MOST_CLASSES:
            return self.parse(cells, [f"A row of {path}"] * len(cells))
        numbers = range(int(self.values.max()) + 1)
        return replace(self, names=tuple(next(iter(seen.get(n, {}).values()), "") for n in numbers))

    def _by_name(self, classes: Sequence[str], where: str) -> np.ndarray:
        whole, synonyms = defaultdict(list), defaultdict(list)
        for index, name in enumerate(classes):
            whole[_plain(name)].append(index)
            for synonym in name.split(","):  # ImageNet's "tabby, tabby cat"
                synonyms[_plain(synonym)].append(index)
        used, inverse = np.unique(self.values, return_inverse=True)
        indices = []
        for value in used.tolist():
            name = self.names[value] or str(value)
            found = whole[_plain(name)] or synonyms[_plain(name)]
            if not self.alphabetical and value in whole[_plain(name)] + synonyms[_plain(name)]:
                found = [value]  # the number settles which of ImageNet's two cranes is meant
            if len(found) != 1:
                problem = "more than once among" if found else "not among"
                raise Error(
                    f"The data's class {name!r} is {problem} {where} ({listing(classes, most=4)}). "
                    "Label the samples with those names, or use a model that was trained on the data's classes."
                )
            indices.append(found[0])
        return np.array(indices, np.int64)[inverse]


def attempt(read: Callable[..., Labels], *arguments: Any) -> Labels | str:
    """The labels, or why they are no classes."""
    try:
        return read(*arguments)
    except NotClasses as reason:
        return str(reason)


def model_classes(signature: Signature) -> tuple[str, ...]:
    """The model's class names, unless they are placeholders such as LABEL_0."""
    classes = signature.card.classes
    return () if all(name.lower() in (str(n), f"label_{n}") for n, name in enumerate(classes)) else classes


def _text(cell: Any) -> str:
    if isinstance(cell, Collection) and not isinstance(cell, str | bytes):
        raise NotClasses("The labels have several parts. Give one class number or name a sample.")
    return "" if cell is None else (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
