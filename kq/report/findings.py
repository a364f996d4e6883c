"""What the numbers say, in plain words. A claim needs intervals that support it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kq.report.contents import AGREEMENT, Contents
from kq.report.rows import Row, Series, distinct, grouped, writer
from kq.report.tables import cell

OVER_TRAINING = "over training"


@dataclass(frozen=True)
class Finding:
    """`direction` is "up", "down" or "turn" where the intervals support a claim, and "" where they support none."""

    headline: str
    evidence: str
    direction: str = ""
    caveat: str = ""
    aside: bool = False


def findings_of(report: Contents, series: Series) -> list[Finding]:
    """In a comparison the differences lead, and each model's own trend is an aside."""
    if series.declared.baseline:
        return []
    title = series.title[:1].upper() + series.title[1:]
    within, between = list(_within(report, series, title)), list(_between(report, series, title))
    if between and not report.is_timeline:
        return between + [replace(finding, aside=True) for finding in within if len(within) <= 2]
    return within + between[-1:]


def _within(report: Contents, series: Series, title: str) -> Iterator[Finding]:
    def subject(model: str) -> str:
        return f"{title} of {model}" if len(report.models) > 1 and not report.is_timeline else title

    by_model = grouped(series.own, lambda row: row.model)
    if report.is_timeline and len(by_model) > 1:
        layer = series.own[-1].layer
        rows = [row for row in series.own if row.layer == layer]
        yield _trend(title + _at(layer), OVER_TRAINING, rows, series, lambda row: row.model)
    elif by_model:
        for model, rows in by_model.items():
            yield _trend(subject(model), "with depth", rows, series, lambda row: row.layer)
    elif not series.paired:
        last = series.items[-1]
        rows = [row for row in series.items if (row.model, row.layer) == (last.model, last.layer)]
        yield _extremes(subject(last.model) + _at(last.layer), rows, lambda row: row.item)


def _between(report: Contents, series: Series, title: str) -> Iterator[Finding]:
    for (model, other), rows in grouped(series.paired, lambda row: (row.model, row.other)).items():
        subject = f"{title} of {model} against {other}" if model != other else title
        if series.has_differences:
            yield _paired(title, rows, series)
        elif series.name.endswith(AGREEMENT):
            yield _agreement(rows)
        elif len({row.layer for row in rows}) == len(rows):
            yield _trend(subject, "with depth", rows, series, lambda row: row.layer)
        else:
            yield _extremes(subject, rows, lambda row: f"{row.layer} against {row.other_layer}")


def _trend(subject: str, course: str, rows: list[Row], series: Series, place: Callable[[Row], str]) -> Finding:
    write = writer(rows)

    def stated(row: Row) -> str:
        return _number(row, write, series.declared.unit) + _at(place(row))

    defined = [row for row in rows if row.status != "undefined"]
    if not defined:
        return Finding(f"{subject} is undefined", f"The reason: {_sentence(rows[0].reason)}" if rows[0].reason else "")
    caveat = _caveat(rows, place)
    if len(rows) == 1:
        headline = f"{subject} is {_number(rows[0], write, series.declared.unit)}{_at(place(rows[0]))}"
        return Finding(headline, "", caveat=caveat)
    sound = list(filter(_is_sound, rows))
    if len(sound) < 2:
        ends = " and ".join(dict.fromkeys(map(stated, (defined[0], defined[-1]))))
        why = "Fewer than two of its values have an interval."
        return Finding(f"{subject} shows no trend that can be judged", f"It is {ends}. {why}", caveat=caveat)
    first, last = sound[0], sound[-1]
    rest = _against_zero(sound, series, place)
    for sign, turn in ((1, "peaks"), (-1, "is lowest")):
        _, index = max((sign * row.value, index) for index, row in enumerate(sound))
        if _order(sound[index], first) == _order(sound[index], last) == sign:
            evidence = f"It is {stated(sound[index])}, between {stated(first)} and {stated(last)}."
            return Finding(f"{subject} {turn} at {place(sound[index])}", evidence + rest, "turn", caveat)
    if sign := _order(last, first):
        verb, direction = ("rises", "up") if sign > 0 else ("falls", "down")
        evidence = f"From {stated(first)} to {stated(last)}."
        if course == OVER_TRAINING and len(sound) > 2:
            evidence += f" That is first clear at {next(place(row) for row in sound if _order(row, first) == sign)}."
        evidence += rest
        return Finding(f"{subject} {verb} {course}", evidence, direction, caveat)
    evidence = f"It is {stated(first)} and {stated(last)}, and these intervals overlap."
    return Finding(f"{subject} shows no clear change {course}", evidence + rest, caveat=caveat)


def _against_zero(sound: list[Row], series: Series, place: Callable[[Row], str]) -> str:
    """Zero is a natural null for a signed score."""
    low, high = series.declared.bounds
    nulls = [place(row) for row in sound if not _side(row)]
    if not (nulls and series.declared.better and low < 0 < high):
        return ""
    where = f"at {', '.join(nulls)}" if len(nulls) <= 3 else f"at {len(nulls)} of {len(sound)} places"
    return f" It cannot be told from zero {'anywhere' if len(nulls) == len(sound) else where}."


def _paired(title: str, rows: list[Row], series: Series) -> Finding:
    model, other, caveat = rows[0].model, rows[0].other, _caveat(rows, lambda row: row.layer)
    sound, write = list(filter(_is_sound, rows)), writer(rows)
    if not sound:
        return Finding(f"{title} of {model} cannot be judged against {other}", "No difference has an interval.")
    if all(row.low == row.high == 0 for row in sound):
        return Finding(f"{title} is the same in {model} and {other}", "", caveat=caveat)
    clear = [row for row in sound if _side(row)]
    largest = max(clear or sound, key=lambda row: abs(row.value))
    which = "largest " * (len(clear or sound) > 1)
    evidence = f"The {which}difference is {_number(largest, write, series.declared.unit)}{_at(largest.layer)}."
    return replace(_difference(title, model, other, list(map(_side, sound)), evidence), caveat=caveat)


def _agreement(rows: list[Row]) -> Finding:
    subject = f"The maps of {rows[0].model} and {rows[0].other}"
    ranked = sorted((row for row in rows if row.status != "undefined"), key=lambda row: row.value)
    if not ranked:
        return Finding(f"{subject} cannot be compared", _sentence(rows[0].reason))
    write, least, caveat = writer(rows), ranked[0], _caveat(rows, lambda row: row.layer)
    if least.value == 1:
        return Finding(f"{subject} agree in full", "", caveat=caveat)
    span = " to ".join(distinct(write(row.value) for row in (least, ranked[-1])))
    evidence = f"They agree{' least' * (len(ranked) > 1)} at {least.layer}: {_number(least, write)}."
    return Finding(f"{subject} correlate at {span}", evidence if least.layer else "", caveat=caveat)


def _difference(title: str, model: str, other: str, signs: list[int], evidence: str) -> Finding:
    if not any(signs):
        return Finding(f"{title} shows no clear difference between {model} and {other}", evidence)
    if {1, -1} <= set(signs):
        return Finding(f"{title} differs both ways between {model} and {other}", evidence, "turn")
    word, direction = ("higher", "up") if 1 in signs else ("lower", "down")
    extent = f" at {abs(sum(signs))} of {len(signs)} layers" if len(signs) > 1 else ""
    return Finding(f"{title} is {word} in {model} than in {other}{extent}", evidence, direction)


def _extremes(subject: str, rows: list[Row], place: Callable[[Row], str]) -> Finding:
    ranked = sorted((row for row in rows if row.status != "undefined"), key=lambda row: row.value)
    if not ranked:
        return Finding(f"{subject} is undefined", _sentence(rows[0].reason))
    write, least, most = writer(rows), ranked[0], ranked[-1]
    evidence = f"From {_number(least, write)} for {place(least)} to {_number(most, write)} for {place(most)}."
    headline = f"{subject} ranges from {write(least.value)} to {write(most.value)}"
    return Finding(headline, evidence, caveat=_caveat(rows, place))


def _is_sound(row: Row) -> bool:
    """One sample's interval of no width is no evidence."""
    return math.isfinite(row.value) and (row.low < row.high or (row.low == row.high and row.n > 1))


def _order(row: Row, other: Row) -> int:
    """1 if `row`'s interval lies wholly above `other`'s, -1 if wholly below, and 0 if they meet."""
    return (row.low > other.high) - (row.high < other.low)


def _side(row: Row) -> int:
    return (row.low > 0) - (row.high < 0)


def _caveat(rows: list[Row], place: Callable[[Row], str]) -> str:
    remarks = []
    for status, what in (("not_converged", "not fully converged"), ("undefined", "undefined")):
        if places := [place(row) for row in rows if row.status == status]:
            where = ", ".join(places) if len(places) <= 2 else f"{len(places)} of {len(rows)} places"
            remarks.append(what + _at(where if len(places) < len(rows) else ""))
    return "; ".join(remarks)


def _number(row: Row, write: Callable[[float], str], unit: str = "") -> str:
    value, interval, *_ = cell(row, write)
    return " ".join(filter(None, [value, unit, interval.replace(" ", "\N{NO-BREAK SPACE}")]))


def _sentence(reason: str) -> str:
    return reason and reason.rstrip(".") + "."


def _at(place: str) -> str:
    return place and f" at {place}"
