"""Charts as SVG, for the page. Lengths are in points, and the browser sets the text."""

import base64
import io
import math
from collections.abc import Iterable
from html import escape

import numpy as np
from PIL import Image
from rich.cells import cell_len

from kq.report.page.charts import BAR_HEIGHT, SIZE, SLANT, Axis, Bars, Chart, Curves, Grid, Plot
from kq.report.page.colours import DARK, EDGE, FAINT, INK, VIRIDIS, ZERO

WIDTH, HEIGHT = (72 * inches for inches in SIZE)
FONT, LINE, GAP = 8.5, 11, 4
FAMILY = "system-ui, -apple-system, 'Segoe UI', 'Liberation Sans', sans-serif"
EMS = dict.fromkeys("ijlftrI .,:;'|!/()[]-", 0.38) | dict.fromkeys("mwMW…%@", 1.0)  # in the widest of those fonts
KEY, SCALE_BAR = 14, 8  # the widths of a line's sample in the legend, and of a grid's colour bar


def svg(chart: Chart) -> bytes:
    canvas = Canvas(plot := chart.plot(chart.rows))
    match plot:
        case Curves():
            _curves(canvas, plot)
        case Bars():
            _bars(canvas, plot)
        case Grid():
            _grid(canvas, plot)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH:g}pt" height="{HEIGHT:g}pt" fill="{INK}" '
        f'viewBox="0 0 {WIDTH:g} {HEIGHT:g}" font-size="{FONT}" font-family="{FAMILY}" stroke-linejoin="round">'
        f"{''.join(canvas.parts)}</svg>"
    ).encode(errors="replace")


class Canvas:
    """It starts with the axes, which leave room around them for every label."""

    def __init__(self, plot: Plot) -> None:
        self.parts: list[str] = []
        self._x, self._y = x, y = plot.x, plot.y
        self.left, self.right, self.top = _room_for(y), WIDTH - GAP, float(GAP + 1)
        if isinstance(plot, Grid):
            self.right -= _room_for(plot.scale) + SCALE_BAR + GAP
        if isinstance(plot, Curves) and plot.legend_columns:
            self.top += LINE * math.ceil(len(plot.lines) / plot.legend_columns)
        cos, sin = math.cos(math.radians(SLANT)), math.sin(math.radians(SLANT))
        below = _widest(x.ticks.values()) * sin + FONT * cos if x.is_crowded else FONT
        self.bottom = HEIGHT - 2 * GAP - below - (LINE + 2) * bool(x.title)
        for tick, label in x.ticks.items():  # none may reach beyond the sides
            share, width = (tick - x.start) / (x.end - x.start), _widest([label])
            before, after = (width * cos + GAP, 0) if x.is_crowded else (width / 2, width / 2)
            self.left += max(0, before - self.x(tick)) / max(1 - share, 0.5)
            self.right -= max(0, self.x(tick) + after - WIDTH) / max(share, 0.5)
        for tick, label in x.ticks.items():
            if x.is_numeric:
                self.line([self.x(tick)] * 2, [self.top, self.bottom], FAINT, 0.8)
            anchor, angle = ("end", SLANT) if x.is_crowded else ("middle", 0)
            self.text(self.x(tick), self.bottom + GAP + FONT / 2, label, anchor, angle)
        for tick, label in y.ticks.items():
            if y.is_numeric:
                self.line([self.left, self.right], [self.y(tick)] * 2, FAINT, 0.8)
            self.text(self.left - GAP, self.y(tick), label, "end")
        self.line([self.left, self.right], [self.bottom] * 2, EDGE, 0.8)
        middle = min((self.left + self.right) / 2, WIDTH - _widest([x.title]) / 2)
        self.text(max(middle, WIDTH / 2), HEIGHT - LINE / 2 - 2, x.title)
        self.text(LINE / 2 + 1, (self.top + self.bottom) / 2, y.title, angle=90)

    def x(self, value: float) -> float:
        return self.left + (self.right - self.left) * (value - self._x.start) / (self._x.end - self._x.start)

    def y(self, value: float, axis: Axis | None = None) -> float:
        start, end, *_ = axis or self._y
        return self.bottom - (self.bottom - self.top) * (value - start) / (end - start)

    def text(self, x: float, y: float, text: str, anchor: str = "middle", angle: float = 0) -> None:
        if text:
            place = f"translate({x:.1f} {y:.1f}) rotate({-angle})"
            self.parts.append(f'<text transform="{place}" dy="0.35em" text-anchor="{anchor}">{escape(text)}</text>')

    def line(self, x: Iterable[float], y: Iterable[float], colour: str, width: float, opacity: float = 1) -> None:
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" opacity="{opacity}"'
        self.parts.append(f'<polyline points="{_points(x, y)}" {style}/>')

    def area(self, x: Iterable[float], y: Iterable[float], colour: str, opacity: float) -> None:
        self.parts.append(f'<polygon points="{_points(x, y)}" fill="{colour}" opacity="{opacity}"/>')

    def mark(self, x: float, y: float, status: str, colour: str, size: float) -> None:
        """A dot, which is open if the value has not converged, or a cross if it is undefined."""
        if status == "undefined":
            for slope in (size / 2, -size / 2):
                self.line([x - size / 2, x + size / 2], [y - slope, y + slope], colour, 1)
        else:
            style = f'fill="{colour if status == "ok" else "#fff"}" stroke="{colour}"'
            self.parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{size / 2}" {style}/>')

    def image(self, levels: np.ndarray, left: float, right: float) -> None:
        Image.fromarray(VIRIDIS(levels)).save(png := io.BytesIO(), "png")
        self.parts.append(
            f'<image x="{left:.1f}" y="{self.top}" width="{right - left:.1f}" height="{self.bottom - self.top:.1f}" '
            'preserveAspectRatio="none" style="image-rendering: pixelated" '
            f'href="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"/>'
        )


def _curves(canvas: Canvas, plot: Curves) -> None:
    if plot.y.start < 0 < plot.y.end:
        canvas.line([canvas.left, canvas.right], [canvas.y(0)] * 2, ZERO, 0.8)
    for number, line in enumerate(plot.lines):
        x = np.array(list(map(canvas.x, line.places)))
        value, low, high = (np.array(list(map(canvas.y, part))) for part in (line.value, line.low, line.high))
        for run in _runs(low + high):
            canvas.area([*x[run], *x[run][::-1]], [*low[run], *high[run][::-1]], line.colour, 0.13)
            for i in run:
                canvas.line(x[[i, i]], [low[i], high[i]], line.colour, 1, 0.45)
        for run in _runs(value):
            canvas.line(x[run], value[run], line.colour, 1.6)
        floor = canvas.bottom - (0.03 + 0.04 * number) * (canvas.bottom - canvas.top)
        for at, y, status in zip(x, np.where(line.status == "undefined", floor, value), line.status, strict=True):
            if not np.isnan(y):
                canvas.mark(at, y, status, line.colour, plot.dot if status == "ok" else 5.5)
    if columns := plot.legend_columns:
        width = _widest(line.name for line in plot.lines) + KEY + 2 * GAP
        start = max(0, min(canvas.left, WIDTH - width * min(columns, len(plot.lines))))
        for number, line in enumerate(plot.lines):
            left, y = start + width * (number % columns), LINE * (number // columns + 0.5)
            canvas.line([left, left + KEY - GAP], [y, y], line.colour, 1.6)
            canvas.mark(left + (KEY - GAP) / 2, y, "ok", line.colour, plot.dot)
            canvas.text(left + KEY, y, line.name, "start")


def _bars(canvas: Canvas, plot: Bars) -> None:
    bars = plot.bars
    for place, value, low, high in zip(bars.places, np.nan_to_num(bars.value), bars.low, bars.high, strict=True):
        corners = place + BAR_HEIGHT / 2 * np.array([-1, -1, 1, 1])
        canvas.area(map(canvas.x, [0, value, value, 0]), map(canvas.y, corners), bars.colour, 0.7)
        if not np.isnan(low + high):
            canvas.line(map(canvas.x, [low, high]), [canvas.y(place)] * 2, DARK, 1)


def _grid(canvas: Canvas, plot: Grid) -> None:
    scale, bar = plot.scale, canvas.right + 2 * GAP
    canvas.image((plot.values - scale.start) / (scale.end - scale.start), canvas.left, canvas.right)
    for (x, y), status in plot.marks.items():
        canvas.mark(canvas.x(x), canvas.y(y), status, INK, 4)
    canvas.image(np.linspace(1, 0, 256)[:, None], bar, bar + SCALE_BAR)
    for tick, label in scale.ticks.items():
        canvas.text(bar + SCALE_BAR + GAP, canvas.y(tick, scale), label, "start")
    canvas.text(WIDTH - LINE / 2, (canvas.top + canvas.bottom) / 2, scale.title, angle=90)


def _runs(values: np.ndarray) -> list[np.ndarray]:
    """The places of each stretch that no NaN breaks."""
    places = np.flatnonzero(~np.isnan(values))
    return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(places) else []


def _room_for(axis: Axis) -> float:
    return _widest(axis.ticks.values()) + 1.5 * GAP + (LINE + GAP) * bool(axis.title)


def _widest(texts: Iterable[str]) -> float:
    ems = (sum(EMS.get(x, 0.75 if x.isupper() else 0.63 * cell_len(x)) for x in text) for text in texts)
    return FONT * max(ems, default=0)


def _points(xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
