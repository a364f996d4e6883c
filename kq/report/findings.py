"""What the numbers say, in plain words. A claim needs intervals that support it."""

import math
from typing import NamedTuple

import numpy as np

from kq.report.contents import AGREEMENT, Contents
from kq.report.rows import Line, Row, difference_of, distinct, grouped, kinds_of, lines_of, writer
from kq.report.tables import cell

ROUNDING = 1e-6  # a difference below this share of the values is no change, however consistent


class Finding(NamedTuple):
    """`direction` is "up", "down" or "turn" where the intervals support a claim, and "" where they support none."""

    headline: str
    evidence: str = ""
    direction: str = ""
    caveat: str = ""
    aside: bool = False


def findings_of(report: Contents, rows: list[Row]) -> list[Finding]:
    """From one quantity's rows. Of a few models, the differences lead. Along many, the deepest layer does."""
    (own, paired, items), name = kinds_of(rows), rows[0].quantity.replace("_", " ")
    title = name[0].upper() + name[1:] if len(name) > 2 else name  # a symbol such as k keeps its case

    def subject(line: Line) -> str:
        return title + (_at(line.name) if line.axis == "model" else f" of {line.name}" * (len(report.models) > 1))

    has_trend = report.axis == "model" or not paired or any(row.layer for row in own)
    within = [
        _finding(report, subject(line), line)
        for line in lines_of(report, own)
        if has_trend and _is_more_than_a_cell(line)
    ]
    pairs = (Line("layer", *x) for x in grouped(paired, lambda row: row.model).items())
    between = [_finding(report, title, line) for line in pairs if own or _is_more_than_a_cell(line)]
    if items and not within and not between:
        line = Line("item", items[-1].model, [row for row in items if row[:3] == items[-1][:3]])
        return [_finding(report, subject(line) + _at(items[-1].layer), line)] * (len({x.value for x in line.rows}) > 1)
    if report.axis == "model":
        return (within or between)[-1:]
    return between + [finding._replace(aside=True) for finding in within if len(within) <= 2] if between else within


def _is_more_than_a_cell(line: Line) -> bool:
    """One number is read in the table. Where there is none, a finding says why."""
    return sum(row.status != "undefined" for row in line.rows) != 1


def _finding(report: Contents, subject: str, line: Line) -> Finding:
    first, defined = line.rows[0], [row for row in line.rows if row.status != "undefined"]
    pair = f" of {first.model} against {first.other}" * (first.other not in ("", first.model))
    if not defined:
        return Finding(f"{subject}{pair} is undefined", first.reason and f"The reason: {first.reason.rstrip('.')}.")
    if first.relation == "minus":
        found = _difference(subject, line)
    elif line.axis == "item" or line.is_grid or first.quantity.endswith(AGREEMENT):
        found = _range(subject + pair, line._replace(rows=defined))
    else:
        found = _trend(report, subject + pair, line._replace(rows=defined))
    return found._replace(caveat=_caveat(line))


def _trend(report: Contents, subject: str, line: Line) -> Finding:
    def stated(*rows: Row) -> str:
        return " and ".join(_stated(row, line) for row in rows)

    if len(sound := list(filter(_is_sound, line.rows))) < 2:
        evidence = f"It is {stated(line.rows[0], line.rows[-1])}. Fewer than two of its values have an interval."
        return Finding(f"{subject} shows no trend that can be judged", evidence)
    first, last, rest = sound[0], sound[-1], _against_zero(line._replace(rows=sound))
    course = "with depth" if line.axis == "layer" else f"from {first.model} to {last.model}"
    for sign, turn, pick in ((1, "peaks", max), (-1, "is lowest", min)):
        extreme = pick(reversed(sound), key=lambda row: row.value)
        if _order(report, extreme, first) == _order(report, extreme, last) == sign:
            evidence = f"It is {stated(extreme)}, against {stated(first, last)}.{rest}"
            return Finding(f"{subject} {turn} at {line.place(extreme)}", evidence, "turn")
    if step := _step(report, last, first):
        rest = f" Sample by sample, the change is {_number(step, line._replace(rows=[step]))}.{rest}"
    if not (sign := _order(report, last, first)):
        evidence = f"It is {stated(first, last)}{'' if step else ', and these intervals overlap'}.{rest}"
        return Finding(f"{subject} shows no clear change {course}", evidence)
    verb, direction = ("rises", "up") if sign > 0 else ("falls", "down")
    onset = next(line.place(row) for row in sound if _order(report, row, first) == sign)
    evidence = f"From {stated(first)} to {stated(last)}." + f" That is first clear at {onset}." * (len(sound) > 2)
    return Finding(f"{subject} {verb} {course}", evidence + rest, direction)


def _against_zero(line: Line) -> str:
    """For a signed score, a sentence on where its interval holds 0."""
    declared, nulls = line.rows[0].declared, [row for row in line.rows if not _side(row)]
    is_telling = nulls and declared.better and declared.bounds[0] < 0 < declared.bounds[1]
    return f" It cannot be told from zero{_where(nulls, line) or ' anywhere'}." if is_telling else ""


def _difference(title: str, line: Line) -> Finding:
    model, other, sound = line.name, line.rows[0].other, list(filter(_is_sound, line.rows))
    if not sound:
        return Finding(f"{title} of {model} cannot be judged against {other}", "No difference has an interval.")
    if all(row.low == row.high == 0 for row in sound):
        return Finding(f"{title} is the same in {model} and {other}")
    clear = [row for row in sound if _side(row)]
    largest = max(clear or sound, key=lambda row: abs(row.value))
    evidence = f"The {'largest ' * (len(clear or sound) > 1)}difference is {_stated(largest, line)}."
    if not clear:
        return Finding(f"{title} shows no clear difference between {model} and {other}", evidence)
    if len(set(map(_side, clear))) > 1:
        return Finding(f"{title} differs both ways between {model} and {other}", evidence, "turn")
    word, direction = ("higher", "up") if _side(largest) > 0 else ("lower", "down")
    extent = f" at {len(clear)} of {len(sound)} layers" * (len(sound) > 1)
    return Finding(f"{title} is {word} in {model} than in {other}{extent}", evidence, direction)


def _range(subject: str, line: Line) -> Finding:
    ends = distinct(pick(line.rows, key=lambda row: row.value) for pick in (min, max))
    values = distinct(writer(line.rows)(row.value) for row in ends)
    headline = f"{subject} {'ranges from' if len(values) > 1 else 'is'} {' to '.join(values)}"
    return Finding(headline, f"It is {' and '.join(_stated(row, line) for row in ends)}.")


def _is_sound(row: Row) -> bool:
    """One sample's interval of no width is no evidence."""
    return math.isfinite(row.value) and (row.low < row.high or (row.low == row.high and row.n > 1))


def _step(report: Contents, row: Row, other: Row) -> Row | None:
    """`row` less `other`, sample by sample, where both have a value for each."""
    own, theirs = (report.arrays.get(x[:4], np.empty(0)) for x in (row, other))
    if row.versus or not own.shape == theirs.shape == (len(report.ids),):
        return None
    found = difference_of(row, other, own, theirs)
    return row._replace(value=found.value, low=found.low, high=found.high) if found.n > 1 else None


def _order(report: Contents, row: Row, other: Row) -> int:
    """1 if `row` is clearly above `other`, -1 if below, and else 0. Unpaired, their intervals must not meet."""
    if step := _step(report, row, other):
        return _side(step) * (abs(step.value) > ROUNDING * abs(other.value))
    return (row.low > other.high) - (row.high < other.low)


def _side(row: Row) -> int:
    return (row.low > 0) - (row.high < 0)


def _caveat(line: Line) -> str:
    words = {"not_converged": "not fully converged", "undefined": "undefined"}
    by_status = grouped(line.rows, lambda row: row.status)
    return "; ".join(what + _where(by_status[status], line) for status, what in words.items() if status in by_status)


def _where(rows: list[Row], line: Line) -> str:
    """The places of some of a line's rows, and "" for all of them."""
    places = ", ".join(map(line.place, rows)) if len(rows) <= 3 else f"{len(rows)} of {len(line.rows)} places"
    return _at(places) * (len(rows) < len(line.rows))


def _stated(row: Row, line: Line) -> str:
    return _number(row, line) + (f" for {row.item}" if line.axis == "item" else _at(line.place(row)))


def _number(row: Row, line: Line) -> str:
    value, interval, *_ = cell(row, writer(line.rows))
    words = [value, row.declared.unit, interval.replace(" ", "\N{NO-BREAK SPACE}")]
    return " ".join(filter(None, words))


def _at(place: str) -> str:
    return place and f" at {place}"
