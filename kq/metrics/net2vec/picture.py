"""Draws each concept's best filter on sample images, beside its scores."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy
from PIL import Image

import kq
from kq import fitting
from kq.metrics.net2vec.concepts import Concept, ConceptMaps, cover
from kq.metrics.net2vec.filters import Filters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SAMPLES, COLUMNS, PER_FIGURE = 3, 2, 12
TILE, GAP, HEADING, WIDTH, HEIGHT, BAR = 80, 3, 20, 490, 112, 110  # pixels
GREYS = 12  # few shades keep the report small
FILTER, OUTLINE = (255, 140, 30), (70, 225, 240)
CAPTION = "Each concept (blue outline), its best filter in any layer (orange), and that layer's IoUs"
BARS = {
    "iou_single": ("best filter", "#d9762b"),
    "iou_combined": ("combined", "#17707f"),
    "iou_position": ("position only", "#a8a49b"),
}


@dataclass(frozen=True)
class Showing:
    """A filter, with its maps in those of a concept's validation images where it is on the most."""

    layer: str
    filter: int
    training_iou: float
    images: np.ndarray
    fired: np.ndarray

    @classmethod
    def of(cls, filters: Filters, best: int, training_iou: float, concept: Concept) -> Self:
        fired = filters.scores(concept.validation, np.arange(filters.count) == best)
        most = np.argsort(-fired.sum(axis=(1, 2)), kind="stable")[:SAMPLES]
        shown = np.nan_to_num(fitting.framed(fired[most], filters.place.extent))
        return cls(filters.layer, best, training_iou, concept.validation[most], shown)


class Panel(NamedTuple):
    heading: str
    samples: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # each one's small picture, filter map and concept mask
    scores: list[kq.Estimate]


def figures(
    showings: Mapping[Concept, Showing], results: Mapping[str, Mapping[str, Any]], data: kq.Samples, maps: ConceptMaps
) -> dict[str, Callable[[], "Figure"]]:
    """By caption. The commonest concepts come first, in case the report has no room for all."""
    size = [max(1, TILE * side // max(maps.shape)) for side in maps.shape[::-1]]

    def sample(image: int, fired: np.ndarray, concept: Concept) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        grey = Image.fromarray(np.asarray(data.picture(image))).convert("L").resize(size, Image.Resampling.BOX)
        inside = Image.fromarray(maps[image] == concept.value).resize(size, Image.Resampling.NEAREST)
        return np.asarray(grey), fired, np.asarray(inside)

    panels = [
        Panel(
            f"{concept.name[:22]}: filter {showing.filter} of {showing.layer[-30:]}",
            [sample(image, fired, concept) for image, fired in zip(showing.images, showing.fired, strict=True)],
            [results[showing.layer][name][concept.name] for name in BARS],
        )
        for concept, showing in sorted(showings.items(), key=lambda pair: -len(pair[0].images))
    ]
    pages = {start: panels[start : start + PER_FIGURE] for start in range(0, len(panels), PER_FIGURE)}
    return {
        f"{CAPTION}: {start + 1} to {start + len(some)} of {len(panels)}": functools.partial(_figure, some)
        for start, some in pages.items()
    }


def _figure(panels: list[Panel]) -> "Figure":
    from matplotlib.figure import Figure

    canvas = np.full((HEIGHT * -(-len(panels) // COLUMNS), WIDTH * COLUMNS, 3), 255, np.uint8)
    figure = Figure((canvas.shape[1] / 100, canvas.shape[0] / 100), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, canvas.shape[1]), ylim=(canvas.shape[0], 0))
    axes.set_axis_off()
    for place, panel in enumerate(panels):
        top, left = HEIGHT * (place // COLUMNS) + HEADING, WIDTH * (place % COLUMNS)
        for column, tile in enumerate(itertools.starmap(_tile, panel.samples)):
            canvas[top:, left + column * (TILE + GAP) :][: tile.shape[0], : tile.shape[1]] = tile
        axes.text(left, top - 5, panel.heading, fontsize=8.5, fontweight="bold", parse_math=False)
        _bars(axes, panel.scores, left, top)
    figure.figimage(canvas, zorder=-1, origin="upper")
    return figure


def _tile(grey: np.ndarray, fired: np.ndarray, inside: np.ndarray) -> np.ndarray:
    grey = (np.round(grey / 255 * (GREYS - 1)) * 220 / (GREYS - 1))[..., None]
    tile = np.where(cover(fired - 0.5, inside.shape)[..., None], 0.4 * grey + 0.6 * np.array(FILTER), grey)
    tile[inside & ~scipy.ndimage.binary_erosion(inside)] = OUTLINE
    return tile


def _bars(axes: "Axes", scores: list[kq.Estimate], left: int, top: int) -> None:
    zero, rows = left + SAMPLES * (TILE + GAP) + 80, top + TILE * np.array([0.2, 0.5, 0.8])
    value, low, high = zero + BAR * np.clip([[one.value, one.low, one.high] for one in scores], 0, 1).T
    axes.hlines(rows, zero, zero + BAR, color="#f1efea", linewidth=10)
    axes.hlines(rows, zero, value, colors=[colour for _, colour in BARS.values()], linewidth=10)
    axes.hlines(rows, low, high, color="#1f2933", linewidth=1)
    for row, score, (label, _) in zip(rows, scores, BARS.values(), strict=True):
        axes.text(zero - 4, row, label, fontsize=8, ha="right", va="center")
        axes.text(zero + BAR + 4, row, f"{score.value:.2f}", fontsize=8, va="center")
