"""A sheet: rows under a header, as people and programs save them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from kq.data import formats, headers
from kq.data.headers import key, number
from kq.errors import Error, listing, unknown

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, eq=False)
class Sheet:
    """Columns are addressed by position. The index of `cells` is each row's line in the file."""

    name: str  # without its folder, as messages can end up in a report
    header: list[str]
    cells: pd.DataFrame
    notes: tuple[str, ...] = ()

    @classmethod
    def read(
        cls, source: Path | pd.DataFrame, named: Iterable[str] = (), is_data: Callable[[list[str]], bool] | None = None
    ) -> Self:
        """`named` are headers that the user gave. `is_data` tells a first row from a header, where the sheet cannot."""
        if isinstance(source, pd.DataFrame):
            return cls._of_frame("The data frame", source)
        name, known = source.name, headers.KNOWN.union(map(key, named)) - {""}
        cells, has_names = formats.read_cells(source, known)
        if cells.empty:
            raise Error(f"{name} is empty.")
        if has_names:
            return cls._of_frame(name, cells.reset_index() if cells.index.name else cells)
        rows = formats.head(cells)
        start, is_header = headers.locate(rows, cells.index, known)
        if is_header is None and is_data:
            is_header = not is_data(rows[start])
            if start and not is_header:
                raise Error(f"{name}, line {cells.index[0]}, could be a title or an entry. Remove it, or complete it.")
        if is_header is None or (start and not is_header):
            raise Error(
                f"{name}, line {cells.index[start if is_header is None else 0]}, could be a header or a sample. If it "
                "is a header, name the inputs with columns= (--columns). If not, add one, such as 'text'."
            )
        top, body = cells.iloc[start], cells.iloc[start + is_header :]
        if is_header and len(rows[start]) > 1:  # files that were joined repeat their header
            body = body[(body != top).any(axis=1)]
        if body.empty:
            raise Error(f"{name} has a header but no rows.")
        if is_header and len(wide := body[(body.iloc[:, len(rows[start]) :] != "").any(axis=1)]):
            raise Error(
                f"{name}, line {wide.index[0]}: {len(formats.head(wide)[0])} cells under {len(rows[start])} headers. "
                "Name every column, and put text that holds the separator in double quotes."
            )
        used = np.flatnonzero((cells.iloc[start:] != "").any())
        header = [top.iloc[n] if is_header else f"column {n + 1}" for n in used]
        return cls(name, header, body.iloc[:, used])._without_total()

    @classmethod
    def _of_frame(cls, name: str, frame: pd.DataFrame) -> Self:
        return cls(name, [str(column).strip() for column in frame.columns], frame.set_axis(range(1, len(frame) + 1)))

    def __len__(self) -> int:
        return len(self.cells)

    def place(self, row: int) -> str:
        return f"{self.name}, line {self.cells.index[row]}"

    def find(self, *keys: str) -> int | None:
        """The column under the first of these headers that the sheet has."""
        own = [key(name) for name in self.header]
        found = next((name for name in keys if name in own), None)
        if found and own.count(found) > 1:
            raise Error(f"{self.name} has more than one column {found!r}. Remove or rename all but one.")
        return None if found is None else own.index(found)

    def named(self, name: str) -> int:
        """The column that the user or the model asks for."""
        found = self.header.index(name) if self.header.count(name) == 1 else self.find(key(name) or name)
        if found is None:
            raise unknown(f"column of {self.name}:", name, self.header, "Choose with columns= and label=.")
        return found

    def others(self, *taken: int | None) -> list[int]:
        """The columns that are neither among `taken` nor mere row numbers."""
        rest = (n for n in range(len(self.header)) if n not in taken)
        return [n for n in rest if not (key(self.header[n]) in headers.ROW_NUMBER and self.is_key(n))]

    def require(self, column: int | None, what: str, names: Sequence[str]) -> int:
        if column is None:
            raise Error(
                f"{self.name} has no column of {what}; its columns are {listing(self.header)}. "
                f"Give it the header {listing(names, 'or')}."
            )
        return column

    def column(self, n: int) -> list[str]:
        column = self.cells.iloc[:, n]
        return ["" if gap else as_text(cell) for cell, gap in zip(column.tolist(), column.isna(), strict=True)]

    def is_key(self, n: int) -> bool:
        """Whether a column can name the rows: it has no gap, no repeat and no fraction."""
        cells = self.column(n)
        return len(set(cells) - {""}) == len(cells) and not all_numbers(cells, lambda values: (values % 1).any())

    def numbers(self, columns: Sequence[int], gaps: bool = False) -> np.ndarray:
        """These columns as an array, with NaN for empty cells if `gaps` allows them."""
        block = self.cells.iloc[:, list(columns)]
        try:
            values = block.to_numpy(dtype=float) if all(kind.kind in "biufO" for kind in block.dtypes) else None
            if values is not None and np.isfinite(values).all():
                return values
        except (ValueError, TypeError):
            pass
        cells = [cell for row in zip(*map(self.column, columns), strict=True) for cell in row]
        # A comma is a decimal mark only where the sheet leaves no doubt of it.
        commas = [cell for cell in cells if "," in cell]
        decimal_comma = not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in cell for cell in cells)
        found = [number(cell) if decimal_comma or "," not in cell else None for cell in cells]
        for position, (cell, value) in enumerate(zip(cells, found, strict=True)):
            if value is None and not (gaps and cell.lower() in headers.MISSING):
                row, n = divmod(position, len(columns))
                problem = f"{cell!r} is not a plain number" if cell else "the cell is empty"
                raise Error(
                    f"{self.place(row)}, column {self.header[columns[n]]!r}: {problem}. "
                    "Write numbers like 1234.5, or remove the row or the column."
                )
        return np.array(found, float).reshape(len(self), len(columns))

    def _without_total(self) -> Self:
        """A last row is left out if it is called a total, and really holds the sums of the others."""
        word, *last = self.cells.iloc[-1]
        if len(self) < 3 or key(word) not in ("total", "totals", "grandtotal", "sum") or not any(last):
            return self
        for n in (n for n, cell in enumerate(last, 1) if cell):
            *values, total = (number(cell or "0") for cell in self.column(n))
            if total is None or None in values or not np.isclose(sum(filter(None, values)), total, rtol=1e-3):
                return self
        if key(self.header[0]) in headers.TEXT:
            return self
        note = f"{self.place(-1)}, holds the sums of the other rows, and is no sample."
        return type(self)(self.name, self.header, self.cells.iloc[:-1], (note,))


def as_text(cell: Any) -> str:
    return "" if cell is None else (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def all_numbers(cells: Iterable[str], test: Callable[[np.ndarray], Any] = np.size) -> bool:
    """Whether all the cells that are filled are numbers, which pass the test."""
    values = [number(cell) for cell in set(cells) if cell.lower() not in headers.MISSING]
    return None not in values and bool(values) and bool(test(np.array(values)))
