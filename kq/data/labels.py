"""Labels from arrays, sheets and class folders: as one class a sample, and as targets of any number."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from kq.data.arrays import Mapped
from kq.data.headers import MISSING, number
from kq.data.sheets import Sheet, all_numbers, as_text
from kq.errors import Error, listing
from kq.signature import as_array

_MOST_CLASSES = 1_000_000  # above this a named label is a code, and no index
_SEPARATOR = re.compile(r"[;|,]")
Form = TypeVar("Form")


class Unfit(Error):
    """The labels cannot be read in one of the two forms. Only the measures that use that form need mind."""


@dataclass(frozen=True)
class Classes:
    values: np.ndarray
    names: tuple[str, ...] = ()  # by value, and empty for a value that has none
    alphabetical: bool = False  # only names were given, so the values are their rank
    folders: tuple[str, ...] = ()  # the names of the class folders, sorted as text

    @classmethod
    def parse(cls, cells: Sequence[str], place: Callable[[int], str]) -> Self:
        """From text. `place` says where a cell stands, for messages."""
        values = {cell: number(cell) for cell in dict.fromkeys(cells)}
        if gaps := [cell for cell in values if cell.lower() in MISSING]:
            raise Unfit(f"{place(cells.index(gaps[0]))} has no class ({gaps[0]!r}). Fill it in, or remove the sample.")
        numbered = cls.numbered(np.array([values[cell] or 0 for cell in cells]), place)
        return cls.ranked(cells) if None in values.values() else numbered

    @classmethod
    def numbered(cls, values: np.ndarray, place: Callable[[int], str]) -> Self:
        if len(odd := np.flatnonzero((np.rint(values) != values) | (np.abs(values, dtype=float) >= 2**53))):
            raise Unfit(f"{place(odd[0])} is {values[odd[0]]}, which is no class number or name.")
        return cls(values.astype(np.int64))

    @classmethod
    def ranked(cls, cells: Sequence[str]) -> Self:
        ranks = {name: rank for rank, name in enumerate(sorted(set(cells)))}
        return cls(np.array([ranks[cell] for cell in cells], np.int64), tuple(ranks), alphabetical=True)

    def named(self, names: Sequence[str] | None) -> Self:
        if names is None:
            return self
        names = tuple(map(str, names))
        if self.alphabetical:
            return type(self)(np.array(positions(self.names, names, "class_names"))[self.values], names)
        if self.values.min() < 0 or self.values.max() >= len(names):
            raise Error(f"The labels run from {self.range}, but there are {len(names)} class_names.")
        return replace(self, names=names)

    def named_in(self, cells: list[str], where: str) -> Self:
        """With a column of class names, unless it names each sample instead."""
        seen: dict[int, dict[str, str]] = defaultdict(dict)
        for value, cell in dict.fromkeys(zip(self.values.tolist(), cells, strict=True)):
            if cell:
                seen[value].setdefault(plain(cell), cell)
        distinct = len({name for names in seen.values() for name in names})
        if not seen or distinct > max(len(seen), 0.9 * len(cells)):
            return self
        for value, names in seen.items():
            if len(names) > 1:
                raise Error(f"{where} calls class {value} {listing(names.values())}. Give each class one name.")
        if self.values.min() < 0 or self.values.max() > _MOST_CLASSES:
            return self.parse(cells, lambda _: f"A row of {where}")
        numbers = range(int(self.values.max()) + 1)
        return replace(self, names=tuple(next(iter(seen.get(n, {}).values()), "") for n in numbers))

    @property
    def range(self) -> str:
        return f"{self.values.min()} to {self.values.max()}"


@dataclass(frozen=True)
class Targets:
    values: np.ndarray  # (samples, k)
    names: tuple[str, ...] = ()  # of the k columns
    listed: bool = False  # each sample came with a list, and the columns are what the lists held

    @classmethod
    def of_lists(cls, lists: Sequence[Any], names: Sequence[str] | None = None) -> Self:
        """From a list for each sample, or a text such as "cat;dog"."""
        split = (_SEPARATOR.split(row) if isinstance(row, str) else row if _is_list(row) else [row] for row in lists)
        rows = [[text for text in map(as_text, row) if text] for row in split]
        found = sorted({name for row in rows for name in row})
        if not found or any(name.lower() in MISSING for name in found):
            raise Unfit("The lists of labels have gaps. Fill them in, or remove those samples.")
        names = found if names is None or all_numbers(found) else list(map(str, names))
        columns = dict(zip(found, positions(found, names, "class_names"), strict=True))
        flags = np.zeros((len(rows), len(names)), bool)
        for flag, row in zip(flags, rows, strict=True):
            flag[[columns[name] for name in row]] = True
        return cls(flags, tuple(names), listed=True)


@dataclass(frozen=True)
class Labels:
    """All forms of the same labels, since the model's task decides between them. A text says why one is lacking."""

    classes: Classes | str
    targets: Targets | str
    cells: np.ndarray = field(default_factory=lambda: np.empty(0))  # as they were given, where each sample has one

    @classmethod
    def lacking(cls, reason: str) -> Self:
        return cls(reason, reason)

    @classmethod
    def of(
        cls, given: Any, names: Sequence[str] | None = None, place: Callable[[int], str] = "Label {}".format
    ) -> Self:
        """From numbers, rows of numbers, names or lists of names."""
        header = tuple(map(str, getattr(given, "columns", ())))
        given = given[:] if isinstance(given, Mapped) else given
        try:
            array = np.atleast_1d(as_array(given, "labels"))
            array = as_array(array.tolist(), "labels") if array.dtype == object else array
        except Error:  # lists of different lengths
            array = np.fromiter(given, object)
        if array.ndim > 2 or (array.dtype == object and any(isinstance(row, Mapping) for row in array.flat)):
            return cls.lacking("The labels have several parts. Give numbers or names, in one row a sample.")
        array = array[:, 0] if array.shape[1:] == (1,) else array
        several = f"The labels have the shape {array.shape}, with more than one class a sample."
        if array.ndim == 2 and array.dtype.kind in "biuf":
            one_hot = np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()
            if names is None and header and not header[0].isdigit():
                names = header
            classes = Classes(array.argmax(axis=1)).named(names) if one_hot else several
            return cls(classes, attempt(_finite, array, tuple(map(str, () if names is None else names)), place))
        if array.ndim == 2 or (array.dtype == object and any(map(_is_list, array))):
            return cls("The labels are lists, and not one class a sample.", attempt(Targets.of_lists, array, names))
        if array.dtype.kind in "biuf" and array.size and np.isfinite(array).all():
            classes = attempt(lambda: Classes.numbered(array, place).named(names))
            return cls(classes, _finite(array[:, None], header, place), array)
        cells = [as_text(cell) for cell in array.tolist()]
        classes = attempt(lambda: Classes.parse(cells, place).named(names))
        if all_numbers(cells):
            values = array if array.dtype.kind in "biuf" else np.array(list(map(number, cells)), float)
            return cls(classes, attempt(_finite, values[:, None], header, place), array)
        if names is None and any(map(_SEPARATOR.search, set(cells))):
            return cls(classes, attempt(Targets.of_lists, cells), array)
        return cls(classes, classes if isinstance(classes, str) else "The labels are names, and not numbers.", array)

    @classmethod
    def of_folders(cls, cells: Sequence[str]) -> Self:
        numbered = all(cell.isdecimal() and len(cell) < 16 for cell in cells)
        found = cls.of(cells) if numbered else cls(Classes.ranked(cells), "The labels are class folders.")
        assert isinstance(found.classes, Classes)
        return replace(found, classes=replace(found.classes, folders=tuple(sorted(set(cells)))), cells=np.empty(0))

    @classmethod
    def in_sheet(cls, sheet: Sheet, columns: list[int], name_column: int | None, rows: Sequence[int]) -> Self:
        """The labels of some rows. Classes are numbered and named over the whole sheet."""
        cells, asked = sheet.column(columns[0]), set(rows)
        kept = [n for n, cell in enumerate(cells) if n in asked or cell.lower() not in MISSING]
        sheet, cells = replace(sheet, cells=sheet.cells.iloc[kept]), [cells[n] for n in kept]
        numbers = attempt(lambda: Targets(sheet.numbers(columns), tuple(sheet.header[n] for n in columns)), catch=Error)
        if len(columns) > 1:
            found = cls.lacking(numbers) if isinstance(numbers, str) else cls.of(numbers.values, numbers.names)
            return found.take(np.searchsorted(kept, rows))

        def place(n: int) -> str:
            return f"The label in {sheet.place(n)},"

        raw = sheet.cells.iloc[:, columns[0]]
        found = cls.of(raw.tolist() if any(map(_is_list, raw)) else cells, place=place)
        classes = found.classes
        if isinstance(classes, Classes):
            words = [name for name in classes.names if number(name) is None]
            if 0 < len(words) <= len(classes.names) / 2:
                classes = f"{place(cells.index(words[0]))} is {words[0]!r}, among numbers. Use numbers or names."
            elif name_column is not None and not classes.alphabetical:
                classes = attempt(classes.named_in, sheet.column(name_column), sheet.name)
        return cls(classes, numbers if all_numbers(cells) else found.targets, found.cells).take(
            np.searchsorted(kept, rows)
        )

    def named(self, names: Sequence[str] | None) -> Self:
        return self if isinstance(self.classes, str) else replace(self, classes=self.classes.named(names))

    def count(self) -> int | None:
        counts = (len(form.values) for form in (self.classes, self.targets) if not isinstance(form, str))
        return next(counts, len(self.cells) or None)

    def texts(self) -> list[str]:
        return [as_text(cell) for cell in self.cells.tolist()]

    def take(self, rows: np.ndarray) -> Self:
        classes, targets = self.classes, self.targets
        return type(self)(
            classes if isinstance(classes, str) else replace(classes, values=classes.values[rows]),
            targets if isinstance(targets, str) else replace(targets, values=targets.values[rows]),
            self.cells[rows] if len(self.cells) else self.cells,
        )


def attempt(read: Callable[..., Form], *arguments: Any, catch: type[Error] = Unfit) -> Form | str:
    """What is read, or why the labels do not have that form."""
    try:
        return read(*arguments)
    except catch as reason:
        return str(reason)


def namesakes(classes: Sequence[str]) -> Callable[[str], list[int]]:
    """What finds a name among classes: as it is spelt, else loosely, else as a part of "tabby, tabby cat"."""
    exact, loose, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, name in enumerate(classes):
        exact[name].append(index)
        loose[plain(name)].append(index)
        for synonym in {plain(part) for part in name.split(",")}:
            synonyms[synonym].append(index)
    return lambda name: exact.get(name) or loose.get(plain(name)) or synonyms.get(plain(name), [])


def positions(names: Sequence[str], classes: Sequence[str], where: str, own: Sequence[int] = ()) -> list[int]:
    """Where each name stands among the classes. Its `own` number settles which of ImageNet's two cranes is meant."""
    found = list(map(namesakes(classes), names))
    for n, value in enumerate(own):
        found[n] = [value] if value in found[n] else found[n]
    for name, indices in zip(names, found, strict=True):
        if len(indices) != 1:
            raise Error(
                f"The data's class {name!r} is {'more than once' if indices else 'not'} among {where} "
                f"({listing(classes, most=4)}). Use those names, or give class_map= (--class-map)."
            )
    return [indices[0] for indices in found]


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _finite(values: np.ndarray, names: tuple[str, ...], place: Callable[[int], str]) -> Targets:
    if len(gaps := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise Unfit(f"{place(gaps[0])} has no value. Fill it in, or remove the sample.")
    return Targets(values, names if len(names) == values.shape[1] else ())


def _is_list(cell: Any) -> bool:
    return isinstance(cell, Collection) and not isinstance(cell, str | bytes) and getattr(cell, "ndim", 1) > 0
