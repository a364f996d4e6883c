"""Each pair's dependence beside its null, and each channel's importance."""

from typing import TYPE_CHECKING

import numpy as np

from kq.metrics.gmi.dependence import Dependence

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_of(real: Dependence, null: Dependence, importance: np.ndarray, previous: str, layer: str) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((9.6, 2.9))  # a layout engine would take longer than the estimate
    measured, shuffled, bar, channels = (
        figure.add_axes((left, 0.16, width, 0.75))
        for left, width in ((0.055, 0.23), (0.325, 0.23), (0.57, 0.01), (0.69, 0.3))
    )
    limit = max(np.abs(real.pairs).max(), np.abs(null.pairs).max(), 0.1)
    for axes, pairs, title in ((measured, real.pairs, "Each pair"), (shuffled, null.pairs, "Null: shuffled samples")):
        image = axes.imshow(pairs, cmap="BrBG", vmin=-limit, vmax=limit, aspect="auto")
        axes.set_title(title, fontsize=9)
        axes.set_xlabel(f"group of {previous[-28:]}", fontsize=8.5, parse_math=False)
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    measured.set_ylabel(f"group of {layer[-28:]}", fontsize=8.5, parse_math=False)
    figure.colorbar(image, bar).ax.tick_params(labelsize=8)
    channels.stairs(importance, np.arange(len(importance) + 1) - 0.5, fill=True, color="#17707f")
    channels.set_title("Importance", fontsize=9)
    channels.set_xlabel(f"channel of {previous[-36:]}", fontsize=8.5, parse_math=False)
    channels.spines[["top", "right"]].set_visible(False)
    for axes in (measured, shuffled, channels):
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.tick_params(labelsize=8)
    return figure
