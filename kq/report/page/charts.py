"""Charts of a quantity, chosen from the shape of its rows, so that no metric needs drawing code of its own.

A `Plot` says what lies where. svg.py draws it for the page, and figure.py with matplotlib, which is slow to import.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kq.errors import printable
from kq.report.contents import Contents
from kq.report.page.colours import LINES, VIRIDIS
from kq.report.rows import Row, distinct, grouped, kinds_of, lines_of, short_names, spaced
from kq.report.tables import MARKS

SIZE = (3.6, 2.8)  # inches
MOST_BARS, MOST_TICKS, MOST_CHARTS = 16, 10, 4
HUGE = 1e300  # a span of larger numbers could overflow
BAR_HEIGHT, SLANT, LEGEND_LETTERS = 0.65, 35, 44


class Axis(NamedTuple):
    start: float
    end: float
    ticks: dict[float, str]
    title: str = ""
    is_numeric: bool = False

    @property
    def is_crowded(self) -> bool:
        return not self.is_numeric and max(map(len, self.ticks.values())) * len(self.ticks) > 32


class Series(NamedTuple):
    """Values in their intervals, at some places along an axis. What cannot be drawn is NaN."""

    name: str
    colour: str
    places: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    status: np.ndarray

    @classmethod
    def of(cls, name: str, colour: str, places: np.ndarray, rows: Sequence[Row]) -> "Series":
        numbers = np.array([(row.value, row.low, row.high) for row in rows], float).T
        value, low, high = np.where(np.isfinite(numbers), numbers.clip(-HUGE, HUGE), np.nan)
        return cls(name, colour, places, value, low, high, np.array([row.status for row in rows]))


class Curves(NamedTuple):
    """Values joined by lines. Open dots have not converged, and crosses below are undefined."""

    x: Axis
    y: Axis
    lines: list[Series]

    @property
    def dot(self) -> float:
        return 4 if self.x.end < 19 else 2.5

    @property
    def legend_columns(self) -> int:
        """0 where the lines need no names."""
        longest = max(len(line.name) for line in self.lines)
        return longest and min(3, max(1, LEGEND_LETTERS // (longest + 5)))


class Bars(NamedTuple):
    x: Axis
    y: Axis
    bars: Series


class Grid(NamedTuple):
    x: Axis
    y: Axis
    values: np.ndarray
    scale: Axis
    marks: dict[tuple[int, int], str]  # by x and y, each status that is not "ok"


Plot = Curves | Bars | Grid


class Chart(NamedTuple):
    view: str  # what is shown, where that is not simply the quantity
    rows: list[Row]
    plot: Callable[[list[Row]], Plot]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.rows[0].quantity.replace("_", " "), self.view]))

    @property
    def is_telling(self) -> bool:
        """One number alone, or none, is better read in the table."""
        return bool(self.view) or sum(math.isfinite(row.value) for row in self.rows) > 1


def charts_of(report: Contents, every: list[Row]) -> Iterator[Chart]:
    """The charts of one quantity's rows."""
    (own, paired, items), several = kinds_of(every), len(report.models) > 1
    relation = "paired difference" if own else "between models" if several else "between layers"
    for view, rows in (("", own), (relation, paired)):
        if any(line.is_grid for line in lines_of(report, rows)):
            for pair in spaced([*grouped(rows, lambda row: (row.model, row.other)).values()], MOST_CHARTS):
                yield Chart(f"{pair[0].model} (rows) {pair[0].relation} {pair[0].other}", pair, _grid)
        elif rows and not any(row.layer for row in rows) and report.axis == "layer":
            yield Chart(view, rows, _bars)
        elif rows:
            yield Chart(view, rows, partial(_curves, report))
            if (lines := lines_of(report, rows))[0].axis == "model" and len(lines) > 1:
                yield Chart(f"{view} by layer and model".strip(), rows, partial(_grid, column="model"))
    for *rows, last in spaced([*grouped(items, lambda row: (row.model, row.other)).values()], MOST_CHARTS):
        whose = f" in {last.model}" * several + f" versus {last.other}" * bool(last.other)
        deepest = [row for row in [*rows, last] if (row.layer, row.versus) == (last.layer, last.versus)]
        yield Chart(f"by item{whose}" + f" at {last.layer}" * bool(last.layer), deepest, _bars)


def _curves(report: Contents, rows: list[Row]) -> Curves:
    lines = spaced(lines_of(report, rows), len(LINES))
    if lines[0].axis == "model":
        names = list(short_names([line.name for line in lines]).values())
        hues = VIRIDIS.names(np.linspace(0.85, 0.1, len(lines))) if len(lines) > 1 else LINES
    else:
        names = [f"{line.name} {line.rows[0].relation} {line.rows[0].other}".strip() for line in lines]
        hues = [LINES[[*report.models].index(line.name) % len(LINES)] for line in lines]
    places = [[getattr(row, line.axis) for row in line.rows] for line in lines]
    axis = max(places, key=len)
    numbers = {place: number for number, place in enumerate(axis)}
    shared = all(set(own) <= numbers.keys() for own in places)
    series = []
    for name, hue, own, line in zip(names, hues, places, lines, strict=False):
        x = np.array([numbers[place] for place in own]) if shared else np.linspace(0, len(axis) - 1, len(own))
        series.append(Series.of(_clipped(name, LEGEND_LETTERS) * (len(report.models) > 1), hue, x, line.rows))
    along = _named(axis, -0.4, len(axis) - 0.6)
    if not shared:
        along = along._replace(ticks={0: "first", len(axis) - 1: "last"}, title=f"each line's own {lines[0].axis}s")
    shown = [part for x in series for part in (x.value, x.low, x.high)] + [np.zeros(1)] * (rows[0].relation == "minus")
    return Curves(along, _numeric(np.concatenate(shown), rows[0].declared.unit, 5), series)


def _bars(rows: list[Row]) -> Bars:
    """Items or models, the highest at the top. Of many, both ends are shown."""
    bars, unit = {row.item or row.model: row for row in rows}, rows[0].declared.unit
    names = sorted(bars, key=lambda name: (not math.isnan(bars[name].value), bars[name].value))
    y = np.arange(min(len(names), MOST_BARS))
    if len(names) > MOST_BARS:
        names = [name for name in names if not math.isnan(bars[name].value)] or names
        unit = f"{unit} (the highest and lowest of {len(bars):,})".strip()
        names[MOST_BARS // 2 : -MOST_BARS // 2] = []
        y = np.arange(len(names)) + (np.arange(len(names)) >= MOST_BARS // 2)
    series, margin = Series.of("", LINES[0], y, [bars[name] for name in names]), max(0.6, (6 - len(names)) / 2)
    ticks = {float(place): _clipped(name, 22) + MARKS[bars[name].status] for place, name in zip(y, names, strict=True)}
    shown = np.concatenate([[0], series.value, series.low, series.high])
    along = _numeric(shown, unit, 4)
    along = along if np.nanmin(shown) < 0 else along._replace(start=0)
    return Bars(along, Axis(-margin, y[-1] + margin, ticks), series)


def _grid(rows: list[Row], column: str = "other_layer") -> Grid:
    down, across = distinct(row.layer for row in rows), distinct(getattr(row, column) for row in rows)
    ys, xs = ({name: place for place, name in enumerate(names)} for names in (down, across))
    values = np.full((len(down), len(across)), np.nan)
    marks: dict[tuple[int, int], str] = {}
    for row in rows:
        y, x = ys[row.layer], xs[getattr(row, column)]
        values[y, x] = row.value if math.isfinite(row.value) else np.nan
        if row.status != "ok":
            marks[x, y] = row.status
    scale = _numeric(values.clip(-HUGE, HUGE), rows[0].declared.unit, 8, margin=0)
    return Grid(_named(across, -0.5, len(across) - 0.5), _named(down, len(down) - 0.5, -0.5), values, scale, marks)


def _named(names: list[str], start: float, end: float) -> Axis:
    short = short_names(names)
    return Axis(start, end, {tick: _clipped(short[names[tick]], 18) for tick in spaced(range(len(names)), MOST_TICKS)})


def _numeric(values: np.ndarray, unit: str, most_steps: int, margin: float = 0.05) -> Axis:
    """Wide enough for all the values, with ticks at round numbers."""
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    size = max(abs(low), abs(high))
    room = margin * (high - low) if high - low > max(1e-9 * size, 1e-300) else 0.055 * (size if size > 1e-290 else 1)
    low, high = low - room, high + room
    power = 10.0 ** math.floor(math.log10((high - low) / most_steps))
    step = next(x * power for x in (1, 2, 5, 10, 20) if x * power * most_steps >= (high - low) / (1 + 3 * margin))
    ticks = [n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    digits = max(6, math.ceil(math.log10(max(size / step, 1))) + 1)
    labels = {tick: f"{tick:z.{digits}g}".replace("-", "\N{MINUS SIGN}") for tick in ticks}
    return Axis(low, high, labels, printable(unit, also=""), is_numeric=True)


def _clipped(name: str, most: int) -> str:
    name = printable(name, also="")
    return name if len(name) <= most else f"…{name[1 - most :]}"
