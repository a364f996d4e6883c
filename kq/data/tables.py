"""Which columns of a sheet are a model's input, and which its labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kq.data import files, headers
from kq.data.arrays import describe
from kq.data.categories import Feature, encode
from kq.data.headers import key
from kq.data.labels import Labels
from kq.data.sheets import Sheet, all_numbers
from kq.errors import Error, listing
from kq.signature import Signature

_ABOUT_A_SENTENCE = ("source", "split", "fold", "lang", "language", "url", "date", "notes", "remarks")
_CHOOSE = "Name them with columns= and label= (--columns, --label)."


class SheetData:
    """A sheet that is itself the data: sentences for a model that takes token ids, and otherwise rows of numbers."""

    def __init__(
        self, source: Path | pd.DataFrame, columns: Sequence[str], label: Sequence[str], labelled: bool
    ) -> None:
        """`labelled` says that the labels come from elsewhere."""
        self.sheet = sheet = Sheet.read(source, [*columns, *label])
        self.is_frame, self.labelled = isinstance(source, pd.DataFrame), labelled
        self.features, self.label = [Feature.named(sheet, name) for name in columns], list(map(sheet.named, label))
        inputs = [feature.column for feature in self.features]
        if both := set(inputs) & set(self.label):
            raise Error(f"The column {sheet.header[both.pop()]!r} cannot be both an input and the label.")
        found = (sheet.find(name) for name in headers.ID + headers.ROW_NUMBER)
        keys = [n for n in found if n is not None and n not in inputs + self.label]
        # A column called `index` or `image` may hold measurements.
        self.keys = [n for n in keys if sheet.is_key(n) or key(sheet.header[n]) in ("id", "sampleid")]

    def __len__(self) -> int:
        return len(self.sheet)

    def ids(self) -> list[str] | None:
        return next((self.sheet.column(n) for n in self.keys if self.sheet.is_key(n)), None)

    def names_for(self, other: Sheet) -> list[str]:
        """What the rows are called in a sheet that is joined to this one: by id, by a shared column, or by number."""
        sheet, theirs = self.sheet, set(map(key, other.header)) - set(headers.LABEL)
        shared = [n for n, name in enumerate(sheet.header) if key(name) in theirs]
        columns = [n for n in self.keys if n in shared] + self.keys + shared
        found = next((sheet.column(n) for n in columns if sheet.is_key(n)), None)
        if columns and not found:
            raise Error(f"In {sheet.name}, {sheet.header[columns[0]]!r} has gaps or repeats. Give each row its own.")
        return found or [str(n) for n in range(len(self))]

    def bind(
        self, signature: Signature, notes: list[str]
    ) -> tuple[np.ndarray | list, Labels | None, tuple[Feature, ...]]:
        """The model's inputs, the labels, and a table's input columns."""
        sheet, spec = self.sheet, signature.inputs[0]
        notes += sheet.notes
        features = self.features or [Feature.named(sheet, name) for name in signature.card.columns]
        columns = [feature.column for feature in features]
        if self.is_frame and not (columns or self.label) and self._is_array(signature):
            if spec.axes[1:] != ("channel",):
                return sheet.cells.to_numpy(float), None, ()
            columns = list(range(len(sheet.header)))
        names = sheet.find(*headers.NAME)
        names = None if names is None or names in columns or all_numbers(sheet.column(names)) else names
        rest = sheet.others(*self.keys, *columns)
        label, doubt = (self.label, "") if self.label else find_label(sheet, rest, signature.n_classes)
        if signature.card.writes and not self.label and len(texts := _references(sheet, rest)) == 1:
            label, doubt = texts, ""
        labels = Labels.lacking(doubt) if doubt else None
        if label and not (doubt or self.labelled):
            labels = Labels.in_sheet(sheet, label, None if names in label else names, range(len(sheet)))
        rest = [n for n in rest if n not in (*label, names)]

        if spec.is_token_ids:
            columns = columns or self._sentences(rest, notes)
            if len(columns) == 2 and signature.card.writes and not self.features:
                raise Error(
                    f"{sheet.name} does not show which column is the source, and which the reference. {_CHOOSE}"
                )
            if len(columns) > 2:
                raise Error(f"The model takes a sentence or a pair, not {len(columns)} columns. {_CHOOSE}")
            cells = list(map(sheet.column, columns))
            return cells[0] if len(cells) == 1 else list(zip(*cells, strict=True)), labels, ()
        if doubt and not columns:
            raise Error(doubt)
        features = features or [Feature(n, sheet.header[n]) for n in columns or rest]
        header = [feature.name for feature in features]
        if len(spec.shape) != 2 or spec.shape[1] not in (None, len(header)) or not header:
            one_hot = " A category that it takes one-hot is named as in 'colour=red'."
            raise Error(
                f"{sheet.name} gives {len(header)} columns ({listing(header)}), but the model's input {spec.name!r} "
                f"takes {describe(spec)}. {_CHOOSE}{one_hot * ((spec.shape[-1] or 0) > len(header))}"
            )
        if not columns:
            notes.append(f"The model gets the columns in the file's order: {listing(header)}.")
        values, known = encode(sheet, features, signature.takes_nan, notes)
        return values, labels, known

    def _is_array(self, signature: Signature) -> bool:
        """Whether a data frame is just what the model takes."""
        width = len(self.sheet.header)
        shape = signature.inputs[0].shape[1:]
        fits = (len(shape) != 1 or shape[0] in (width, None)) and self.sheet.find("label", "labels") is None
        return fits and all(kind.kind in "biuf" for kind in self.sheet.cells.dtypes)

    def _sentences(self, rest: list[int], notes: list[str]) -> list[int]:
        sheet, pair = self.sheet, headers.FIRST + headers.SECOND
        keys = {n: key(sheet.header[n]) for n in rest}
        declared = [n for n in rest if keys[n] in headers.TEXT + pair]
        worded = [n for n in rest if n not in declared and any(map(str.isalpha, "".join(sheet.column(n))))]
        others = [n for n in worded if not all_numbers(sheet.column(n))]
        if declared or others[1:]:
            others = [n for n in others if keys[n] not in _ABOUT_A_SENTENCE and not _is_tag(sheet.column(n))]
        chosen = sorted(declared + others, key=lambda n: (keys[n] not in headers.FIRST, keys[n] in headers.SECOND, n))
        is_pair = len(chosen) == 2 and (not declared or any(keys[n] in pair for n in chosen))
        if len(chosen) != 1 and not is_pair:
            raise Error(
                f"{sheet.name} does not show which of {listing(sheet.header)} hold the sentence, or the pair. {_CHOOSE}"
            )
        if len(chosen) < len(rest) or chosen != declared:
            notes.append(f"The sentences were taken from {listing(sheet.header[n] for n in chosen)}.")
        return chosen


def find_label(sheet: Sheet, among: list[int], n_classes: int | None) -> tuple[list[int], str]:
    """The column whose header makes it the label, if any, and what leaves that in doubt, if anything.

    A feature too can be called `class` or `target`, so such a header counts only if no other column could be the label.
    """
    keys = {n: key(sheet.header[n]) for n in among}
    if (declared := sheet.find("label", "labels")) is not None and declared in among:
        return [declared], ""
    # Beside a column x, y is a coordinate.
    usual = headers.LABEL + (("y",) if sheet.find("x") is None else ())
    found = [n for name in usual + headers.NAME[:-1] for n in among if keys[n] == name]
    if not found:
        return [], ""
    best, own = found[0], sheet.column(found[0])
    if keys[best] in ("target", "y") and best == among[-1]:
        return [best], ""

    def could_be(values: np.ndarray) -> bool:
        return not n_classes or (len(values) > 1 and not (values % 1).any() and np.ptp(values) < n_classes)

    def is_rival(n: int) -> bool:
        cells = sheet.column(n)
        if n in found:  # unless it spells out the same classes
            return not len(set(zip(own, cells, strict=True))) == len(set(own)) == len(set(cells))
        return all_numbers(cells, could_be) or (not all_numbers(cells) and len(cells) > len(set(cells)) == n_classes)

    rivals = [sheet.header[n] for n in among if n != best and is_rival(n)]
    doubt = f"In {sheet.name}, {listing([sheet.header[best], *rivals], most=4)} could each be the label."
    return [best], f"{doubt} Name it with label= (--label)." if rivals else ""


def read_labels(
    source: Path | pd.DataFrame, label: Sequence[str], wanted: Sequence[str], table: SheetData | None
) -> Labels:
    """The labels of the wanted names, from a sheet of their own. `table` is the data, if that is a sheet too."""
    sheet = Sheet.read(source, label, is_data=lambda row: files.names_any(row, wanted))
    columns = list(map(sheet.named, label))
    usual = [n for n in [sheet.find(*headers.LABEL)] if n is not None]
    wanted = table.names_for(sheet) if table else wanted
    lone = sheet.others(ids) if (ids := sheet.find(*headers.ID)) is not None else []
    ids = files.key_column(sheet, wanted, *(columns or (lone if len(lone) == 1 else usual)))
    others, doubt = sheet.others(ids), ""
    if not columns:
        others = [n for n in others if key(sheet.header[n]) not in headers.ID]
        # Nothing here is an input, so only a column with a label's header is a rival.
        headed = [n for n in others if key(sheet.header[n]) in (*headers.LABEL, *headers.NAME[:-1], "y")]
        if not headed and len(texts := _references(sheet, others, *headers.TEXT[:2])) == 1:
            others = texts
        columns, doubt = (others, "") if len(others) == 1 else find_label(sheet, headed, None)
        columns = columns or others * _is_one_hot(sheet, others)
    if doubt or not columns:
        raise Error(doubt or f"Name the label among the columns of {sheet.name} ({listing(sheet.header)}) with label=.")
    found, cells = files.match(wanted, sheet.column(ids), sheet.name, "label"), list(map(sheet.column, columns))
    for name, rows in zip(wanted, found, strict=True):
        if len({tuple(column[n] for column in cells) for n in rows}) > 1:
            lines = " and ".join(str(sheet.cells.index[n]) for n in rows)
            raise Error(f"{sheet.name} gives {name!r} different labels, on lines {lines}. Keep one of them.")
    names = None if label else sheet.find(*headers.NAME, "class", "category")
    names = None if names is None or names in (ids, *columns) or all_numbers(sheet.column(names)) else names
    return Labels.in_sheet(sheet, columns, names, [rows[0] for rows in found])


def _is_one_hot(sheet: Sheet, columns: list[int]) -> bool:
    cells = list(map(sheet.column, columns))
    if not cells or not all(all_numbers(own) for own in cells):
        return False
    values = np.array([list(map(headers.number, own)) for own in cells], float)
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=0) == 1).all())


def _references(sheet: Sheet, among: list[int], *also: str) -> list[int]:
    """The columns whose headers say that they hold what a model should write."""
    return [n for n in among if key(sheet.header[n]) in (*headers.REFERENCE, "target", "label", "labels", *also)]


def _is_tag(cells: list[str]) -> bool:
    """Whether a column holds a few single words, each many times."""
    distinct = set(cells)
    return 5 * len(distinct) <= len(cells) and not any(" " in cell for cell in distinct)
