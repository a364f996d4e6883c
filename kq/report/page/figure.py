"""Charts as a matplotlib figure, which the user can restyle and save."""

import math
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kq.report.page.charts import BAR_HEIGHT, SIZE, SLANT, Bars, Chart, Curves, Grid, Plot
from kq.report.page.colours import DARK, EDGE, FAINT, INK, ZERO

DRAWING = threading.Lock()
STYLE: Any = {
    "font.size": 8.5,
    "text.parse_math": False,  # a "$" in a name is only a "$"
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.edgecolor": EDGE,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 8,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.spines.left"], False),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 0),
}


def figure(charts: Sequence[Chart]) -> Figure:
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = math.ceil(len(charts) / columns)
    with _styled():
        drawing = Figure((SIZE[0] * columns, SIZE[1] * rows), layout="constrained")
        for chart, panel in zip(charts, drawing.subfigures(rows, columns, squeeze=False).flat, strict=False):
            _draw(panel.add_subplot(), chart.plot(chart.rows))
            panel.suptitle(textwrap.fill(chart.title, 48), fontsize=9, fontweight="bold")
    return drawing


@contextmanager
def _styled() -> Iterator[None]:
    """matplotlib's settings are global. Threads take turns, or one would restore what another had set."""
    with DRAWING, mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _draw(axes: Axes, plot: Plot) -> None:
    match plot:
        case Curves():
            _curves(axes, plot)
        case Bars(bars=bars):
            axes.barh(bars.places, np.nan_to_num(bars.value), height=BAR_HEIGHT, color=bars.colour, alpha=0.7)
            axes.hlines(bars.places, bars.low, bars.high, color=DARK, linewidth=1)
        case Grid():
            for (x, y), status in plot.marks.items():
                axes.plot(x, y, "x" if status == "undefined" else "o", markersize=4, color=INK, markerfacecolor="white")
            image = axes.imshow(np.ma.masked_invalid(plot.values), cmap="viridis", aspect="auto", interpolation="none")
            axes.figure.colorbar(image, ax=axes, label=plot.scale.title).outline.set_visible(False)
    axes.set(xlim=plot.x[:2], ylim=plot.y[:2], xlabel=plot.x.title, ylabel=plot.y.title)
    for drawn, axis in ((axes.xaxis, plot.x), (axes.yaxis, plot.y)):
        if axis.is_numeric:  # its ticks follow any limits that the user sets
            drawn.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            drawn.set_major_formatter("{x:z.6g}")
            drawn.grid()
        else:
            slant: Any = {"rotation": SLANT, "ha": "right", "rotation_mode": "anchor"}
            drawn.set_ticks([*axis.ticks], axis.ticks.values(), **slant if axis is plot.x and axis.is_crowded else {})


def _curves(axes: Axes, plot: Curves) -> None:
    handles = []
    for number, (_, hue, x, value, low, high, status) in enumerate(plot.lines):
        axes.fill_between(x, low, high, color=hue, alpha=0.13, linewidth=0)
        axes.vlines(x, low, high, color=hue, alpha=0.45, linewidth=1)
        handles += axes.plot(x, value, linewidth=1.6, color=hue, marker="o", markersize=plot.dot)
        if (rough := status == "not_converged").any():
            axes.plot(x[rough], value[rough], "o", color=hue, markerfacecolor="white", markersize=5.5)
        if (missing := x[status == "undefined"]).size:
            height = np.full(len(missing), 0.03 + 0.04 * number)
            axes.plot(missing, height, "x", markersize=5, color=hue, transform=axes.get_xaxis_transform())
    if plot.y.start < 0 < plot.y.end:
        axes.axhline(0, color=ZERO, linewidth=0.8, zorder=1)
    if columns := plot.legend_columns:
        spacing: Any = {"handlelength": 1.2, "columnspacing": 1, "borderaxespad": 0, "labelspacing": 0.3}
        names = [line.name for line in plot.lines]
        axes.legend(handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, **spacing)
