"""A metric's aggregate rows as tables with footnotes, and a whole report as plain text."""

import math
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from kq.errors import printable
from kq.plugin.result import Remark
from kq.plugin.verdict import Verdict
from kq.report.changes import divergences
from kq.report.contents import AGREEMENT, FEW_MODELS, Contents
from kq.report.opening import opening
from kq.report.rows import Line, Row, distinct, grouped, lines_of, rows_of, writer

WIDTH = 100
MARKS = {"ok": "", "not_converged": "*", "undefined": "?"}


class Cell(NamedTuple):
    value: str = ""
    interval: str = ""
    mark: str = ""
    n: int = 0


class Table(NamedTuple):
    """A line's rows, with a column for each quantity."""

    caption: str
    line: Line

    @property
    def labels(self) -> list[str]:
        return [place or "whole model" for place in distinct(map(self.line.place, self.line.rows))]

    def columns(self, digits: int = 3) -> dict[str, list[Cell]]:
        blank, columns = dict.fromkeys(map(self.line.place, self.line.rows), Cell()), {}
        for quantity, rows in grouped(self.line.rows, lambda row: row.quantity).items():
            write = writer(rows, digits)
            columns[quantity] = list((blank | {self.line.place(row): cell(row, write) for row in rows}).values())
        return columns


def tables_of(report: Contents, metric: str) -> list[Table]:
    """Quantities of the whole model stand apart from those by layer."""
    relations = grouped(rows_of(report, metric), lambda row: (f"{row.relation} {row.other}", bool(row.layer)))
    return [
        Table(f"{line.name} {relation}".strip() * (len(report.models) > 1), line)
        for (relation, _), group in relations.items()
        for line in lines_of(report, group)
    ]


def footnotes(report: Contents, metric: str) -> list[str]:
    """Each reason once, with the range of the samples that it concerns, and where."""
    rows = rows_of(report, metric)
    said = [(x, row) for row in rows for x in report.remarks.get(row.reason) or [Remark(row.status, row.reason)]]
    explained = {"ok"} | {remark.status for remark, _ in said if remark.why}  # a comparison inherits a bare status
    said = [(remark, row) for remark, row in said if remark.why or remark.status not in explained]
    lines = []
    for (status, why), group in grouped(said, lambda pair: (pair[0].status, pair[0].why)).items():
        words = [MARKS[status] * any(row.status == status for _, row in group), status.replace("ok", "note")]
        if counts := sorted({remark.count for remark, _ in group if remark.count}):
            words += [f"in {' to '.join(map(str, distinct([counts[0], counts[-1]])))} of {group[0][0].total} samples"]
        for column, word in (("quantity", "for"), ("model", "in"), ("layer", "at")):
            names = distinct(getattr(row, column) for _, row in group)
            others = {getattr(row, column) for row in rows if not row.quantity.endswith(AGREEMENT)} - set(names)
            words += [f"{word} {', '.join(names)}"] if others and len(names) <= 3 and all(names) else []
        lines.append(" ".join(words).strip().replace("not_", "not ", 1) + f": {why}" * bool(why))
    return lines


def cell(row: Row, write: Callable[[float], str]) -> Cell:
    is_bare = any(map(math.isnan, (row.value, row.low, row.high))) or (row.n == 1 and row.low == row.high)
    interval = "" if is_bare else f"[{write(row.low)}, {write(row.high)}]"
    return Cell("undefined" if math.isnan(row.value) else write(row.value), interval, MARKS[row.status], row.n)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def subject_of(report: Contents) -> str:
    names = list(report.models)
    return f"{names[0]} to {names[-1]} ({len(names)} models)" if len(names) > FEW_MODELS else ", ".join(names)


def as_text(report: Contents) -> str:
    """The verdicts and every metric's tables, for a terminal of WIDTH columns."""
    leading, others = opening(report, divergences(report))
    blocks = ["\n".join(map(_said, leading))]
    blocks += [_wrap(f"{subject_of(report)} on {counted(len(report.ids), 'sample')}: value [95% interval]")]
    for metric, info in report.metrics.items():
        lines = [_wrap(f"{metric}: {info.title}" if info.title else metric)]
        for table in tables_of(report, metric):
            lines += ["", _wrap(table.caption)] if table.caption else []
            lines.append(_fitted(table))
        lines += map(_wrap, footnotes(report, metric))
        if items := len(rows_of(report, metric, items=True)):
            lines.append(f"The full table has {counted(items, 'more row')}, by item.")
        blocks.append("\n".join(lines))
    blocks += [_wrap(f"Note: {note}") for note in report.notes]
    blocks.append("\n".join(map(_said, others)))
    requirements = [
        _wrap(f"{'Met' if one['met'] else 'NOT MET'}: {one['requirement']} (worst: {one['detail']})")
        for one in report.provenance.get("requirements", ())
    ]
    return "\n\n".join(filter(None, [*blocks, "\n".join(requirements)]))


def _said(verdict: Verdict) -> str:
    finding = _wrap(f"{verdict.level.capitalize()}: {verdict.text} {verdict.evidence}")
    return "\n".join(filter(None, [finding, _wrap(verdict.next_step, indent="  ")]))


def _fitted(table: Table) -> str:
    """The table in the fewest parts that fit. The widest columns give up a digit where that saves a part."""
    stub, fine, coarse = _padded([table.line.axis, *table.labels]), table.columns(), table.columns(digits=2)
    widest = sorted(fine, key=lambda name: -max(len(x.value + x.interval + x.mark) for x in fine[name]))
    trials = []
    for count in range(len(widest) + 1):
        parts = [stub]
        for name, cells in (fine | {name: coarse[name] for name in widest[:count]}).items():
            room = max((len(x.value) for x in cells if x.interval), default=0)
            column = _padded([name, *(f"{x.value:>{room}} {x.interval}".rstrip() + x.mark for x in cells)])
            parts += [stub] if parts[-1] is not stub and cell_len(parts[-1][0] + column[0]) > WIDTH + 2 else []
            parts[-1] = [line + text for line, text in zip(parts[-1], column, strict=True)]
        trials.append(parts)
    return "\n\n".join("\n".join(map(str.rstrip, part)) for part in min(trials, key=len))


def _padded(texts: list[str]) -> list[str]:
    texts = [printable(text, also="") for text in texts]
    width = 2 + max(map(cell_len, texts))
    return [set_cell_size(text, width) for text in texts]


def _wrap(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(WIDTH, indent, "  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text))
